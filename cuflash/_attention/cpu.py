"""FlashAttention in NumPy: the path for NumPy arrays, and the plain statement of the algorithm.

Each tile of queries meets the tiles of keys that it can see, one at a time, so the T x S matrix
never exists. All heads move together, and so do examples of equal length. Sums are in float32,
or in float64 for float64 and at high precision. What the options mean is in
cpu_variants.py.
"""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from cuflash._attention.cpu_eight_bits import RoundedKeys, rounded_weights, to_integers
from cuflash._attention.cpu_variants import Sequence, sequences, tile_of
from cuflash._attention.problem import Problem
from cuflash._attention.schema import ROWS, TENSORS, trained_argument
from cuflash._core.arrays import Array
from cuflash._core.checks import check_automatic
from cuflash._mods import MODS

_RESIDUAL_STEPS = 127  # in the most that rounding can take from a number


def check(problem: Problem) -> None:
    check_automatic("backend", problem.options.backend)
    for option in MODS:
        spec = getattr(problem.options, option)
        if spec and not spec.twin:
            raise ValueError(
                f"{option} {spec.expression!r} has no NumPy twin; the CPU needs one, as numpy="
            )


@np.errstate(all="ignore")  # like the kernels: infinities and NaN show in the results instead
def forward(problem: Problem, arrays: Mapping[str, Array]) -> None:
    """Writes out, and whichever of lse, max and `problem.saved` are in `arrays`.

    Reads q, k, v, `problem.operands` and, with dropout, "seed" or HOST_SEED.
    """
    if problem.options.value_dim:
        arrays = {**arrays, "v": arrays["k"][..., : problem.value_dim]}
    views = _by_head(problem, arrays)
    for name in views.keys() & {"out", "lse", "max", *problem.saved}:  # what a padded row keeps
        views[name][...] = -np.inf if name in ("lse", "max") else 0
    for sequence in sequences(problem, arrays):
        pools = ("k", "v") if problem.pool else ()  # the examples share these
        own = {
            name: view[sequence.index[: problem.mapped_axes if name in pools else None]]
            for name, view in views.items()
        }
        rounded = (
            RoundedKeys(sequence, own["k"], own["v"]) if problem.arithmetic.eight_bits else None
        )
        for rows in sequence.query_tiles():
            _forward_rows(sequence, own, rows, rounded)


def _attend(
    sequence: Sequence, views: Mapping[str, Array], rows: slice, rounded: RoundedKeys | None = None
) -> tuple[Array, ...]:
    """The output of some rows, with the peak and the total of their softmax."""
    problem = sequence.problem
    q = _load(problem, views["q"], rows)
    # The online softmax: `total` and `out` sum exp(logit - peak) and exp(logit - peak) v over the
    # keys so far, and shrink whenever the peak grows. A finite start keeps -inf - -inf out.
    sink = sequence.sink(q.dtype)
    peak = np.maximum(np.full_like(q[..., :1], np.finfo(q.dtype).min), sink)
    total = np.exp(sink - peak)
    out = np.zeros((*q.shape[:-1], problem.value_dim), q.dtype)
    if rounded:
        q, offset = to_integers(q, -1), _times(q, rounded.centre.mT)
    for columns, visible in sequence.key_tiles(rows):
        if rounded:
            k, v = rounded.tiles(columns)
            products = _times(q, k.mT) + offset
        else:
            k, v = (_load_cached(sequence, views[name], columns) for name in ("k", "v"))
            products = _times(q, k.mT)
        logits = sequence.scores(products, rows, columns, visible, slopes=False).logits
        highest = logits.max(axis=-1, keepdims=True)
        if "max" in views:
            views["max"][..., rows, :] = np.maximum(views["max"][..., rows, :], highest)
        previous, peak = peak, np.maximum(peak, highest)
        shrink = np.exp(previous - peak)
        weights = rounded_weights(logits, highest, peak) if rounded else np.exp(logits - peak)
        total = shrink * total + weights.sum(axis=-1, keepdims=True)
        out = shrink * out + _times(sequence.dropped(weights, rows, columns), v)
    return out / _divisor(total) * sequence.value_scale, peak, total


def _divisor(total: Array) -> Array:
    return np.maximum(total, 1)  # the peak itself adds 1, so this changes only empty rows


def _forward_rows(
    sequence: Sequence, views: Mapping[str, Array], rows: slice, keys: RoundedKeys | None
) -> None:
    problem, (out, peak, total) = sequence.problem, _attend(sequence, views, rows, keys)
    views["out"][..., rows, :] = out
    if "lse" in views:
        views["lse"][..., rows, :] = peak + np.log(total)
    if "stats" in views:  # kept apart, because a huge peak would swallow log(total)
        views["stats"][..., rows, :] = np.concatenate([peak, _divisor(total)], axis=-1)
    if "residual" in views:
        rounded = _load(problem, views["out"], rows)
        steps = np.nan_to_num((out - rounded) / _residual_step(problem, rounded))
        views["residual"][..., rows, : problem.value_dim] = np.rint(steps)


@np.errstate(all="ignore")
def backward(problem: Problem, arrays: Mapping[str, Array]) -> None:
    """Writes dq, dk, dv, and whichever of `problem.operand_gradients` are in `arrays`.

    Reads what `forward` reads, out, `problem.saved`, dout and, if it is there, dlse. Without dv, dk
    gets that too.
    """
    sums = {  # a mod's terms are added one at a time, which float32 would not bear
        name: np.zeros(arrays[name].shape, np.float64 if trained_argument(name) else _wide(problem))
        for name in arrays.keys() & {"dk", "dv", *problem.operand_gradients}
    }
    dv = sums["dv"] if "dv" in sums else np.zeros(arrays["v"].shape, _wide(problem))
    working = {**arrays, **sums, "dv": dv}
    views = _by_head(problem, working)
    views["dq"][...] = 0
    for sequence in sequences(problem, working):
        own = {name: view[sequence.index] for name, view in views.items()}
        for rows in sequence.query_tiles():
            _backward_rows(sequence, own, rows)
    sums["dk"] *= problem.scale
    if "dv" not in sums:
        sums["dk"][..., : problem.value_dim] += dv
    for name, total in sums.items():
        arrays[name][...] = total


