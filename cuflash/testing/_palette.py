"""Which of cuflash's kernels a search uses. Compiling one costs as much as dozens of cases.

A `KernelVariant` fixes all that selects a kernel, and its cases draw all that does not.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hypothesis import strategies as st

from cuflash._attention.schema import MAX_HEAD_DIM
from cuflash.testing._cases import Case, Layout, among, cases, lengths
from cuflash.testing._variants import variants

_PRECISIONS = ("default", "default", "default", "fast", "high")
_DIMS = (
    *[(64, 64), (128, 128)] * 4,
    *[(dim, dim) for dim in (32, 96, 160, 192, 224, 256, 256)],
    *[(192, 128), (32, 96), (128, 64), (64, 256), (256, 64)],
)
_WIDE_DIMS = ((512, 512), (576, 512), (512, 512), (576, 512), (320, 320), (384, 128), (64, 448))
# A variant has at most one feature of each group.
_FEATURES = (
    ("positions",),
    ("masks", "masks", "masks", "prefix_mod", "chunks_mod", "striped_mod", "bits_mod"),
    ("choices",),
    ("bias", "float32_bias", "strided_bias"),
    ("softcap",),
    ("alibi",),
    ("float32_sinks", "matching_sinks"),
    ("dropout",),
    ("table_mod", "smooth_mod", "kinked_mod", "hashed_mod", "relative_mod", "learned_mod"),
    ("deterministic",),
    ("maxima",),
)
_FEATURE_COUNTS = (0, 1, 1, 2, 2, 3, 4, 7)
# In turn.
_KINDS = ("tiles", "paged", "tiles", "decode", "tiles", "split", "tiles", "axes", "prefill", "long")

_MOST_DECODED_QUERIES = 16
_FEWEST_PREFILLED_QUERIES = 64
_PAIRED_ROWS = 128  # for which two blocks share a latent cache's pages
_LONGEST_PLAIN_SUM = 16384
_FEWEST_DECODED_KEYS = 513
_FEWEST_SPLIT_KEYS = 2048
_DECODED_ROWS = (range(1, 17), range(17, 33), range(33, 81))  # each has a tile of its own
_DECODED_SHAPES = (  # batch, key heads and group
    ((2,), 1, 4),
    ((3,), 1, 1),
    ((1,), 2, 3),
    ((2,), 2, 1),
    ((1, 3), 1, 2),
    ((1,), 1, 8),
    ((1,), 1, 5),
)


class KernelVariant(NamedTuple):
    """`kind` is one of:

    tiles    any view, batch and size, forward and backward
    axes     the same with two batch axes that do not merge
    split    few queries against so many keys that the family's kernel splits them
    long     few queries and over 16,384 keys, or the other way round, with values that have a mean
    decode   the decoding kernel, with `rows` queries to a key head
    paged    the same with a page table
    prefill  the family's kernel with a page table
    """

    kind: str
    dtype: str
    head_dim: int
    value_dim: int
    precision: str = "default"
    features: tuple[str, ...] = ()
    rows: range = _DECODED_ROWS[0]

    def __str__(self) -> str:
        dims = f"{self.head_dim}/{self.value_dim}"
        return " ".join((self.kind, self.dtype, dims, self.precision, *self.features))

    def cases(self, longest: int) -> st.SearchStrategy[Case]:
        return variants(_plain(self, longest), self.features, may_pack=self.kind == "tiles")


def kernel_variant(
    seed: str, number: int, dtypes: Sequence[str], eight_bits: bool = False
) -> KernelVariant:
    """One of the endless series that `seed` stands for. `eight_bits` allows that precision."""
    dice, kind = random.Random(f"{seed} {number}"), _KINDS[number % len(_KINDS)]
    groups = dice.sample(_FEATURES, dice.choice(_FEATURE_COUNTS))
    if dice.random() < 1 / 4:  # lengths and packing change the most code
        groups.append(("positions",))
    features = [dice.choice(group) for group in _FEATURES if group in groups]
    if {"table_mod", "smooth_mod", "relative_mod"} & {*features} and dice.random() < 1 / 2:
        features.append("trained")
    if kind in ("paged", "prefill"):
        pages = dice.choice(("pages", "pages", "packed_pages"))
        features = [pages, *(name for name in features if name != "positions")]
    elif kind == "split":
        features = [name for name in features if name != "deterministic"]
    variant = KernelVariant(
        kind,
        dice.choice(dtypes),
        *dice.choice(_DIMS),
        dice.choice(_PRECISIONS),
        tuple(features),
        dice.choice(_DECODED_ROWS),
    )
    may_round = eight_bits and variant.dtype != "float32" and kind in ("tiles", "axes", "long")
    if may_round and dice.random() < 1 / 5:
        untrained = tuple(name for name in features if name != "trained")
        latent = ("latent",) * (dice.random() < 1 / 6)
        return variant._replace(precision="8bit", features=(*untrained, *latent))
    if is_wide := dice.random() < 1 / 8:
        head_dim, value_dim = dice.choice(_WIDE_DIMS)
        variant = variant._replace(head_dim=head_dim, value_dim=value_dim)
    if dice.random() < (1 / 2 if is_wide else 1 / 12):
        variant = variant._replace(features=(*features, "latent"))
    if variant.dtype != "float32" and dice.random() < (1 / 12 if kind == "tiles" else 1 / 3):
        scales = dice.choice(("fp8", "fp8_by_head"))
        variant = variant._replace(features=(*variant.features, scales))
    return variant


@st.composite
def _plain(draw: st.DrawFn, variant: KernelVariant, longest: int) -> Case:
    dims = variant.dtype, variant.head_dim, variant.value_dim
    if variant.kind == "tiles":
        case = draw(cases(*dims, longest))
    elif variant.kind == "axes":
        case = draw(cases(*dims, longest // 3, [(2, 2), (2, 3), (3, 2)]))
        apart = {**case.layouts, "q": Layout(swap=(-5, -4))}  # a copy of q would merge them
        case = replace(case, head_dim=variant.head_dim, layouts=apart)
    elif variant.kind == "split":
        case = replace(
            draw(cases(*dims, longest, [(1,)])),
            queries=draw(st.integers(1, 70)),
            keys=_FEWEST_SPLIT_KEYS + draw(lengths(longest)),
            kv_heads=1,
            group=1,
        )
    elif variant.kind == "long":
        sizes = draw(st.integers(17, 24)), _LONGEST_PLAIN_SUM + draw(lengths(longest))
        queries, keys = draw(st.permutations(sizes))
        case = draw(cases(*dims, longest, [(1,)]))
        case = replace(case, queries=queries, keys=keys, kv_heads=1, group=1, mean=1)
    elif variant.kind == "prefill":
        case = draw(cases(*dims, longest))
        queries = max(case.queries, _FEWEST_PREFILLED_QUERIES)
        queries = _PAIRED_ROWS if "latent" in variant.features else queries
        case = replace(case, queries=queries, given=("out",) if "out" in case.given else ())
    else:
        case = draw(_decoding(variant, longest))

    would_decode = variant.kind == "split" or "deterministic" in variant.features
    if would_decode and variant.kind not in ("decode", "paged"):
        few = case.queries <= _MOST_DECODED_QUERIES and "dout" not in case.given
        case = replace(case, given=("dout",)) if few else case
        if {"fp8", "fp8_by_head"} & {*variant.features}:  # which have no gradients
            case = replace(case, queries=max(case.queries, _MOST_DECODED_QUERIES + 1))
    if variant.head_dim > MAX_HEAD_DIM or variant.precision == "8bit":  # which have no gradients
        case = replace(case, given=("out",) if "out" in case.given else ())
    if {"bias", "float32_bias"} & set(variant.features):  # a bias of one key counts as strided
        case = replace(case, keys=max(case.keys, 2))
    return replace(case, options={**case.options, "precision": variant.precision})


@st.composite
def _decoding(draw: st.DrawFn, variant: KernelVariant, longest: int) -> Case:
    paged, rows = variant.kind == "paged", variant.rows
    most = _FEWEST_PREFILLED_QUERIES - 1 if paged else _MOST_DECODED_QUERIES
    batch, kv_heads, group = draw(
        among(*(shape for shape in _DECODED_SHAPES if shape[2] * most >= rows.start))
    )
    case = draw(cases(variant.dtype, variant.head_dim, variant.value_dim, longest, [batch]))
    fewest_keys = draw(among(0, 0, _FEWEST_DECODED_KEYS)) if paged else _FEWEST_DECODED_KEYS
    return replace(
        case,
        queries=draw(st.integers(-(-rows.start // group), min(rows[-1] // group, most))),
        keys=fewest_keys + case.keys,
        kv_heads=kv_heads,
        group=group,
        given=("out",) if "out" in case.given else (),
    )
