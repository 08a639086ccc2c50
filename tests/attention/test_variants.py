"""Random combinations of all the options, on every backend, against the float64 reference.

Each row below costs a compilation. Hypothesis draws everything that is a run-time value.
"""

import inspect
from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import cuflash
from cuflash.testing._cases import Case, cases
from cuflash.testing._palette import KernelVariant
from cuflash.testing._tolerance import excess, expect
from cuflash.testing._variants import variants
from tests.support.backends import (
    BACKENDS,
    EMULATED,
    HOPPER,
    JAX,
    NUMPY,
    PORTABLE,
    PORTABLE_99K,
    check_drawn,
    on,
)

SCORES = "softcap alibi sinks dropout"
QUICK = [("bfloat16", 64, 64, "positions"), ("float16", 64, 64, "softcap alibi dropout")]
MAIN = [
    ("bfloat16", 64, 64, ""),
    ("bfloat16", 64, 64, "positions"),
    ("float16", 128, 128, "masks"),
    ("bfloat16", 128, 128, "positions masks deterministic"),
    ("bfloat16", 64, 64, "bias sinks"),
    ("float16", 64, 64, "softcap alibi dropout"),
    ("bfloat16", 192, 128, "positions table_mod prefix_mod"),
    ("bfloat16", 256, 256, "positions strided_bias kinked_mod"),
    ("float16", 32, 96, f"positions float32_bias {SCORES} smooth_mod chunks_mod deterministic"),
    ("float32", 64, 64, f"positions masks bias {SCORES}"),
    ("float64", 32, 32, f"positions bias {SCORES} table_mod chunks_mod"),
    ("float64", 32, 32, "masks strided_bias softcap kinked_mod"),
    ("bfloat16", 64, 64, "positions learned_mod maxima"),
]
MORE = [
    ("float16", 128, 128, "positions"),
    ("bfloat16", 256, 256, "masks"),
    ("bfloat16", 128, 128, "softcap"),
    ("bfloat16", 96, 96, "alibi"),
    ("float16", 128, 128, "bias"),
    ("bfloat16", 128, 128, "dropout"),
    ("float16", 64, 64, "sinks maxima"),
    ("bfloat16", 64, 64, "deterministic"),
    ("bfloat16", 64, 64, "smooth_mod"),
    ("bfloat16", 64, 64, "chunks_mod"),
    ("bfloat16", 32, 32, "positions dropout"),
    ("float16", 256, 256, "softcap deterministic"),
    ("bfloat16", 64, 192, "masks float32_bias"),
    ("float16", 160, 224, "masks sinks"),
    ("bfloat16", 64, 64, "strided_bias deterministic"),
    ("bfloat16", 128, 128, f"positions bias {SCORES} table_mod prefix_mod"),
    ("float32", 128, 128, "positions masks deterministic"),
    ("float32", 32, 96, "softcap smooth_mod"),
    ("bfloat16", 128, 128, "masks learned_mod deterministic"),
    ("float16", 256, 256, f"bias {SCORES} relative_mod trained"),
    ("float32", 64, 64, "smooth_mod trained"),
]
# The longer profiles also run every set of features at another's dtype and head dims.
SHIFTED = [
    (*shape[:3], features[3])
    for shift in (3, 11)
    for shape, features in zip(MAIN + MORE, (2 * (MAIN + MORE))[shift:], strict=False)
]


def rows(backend):
    quick = MAIN + (MORE if backend in (HOPPER, PORTABLE) else [])
    chosen = quick if settings.default.derandomize else dict.fromkeys(MAIN + MORE + SHIFTED)
    return [
        backend.param(*shape, features.replace(" ", "+"), quick=(*shape, features) in QUICK)
        for *shape, features in chosen
        if shape[0] in backend.dtypes
    ]


def plain_cases(backend, dtype, head_dim, value_dim):
    """Most of them have several tiles each way, several examples and heads, and all gradients."""
    longest = max(backend.longest, 300)
    several_tiles = st.builds(
        Case,
        dtype=st.just(dtype),
        batch=st.sampled_from([(2,), (), (1,)]),
        queries=st.sampled_from([longest - 3, longest, longest, 130]),
        keys=st.just(longest),
        group=st.just(2),
        head_dim=st.just(head_dim),
        value_dim=st.just(value_dim),
        options=st.fixed_dictionaries({"causal": st.booleans()}),
        seed=st.integers(0, 2**16),
    )
    anything = cases(dtype, head_dim, value_dim, backend.longest)
    return st.sampled_from([several_tiles, several_tiles, anything]).flatmap(lambda chosen: chosen)


@pytest.mark.parametrize(
    ("backend", "dtype", "head_dim", "value_dim", "features"),
    [row for backend in BACKENDS for row in rows(backend)],
)
def test_matches_the_reference(backend, dtype, head_dim, value_dim, features):
    plain = plain_cases(backend, dtype, head_dim, value_dim)
    strategy = variants(plain, features.replace("+", " ").split())
    share = 1 / 3 if backend in (NUMPY, JAX) else 2 / 3  # these two run the same code for every row
    check_drawn(backend, strategy, f"{dtype} {head_dim} {features}", share=share)


# These leave the exact result as it is. Tests of their own show that each has its effect.
NOT_IN_THE_RESULT = {"backend", "deterministic", "out", "precision", "return_lse", "return_max"}
OPTIONS = inspect.signature(cuflash.attention).parameters.keys() - {*"qkv", *NOT_IN_THE_RESULT}


@on(NUMPY, HOPPER, PORTABLE_99K, EMULATED[1])
def test_drawn_paged_caches_match_the_reference(backend):
    variant = KernelVariant("paged", "bfloat16", 64, 64, features=("pages",))
    check_drawn(backend, variant.cases(backend.longest), "pages")


