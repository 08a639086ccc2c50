"""The study of attention's variants, in useful FLOPs: those of the pairs that are visible."""

import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import cuflash
from cuflash._arrays import Array, to_host
from cuflash._cuda.device import import_cupy
from cuflash.bench._device import Row, WrongResultError, normal, race_on_device, relative_error

_SHAPE = (2, 8192, 16, 128)
_DTYPE = "bfloat16"
_BASELINE = "causal"
_PRODUCTS = {"forward": 2, "backward": 5, "both": 7}  # matrix products in each pass
_CHECKED_ROWS = 128
_TOLERANCE = 2  # in epsilons; rounding a right result costs about a fifth of one


class Variant(NamedTuple):
    """`exact(i, j)` gives the reference's options for queries i and keys j of the first head."""

    options: dict[str, Any]
    pairs: int  # that are visible, in one head of the whole batch
    exact: Callable[[Array, Array], dict[str, Any]]


def variants() -> Iterator[Row]:
    names = ("q", "k", "v", "dout")
    arrays = {name: normal(_SHAPE, _DTYPE, seed) for seed, name in enumerate(names)}
    cases = list_variants(import_cupy(), normal(_SHAPE[1:2] * 2, _DTYPE, len(names)), _SHAPE)
    with ThreadPoolExecutor(len(cases)) as pool:  # checking compiles, which takes most of the time
        errors = list(pool.map(functools.partial(check, arrays), cases, cases.values()))
    seconds = race_on_device(
        {
            f"{name} {direction}": call
            for name, variant in cases.items()
            for direction, call in _passes(arrays, variant.options).items()
        }
    )

    def rate(name: str, direction: str) -> float:
        flops = 2 * _PRODUCTS[direction] * cases[name].pairs * _SHAPE[2] * _SHAPE[3]
        return flops / seconds[f"{name} {direction}"] / 1e12

    for name, error in zip(cases, errors, strict=True):
        row: Row = {"variant": name}
        for direction in _PRODUCTS:
            row[direction] = rate(name, direction)
            row[f"{direction} share"] = row[direction] / rate(_BASELINE, direction)
        yield row | {"error": error}


def list_variants(xp: Any, bias: Array, shape: tuple[int, int, int, int]) -> dict[str, Variant]:
    """The cases, with arrays from `xp`. Each head gets its own copy of `bias`, which is T x S."""
    batch, length, heads, _ = shape
    random, tokens = np.random.default_rng(0), np.arange(batch * length)
    positions, width, block = tokens % length, length // 8, length // 64

    ends = np.array([700, 2900, 3100, 5000, 7300]) * length // 8192
    documents = np.searchsorted(ends, positions, side="right")
    ids = xp.asarray(documents.reshape(batch, length), np.int32)
    starts = np.r_[0, random.integers(block, length // 2, 64).cumsum()]
    starts = starts[starts < len(tokens)]
    blocks = random.random((64, 64)) < 0.25
    slopes = 2.0 ** -np.arange(1, heads + 1, dtype=np.float32)

    def causal(seen: Array, exact: Callable[..., Any] = lambda i, j: {}, **options: Any) -> Variant:
        """Each token sees the `seen` tokens that end with itself."""
        return Variant(
            {"causal": True, **options},
            int(seen.sum()),
            lambda i, j: {"mask": (j <= i) & (i - j < seen[i]), **exact(i, j)},
        )

    past, dropout = positions + 1, {"dropout": 0.1, "seed": 1}
    return {
        _BASELINE: causal(past),
        f"window of {width}": causal(np.minimum(past, width), window=(width - 1, 0)),
        "packed": causal(
            tokens + 1 - starts[np.searchsorted(starts, tokens, side="right") - 1],
            cu_seqlens=xp.asarray(np.r_[starts, len(tokens)], np.int32),
        ),
        "documents": causal(past - np.r_[0, ends][documents], segment_ids=ids),
        "25% of blocks": Variant(
            {"block_mask": cuflash.BlockMask(xp.asarray(blocks), block)},
            batch * int(blocks.sum()) * block**2,
            lambda i, j: {"mask": blocks[i // block, j // block]},
        ),
        "dropout": causal(past, lambda i, j: dropout, **dropout),
        "soft cap": causal(past, lambda i, j: {"softcap": 30.0}, softcap=30.0),
        "ALiBi": causal(
            past, lambda i, j: {"bias": -slopes[0] * abs(i - j)}, alibi_slopes=xp.asarray(slopes)
        ),
        "dense bias": causal(
            past,
            lambda i, j: {"bias": to_host(bias)[i, j]},
            bias=xp.broadcast_to(bias, (heads, length, length)).copy(),
        ),
        "deterministic": causal(past, deterministic=True),
        "high precision": causal(past, precision="high"),
    }


def check(arrays: Mapping[str, Array], name: str, variant: Variant) -> float:
    """The worst relative error of the output and the gradients, for some queries of one head.

    Every query adds to dk and dv, so dout is zero for the others.
    """
    shape = arrays["q"].shape
    positions = np.arange(shape[1])
    if "dropout" in variant.options:  # its bits follow a query's index, which must be kept
        rows = slice(_CHECKED_ROWS)
    else:
        rows = slice(None, None, shape[1] // _CHECKED_ROWS | 1)
    sparse = np.zeros_like(arrays["dout"])
    sparse[0, rows] = arrays["dout"][0, rows]
    *inputs, dout = _laid_out({**arrays, "dout": sparse}, variant.options)
    out, backward = cuflash.attention_vjp(*inputs, **variant.options)
    found = backward(dout)
    results = {"out": out, "dq": found.dq, "dk": found.dk, "dv": found.dv}
    results["forward"] = cuflash.attention(*inputs, **variant.options)

    def first_head(array: Array) -> Array:
        return to_host(array.reshape(shape)[0, :, :1])

    q, k, v, dout = map(first_head, arrays.values())
    options = variant.exact(positions[rows, None], positions)
    out, pull = cuflash.reference.attention_vjp(q[rows], k, v, **options)
    grads = pull(dout[rows])
    exact = {"forward": out, "out": out, "dq": grads.dq, "dk": grads.dk, "dv": grads.dv}
    errors = []
    for key, result in results.items():
        if not np.isfinite(result.astype(np.float32)).all():
            raise WrongResultError(f"{name}, {key}: not finite")
        some = first_head(result)[slice(None) if key in ("dk", "dv") else rows]
        errors.append(relative_error(f"{name}, {key}", some, exact[key], _TOLERANCE))
    return max(errors)


def _laid_out(arrays: Mapping[str, Array], options: Mapping[str, Any]) -> list[Array]:
    """Packed sequences have no batch axis."""
    packed = "cu_seqlens" in options
    return [x.reshape(-1, *x.shape[-2:]) if packed else x for x in arrays.values()]


def _passes(arrays: Mapping[str, Array], options: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    *inputs, dout = _laid_out(arrays, options)
    vjp = functools.partial(cuflash.attention_vjp, *inputs, **options)
    return {
        "forward": functools.partial(cuflash.attention, *inputs, **options),
        "backward": functools.partial(vjp()[1], dout),
        "both": lambda: vjp()[1](dout),
    }
