"""`attention_weights` in NumPy, on the forward pass's tiles and options."""

from collections.abc import Mapping

import numpy as np

from cuflash._attention.cpu import _by_head, _divisor, _load, _load_cached, _times
from cuflash._attention.cpu_variants import Sequence, sequences
from cuflash._attention.problem import Problem
from cuflash._core.arrays import Array


@np.errstate(all="ignore")
def weights(problem: Problem, arrays: Mapping[str, Array]) -> None:
    """Writes weights. Reads what `cpu.forward` reads, but for v."""
    views = _by_head(problem, arrays)
    views["weights"][...] = 0
    for sequence in sequences(problem, arrays):
        q, target = (views[name][sequence.index] for name in ("q", "weights"))
        k = views["k"][sequence.index[: problem.mapped_axes if problem.pool else None]]
        for rows in sequence.query_tiles():
            _write_rows(sequence, _load(problem, q, rows), k, rows, target)


def _write_rows(sequence: Sequence, q: Array, k: Array, rows: slice, target: Array) -> None:
    sink, tiles = sequence.sink(q.dtype), []
    peak = np.maximum(np.full_like(q[..., :1], np.finfo(q.dtype).min), sink)
    for columns, visible in sequence.key_tiles(rows):
        products = _times(q, _load_cached(sequence, k, columns).mT)
        logits = sequence.scores(products, rows, columns, visible, slopes=False).logits
        peak = np.maximum(peak, logits.max(axis=-1, keepdims=True))
        tiles.append((columns, logits))
    sums = (np.exp(logits - peak).sum(axis=-1, keepdims=True) for _, logits in tiles)
    divisor = _divisor(sum(sums, np.exp(sink - peak)))
    for columns, logits in tiles:
        shares = np.where(logits == -np.inf, 0, np.exp(logits - peak) / divisor)  # even beside NaN
        target[..., rows, columns] = sequence.dropped(shares, rows, columns)