@on(NUMPY, HOPPER, PORTABLE_99K, EMULATED[0])
def test_drawn_mixed_steps_match_the_reference(backend):
    variant = KernelVariant("prefill", "bfloat16", 64, 64, features=("packed_pages",))
    check_drawn(backend, variant.cases(backend.longest), "packed pages", share=1 / 2)


@on(NUMPY, PORTABLE_99K, EMULATED[1])
def test_drawn_latent_fp8_caches_match_the_reference(backend):
    variant = KernelVariant("decode", "bfloat16", 64, 32, features=("latent", "fp8"))
    check_drawn(backend, variant.cases(backend.longest), "latent fp8", share=1 / 2)


def drawn_above(backend):
    """The very cases that three of the tests above give a backend."""
    tests = [
        partial(test_drawn_paged_caches_match_the_reference, backend),
        partial(test_drawn_latent_fp8_caches_match_the_reference, backend),
    ]
    tests += [partial(test_matches_the_reference, *row.values) for row in rows(backend)]
    for test in tests:
        with mock.patch.object(backend, "check") as check:
            test()
        yield from (each.args[0] for each in check.call_args_list)


def without(option, given):
    """The arguments as a kernel would see them if it ignored one."""
    if option == "seed":
        return given | {"seed": 0}
    if option == "value_dim":
        return given | {option: None, "v": given["k"][..., -given[option] :]}
    if option == "page_table":
        table = np.asarray(given[option])
        pools = {name: np.nan_to_num(given[name].astype(float)) for name in "kv"}  # NaN would tell
        return given | pools | {option: np.arange(table.size).reshape(table.shape)}
    return {name: value for name, value in given.items() if name != option}


def missed(case, options):
    """Those of `options` without which the exact output is finite, and far out of tolerance."""
    given = {name: x for name, x in case.arguments().items() if name in {*"qkv", *OPTIONS}}
    if "cu_seqlens" in given and given.keys() & {"q_lengths", "kv_lengths", "q_offset"}:
        options = options - {"cu_seqlens"}  # the others' shapes would give its loss away
    options = {name for name in options & given.keys() if given[name] is not None}
    if options:
        right = expect(**given, precision="fast")["out"]  # the widest tolerance
    for option in options:
        with np.errstate(all="ignore"):
            out = cuflash.reference.attention(**without(option, given)).astype(case.dtype)
        if (excess(out, right)[np.isfinite(out)] > 2).any():
            yield option


def test_a_backend_that_ignored_any_option_would_fail():
    unnoticed = set(OPTIONS)
    for case in drawn_above(EMULATED[1]):  # no backend gets fewer cases of a row
        unnoticed -= set(missed(case, unnoticed))
        if not unnoticed:
            break
    assert not unnoticed


# Each has empty, partial and whole tiles, for tiles of any size up to 192.
SEGMENTS = np.repeat(np.int32([7, -1, 7]), [390, 200, 10])
BLOCKS = np.bool_([[1, 1, 0], [1, 1, 1], [0, 0, 1]])
STRUCTURES = {
    "mask": ({}, {"mask": SEGMENTS[:, None] <= SEGMENTS}),
    "key_mask": ({}, {"mask": np.arange(600) < 300}),
    "segments": ({}, {"segment_ids": SEGMENTS}),
    "blocks": ({"block_mask": partial(cuflash.BlockMask, BLOCKS, block_size=(200, 200))}, {}),
    "aligned_blocks": (
        {"block_mask": partial(cuflash.BlockMask, BLOCKS, block_size=(256, 256))},
        {},
    ),
}


@on(*BACKENDS)
@pytest.mark.parametrize("name", STRUCTURES)
def test_empty_partial_and_whole_tiles(backend, name):
    options, operands = STRUCTURES[name]
    backend.check(Case("float16", (), 600, 600, 1, 1, 128, 128, options=options, operands=operands))


@pytest.mark.slow
@on(JAX, HOPPER, PORTABLE, *EMULATED)
def test_index_data_on_the_device_is_clamped(backend):
    plain = plain_cases(backend, "bfloat16", 64, 64)
    check_drawn(backend, variants(plain, ["positions"], wild=True), "wild")


@pytest.mark.slow
@on(*BACKENDS)
def test_operands_broadcast_over_batch_axes_that_do_not_merge(backend):
    plain = cases("bfloat16", 64, 64, longest=40, batches=[(2, 3), (2, 3, 2), (3, 1, 2)])
    check_drawn(backend, variants(plain, ["positions", "masks", "bias", "dropout"]), "axes")


@pytest.mark.parametrize("place", ["operands", "options"], ids=["device", "host"])
def test_drawn_offsets_can_end_in_unused_sequences(place):
    def ends_unused(case):
        given = getattr(case, place)
        return np.ravel(given.get("kv_lengths", 0))[-1] == -1 and any(
            name.startswith("cu_seqlens") and np.ndim(x) and np.ravel(x)[-1] == -1
            for name, x in given.items()
        )

    strategy = variants(st.just(Case(queries=50, keys=50)), ["positions"])
    NUMPY.check(
        find(strategy, ends_unused, settings=settings(max_examples=500, phases=[Phase.generate]))
    )


@pytest.mark.slow
@settings(max_examples=400)
@given(variants(st.just(Case(batch=(2,), queries=5, keys=7)), ["masks"] * 4))
def test_a_mask_that_is_drawn_again_takes_a_layout_of_its_own_rank(case):
    for name, layout in case.layouts.items():
        axes = (*layout.swap, *dict(layout.steps), *dict(layout.padding))
        assert -min(axes) <= len(case.operands[name].shape), name
