"""`append_kv`: its checks, its NumPy path and its planner.

Its problem is that of an attention call in which the new rows are the queries, and each sees only
its own place. So the index arrays have attention's meanings, checks and clamping.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cuflash._attention import bounds
from cuflash._attention.arguments import check_call
from cuflash._attention.cpu_variants import sequences
from cuflash._attention.planning.call import Planning
from cuflash._attention.planning.features import broadcast_operands
from cuflash._attention.problem import Problem
from cuflash._core.arrays import Array, Arrays, ArraySpec, Indices
from cuflash._core.formats import E4M3, FLOAT16, format_of, gpu_format, to_e4m3
from cuflash._core.operation import Operation
from cuflash._core.plan import Constants, PlanBuilder, Value, ceil_div, check_count
from cuflash._core.staging import has_vector_rows
from cuflash._core.view import VECTOR_BYTES, View
from cuflash._cuda import executor
from cuflash._cuda.arrays import as_array, as_array_beside, check_writable, to_host, upload

_THREADS = 256
_CACHES = {"k": "k_cache", "v": "v_cache"}
_ROLES = {"k": "q", "v": "out", "k_cache": "k", "v_cache": "v"}  # in that attention call


def append_kv(
    k_cache: Array,
    v_cache: Array | None,
    k: Array,
    v: Array | None,
    *,
    kv_lengths: Indices,
    page_table: Indices | None = None,
    cu_seqlens: Indices | tuple[Indices, Indices] | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
) -> None:
    """Writes new keys and values into their caches, in place and in one launch.

    The index arrays are those of the `attention` call that follows, so `kv_lengths` already counts
    the new rows: of a sequence's T, row i becomes key kv_length - T + i. A row that would land
    outside the cache, or in page -1, is refused if the index data is on the host, and dropped if
    it is on the GPU.

    Args:
        k_cache: (..., S, Hkv, D), or with a `page_table` (pool, page size, Hkv, D).
        v_cache: The same with Dv. It and `v` are None for a cache of keys alone.
        k: (..., T, Hkv, D), or with `cu_seqlens` (T, Hkv, D), of the caches' dtype unless
            that is FP8.
        v: The same with Dv.
        kv_lengths: (...,), or with `cu_seqlens` (n,).
        page_table: (..., pages), or with `cu_seqlens` (n, pages).
        cu_seqlens: Where each sequence's new rows start. Without a `page_table`, a pair: that, and
            where its room starts in caches of shape (S, Hkv, D).
        k_scale, v_scale: As for `attention`. FP8 caches get `k / k_scale` and `v / v_scale`,
            rounded to nearest and saturating. Rows that are already FP8 are copied, and take none.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype, device or index, or a cache that overlaps
            another argument, before any launch.
    """
    k_cache = as_array("k_cache", k_cache)
    if kv_lengths is None:
        raise TypeError("kv_lengths is None; it must give each sequence's length with its new rows")

    def take(name: str, value: Any) -> Array:
        is_spec = isinstance(value, ArraySpec)
        return value if is_spec else as_array_beside(name, value, "k_cache", k_cache)

    rows = {"k_cache": k_cache, "k": take("k", k)}
    if v_cache is not None or v is not None:
        rows |= {"v_cache": take("v_cache", v_cache), "v": take("v", v)}
    _check_rows(rows, is_paged=page_table is not None, is_packed=cu_seqlens is not None)
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    q, keys = (ArraySpec((*x.shape[:-1], 1), x.dtype) for x in (rows["k"], k_cache))
    if q.dtype == E4M3.dtype and (k_scale is not None or v_scale is not None):
        raise TypeError(f"k has dtype {q.dtype}; such rows are copied, so they take no scales")
    q = q._replace(dtype=FLOAT16.dtype) if keys.dtype == E4M3.dtype else q  # as attention needs
    given = {"kv_lengths": kv_lengths, "page_table": page_table, "cu_seqlens": cu_seqlens}
    given |= {"q": q, "k": keys, "v": keys, "window": (0, 0), **scales}
    problem, arrays, _ = check_call(given, take)
    if rows["k"].dtype != E4M3.dtype:
        problem = problem._replace(dtype=rows["k"].dtype)
    rows |= {name: arrays[name] for name in scales if problem.has(name)}
    indices = {name: arrays[name] for name, _ in problem.operands if name not in scales}

    known = {name: x for name, x in indices.items() if isinstance(x, np.ndarray)}
    check_lengths(problem, known)
    if not isinstance(k_cache, np.ndarray):
        if bounds.checks_devices():
            everything = {name: to_host(x) for name, x in indices.items()}
            bounds.check_bounds(problem, everything)
            check_lengths(problem, everything)
        indices |= {name: upload(x, k_cache) for name, x in known.items()}
    others = rows | indices
    for name in _CACHES.values():
        if name in others:
            check_writable(others.pop(name), others, name)
    executor.run(APPEND, problem, rows | indices, ())


def _check_rows(rows: Arrays, *, is_paged: bool, is_packed: bool) -> None:
    """What `check_call` would also refuse, it would call by attention's names."""
    k, k_cache = rows["k"], rows["k_cache"]
    stored = E4M3.dtype if k_cache.dtype == E4M3.dtype else k.dtype
    if not k.dtype == k_cache.dtype == E4M3.dtype:
        format_of("k", k.dtype)
    if (k.ndim != 3 if is_packed else k.ndim < 3) or 0 in k.shape[-2:]:
        layout = "(T, Hkv, D) with cu_seqlens" if is_packed else "(..., T, Hkv, D)"
        raise ValueError(f"k has shape {k.shape}; it must be {layout}, with Hkv and D at least 1")
    if is_paged and (k_cache.ndim != 4 or 0 in k_cache.shape[:2]):
        raise ValueError(
            f"k_cache has shape {k_cache.shape}; with a page_table it must be "
            "(pool, page size, Hkv, D), with at least one row"
        )
    if not is_paged and (k_cache.ndim, k_cache.shape[:-3]) != (k.ndim, k.shape[:-3]):
        raise ValueError(
            f"k_cache has shape {k_cache.shape}; without a page_table it must be "
            f"(..., S, Hkv, D), with k's batch axes {k.shape[:-3]}"
        )
    for name, cache in _CACHES.items():
        if name in rows:
            head = k.shape[-2], (1, *rows[name].shape)[-1]
            ArraySpec((*k.shape[:-2], *head), k.dtype).check(name, rows[name])
            ArraySpec((*k_cache.shape[:-2], *head), stored).check(cache, rows[cache])


