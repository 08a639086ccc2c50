"""`rope`: both pairings, any view, and late positions."""

import decimal
import math

import numpy as np
import pytest

import cuflash
from cuflash.testing._caches import assert_rotated
from cuflash.testing._cases import Layout
from tests.support.backends import EMULATED_PORTABLE, NUMPY, PORTABLE, on
from tests.support.inputs import normal

BACKENDS = (NUMPY, PORTABLE, EMULATED_PORTABLE)
LATE = np.int32([[0, 1, -3, 4097, 2**24 - 1], [2**24, 2**24 + 1, -(2**24), 2**31 - 1, -(2**31)]])


def check(backend, x, positions=LATE, out=None, frequencies=None, **options):
    """Nothing but `out` may be written."""
    before, table = x.copy(), {} if frequencies is None else {"frequencies": frequencies}
    arrays = {"positions": positions, **table} | ({} if out is x else {"x": x})
    arrays |= {} if out is None else {"out": out}

    def rotate(own):
        return {"out": cuflash.rope(**{"x": own.get("out")} | own, **options)}

    result = backend._watched(rotate, arrays)["out"]
    assert_rotated(result, before, positions, **table, **options)
    return result


@pytest.mark.parametrize(
    ("interleaved", "turned"), [(False, [-3, -2, 1, -4, 5]), (True, [-2, 1, -3, -4, 5])]
)
def test_the_reference_turns_the_right_pairs(interleaved, turned):
    options = {"frequencies": [np.pi / 4, np.pi / 2], "interleaved": interleaved}
    found = cuflash.reference.rope([[[1, 2, 3, 4, 5]]], [2], **options)
    np.testing.assert_allclose(found, [[turned]])


@pytest.mark.quick
@on(*BACKENDS)
def test_position_2_to_the_24_is_as_accurate_as_float32_allows(backend):
    """Against angles reduced in 50 digits. One found in float32 would be off by up to a radian."""
    x, positions = np.zeros((2, 1, 128), np.float32), np.int32([2**24, 2**24 - 1])
    x[..., :64] = 1
    with decimal.localcontext(prec=50):
        turn = 2 * decimal.Decimal("3.14159265358979323846264338327950288419716939937511")
        frequencies = [decimal.Decimal(500000) ** (decimal.Decimal(-i) / 64) for i in range(64)]
        angles = [[float(int(p) * f % turn) for f in frequencies] for p in positions]
    exact = np.concatenate([np.cos(angles), np.sin(angles)], axis=-1)
    assert abs(check(backend, x, positions, base=500000)[:, 0] - exact).max() < 2.0**-22


@pytest.mark.parametrize(
    ("backend", "dtype", "interleaved"),
    [
        backend.param(dtype, interleaved, quick=dtype == "bfloat16" or backend is NUMPY)
        for backend in BACKENDS
        for dtype in backend.dtypes
        for interleaved in (False, True)
    ],
)
def test_whole_heads(backend, dtype, interleaved):
    x = normal((2, 5, 7, 48), dtype)
    apart = check(backend, x, interleaved=interleaved)
    assert check(backend, x, out=x, interleaved=interleaved).tobytes() == apart.tobytes()


@on(*BACKENDS)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("pairs", "dim"), [(8, 56), (0, 8), (11, 45), (11, 22), (1, 3)])
def test_frequencies_rotate_the_first_channels_and_the_rest_keep_their_bits(
    backend, pairs, dim, interleaved
):
    x, frequencies = normal((2, 5, 3, dim), "float16"), np.geomspace(3, 1e-5, 2 * pairs)[::-2]
    x[..., 2 * pairs :].view(np.uint16)[0] = 0xFD01  # a NaN that arithmetic would change
    kept = x[..., 2 * pairs :].tobytes()
    for out in (None, x):
        result = check(backend, x, out=out, frequencies=frequencies, interleaved=interleaved)
        assert result[..., 2 * pairs :].tobytes() == kept


@on(*BACKENDS)
def test_frequencies_in_float32_are_taken_as_exact(backend):
    check(backend, normal((2, 5, 1, 16), "float32"), frequencies=np.float32([1, 0.1, -0.01, 0]))


@on(*BACKENDS)
@pytest.mark.parametrize(
    "layout",
    [Layout(swap=(-3, -2), offset=1), Layout(steps=((-1, -2), (-4, -1))), Layout(swap=(-1, -3))],
)
def test_any_view_gives_the_same_bits(backend, layout):
    x, positions = normal((2, 5, 6, 48), layout=layout), LATE[1, ::-1]
    plain = check(backend, x.copy(), np.stack([positions] * 2))
    for out in (None, Layout(padding=((-1, 3),)).empty(x.shape, x.dtype), x):
        assert check(backend, x, positions, out).tobytes() == plain.tobytes()


@on(*BACKENDS)
@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8), (2, 5, 0, 8), (2, 5, 2, 0)])
def test_an_empty_array(backend, shape):
    check(backend, np.zeros(shape, np.float32), np.zeros(shape[:2], np.int32))


def test_a_score_depends_only_on_the_distance():
    q, k = normal((2, 1, 1, 64), "float64")
    near, far = (np.vdot(cuflash.rope(q, [p + 7]), cuflash.rope(k, [p])) for p in (0, 2**24))
    assert math.isclose(near, far, rel_tol=1e-7)


def test_out_may_be_another_view_of_just_the_elements_of_x():
    fused = normal((5, 6, 8), "float32")
    exact = cuflash.rope(fused[:, :4], range(5))
    cuflash.rope(fused[:, :4], range(5), out=fused[:, :4])
    np.testing.assert_array_equal(fused[:, :4], exact)
    with pytest.raises(ValueError, match="out overlaps x"):
        cuflash.rope(fused[:, :4], range(5), out=fused[:, 1:5])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.zeros((5, 8))}, ValueError, r"x has shape \(5, 8\)"),
        ({"x": np.zeros((2, 5, 1, 7))}, ValueError, "head dim 7; without frequencies"),
        ({"x": np.zeros((2, 5, 1, 8), int)}, TypeError, "x has dtype int64"),
        ({"positions": 3}, ValueError, r"positions has shape \(\); .* \(2, 5\)"),
        ({"positions": [[0], [1]]}, ValueError, r"positions has shape \(2, 1\)"),
        ({"positions": np.zeros((3, 5), int)}, ValueError, r"positions has shape \(3, 5\)"),
        ({"positions": np.zeros(5)}, TypeError, "positions has dtype float64"),
        ({"positions": [0, 1, 2, 3, 2**31]}, ValueError, "positions holds 2147483648"),
        ({"positions": [[0], [1, 2]]}, TypeError, "positions must be an array"),
        ({"positions": None}, TypeError, "positions is of type NoneType"),
        ({"frequencies": np.ones(5)}, ValueError, r"frequencies has shape \(5,\)"),
        ({"frequencies": 1.0}, ValueError, r"frequencies has shape \(\)"),
        ({"frequencies": np.ones(2, np.float16)}, TypeError, "frequencies has dtype float16"),
        ({"frequencies": [1, np.inf]}, ValueError, "frequencies holds inf"),
        ({"base": 0}, ValueError, "base is 0"),
        ({"interleaved": 1}, TypeError, "interleaved is 1"),
        ({"out": np.zeros((2, 5, 1, 6))}, ValueError, "out has shape"),
        ({"out": np.zeros((2, 5, 1, 8), np.float32)}, TypeError, "out has dtype"),
    ],
)
def test_a_bad_call_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        cuflash.rope(**{"x": np.zeros((2, 5, 1, 8)), "positions": LATE} | changes)
