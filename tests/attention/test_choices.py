"""Blocks that are chosen by lists of indices, and block masks with an entry for each key head.

test_lists.py is about the kernels that follow the lists. These hold whichever kernel runs.
"""

import tracemalloc
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash import BlockMask, reference
from cuflash._attention.cpu_variants import Sequence
from cuflash.testing._block_lists import Lists, listed
from cuflash.testing._calls import to_gpu
from cuflash.testing._cases import Case
from cuflash.testing._palette import KernelVariant
from cuflash.testing._tangent_tolerance import expect_derivatives
from cuflash.testing._tangents import drawn_tangents
from cuflash.testing._tolerance import assert_close, expect
from cuflash.testing._variants import Pattern
from cuflash.testing._weights import expect_weights
from tests.support.backends import (
    EMULATED,
    EMULATED_HOPPER,
    EMULATED_PORTABLE,
    HOPPER,
    JAX,
    NUMPY,
    PORTABLE,
    PORTABLE_99K,
    check_drawn,
    on,
)
from tests.support.checks import assert_same_bits
from tests.support.choices import choosing
from tests.support.inputs import paged

GPUS = (HOPPER, PORTABLE, PORTABLE_99K)
GROUPED = Case("bfloat16", (2,), 150, 330, 2, 2, 64, 64, options={"causal": True})
SMALL = replace(GROUPED, batch=(1,), queries=70, keys=200)


def test_what_the_reference_takes_the_lists_to_mean():
    q, k = np.zeros((3, 4, 8)), np.zeros((5, 2, 8))
    mask = BlockMask.from_indices([[[2, 0], [1, 1]], [[-1, -1], [-1, 2]]], 5, block_size=2)
    weights = reference.attention_weights(q, k, block_mask=mask)
    seen = [["".join(".#"[int(x > 0)] for x in row) for row in head] for head in weights]
    assert seen == [["##..#", "##..#", "..##."]] * 2 + [[".....", ".....", "....#"]] * 2
    assert weights[0, 2, 2] == 0.5  # a block that is listed twice counts once


@on(NUMPY, *GPUS)
@pytest.mark.parametrize("heads", [1, 2, 4])
@pytest.mark.parametrize("size", [(1, 64), (1, 128), (64, 64), (128, 128), (7, 50)], ids=str)
def test_lists_for_all_heads_for_key_heads_and_for_query_heads(backend, size, heads):
    backend.check(choosing(GROUPED, size, heads=heads))


@on(JAX, *EMULATED)
def test_each_query_has_its_own_list(backend):
    backend.check(choosing(SMALL, (1, 64), wild=True))


@on(NUMPY, JAX, *GPUS, EMULATED_PORTABLE)
def test_bools_for_each_key_head(backend):
    mask = {"block_mask": partial(BlockMask, block_size=(32, 64))}
    blocks = {"block_mask.blocks": Pattern((2, 3, 4), "noise")}
    backend.check(replace(SMALL, options=mask, operands=blocks))


@on(NUMPY, *GPUS)
@pytest.mark.parametrize("group", [1, 16])
@pytest.mark.parametrize(("style", "length"), [("one", 4), ("same", 2), ("any", 40), ("any", 0)])
def test_one_block_for_all_long_lists_and_empty_ones(backend, group, style, length):
    case = replace(GROUPED, batch=(), kv_heads=1, group=group, options={})
    backend.check(choosing(case, (1, 64), length, style=style))


@on(NUMPY, *GPUS)
@pytest.mark.parametrize("size", [(1, 64), (128, 128), (3, 7)], ids=str)
def test_an_index_out_of_range_on_a_device_is_no_block(backend, size):
    backend.check(choosing(GROUPED, size, length=6, wild=True))


@on(NUMPY, *GPUS)
def test_lists_go_by_the_packed_rows(backend):
    offsets = {"cu_seqlens": np.int32([3, 70, 70, 201, 325])}
    backend.check(choosing(replace(GROUPED, batch=(), queries=330, operands=offsets), (1, 64)))


@on(NUMPY, JAX, *GPUS, EMULATED_HOPPER)
def test_a_mask_may_know_of_fewer_keys_than_the_pages_have_room_for(backend):
    arrays, plain = paged([300, 130], 16)
    lists = Lists((2, 2, 2, 4), 5, wild=True)(np.random.default_rng(0))
    lists[0, 0, 0, :2] = 3, 4  # real keys, and only the first within the mask's
    mask = listed(lists, 250, (1, 64))
    results = backend.run(
        arrays | {"block_mask.indices": lists},
        block_mask=partial(listed, keys=250, block_size=(1, 64)),
    )
    bools = BlockMask(np.pad(mask.blocks, [(0, 0)] * 3 + [(0, 1)]), (1, 64))
    assert_close(results, expect(**plain, block_mask=bools))


@on(NUMPY, JAX, PORTABLE_99K)
def test_weights(backend):
    case = choosing(replace(SMALL, given=()), (1, 64))
    arrays = case.arrays()
    found = {"weights": backend.weights(arrays, **case.options)}
    assert_close(found, expect_weights(arrays, **case.options))


@on(NUMPY, HOPPER, PORTABLE_99K)
def test_forward_mode_and_second_derivatives(backend):
    case = choosing(SMALL, (1, 64))
    arrays = case.arrays()
    arrays |= drawn_tangents(arrays)
    expected = expect_derivatives(arrays, **case.options)
    assert_close(backend.derivatives(arrays, **case.options), expected)


@on(NUMPY, HOPPER)
def test_eight_bits(backend):
    options = {"precision": "8bit", "window": (170, 0)}
    backend.check(choosing(replace(GROUPED, given=(), options=options), (1, 64)))


