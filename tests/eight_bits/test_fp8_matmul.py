"""`cuflash.matmul` on FP8: in NumPy, in the emulator and on the GPU."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import cuflash
from cuflash import testing
from cuflash._core.formats import E4M3
from cuflash._core.plan import Policy
from cuflash._cuda import executor
from cuflash._matmul import hopper
from cuflash._matmul.tiles import Tiles, candidates
from cuflash.testing._cases import Layout, layouts
from tests.support import emulator
from tests.support.backends import EMULATED_MATMUL, EMULATED_PORTABLE, NUMPY, Gpu, on
from tests.support.executors import plans_of
from tests.support.inputs import normal

FP8 = E4M3.dtype
HOPPER = (EMULATED_MATMUL, Gpu("hopper"))
EVERY = (NUMPY, *HOPPER, EMULATED_PORTABLE, Gpu("portable"))
TRANSPOSED = Layout(swap=(-1, -2))


def check(backend, a, b, out=None, out_dtype=None, **options):
    result = backend.matmul(a, b, out, out_dtype=out_dtype, **options)
    assert result.dtype == (out_dtype or "bfloat16")
    testing.assert_matmul_close(result, a, b, **options)


def scaled(rows, columns, depth, batch=()):
    return {
        "a": normal((*batch, rows, depth), FP8),
        "b": normal((depth, columns), FP8, TRANSPOSED, seed=1),
        "a_scale": normal((*batch, rows, 1), "float32"),
        "b_scale": normal((1, columns), "float32"),
    }


@st.composite
def calls(draw):
    """The arguments of any valid call."""
    sizes = st.sampled_from([128, 129, 16, 264, 1, 0]) | st.integers(1, 300)
    rows, columns, depth = draw(sizes), draw(sizes), draw(sizes)
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=2))

    def array(shape, dtype, seed):
        return normal(shape, dtype, draw(st.none() | layouts(len(shape))), seed)

    a = array((*batches.input_shapes[0], rows, depth), FP8, 0)
    b = array((*batches.input_shapes[1], depth, columns), FP8, 1)
    call = {"a": a, "b": b, "precision": draw(st.sampled_from(["default", "fast", "high"]))}
    for name, core in (("a_scale", (rows, 1)), ("b_scale", (1, columns))):
        full = (*batches.result_shape, *core)
        shape = tuple(draw(st.sampled_from([n, 1])) for n in full[draw(st.integers(0, 1)) :])
        call[name] = draw(st.sampled_from([array(shape, "float32", 2), -0.3, None]))
    call["out_dtype"] = draw(st.sampled_from(["bfloat16", "float16", "float32"]))
    if draw(st.booleans()):
        shape = (*batches.result_shape, rows, columns)
        call["out"] = draw(layouts(len(shape), writable=True)).empty(shape, call["out_dtype"])
    return call


@on(*EVERY)
def test_any_shapes_views_scales_and_tiles(backend):
    @settings(max_examples=max(round(backend.effort * settings().max_examples / 4), 1))
    @given(calls(), st.randoms())
    def run(call, random):
        def choose(planning):
            return random.choice([tiles for _, tiles in candidates(planning)])

        executor._program.cache_clear()
        with mock.patch.object(hopper, "choose_tiles", choose):
            check(backend, **call)

    run()


@on(*EVERY)
def test_the_fuzzer_s_hard_values(backend):
    @settings(max_examples=max(round(backend.effort * settings().max_examples / 4), 1))
    @given(testing.matmul_problems(dtypes=[FP8.name], max_length=200))
    def run(problem):
        check(backend, **problem.arguments())

    run()


@on(*HOPPER)
@pytest.mark.parametrize(
    "tiles",
    [
        pytest.param(Tiles(256, (2, 1), 1, step=128), marks=pytest.mark.quick),
        Tiles(208, (1, 1), 1, step=128),
        Tiles(128, (1, 2), 2, height=192, step=128),
        Tiles(112, (1, 2), 1, swapped=True, step=128),
    ],
)
def test_blocks_take_several_tiles(backend, tiles):
    executor._program.cache_clear()
    with mock.patch.object(hopper, "choose_tiles", return_value=tiles):
        check(backend, **scaled(267, 523, 400))


@pytest.mark.quick
@on(*EVERY)
def test_operands_that_are_not_contiguous_along_the_depth(backend):
    a, b = normal((2, 150, 141), FP8, TRANSPOSED), normal((141, 160), FP8)
    check(backend, **scaled(150, 160, 141, (2,)) | {"a": a, "b": b})


@on(*EVERY)
def test_a_batch_of_rows_keeps_its_scales(backend):
    """It becomes one tall matrix only where the scales allow."""
    call = scaled(5, 24, 32, (3,))
    check(backend, **call)
    check(backend, **call | {"a_scale": normal((3, 1, 1), "float32")})
    check(backend, **call | {"b_scale": normal((3, 1, 24), "float32")})


@on(*EVERY)
def test_vectors_and_their_scales(backend):
    call = scaled(5, 24, 32)
    check(backend, call["a"][0], call["b"], a_scale=np.float32([3]), b_scale=call["b_scale"][0])
    check(backend, call["a"], call["b"][:, 0], a_scale=call["a_scale"], b_scale=np.float32(3))


@on(*EVERY)
@pytest.mark.parametrize(("precision", "limit"), [("default", 1e-3), ("high", 1e-6)])
def test_long_positive_sums_do_not_shrink(backend, precision, limit):
    """Left in the tensor cores, they would lose more than a tenth."""
    a, b = (abs(normal(shape, FP8)) for shape in ((8, 8192), (8192, 16)))
    with mock.patch("cuflash._matmul.tiles.split_count", return_value=1):
        result = backend.matmul(a, b, out_dtype="float32", precision=precision)
    assert abs(result / cuflash.reference.matmul(a, b) - 1).max() < limit


@on(*EVERY)
def test_every_value_is_multiplied_exactly_and_nan_spreads(backend):
    values = np.arange(256, dtype=np.uint8).view(FP8)
    result = backend.matmul(values[:, None], values[None], out_dtype="float32")
    np.testing.assert_array_equal(result, np.outer(*[values.astype(np.float32)] * 2))


@on(*EVERY)
def test_extreme_scales_give_every_result_that_float32_can_hold(backend):
    """Each pairing of huge and tiny scales, on sums from the smallest to a large one."""
    powers = np.float32(2.0 ** np.array([-126, -100, -66, -60, -30, 0, 30, 60, 66, 100, 126]))
    scales = np.concatenate([powers, -1.5 * powers, [0, np.inf, np.nan]], dtype=np.float32)
    rows, columns = scales[:, None], scales[None]
    numbers = [(2.0**-66, 2.0**-70), (2.0**66, 2.0**70), (rows, 2.0**-70), (2.0**70, columns)]
    for value, depth in ((2.0**-9, 1), (256, 256)):
        a = np.full((len(scales), depth), value, FP8)
        for a_scale, b_scale in ((rows, columns), *numbers):
            result = backend.matmul(a, a.T, a_scale=a_scale, b_scale=b_scale, out_dtype="float32")
            with np.errstate(all="ignore"):
                exact = cuflash.reference.matmul(a, a.T, a_scale, b_scale).astype(np.float32)
            np.testing.assert_allclose(result, exact, rtol=0, atol=2.0**-126)


@on(*EVERY)
def test_small_terms_after_a_large_one_are_kept_at_high_precision(backend):
    """By default, Hopper loses them."""
    a, b = np.full((16, 1024), 3.5, FP8), np.full((16, 1024), 2, FP8)
    a[:, ::128] = b[:, ::128] = 256
    exact = cuflash.reference.matmul(a, b.T)
    assert np.array_equal(backend.matmul(a, b.T, out_dtype="float32", precision="high"), exact)
    check(backend, a, b.T, out_dtype="float32")
    assert abs(backend.matmul(a, b.T, out_dtype="float32") / exact - 1).max() < 0.014


@pytest.mark.gpu
def test_bits_repeat():
    call = scaled(1000, 1500, 2000)
    assert len({Gpu("auto").matmul(**call).tobytes() for _ in range(3)}) == 1


def test_the_reference_scales_the_operands():
    a, b, a_scale, b_scale = (x.astype(float) for x in scaled(3, 4, 5, (2,)).values())
    found = cuflash.reference.matmul(a, b, a_scale, b_scale)
    np.testing.assert_allclose(found, (a * a_scale) @ (b * b_scale), atol=1e-12)
    found = cuflash.reference.matmul(a, b[:, 0], a_scale, 2)
    np.testing.assert_allclose(found, (a * a_scale) @ (b[:, 0] * 2), atol=1e-12)


def test_the_tolerance_rejects_a_lost_term_and_a_wrong_scale():
    call = scaled(20, 20, 200)
    right = cuflash.reference.matmul(**call).astype(np.float32)
    testing.assert_matmul_close(right, **call)
    short = call | {"a": call["a"][:, 1:], "b": call["b"][1:]}
    for wrong in (cuflash.reference.matmul(**short).astype(np.float32), right * 1.01):
        with pytest.raises(AssertionError):
            testing.assert_matmul_close(wrong, **call)


def test_operands_along_the_depth_are_not_copied():
    call = scaled(264, 520, 256, (3,))
    (plan,) = plans_of(lambda: cuflash.matmul(**call), emulator.HOPPER)
    assert [kernel.name for kernel in plan.kernels] == ["matmul_hopper"]


@pytest.mark.parametrize("device", [emulator.HOPPER, emulator.CONSUMER])
def test_even_a_frugal_plan_splits_a_huge_depth(device):
    a = np.empty((16, 1 << 24), FP8)
    (plan,) = plans_of(lambda: cuflash.matmul(a, a.T), device, Policy(frugal=True))
    assert plan.steps[-1].params["splits"] == 32


CALL = scaled(4, 6, 8)
WIDE = {name: CALL[name].astype("float16") for name in "ab"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": WIDE["b"]}, TypeError, "b has dtype float16; it must match a's float8_e4m3fn"),
        ({"a": WIDE["a"]}, TypeError, "b has dtype float8_e4m3fn; it must match a's float16"),
        (WIDE, TypeError, "a_scale is given, and a has dtype float16"),
        ({"a_scale": np.ones(4, "f4")}, ValueError, r"\(4,\); it must broadcast to \(4, 1\)"),
        ({"b_scale": np.ones((8, 1), "f4")}, ValueError, r"it must broadcast to \(1, 6\)"),
        ({"b_scale": np.ones((2, 1, 6), "f4")}, ValueError, r"b_scale has shape \(2, 1, 6\)"),
        ({"a_scale": np.ones((4, 1))}, TypeError, "a_scale has dtype float64"),
        ({"a_scale": [1.0]}, TypeError, "a_scale is of type list"),
        ({"a_scale": True}, TypeError, "a_scale is True"),
        ({"b_scale": np.nan}, ValueError, "b_scale is nan; it must be finite"),
        ({"a_scale": 1e-60}, ValueError, "a_scale is 1e-60; it must be finite, and 0 or normal"),
        ({"out_dtype": FP8}, TypeError, "out_dtype is"),
        ({"out": np.empty((4, 6), FP8)}, TypeError, "out has dtype float8_e4m3fn"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        cuflash.matmul(**CALL | changes)


def test_out_must_not_overlap_a_scale():
    out = np.ones((4, 6), np.float32)
    with pytest.raises(ValueError, match="out overlaps b_scale"):
        cuflash.matmul(**CALL | {"b_scale": out[:1]}, out=out)


def test_the_ladder_is_refused():
    with pytest.raises(ValueError, match="the ladder does not take float8_e4m3fn"):
        plans_of(lambda: cuflash.matmul(**CALL, kernel="shared"), emulator.HOPPER)


@on(*EVERY)
def test_an_empty_sum_is_zero_whatever_its_scales(backend):
    operands = scaled(3, 2, 0) | {"a_scale": np.float32([[np.inf], [np.nan], [1]])}
    assert not np.float32(backend.matmul(**operands)).any()
    assert not cuflash.reference.matmul(**operands).any()
