"""The kernels that follow a block mask's indices, and their cost: counted, never timed."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash._attention.planning import gathering
from cuflash._core.datasheets import named_device
from cuflash._core.plan import Launch, Policy
from cuflash.testing import _mods as mods
from cuflash.testing._block_lists import Lists, listed
from cuflash.testing._cases import Case
from cuflash.testing._variants import Normal, Pattern, Segments
from tests.support.backends import (
    EMULATED,
    EMULATED_HOPPER,
    EMULATED_PORTABLE,
    HOPPER,
    PORTABLE,
    on,
)
from tests.support.checks import assert_same_bits
from tests.support.choices import choosing
from tests.support.executors import plans_of

GPUS = (HOPPER, PORTABLE)
SMALL = Case("bfloat16", (1,), 150, 200, 1, 2, 64, 64, options={"causal": True})


def plans(
    tokens,
    size,
    device="H100",
    dims=(128, 128),
    dtype=np.float16,
    **options,
):
    q, v = (np.broadcast_to(np.zeros(dim, dtype), (tokens, 16, dim)) for dim in dims)
    indices = np.zeros((16, 1, 8), np.int32)
    mask = cuflash.BlockMask.from_indices(indices, tokens, block_size=size)
    return plans_of(
        lambda: cuflash.attention_vjp(q, q, v, block_mask=mask, **options)[1](v),
        named_device(device),
    )


def main_kernels(found):
    return [x for plan in found for x in plan.kernels if "pipelines" in x.file]


@pytest.mark.parametrize("size", [(1, 64), (64, 64), (128, 128), (3, 7)], ids=str)
def test_scratch_and_threads_grow_as_the_length_does(size):
    def cost(tokens):
        found = plans(tokens, size)
        launches = [x for plan in found for x in plan.steps if isinstance(x, Launch)]
        threads = sum(x.blocks * x.kernel.threads for x in launches)
        return np.array([threads, sum(plan.scratch_bytes for plan in found)])

    assert (cost(2**20) <= 8.1 * cost(2**17)).all()


@pytest.mark.parametrize(
    ("size", "options", "kernel"),
    [
        ((1, 64), {}, "gathered"),
        ((100, 100), {}, "gathered"),
        ((128, 128), {"cu_seqlens": [0, 5, 512]}, "gathered"),
        ((64, 64), {}, "hopper"),
        ((128, 256), {}, "hopper"),
        ((1, 1), {}, "hopper"),
    ],
    ids=str,
)
def test_queries_are_gathered_where_tiles_would_cross_blocks(size, options, kernel):
    assert {x.name.split("_")[1] for x in main_kernels(plans(512, size, **options))} == {kernel}


@pytest.mark.parametrize("device", ["H100", "RTX 4090"])
@pytest.mark.parametrize("size", [(64, 64), (64, 128), (128, 64), (128, 128)], ids=str)
def test_tiles_that_lie_within_blocks_ask_no_rule(device, size):
    launches = (x for plan in plans(512, size, device) for x in plan.steps if isinstance(x, Launch))
    walking = [x.params["problem"] for x in launches if "pipelines" in x.kernel.file]
    assert {(x["tile_lists"]["mixed"], x["choice_count"]) for x in walking} == {(False, -1)}


@pytest.mark.parametrize("device", ["H100", "A100", "RTX 4090"])
@pytest.mark.parametrize("size", [(1, 64), (1, 16), (64, 64)], ids=str)
def test_every_head_dim_and_precision_has_a_plan(device, size):
    for dims in ((8, 8), (96, 160), (256, 256), (64, 512), (512, 512)):
        for dtype, precision in (
            (np.float16, "default"),
            (np.float16, "high"),
            (np.float32, "default"),
            (np.float32, "high"),
        ):
            kernels = main_kernels(
                plans(256, size, device, dims=dims, dtype=dtype, precision=precision)
            )
            assert max(x.shared_bytes for x in kernels) <= named_device(device).shared_bytes
            assert all(("gathered" in x.name) == (size[0] == 1 or max(dims) > 128) for x in kernels)


def test_bools_of_64_get_tiles_of_64_unless_the_map_must_stay_small():
    q, mask = np.zeros((512, 2, 128), np.float16), cuflash.BlockMask.butterfly(512, block_size=64)

    def heights(policy):
        found = plans_of(
            lambda: cuflash.attention(q, q, q, block_mask=mask), named_device("H100"), policy
        )
        return [dict(x.constants)["kTileQ"] for x in main_kernels(found)]

    assert (heights(Policy()), heights(Policy(frugal=True))) == ([64], [128])


@pytest.mark.parametrize("dims", [(64, 256), (256, 64), (32, 160)], ids=str)
def test_two_blocks_share_a_multiprocessor_only_if_their_products_are_narrow(dims):
    """A thread then starts with 128 registers, and ptxas refuses an instruction that needs more."""
    found = main_kernels(plans(256, (64, 8), dims=dims) + plans(256, (8, 8), dims=dims))
    assert {x.name for x in found} == {"attention_hopper_forward", "attention_hopper_backward"}
    assert all(n <= 128 for x in found if x.threads == 256 for _, n in x.wgmma_shapes)


@on(*GPUS, EMULATED_HOPPER)
def test_tiles_of_64(backend):
    backend.check(choosing(SMALL, (64, 64), heads=2))


@on(*GPUS)
@pytest.mark.parametrize("size", [(64, 64), (64, 128), (128, 64)], ids=str)
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256), (64, 256), (256, 64)], ids=str)
def test_bools_of_64(backend, size, dims):
    blocks = {"block_mask.blocks": Pattern((2, -(-600 // size[0]), -(-700 // size[1])), "noise")}
    mask = {"block_mask": partial(cuflash.BlockMask, block_size=size)}
    backend.check(Case("bfloat16", (2,), 600, 700, 1, 2, *dims, options=mask, operands=blocks))


@on(*GPUS, EMULATED_PORTABLE)
def test_long_lists_of_narrow_blocks(backend):
    """A tile's candidates do not fit in shared memory."""
    backend.check(choosing(replace(SMALL, given=()), (1, 2), 70))


