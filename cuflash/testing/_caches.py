"""`append_kv` and `rope` on the arrays of a `Case`, and what they must give."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

import cuflash
from cuflash._core.arrays import Array, Arrays
from cuflash._cuda.arrays import is_cupy, to_host
from cuflash.reference._variant import _both
from cuflash.testing._calls import copy_back, memory_of
from cuflash.testing._cases import arguments

Put = Callable[[Array], Array]
"""Gives a NumPy array as one on the device."""


@np.errstate(all="ignore")
def assert_rotated(result: Array, x: Array, positions: Array, **options: Any) -> None:
    """An element may be off by its own rounding, and by float32's in its sine, cosine and sum."""
    exact = cuflash.reference.rope(x, positions, **options)
    assert (result.shape, result.dtype) == (x.shape, x.dtype), "rope changed the shape or dtype"
    pairs = len(options["frequencies"]) if "frequencies" in options else x.shape[-1] // 2
    quarter: dict[str, Any] = options | {"frequencies": np.full(pairs, np.pi / 2)}
    partner = cuflash.reference.rope(x, np.ones_like(positions), **quarter)
    info = ml_dtypes.finfo(x.dtype)  # type: ignore[no-untyped-call]
    fastest = np.max(np.abs(options.get("frequencies", 1)), initial=0)
    working = 2.0**-22 + 2.0**-49 * fastest * np.abs(positions, dtype=float)[..., None, None]
    allowed = working * np.hypot(x.astype(np.float64), partner) + 2.0**-125  # a GPU flushes
    allowed += float(info.eps) / 2 * (abs(exact) + allowed + float(info.tiny))
    judged = abs(exact) + allowed < float(info.max)
    wrong = judged & ~(abs(result.astype(np.float64) - exact) <= allowed)
    assert not wrong.any(), f"rope is wrong at {np.argwhere(wrong)[0].tolist()}"


def check_caches(arrays: Arrays, options: Mapping[str, Any], put: Put | None = None) -> None:
    """The fuzzer's check, in each case that has kv lengths and no gradients, as decoding does.

    Without `put` it is of the NumPy path. What the case does not settle is drawn from its q.
    """
    given = arguments(arrays, options)
    if "dout" not in given and given.get("kv_lengths") is not None:
        random = np.random.default_rng(zlib.crc32(given["q"].tobytes()))
        _check_rope(given["q"], random, put or np.asarray)
        _check_append(given, random, put or np.asarray, drops=put is not None)


def _check_rope(x: Array, random: np.random.Generator, put: Put) -> None:
    positions = random.integers(-(2**24), 2**24, x.shape[random.choice([0, -3]) : -2], np.int32)
    options: dict[str, Any] = {"interleaved": random.random() < 0.5}
    if x.shape[-1] % 2 or random.random() < 0.5:
        options["frequencies"] = random.random(random.integers(x.shape[-1] // 2 + 1))
    else:
        options["base"] = 10 ** random.uniform(2, 7)
    own = put(_twin(x))
    result = cuflash.rope(
        own, put(positions), out=own if random.random() < 0.5 else None, **options
    )
    assert_rotated(to_host(result), x, positions, **options)


def _check_append(
    given: Mapping[str, Any], random: np.random.Generator, put: Put, drops: bool
) -> None:
    """Some heads of q are the new keys. Unless a device `drops` rows, only those that fit are."""
    k = given["q"][..., : given["k"].shape[-2], :]
    lengths, offsets = np.array(given["kv_lengths"], np.int32), given.get("cu_seqlens")
    indices = {"kv_lengths": lengths}
    scales = {name: given[name] for name in ("k_scale", "v_scale") if name in given}
    if (table := given.get("page_table")) is not None:  # unshared, or a page's writers would race
        ids = np.resize(random.permutation(len(given["k"])), np.shape(table))
        indices["page_table"] = np.where(drops & (np.asarray(table) < 0), -1, ids).astype(np.int32)
    starts = [] if offsets is None else [np.array(x, np.int32) for x in _both(offsets)]
    if starts and not drops:
        counts = np.minimum(np.diff(starts[0]), lengths) * (np.minimum(*starts)[1:] >= 0)
        starts[0] = np.where(starts[0] < 0, -1, np.cumsum([0, *counts])).astype(np.int32)
    elif not drops:
        k = k[..., : lengths.min(initial=k.shape[-3]), :, :]
    new = [k]
    if "v" in given:
        new.append(random.standard_normal((*k.shape[:-1], given["v"].shape[-1])).astype(k.dtype))
    no_values = [None] * (2 - len(new))

    def append(module: Any, put: Put) -> list[Array]:
        caches = [_twin(given[name]) for name in "kv" if name in given]
        own, placed = [put(x) for x in caches], {name: put(x) for name, x in indices.items()}
        placed |= {n: put(x) if isinstance(x, np.ndarray) else x for n, x in scales.items()}
        if starts:
            placed["cu_seqlens"] = tuple(map(put, starts)) if table is None else put(starts[0])
        module.append_kv(*own, *no_values, *map(put, new), *no_values, **placed)
        for cache, written in zip(caches, own, strict=True):
            if is_cupy(written):
                copy_back(cache, written)
        return [memory_of(cache)[0] for cache in caches]

    same = map(np.array_equal, append(cuflash, put), append(cuflash.reference, np.asarray))
    assert all(same), "append_kv left the wrong bytes in or around a cache"


def _twin(array: Array) -> Array:
    """A copy with the same strides and the same bytes around it, unless its elements overlap."""
    if not (array.size and all(array.strides)):
        return np.array(array, order="C")
    memory, start = memory_of(array)
    return np.ndarray(array.shape, array.dtype, memory.copy(), start, array.strides)
