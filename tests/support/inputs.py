"""Inputs that several test files build."""

import numpy as np

from cuflash.testing._cases import Case, Layout, poisoned


def normal(shape, dtype="bfloat16", layout=None, seed=0):
    array = (layout or Layout()).empty(shape, dtype) if shape else np.empty((), dtype)
    array[...] = np.random.default_rng([seed, *shape]).normal(size=shape)
    return array


def paged(lengths, page_size, queries=2, layout=None):
    """A call's arrays with a shuffled pool that is NaN wherever unused, and the same without."""
    pages = -(-max(lengths) // page_size) + 1
    operands = {"kv_lengths": np.int32(lengths)}
    shape = ((len(lengths),), queries, pages * page_size, 2, 2)
    plain = Case("bfloat16", *shape, given=(), operands=operands).arrays()
    table = np.random.default_rng(0).permutation(len(lengths) * pages).astype(np.int32)
    arrays = plain | {"page_table": table.reshape(-1, pages)}
    for name in ("k", "v"):
        arrays[name] = (layout or Layout()).empty((table.size + 2, page_size, 2, 64), "bfloat16")
        arrays[name][table] = plain[name].reshape(-1, page_size, 2, 64)
    arrays["page_table"][np.arange(pages) * page_size >= np.c_[lengths]] = -1
    return arrays, plain


def packed(counts, lengths, page_size=16, first=0, spare=0):
    """A paged call on `counts` packed queries, and the same with them padded, as a batch."""
    arrays, plain = paged(lengths, page_size, queries=max(counts))
    real = np.arange(max(counts)) < np.c_[counts]
    padding = (poisoned((rows, 4, 64), "bfloat16") for rows in (first, spare))
    arrays["q"] = np.concatenate([next(padding), plain["q"][real], next(padding)])
    arrays["cu_seqlens"] = np.int32(first + np.cumsum([0, *counts]))
    return arrays, plain | {"q_lengths": np.int32(counts)}