def _backward_rows(sequence: Sequence, views: Mapping[str, Array], rows: slice) -> None:
    problem, operands = sequence.problem, sequence.operands
    q, out, dout = (_load(problem, views[name], rows) for name in ("q", "out", "dout"))
    peak, divisor = np.split(views["stats"][..., rows, :], 2, axis=-1)
    if problem.arithmetic.refines and problem.dtype != q.dtype:  # out is too coarse
        out, peak, total = _attend(sequence, views, rows)
        divisor = _divisor(total)
    if "residual" in views:
        out += views["residual"][..., rows, : problem.value_dim] * _residual_step(problem, out)
    # The softmax's gradient needs each row's sum of weights * dweights, which is dout . out.
    delta = (dout * out).sum(axis=-1, keepdims=True)
    if "dlse" in views:
        delta -= views["dlse"][..., rows, :]
    if "dsinks" in operands:
        sink = sequence.sink(q.dtype)
        dsink = np.where(sink == -np.inf, 0, -np.exp(sink - peak) / divisor * delta)
        _add_to(operands["dsinks"][..., None, None], dsink)

    dq = np.zeros_like(q)
    for columns, visible in sequence.key_tiles(rows):
        k, v = (_load(problem, views[name], columns) for name in ("k", "v"))
        scores = sequence.scores(_times(q, k.mT), rows, columns, visible, slopes=True)
        weights, hidden = np.exp(scores.logits - peak) / divisor, scores.logits == -np.inf
        dweights = sequence.dropped(_times(dout, v.mT), rows, columns)
        dlogits = weights * (dweights - delta)
        for name, places, slope in scores.reads:
            _add_at(operands[name], places, np.where(hidden | (weights == 0), 0, dlogits * slope))
        dscores = np.where(hidden, 0, dlogits * scores.mod_slope)
        if "dbias" in operands:
            _add_to(tile_of(operands["dbias"], rows, columns), dscores)
        dscores *= scores.cap_slope
        dq += _times(dscores, k)
        kept = sequence.dropped(weights, rows, columns)
        views["dk"][..., columns, :] += _grouped(dscores.mT @ q, problem.kv_heads).sum(axis=-3)
        views["dv"][..., columns, :] += _grouped(kept.mT @ dout, problem.kv_heads).sum(axis=-3)
    views["dq"][..., rows, :] = problem.scale * dq


def _residual_step(problem: Problem, rounded: Array) -> Array:
    """What one unit of "residual" is worth beside each element of the rounded output."""
    info = ml_dtypes.finfo(problem.dtype)  # type: ignore[no-untyped-call]
    return np.maximum(abs(rounded), float(info.tiny)) * (float(info.eps) / 2 / _RESIDUAL_STEPS)


def _by_head(problem: Problem, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Views of the arrays that have a row for each query or key, as (..., heads, rows, width)."""
    views = {}
    for name in arrays:
        if (row := ROWS.get(name)) and row in TENSORS:
            array = np.asarray(arrays[name])
            array = array if len(row.core) == 3 else array[..., None]
            views[name] = array if row.core[0] == "H" else array.swapaxes(-3, -2)
    if problem.arithmetic.widens and "stats" in views:
        views["stats"] = views["stats"].view(np.float64)
    return views


def _wide(problem: Problem) -> type:
    """The type that sums are taken in."""
    return np.float64 if problem.arithmetic.refines else problem.arithmetic.real.dtype.type


def _load(problem: Problem, view: Array, positions: slice) -> Array:
    """A wide copy of one tile."""
    return view[..., positions, :].astype(_wide(problem), order="C")


def _load_cached(sequence: Sequence, view: Array, columns: slice) -> Array:
    """`_load` for keys or values, which may lie in a pool of pages. Page ids are clamped."""
    if sequence.problem.pool is None:
        return _load(sequence.problem, view, columns)
    pages, page_size = sequence.problem.pool
    entries, rows = np.divmod(np.arange(columns.start, columns.stop), page_size)
    ids = np.clip(sequence.page_ids[entries], 0, pages - 1)
    return _load(sequence.problem, view[ids, :, rows].swapaxes(0, 1), slice(None))


def _times(by_query_head: Array, by_key_head: Array) -> Array:
    """The matrix product of each query head's tile with the tile of its key head."""
    product = _grouped(by_query_head, by_key_head.shape[-3]) @ by_key_head[..., None, :, :]
    return product.reshape(*by_query_head.shape[:-1], by_key_head.shape[-1])


def _grouped(tile: Array, kv_heads: int) -> Array:
    *batch, heads, height, width = tile.shape
    return tile.reshape(*batch, kv_heads, heads // kv_heads, height, width)


def _add_to(total: Array, terms: Array) -> None:
    """Adds the terms in place, summed over the axes that `total` is broadcast along."""
    total = total[(None,) * (terms.ndim - total.ndim)]
    total += terms.sum(tuple(i for i, size in enumerate(total.shape) if size == 1), keepdims=True)


def _add_at(total: Array, places: Array, terms: Array) -> None:
    """Adds each term to its place in a contiguous array. The places broadcast against the terms."""
    sums = np.zeros(np.shape(places), total.dtype)
    _add_to(sums, terms)
    np.add.at(total.reshape(-1), places, sums)
