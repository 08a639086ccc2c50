"""`quantize`, and FP8 as the dtype of an array."""

import re

import numpy as np
import pytest

import cuflash
from cuflash._core.formats import E4M3
from cuflash._cuda.arrays import as_array, to_host
from cuflash._cuda.device import import_cupy
from cuflash._cuda.dlpack import AsBytes
from cuflash._cuda.source import read_source
from tests.support.backends import EMULATED_PORTABLE, NUMPY, PORTABLE, on
from tests.support.checks import assert_quantized

EVERY_VALUE = np.arange(256, dtype=np.uint8).view(E4M3.dtype)
everywhere = on(NUMPY, EMULATED_PORTABLE, PORTABLE)


def around_every_tie():
    """FP8's finite values, the points halfway between them, and those points' neighbours."""
    values = np.unique(EVERY_VALUE[~np.isnan(EVERY_VALUE)].astype(np.float32))
    ties = (values[:-1] + values[1:]) / 2
    return np.concatenate([values, ties, np.nextafter(ties, 999), np.nextafter(ties, -999)])


def test_known_values():
    x8, scale = cuflash.quantize(np.array([[896, -34, 38, 0.003], [0, 0, 0, 0]], np.float32), 1)
    assert x8.astype(float).tolist() == [[448, -16, 20, 2**-9], [0, 0, 0, 0]]
    assert scale.tolist() == [[2], [0]]


@everywhere
def test_ties_go_to_even(backend):
    x = around_every_tie()
    x8, scale = backend.quantize(x)
    assert scale.tolist() == [1]
    assert np.array_equal(x8, x.astype(E4M3.dtype))
    assert_quantized(x8, scale, x)


@everywhere
def test_subnormal_values_and_scales_count_as_zero(backend):
    x = np.float32([[1e-39, -1e-39, 2**-100], [1e-39, -1e-37, 0]])
    x8, scale = backend.quantize(x, 1)
    assert x8.view(np.uint8).tolist() == [[0, 0x80, 0x7E], [0, 0xFE, 0]]
    assert scale.tolist() == [[np.float32(2**-100 / 448)], [0]]
    assert_quantized(x8, scale, x, 1)


@everywhere
def test_any_axes_of_any_view(backend):
    random = np.random.default_rng(0)
    x = (random.normal(size=(3, 41, 2, 37)) * random.lognormal(0, 3, (3, 1, 2, 1))).astype("f4")
    for view, axis in [
        (x, None),
        (x, -1),
        (x, (0, 1, 3)),
        (x, 1),
        (x, ()),
        (x[::-1, 1:, :, ::2], [3, 1]),
        (x.transpose(3, 1, 0, 2), (1, 2)),
        (x[0, 0, 0, 0, ...], None),
        (x[:, :0], 1),
    ]:
        assert_quantized(*backend.quantize(view, axis), view, axis)


@everywhere
def test_what_is_not_finite_spoils_only_its_own_scale(backend):
    x = np.ones((4, 20), "bfloat16")
    x[0, 3], x[1, 19], x[2] = -np.nan, -np.inf, 0
    x8, scale = backend.quantize(x, 1)
    np.testing.assert_array_equal(scale[:, 0], np.float32([np.nan, np.inf, 0, 1 / 448]))
    assert_quantized(x8, scale, x, 1)


@pytest.mark.parametrize(
    ("dtype", "axis", "error", "words"),
    [
        (E4M3.dtype, None, TypeError, "x has dtype float8_e4m3fn"),
        ("f4", 1.0, TypeError, "axis is 1.0"),
        ("f4", 2, ValueError, "axis is 2; it must name axes of shape (2, 3)"),
        ("f4", (1, -1), ValueError, "each once"),
    ],
)
def test_bad_input(dtype, axis, error, words):
    with pytest.raises(error, match=re.escape(words)):
        cuflash.quantize(np.zeros((2, 3), dtype), axis)


def test_an_export_as_bytes_keeps_its_memory():
    jnp = pytest.importorskip("jax.numpy")
    signed = np.arange(-3, 3, dtype=np.int8)[::2]  # the two libraries use both kinds of capsule
    for array in (
        signed,
        jnp.asarray(EVERY_VALUE, device=pytest.importorskip("jax").devices("cpu")[0]),
    ):
        taken = np.from_dlpack(AsBytes(array))
        assert taken.dtype == np.uint8
        assert taken.tobytes() == np.asarray(array).tobytes()


@pytest.mark.gpu
def test_another_librarys_fp8_is_taken():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX on a GPU")
    taken = to_host(as_array("x", jax.numpy.asarray(EVERY_VALUE)))
    assert (taken.dtype, taken.tobytes()) == (E4M3.dtype, EVERY_VALUE.tobytes())


_CONVERT = """
extern "C" __global__ void convert(const float* x, u16* narrow, const u16* bytes, u32* wide) {
  const int i = blockIdx.x;
  narrow[i] = pack_pair(e4m3(), x[2 * i], x[2 * i + 1]);
  wide[i] = widen_pair(f16(), bytes[i]), wide[gridDim.x + i] = widen_pair(bf16(), bytes[i]);
}"""


@pytest.mark.gpu
@pytest.mark.parametrize("before_sm_89", [False, True])
def test_the_conversions_of_either_generation(before_sm_89):
    cupy, count = import_cupy(), 2**16
    text = re.sub(
        "#(include|pragma).*", "", read_source("ptx/base.cuh") + read_source("ptx/e4m3.cuh")
    )
    text = text.replace("__CUDA_ARCH__ >= 890", "0") if before_sm_89 else text
    x = np.resize(np.float32([*around_every_tie(), 465, -1e30, np.inf, np.nan]), 2 * count)
    pairs, narrow = np.arange(count, dtype=np.uint16), cupy.empty(count, np.uint16)
    wide = cupy.empty((2, count), np.uint32)
    kernel = cupy.RawKernel(text + _CONVERT, "convert", ("-std=c++17",))
    kernel((count,), (1,), (cupy.asarray(x), narrow, cupy.asarray(pairs), wide))
    for found, dtype, right in [
        (narrow, E4M3.dtype, x.clip(-448, 448).astype(E4M3.dtype)),
        (wide[0], "float16", pairs.view(E4M3.dtype)),
        (wide[1], "bfloat16", pairs.view(E4M3.dtype)),
    ]:
        np.testing.assert_array_equal(found.get().view(dtype).astype("f4"), right.astype("f4"))
