"""A bias with an element for each query and key."""

from dataclasses import replace

import numpy as np
import pytest

import cuflash
from cuflash._core.datasheets import named_device
from cuflash.testing._cases import Case, Layout
from cuflash.testing._variants import Normal, Segments
from tests.support import emulator
from tests.support.backends import EMULATED, HOPPER, PORTABLE, Emulated, on
from tests.support.executors import plans_of

SHAPE = Case(batch=(2,), queries=150, keys=200, group=2)


def with_bias(shape, dtype="bfloat16", case=SHAPE, visible="noise", **options):
    bias = Normal((*shape, case.queries, case.keys), dtype, visible=visible)
    return replace(case, options=options, operands={**case.operands, "bias": bias})


def plans(bias, dim=128, **options):
    q = np.empty((8, 2048, 16, dim), "bfloat16")

    def both_passes():
        cuflash.attention_vjp(q, q, q, bias=bias, **options)[1](q)

    return plans_of(both_passes, named_device("H100"))


@on(HOPPER, PORTABLE, *EMULATED)
def test_every_element_of_an_unshared_dbias_is_written(backend):
    for options in ({}, {"causal": True}, {"window": (3, 70)}):
        backend.check(with_bias((2, 2), **options))
    backend.check(with_bias((2, 2), case=replace(SHAPE, keys=0)))
    backend.check(with_bias((), case=replace(SHAPE, batch=(), group=1, keys=1)))


@on(HOPPER, PORTABLE, *EMULATED)
def test_also_where_the_device_says_what_is_hidden(backend):
    case = replace(SHAPE, operands={"segment_ids": Segments((2, 200), 90, True)}, queries=200)
    options = {"kv_lengths": [200, 77], "softcap": 5.0, "deterministic": True}
    backend.check(with_bias((2, 2), case=case, **options))
    packed = replace(case, batch=(), operands={"cu_seqlens": np.int32([0, 9, 150, 190])})
    backend.check(with_bias((2,), "float32", packed))


def test_an_unshared_dbias_takes_no_scratch():
    assert (
        plans(np.empty((8, 16, 2048, 2048), "bfloat16"))[1].scratch_bytes
        <= plans(None)[1].scratch_bytes
    )


def tiled(plan):
    return [dict(x.constants)["kScoreTiles"] for x in plan.kernels if "hopper" in x.file]


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_hopper_moves_aligned_rows_of_16_bits_by_tiles(dim):
    wide = np.empty((16, 2048, 2056), "float16")
    for bias in (wide[..., :2048], wide[0, :, 8:], wide[::-1, :, :2048]):
        assert all(all(tiled(plan)) for plan in plans(bias, dim))
    for bias in (wide[..., 1:2049], wide[:, :1, 8:], wide[..., 8:].mT, np.empty((2048,) * 2, "f4")):
        assert not any(any(tiled(plan)) for plan in plans(bias, dim))


@on(HOPPER, EMULATED[0])
@pytest.mark.parametrize("deterministic", [False, True])
def test_tiles_of_any_planes_with_ragged_edges_and_nan_in_the_padding(backend, deterministic):
    options = {"kv_lengths": [197, 3], "q_offset": [-140, 0], "deterministic": deterministic}
    view = Layout(swap=(-4, -3), steps=((-3, -1),), padding=((-1, 3),))
    case = replace(SHAPE, keys=197, layouts={"bias": view})
    for shape in ((2, 2), (1, 2), (2, 1)):
        backend.check(with_bias(shape, "float16", case, causal=True, **options))


@on(HOPPER, PORTABLE, EMULATED[0], Emulated("portable", device=emulator.HOPPER))
def test_a_shared_dbias_with_tiles_that_overhang_it(backend):
    backend.check(with_bias((4,), case=replace(SHAPE, batch=(3,), kv_heads=2, queries=40)))
    for shape, queries, keys in [((2,), 150, 200), ((2, 1), 17, 136), ((), 129, 16)]:
        backend.check(with_bias(shape, case=replace(SHAPE, queries=queries, keys=keys)))


def test_examples_that_share_a_bias_run_side_by_side():
    for shape, inner in [((16,), 8), ((8, 16), 16), ((), 16)]:
        steps = [x for plan in plans(np.empty((*shape, 2048, 2048), "float16")) for x in plan.steps]
        found = [x.params["schedule"] for x in steps if "schedule" in getattr(x, "params", ())]
        assert [each["inner"] for each in found] == [inner] * 2
