"""Many queries against pages, alone or beside sequences that decode."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuflash
from cuflash._attention.planning import pages, shares
from cuflash._core.datasheets import named_device
from cuflash._core.plan import Launch, Policy
from cuflash.testing._cases import Case, Layout, poisoned
from tests.support import emulator
from tests.support.backends import EMULATED, HOPPER, PORTABLE, on
from tests.support.executors import plans_of
from tests.support.inputs import packed, paged
from tests.support.pages import check, check_packed

on_kernels = on(HOPPER, PORTABLE, *EMULATED)


@on_kernels
def test_pages_of_any_size_in_any_view(backend):
    reversed_pages = Layout(swap=(-3, -2), steps=((-4, -1),))
    for page_size, layout in [(1, Layout()), (7, reversed_pages), (16, Layout()), (1000, Layout())]:
        check(backend, *paged([400, 0, 33], page_size, queries=140, layout=layout), causal=True)


@on(HOPPER, EMULATED[0])
def test_boxes_of_any_height_between_gathered_ends(backend):
    reversed_pages = Layout(swap=(-3, -2), steps=((-4, -1),))
    for page_size, layout in [(8, Layout()), (96, reversed_pages), (256, Layout())]:
        check(backend, *paged([700, 384], page_size, queries=70, layout=layout), window=(450, 0))


@on(HOPPER, EMULATED[0])
def test_boxes_of_a_pool_that_repeats_or_runs_backwards(backend):
    table = np.int32([[2, 0, 4, 1, 3]])
    operands = {"page_table": table, "kv_lengths": np.int32([300])}
    case = Case("bfloat16", (1,), 70, 320, 2, 1, 40, 56, given=(), operands=operands, pool=(5, 64))
    layouts = {"k pool": Layout(steps=((-2, 0), (-3, 2))), "v pool": Layout(steps=((-2, -1),))}
    backend.check(replace(case, layouts=layouts))


@given(st.integers(1, 2**30), st.integers(0, 2**31 - 1), st.integers(-1, 0))
def test_a_page_sizes_reciprocal_divides_every_key(size, key, nudge):
    call = mock.Mock(**{"problem.pool": (1, size)})
    table, key = pages.page_table(call), max(key // size * size + nudge, 0)
    assert table["reciprocal"] < 2**32
    assert key * table["reciprocal"] >> table["shift"] == key // size


@on_kernels
def test_neither_pages_behind_the_window_nor_their_ids_are_read(backend):
    arrays, plain = paged([400], 4, queries=70)
    for name in "kv":
        arrays[name][arrays["page_table"][0, :75]] = poisoned((4, 2, 64), "bfloat16")
    arrays["page_table"][0, :75] = -1
    check(backend, arrays, plain, window=(30, 0))


@on_kernels
def test_long_keys_are_split_and_padded_queries_shared_out(backend):
    arrays, plain = paged([2500, 2100, 90], 16, queries=70)
    check(backend, arrays, plain)
    check(backend, arrays, plain, q_lengths=[64, 1, 63], causal=True)


@on_kernels
@pytest.mark.parametrize("options", [{}, {"mask_mod": lambda b, h, i, j: (j // 150 + b) % 2 == 0}])
def test_each_packed_sequence_goes_to_one_kernel(backend, options):
    counts, lengths = [1, 129, 0, 63, 64, 2, 64, 200], [600, 300, 9, 63, 70, 0, 20, 200]
    with mock.patch.object(shares, "_DECODING_RATE", 0):
        inputs = packed(counts, lengths, first=70, spare=80)
        check_packed(backend, *inputs, causal=True, **options)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [EMULATED[0].param("bfloat16"), EMULATED[1].param("float32", quick=False)],
)
def test_decoding_may_overtake_the_launch_before_it(backend, dtype):
    """As on a GPU. That launch must prepare nothing for it, and write none of its rows."""
    run = emulator.run

    def overtaking(plan, arrays, **others):
        steps = list(plan.steps)
        at = [isinstance(x, Launch) and x.kernel.name for x in steps].index("attention_decode")
        steps[at - 1 : at + 1] = steps[at], steps[at - 1]
        run(replace(plan, steps=tuple(steps)), arrays, **others)

    wide = {"value_dim": 140, "options": {"precision": "high"}} if dtype == "float32" else {}
    for width in (20, 132):  # the second splits the long sequence's keys
        operands = {
            "q_lengths": np.int32([1, 64]),
            "kv_lengths": np.int32([16 * width - 3, 16 * width]),
            "page_table": np.arange(2 * width, dtype=np.int32).reshape(2, width),
        }
        case = Case(dtype, (2,), 64, 16 * width, given=(), operands=operands, **wide)
        with mock.patch.object(emulator, "run", overtaking):
            backend.check(replace(case, pool=(2 * width, 16)))


def plan_of(queries, sequences=0, frugal=False, **options):
    q, pool = np.empty((queries, 32, 128), "bfloat16"), np.empty((64, 16, 8, 128), "bfloat16")
    rows = (sequences,) * bool(sequences)
    options |= {"page_table": np.zeros((*rows, 512), np.int32), "kv_lengths": np.ones(rows, int)}
    if sequences:
        options["cu_seqlens"] = np.arange(sequences + 1)

    def attend():
        cuflash.attention(q, pool, pool, **options)

    (plan,) = plans_of(attend, named_device("H100"), Policy(frugal))
    return plan


def kernels(*sizes, **options):
    main = (x for x in plan_of(*sizes, **options).kernels if "pipelines" in x.file)
    return [(x.name.removeprefix("attention_"), dict(x.constants)["kTileQ"]) for x in main]


def test_decoding_needs_nothing_of_the_launch_that_it_runs_beside():
    options = {"mask_mod": lambda b, h, i, j: j % 512 < 256}
    names = [x.name.removeprefix("attention_") for x in plan_of(2144, 97, **options).kernels]
    assert names == ["summarise", "summarise", "balance", "hopper_forward", "decode", "combine"]


def test_which_kernels_run():
    assert kernels(2048) == [("hopper_forward", 128)]
    assert [name for name, _ in kernels(2048, backend="portable")] == ["portable_forward"]
    assert kernels(2048 + 96, 97) == [("hopper_forward", 128), ("decode", 16)]
    assert kernels(512, 512) == kernels(4) == [("decode", 16)]
    assert kernels(8 * 64, 64) == [("hopper_forward", 128), ("decode", 32)]
    assert kernels(2048, frugal=True) == [("decode", 64)]  # which needs no scratch


def test_a_pool_whose_rows_hopper_cannot_number_goes_to_the_portable_kernel():
    q, page = np.empty((256, 1, 8), "float16"), np.empty((16, 1, 8), "float16")
    for stride, family in [(2**15, "hopper"), (2**15 + 16, "portable")]:
        pool = np.lib.stride_tricks.as_strided(page, (2**20, *page.shape), (stride, 16, 16, 2))
        indices = {"page_table": np.zeros(16, np.int32), "kv_lengths": np.int32(256)}
        assert cuflash.explain(q, pool, pool, device="H100", **indices).backend == family