@on(*GPUS, EMULATED_HOPPER)
@pytest.mark.parametrize("deterministic", [False, True])
def test_parts_that_take_several_ranges_and_launches(backend, deterministic):
    case = replace(SMALL, batch=(2,), queries=157, options={"deterministic": deterministic})
    with mock.patch.object(gathering, "_LEAST_PARTS_BYTES", 0):
        backend.check(choosing(case, (1, 64), 9))


@on(*GPUS, EMULATED_HOPPER)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_block_that_thousands_choose(backend, deterministic):
    options = {"deterministic": deterministic}
    case = replace(
        SMALL, queries=5500 if backend in EMULATED else 12000, keys=70, group=1, options=options
    )
    backend.check(choosing(case, (1, 64), 1, style="one"))


@on(*GPUS)
def test_a_block_that_is_wider_than_a_span(backend):
    backend.check(choosing(replace(SMALL, queries=40, keys=13000), (1, 6000), 2))


@on(*GPUS, EMULATED_PORTABLE)
def test_features_see_a_gathered_querys_own_position(backend):
    """The sequences start within blocks, so no tile starts at a multiple of 16."""
    options = {
        "dropout": 0.25,
        "seed": 7,
        "window": (90, 20),
        "score_mod": mods.LEARNED,
        "wrt": ["bias", "heat", "gate", "table"],
    }
    operands = {
        "cu_seqlens": np.int32([3, 70, 70, 195]),
        "segment_ids": Segments((200,), 90, ordered=True),
        "bias": Normal((2, 200, 200)),
        "alibi_slopes": np.float32([0.1, 0.01]),
        "score_mod.heat": Normal((2,)),
        "score_mod.gate": Normal((4, 200)),
        "score_mod.table": Normal((2, 19)),
    }
    case = replace(SMALL, batch=(), queries=200, options=options, operands=operands)
    backend.check(choosing(case, (1, 50)))


@on(*GPUS, EMULATED_PORTABLE)
def test_high_precision(backend):
    case = replace(SMALL, dtype="float16", options={"precision": "high"}, mean=2)
    backend.check(choosing(case, (1, 64)))