def check_lengths(problem: Problem, known: Mapping[str, Array]) -> None:
    """Refuses a length that leaves out some of its sequence's new rows, if both are `known`."""
    if "kv_lengths" not in known or (problem.packed and "q_starts" not in known):
        return
    lengths, counts = known["kv_lengths"], np.array(problem.queries)
    if problem.packed:  # an unused sequence is empty
        counts = np.diff(known["q_starts"]) * (known["q_starts"][1:] >= 0)
        lengths = lengths * (known.get("kv_starts", known["q_starts"])[1:] >= 0)
    if (short := (lengths < counts) & (counts > 0)).any():
        length, count = (np.broadcast_to(x, short.shape)[short][0] for x in (lengths, counts))
        raise ValueError(
            f"kv_lengths gives {length} keys to a sequence with {count} new rows; "
            "it must count those too"
        )


def _on_cpu(problem: Problem, arrays: Mapping[str, Array]) -> None:
    for sequence in sequences(problem, {name: arrays[name] for name, _ in problem.operands}):
        keys = np.arange(sequence.keys.stop - len(sequence.queries), sequence.keys.stop)
        source = (*sequence.index, slice(sequence.queries.start, sequence.queries.stop))
        target = (*sequence.index, keys)
        if problem.pool:
            target = sequence.page_ids[keys // problem.pool[1]], keys % problem.pool[1]
        for name in _CACHES.keys() & arrays.keys():
            cache, new = arrays[_CACHES[name]], arrays[name][source]
            if new.dtype != cache.dtype:
                scale = arrays.get(f"{name}_scale", _number(problem, name))
                new = to_e4m3(new, np.expand_dims(scale, -1))
            cache[target] = new


def _number(problem: Problem, name: str) -> float:
    """The scale of k or of v, unless that is an array."""
    scale: float | None = getattr(problem.options, f"{name}_scale")
    return 1.0 if scale is None else scale


def plan_append(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """Reads k, any v, index arrays and scales. Writes some rows of k_cache and of any v_cache."""
    builder.family, element = "portable", gpu_format("k", problem.dtype)
    names = [name for name in _CACHES if name in views]
    widest = max(views[name].shape[-1] for name in names)
    pieces = ceil_div(widest * problem.stored.bytes, VECTOR_BYTES)
    threads = math.prod(views["k"].shape[:-1]) * pieces
    check_count(threads, "vectors of new keys")
    check_count(problem.keys, "positions in a sequence's cache")
    if not (threads and views["k_cache"].shape[-3]):
        return
    by_role = {"v": views["k_cache"]} | {_ROLES.get(name, name): x for name, x in views.items()}
    call = Planning(builder, problem, broadcast_operands(problem, by_role))

    def side(name: str) -> Value:
        if name not in views:
            return None
        fresh, cache, scales = views[name], views[_CACHES[name]], f"{name}_scale"
        return {
            "fresh": call.tensor(_ROLES[name]),
            "cache": call.tensor(name),
            "fresh_step": fresh.strides[-1],
            "cache_step": cache.strides[-1],
            "page_step": cache.strides[0] if problem.pool else 0,
            "columns": fresh.shape[-1],
            "scales": call.features.array(scales) if scales in views else None,
            "scale": _number(problem, name),
        }

    constants: Constants = {
        "Element": element.cuda,
        "Word": f"u{8 * views['k'].itemsize}",
        "kAligned": all(has_vector_rows(views[name]) for name in _ROLES if name in views),
        "kHeadDim": 0,  # here the widths are run-time values
        "kValueDim": 0,
        "kBatchAxes": len(call.batch_shape),
        **call.features.constants(),
    }
    pool_pages, page_size = problem.pool or (0, 0)
    builder.launch(
        builder.kernel("cache/append.cu", constants, _THREADS, starts_early=True),
        ceil_div(threads, _THREADS),
        sides=[side(name) for name in _CACHES],
        page_table=call.features.array("page_table") if problem.pool else None,
        page_size=page_size,
        pool_pages=pool_pages,
        pieces=pieces,
        threads=threads,
        problem=call.problem_values(),
    )


APPEND = Operation("append_kv", _on_cpu, plan_append)