SCORES = "softcap alibi float32_sinks dropout"
DRAWN = [
    ("tiles", "bfloat16", 64, 64, "positions masks choices"),
    ("paged", "bfloat16", 128, 128, "pages choices"),
    ("prefill", "bfloat16", 64, 64, "packed_pages choices"),
]
MORE = [
    ("tiles", "bfloat16", 128, 128, "choices"),
    ("tiles", "float16", 128, 128, "positions choices deterministic maxima"),
    ("tiles", "float16", 32, 96, f"choices float32_bias {SCORES} smooth_mod"),
    ("tiles", "bfloat16", 192, 128, "prefix_mod choices learned_mod"),
    ("tiles", "bfloat16", 256, 256, "choices bias"),
    ("tiles", "bfloat16", 512, 512, "choices"),
    ("tiles", "float32", 64, 64, "positions choices"),
    ("axes", "bfloat16", 64, 64, "choices"),
    ("split", "bfloat16", 64, 64, "choices"),
    ("long", "bfloat16", 64, 64, "choices"),
    ("decode", "bfloat16", 128, 128, "positions choices"),
    ("paged", "bfloat16", 128, 128, f"packed_pages choices {SCORES} fp8_by_head"),
    ("paged", "bfloat16", 576, 512, "pages choices latent"),
    ("prefill", "bfloat16", 128, 128, "pages choices deterministic"),
]


@pytest.mark.parametrize(
    ("backend", "kind", "dtype", "head_dim", "value_dim", "features"),
    [
        backend.param(*row, features.replace(" ", "+"))
        for backend in (NUMPY, HOPPER, PORTABLE_99K)
        for *row, features in (DRAWN if backend is NUMPY else DRAWN + MORE)
        if row[1] in backend.dtypes
    ],
)
def test_drawn_lists_match_the_reference(backend, kind, dtype, head_dim, value_dim, features):
    variant = KernelVariant(kind, dtype, head_dim, value_dim, features=tuple(features.split("+")))
    check_drawn(backend, variant.cases(300), str(variant), share=1 / 2 if backend is NUMPY else 1)


@pytest.mark.parametrize("size", [(1, 1), (1, 64), (50, 300), (1000, 1000)], ids=str)
def test_numpy_gives_lists_the_bits_of_their_grid(size):
    case = choosing(replace(GROUPED, keys=900, options={"window": (601, 9)}), size)
    arrays, options = case.arrays(), {"window": case.options["window"]}
    grid = BlockMask(case.arguments()["block_mask"].blocks, size)
    found = NUMPY.run(arrays, **case.options)
    del arrays["block_mask.indices"]
    assert_same_bits(found, NUMPY.run(arrays, block_mask=grid, **options))


def test_numpy_asks_about_chosen_tiles_only_and_makes_no_grid():
    keys, asked, masks = 2**30, [], Sequence._masks
    q, k = np.ones((2, 1, 8)), np.broadcast_to(np.ones(8), (keys, 1, 8))
    mask = BlockMask.from_indices([[5, 9, 5], [keys // 4 - 1, -1, 700]], keys, block_size=(1, 4))

    def spy(self, rows, columns):
        asked.append(columns.start)
        return masks(self, rows, columns)

    tracemalloc.start()
    with mock.patch.object(Sequence, "_masks", spy):
        _, lse = cuflash.attention(q, k, k, scale=0, block_mask=mask, return_lse=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert asked == [0, 2688, keys - 128]
    assert lse == pytest.approx(np.log([[8], [8]]))
    assert peak < 2**24


@pytest.mark.gpu
def test_host_and_device_indices_give_the_same_bits():
    case = choosing(replace(GROUPED, given=()), (1, 64))
    q, k, v, lists = (case.arrays()[name] for name in (*"qkv", "block_mask.indices"))
    masks = (BlockMask.from_indices(x, 330, block_size=(1, 64)) for x in (lists, to_gpu(lists)))
    outs = (cuflash.attention(*map(to_gpu, (q, k, v)), block_mask=mask) for mask in masks)
    assert len({out.tobytes() for out in outs}) == 1


def lists_of(shape, keys=330):
    return BlockMask.from_indices(np.zeros(shape, int), keys, block_size=(50, 64))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lists_of((2, 3, 3, 5)), r"\(2, 3, 3, 5\).*\(2, 4, 3, 5\), or to that with Hkv = 2 for H"),
        (lists_of((2, 2, 4, 5)), r"shape \(2, 2, 4, 5\).*T blocks.*block_size of \(\d+, 64\)"),
        (lists_of((1, 2, 2, 3, 5)), r"block_mask has shape \(1, 2, 2, 3, 5\)"),
        (lists_of(1, keys=320), "among 5 blocks of 64 keys, and k has 330 keys.*keys=330"),
        (lists_of(1, keys=385), "among 7 blocks of 64 keys, and k has 330 keys"),
        (BlockMask(np.ones((3, 3, 6), bool), (50, 64)), r"\(3, 3, 6\).*Hkv = 2"),
    ],
    ids=["heads", "rows", "batch", "too few keys", "too many keys", "heads of bools"],
)
def test_a_mask_that_does_not_fit_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        cuflash.attention(**replace(GROUPED, given=()).arrays(), block_mask=mask)


def test_more_keys_than_the_pages_have_room_for_are_refused():
    with pytest.raises(ValueError, match=r"page_table has room for 320 keys.*at most keys=320"):
        cuflash.attention(**paged([300, 130], 16)[0], block_mask=lists_of(1, keys=321))
