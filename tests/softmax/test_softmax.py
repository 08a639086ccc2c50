"""`cuflash.softmax` against float64: in NumPy, in the emulator and on the GPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuflash
from cuflash._core.datasheets import named_device
from cuflash.testing._cases import Layout, layouts
from tests.support import emulator
from tests.support.backends import EMULATED_PORTABLE, NUMPY, Emulated, Gpu, on
from tests.support.checks import assert_softmax
from tests.support.executors import plans_of

WHOLE_CLUSTER = emulator.HOPPER._replace(multiprocessors=8)
EMULATED_HOPPER = Emulated("hopper", device=WHOLE_CLUSTER)
BACKENDS = (NUMPY, EMULATED_HOPPER, Gpu("auto"))


def logits(shape, dtype, layout=None, size=3):
    x = (layout or Layout()).empty(shape, dtype)
    x[...] = np.random.default_rng(shape).normal(0, size, shape)
    return x


def check(backend, x, axis):
    assert_softmax(backend.softmax(x, axis), x, axis)


@st.composite
def calls(draw):
    shape = draw(st.lists(st.sampled_from([3, 8, 1, 17, 24, 35, 0]), min_size=1, max_size=3))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = draw(st.integers(0, 40) | st.integers(1, 30_000 // max(1, np.prod(shape))))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "float16"]))
    layout = draw(st.none() | layouts(len(shape)))
    return logits(tuple(shape), dtype, layout, draw(st.sampled_from([3, 30, 0.1]))), axis


@on(*BACKENDS)
def test_any_shape_view_axis_and_dtype(backend):
    @settings(max_examples=round(backend.effort * settings().max_examples))
    @given(calls())
    def run(call):
        check(backend, *call)

    run()


@pytest.mark.quick
@on(*BACKENDS, EMULATED_PORTABLE)
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((3, 50257), 1, "bfloat16"),
        ((2, 300_000), 1, "float32"),
        ((700, 24), 0, "float16"),
        ((17_000, 5), 0, "float32"),
    ],
)
def test_long_axes_with_masked_stretches(backend, shape, axis, dtype):
    """These are stashed or streamed. One row is masked whole, and one by half."""
    x = logits(shape, dtype)
    rows = np.moveaxis(x, axis, -1)
    rows[0], rows[1, : shape[axis] // 2] = -np.inf, -np.inf
    check(backend, x, axis)


@on(*BACKENDS[1:])
@pytest.mark.parametrize(
    ("shape", "axis"), [((7, 240_000), 1), ((6400, 200), 0), ((150_000, 4), 0)]
)
def test_a_streamed_axis_is_written_while_later_ones_are_measured(backend, shape, axis):
    """The first two outlast the writers' lag, and the third takes several rounds."""
    check(backend, logits(shape, "float32"), axis)


@pytest.mark.parametrize(
    ("shape", "blocks"), [((8, 128_256), 8), ((8, 50_257), 4), ((400, 50_257), 1)]
)
def test_few_long_rows_spread_over_more_blocks(shape, blocks):
    (plan,) = plans_of(lambda: cuflash.softmax(np.empty(shape, "float16")), named_device("H100"))
    assert [(kernel.name, kernel.cluster) for kernel in plan.kernels] == [
        ("softmax_stashed", blocks)
    ]


@on(*BACKENDS[1:], EMULATED_PORTABLE)
@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "kernel"),
    [
        ((3, 9, 33), "float32", None, "held"),
        ((2, 200, 123), "float16", Layout(padding=((-1, 2),), offset=3), "held"),
        pytest.param((2, 600, 131), "bfloat16", None, "stashed", marks=pytest.mark.quick),
        ((1, 2100, 51), "float32", Layout(offset=1), "stashed"),
        ((1, 6200, 115), "bfloat16", None, "streamed"),
    ],
)
def test_rows_across_the_axis_start_anywhere(backend, shape, dtype, layout, kernel):
    """Vectors run into the next row, and into the next block's columns. NaN must stay put."""
    x = logits(shape, dtype, layout)
    x[0, 5, [0, shape[-1] // 2]], x[-1, 2, -1] = np.nan, np.nan
    (plan,) = plans_of(lambda: cuflash.softmax(x, 1), WHOLE_CLUSTER)
    assert plan.kernels[0].name == f"softmax_{kernel}"
    assert dict(plan.kernels[0].constants)["kSkewed"]
    result, spoilt = backend.softmax(x, 1), np.isnan(x).any(axis=1, keepdims=True)
    assert np.array_equal(np.isnan(result), np.broadcast_to(spoilt, shape))
    clean = ~spoilt[:, 0]
    assert_softmax(result.swapaxes(1, 2)[clean], x.swapaxes(1, 2)[clean], 1)


@pytest.mark.quick
@on(*BACKENDS)
def test_extreme_values(backend):
    largest, inf, nan = np.finfo(np.float32).max, np.inf, np.nan
    rows = {
        (largest, -largest, largest): (0.5, 0, 0.5),
        (-largest, -inf, -largest): (0.5, 0, 0.5),
        (-inf, -inf, -inf): (0, 0, 0),
        (-inf, nan, -inf): (nan, nan, nan),
        (0, inf, 1): (nan, nan, nan),
    }
    np.testing.assert_allclose(backend.softmax(np.float32([*rows])), [*rows.values()], rtol=1e-6)


def test_the_result_keeps_the_order_of_the_axes_in_memory():
    x = np.zeros((2, 3, 4), "float32").transpose(2, 0, 1)
    assert cuflash.softmax(x).strides == x.strides


@pytest.mark.parametrize(
    ("x", "axis", "error", "message"),
    [
        ([1.0], 0, TypeError, "x is of type list"),
        (np.zeros(2, int), 0, TypeError, "x has dtype int64"),
        (np.zeros(2), 1, ValueError, "axis is 1"),
        (np.zeros(()), -1, ValueError, "axis is -1"),
        (np.zeros(2), None, TypeError, "axis is None"),
    ],
)
def test_bad_input_is_named(x, axis, error, message):
    with pytest.raises(error, match=message):
        cuflash.softmax(x, axis)


def test_a_gpu_refuses_float64():
    with pytest.raises(TypeError, match="on a GPU it must be"):
        EMULATED_HOPPER.softmax(np.zeros(2))
