"""`merge_attention` on the CPU, in the emulator and on the GPU."""

import itertools

import numpy as np
import pytest

import cuflash
from cuflash.testing._calls import to_gpu
from cuflash.testing._cases import Layout, poisoned
from tests.support import emulator, executors
from tests.support.checks import assert_merged

SHAPE = (2, 9, 3, 40)
LAYOUTS = [
    Layout(),
    Layout(swap=(-3, -2)),
    Layout(offset=1),
    Layout(steps=((-1, -1), (-2, 2))),
    Layout(swap=(-1, -2), padding=((-3, 1),)),
    Layout(steps=((-3, 0),)),
]


def in_emulator(outs, lses):
    with executors.emulating(emulator.CONSUMER):
        return cuflash.merge_attention(outs, lses)


def on_gpu(outs, lses):
    results = cuflash.merge_attention([*map(to_gpu, outs)], [*map(to_gpu, lses)])
    return [result.get() for result in results]


@pytest.fixture(
    params=[
        pytest.param(cuflash.merge_attention, id="numpy"),
        pytest.param(in_emulator, marks=pytest.mark.emulated),
        pytest.param(on_gpu, marks=pytest.mark.gpu),
    ]
)
def merge(request):
    return request.param


def random_parts(count, dtype, shape=SHAPE, layouts=LAYOUTS[:1]):
    random, outs, lses = np.random.default_rng(count), [], []
    for layout in itertools.islice(itertools.cycle(layouts), count):
        outs.append(layout.empty(shape, dtype))
        lses.append(layout.empty(shape[:-1], np.float32))
        outs[-1][...] = random.standard_normal(shape)
        lses[-1][...] = 3 * random.standard_normal(shape[:-1])
    return outs, lses


def check(merge, outs, lses):
    assert_merged(*merge(outs, lses), outs, lses)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("count", [1, 2, 16, 17, 35])
def test_any_number_of_parts(merge, dtype, count):
    check(merge, *random_parts(count, dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "shape", [SHAPE, (5, 2, 1), (2, 1, 3, 4, 2, 13), (0, 4, 2, 8), (1, 1, 256)]
)
def test_any_views(merge, dtype, shape):
    check(merge, *random_parts(len(LAYOUTS), dtype, (1, *shape), LAYOUTS))


@pytest.mark.parametrize("level", [-3e38, -1e4, 1e4, 3e38])
def test_huge_lses(merge, level):
    outs, lses = random_parts(18, "float32")
    check(merge, outs, [lse + np.float32(level) for lse in lses])


@pytest.mark.parametrize("count", [2, 20])
def test_empty_parts_are_ignored(merge, count):
    outs = [poisoned(SHAPE, "bfloat16") for _ in range(count)]
    lses = [np.full(SHAPE[:-1], -np.inf, np.float32) for _ in range(count)]
    outs[1][0], lses[1][0] = 1.5, -7
    out, lse = merge(outs, lses)
    assert (out[0] == 1.5).all()
    assert (lse[0] == -7).all()
    assert (out[1] == 0).all()
    assert (lse[1] == -np.inf).all()


def test_nan_in_a_live_part_shows(merge):
    outs, lses = random_parts(3, "float32")
    outs[1][0, 0, 0, 5] = lses[2][1, 1, 1] = np.nan
    out, lse = merge(outs, lses)
    assert np.argwhere(np.isnan(lse)).tolist() == [[1, 1, 1]]
    assert np.isnan(out[0, 0, 0, 5])
    assert np.isnan(out[1, 1, 1]).all()
    assert np.isnan(out).sum() == 1 + SHAPE[-1]


def test_split_keys_merge_into_the_whole():
    q, k, v = np.random.default_rng(0).standard_normal((3, 50, 2, 16))
    sinks = np.array([0.5, -1.0])
    parts = [
        cuflash.attention(
            q, k[a:b], v[a:b], causal=True, q_offset=-a, return_lse=True, sinks=None if a else sinks
        )
        for a, b in [(0, 20), (20, 20), (20, 50)]
    ]
    merged = cuflash.merge_attention(*zip(*parts, strict=True))
    whole = cuflash.reference.attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    for result, exact in zip(merged, whole, strict=True):
        assert abs(result - exact).max() < 2e-6  # the parts' lse is float32


OUT, LSE = np.ones(SHAPE, np.float16), np.ones(SHAPE[:-1], np.float32)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs has 0 parts.*at least 1"),
        ([OUT, OUT], [LSE], ValueError, "outs has 2 parts and lses has 1"),
        (OUT, LSE, TypeError, "outs is of type ndarray.*list or tuple"),
        ([OUT, 1.0], [LSE, LSE], TypeError, r"outs\[1\] is of type float"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] has shape \(1, 9.*\(2, 9, 3, 40\)"),
        ([OUT, OUT.astype("f")], [LSE, LSE], TypeError, r"outs\[1\] has dtype float32.*float16"),
        ([OUT.astype(int)], [LSE], TypeError, r"outs\[0\] has dtype int64"),
        ([OUT[0, 0]], [LSE[0, 0]], ValueError, r"outs\[0\] has shape \(3, 40\).*T, H, Dv"),
        ([OUT], [LSE.swapaxes(1, 2)], ValueError, r"lses\[0\] has shape \(2, 3, 9\).*\(2, 9, 3\)"),
        ([OUT], [LSE.astype("e")], TypeError, r"lses\[0\] has dtype float16.*float32"),
    ],
)
def test_bad_parts(outs, lses, error, message):
    with pytest.raises(error, match=message):
        cuflash.merge_attention(outs, lses)


@pytest.mark.gpu
def test_parts_must_lie_together():
    with pytest.raises(ValueError, match=r"lses\[0\] is on the CPU.*GPU 0"):
        cuflash.merge_attention([to_gpu(OUT)], [LSE])