@on(*GPUS)
@pytest.mark.parametrize(
    ("size", "queries"), [((1, 64), 150), ((64, 64), 150), ((1, 64), 1)], ids=str
)
def test_blocks_that_nobody_chose_are_never_read(backend, size, queries):
    case = replace(SMALL, queries=queries, keys=1024, given=("dout",) * (queries > 1))
    mask = partial(cuflash.BlockMask.from_indices, keys=1024, block_size=size)
    arrays = case.arrays() | {"block_mask.indices": np.int32([9, 2])}
    clean = backend.run(arrays, block_mask=mask, deterministic=True)
    for name in "kv":
        arrays[name][:, ~np.isin(np.arange(1024) // 64, [2, 9])] = np.nan
    assert_same_bits(backend.run(arrays, block_mask=mask, deterministic=True), clean)


@on(*GPUS)
@pytest.mark.parametrize("size", [(1, 64), (64, 64)], ids=str)
def test_deterministic_calls_repeat_whatever_the_order_of_the_lists(backend, size):
    case = Case("bfloat16", (1,), 4096, 1024, 2, 4, operands={"bias": Normal((1024,))})
    case = choosing(case, size, 6, heads=8)
    arrays, random = case.arrays(), np.random.default_rng(0)
    first = backend.run(arrays, deterministic=True, **case.options)
    for _ in range(3):
        arrays["block_mask.indices"] = random.permuted(arrays["block_mask.indices"], axis=-1)
        assert_same_bits(backend.run(arrays, deterministic=True, **case.options), first)


@on(*GPUS, EMULATED_HOPPER)
def test_an_example_has_the_same_bits_alone_and_in_a_batch_that_has_other_ranges(backend):
    case = choosing(
        replace(SMALL, batch=(4,), queries=211, options={"deterministic": True}), (1, 64), 4
    )
    arrays = case.arrays()
    with mock.patch.object(gathering, "_LEAST_PARTS_BYTES", 0):
        together = backend.run(arrays, **case.options)
        alone = backend.run({name: x[1:2] for name, x in arrays.items()}, **case.options)
    assert_same_bits(alone, {name: x[1:2] for name, x in together.items()})


@on(*GPUS, EMULATED_HOPPER)
def test_a_mod_that_reads_its_trained_array_twice_has_deterministic_gradients(backend):
    """The pass for dQ then sums the array's gradient too."""

    def twice(score, b, h, i, j, table):
        return score * table[h, i % 5] + table[h, j % 5]

    options = {"score_mod": partial(cuflash.ScoreMod, twice), "deterministic": True}
    case = replace(SMALL, queries=40, keys=70, options=options | {"wrt": ["table"]})
    backend.check(choosing(replace(case, operands={"score_mod.table": Normal((2, 5))}), (1, 32)))


@on(*GPUS, EMULATED_HOPPER)
def test_pages_in_which_most_chosen_blocks_have_one_query(backend):
    """There are then more chunks than blocks of threads."""
    pages = {"page_table": np.arange(60, dtype=np.int32)[None], "kv_lengths": np.int32([950])}
    case = replace(SMALL, queries=70, keys=960, given=(), pool=(60, 16), operands=pages)
    backend.check(choosing(case, (1, 16), 1))


@on(*GPUS, EMULATED_HOPPER)
@pytest.mark.parametrize("keys", [0, 100, 192])
def test_packed_prompts_in_pages_that_have_room_for_more_keys_than_can_be_chosen(backend, keys):
    pages = {
        "page_table": np.arange(36, dtype=np.int32).reshape(3, 12),
        "kv_lengths": np.int32([150, 70, 99]),
        "cu_seqlens": np.int32([0, 70, 135, 200]),
        "block_mask.indices": Lists((200, 3), -(-keys // 16), wild=True),
    }
    mask = partial(listed, keys=keys, block_size=(1, 16))
    case = replace(SMALL, batch=(), queries=200, keys=192, given=(), pool=(36, 16), operands=pages)
    group = 2 if backend is EMULATED_HOPPER else 64  # or the decoding kernel would take them all
    backend.check(replace(case, group=group, options={"block_mask": mask}))


def test_a_prompt_takes_few_more_blocks_and_no_more_scratch_beside_long_page_tables():
    def plan_of(sequences, pages):
        q, pool = (
            np.zeros((8191 + sequences, 8, 64), np.float16),
            np.zeros((9, 64, 2, 64), np.float16),
        )
        call = partial(
            cuflash.attention,
            q,
            pool,
            pool,
            cu_seqlens=[0, *range(8192, 8192 + sequences)],
            page_table=np.zeros((sequences, pages), np.int32),
            kv_lengths=[8192] * sequences,
            block_mask=cuflash.BlockMask.from_indices(np.arange(16), 8192, block_size=(1, 64)),
        )
        return plans_of(call, named_device("H100"))[0]

    def blocks(plan):
        launches = (x for x in plan.steps if isinstance(x, Launch))
        return sum(x.blocks for x in launches if "gathered" in x.kernel.file)

    assert 0 < blocks(plan_of(256, 2048)) < 2.1 * blocks(plan_of(1, 128))
    assert plan_of(256, 16384).scratch_bytes < 1.01 * plan_of(256, 128).scratch_bytes


def test_the_spans_of_a_wide_output_share_their_scratch_and_their_instructions():
    forward, backward = plans(8192, (1, 64), dims=(64, 320))
    assert {x.arch for x in main_kernels([forward, backward])} == {"sm_90"}
    assert plans(2**14, (1, 64), dims=(512, 512))[0].scratch_bytes < 1.1 * 2**29
