"""FP8 caches, `quantize` and FP8 `matmul` under JAX's transformations."""

from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash.testing import assert_attention_close, assert_matmul_close
from cuflash.testing._cases import Case

jax = pytest.importorskip("jax")
cfj = pytest.importorskip("cuflash.jax")

SCALES = {"k_scale": np.float32([0.05, -0.11]), "v_scale": np.float32([3, 0.01])}
GIVEN = Case("bfloat16", (2,), 3, 20, 2, 4, given=(), operands=SCALES, fp8=16).arguments()
ARRAYS = {name: np.ascontiguousarray(x) for name, x in GIVEN.items()}


def attend(arrays):
    return cfj.attention(**arrays)


def test_a_scale_may_be_a_traced_number_or_mapped():
    scales = np.float32([0.02, 0.1, -0.05])
    outs = jax.jit(jax.vmap(lambda x: attend(ARRAYS | {"k_scale": x})))(scales)
    for out, scale in zip(outs, scales, strict=True):
        assert_attention_close({"out": out}, **ARRAYS | {"k_scale": scale})


@pytest.mark.parametrize("x64", [False, True])
def test_a_traced_number_may_have_any_type(x64):
    numbers = {"k_scale": 0.0625, "v_scale": 2}
    with jax.enable_x64(x64):
        out = jax.jit(attend)(ARRAYS | numbers)
    assert_attention_close({"out": out}, **ARRAYS | numbers)


@pytest.mark.parametrize("devices", [2, 4])  # as many as there are key heads, and more
def test_scales_follow_their_heads_across_devices(devices):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], "x")
    heads = jax.NamedSharding(mesh, jax.P(None, None, "x"))
    out = jax.jit(attend)(ARRAYS | {"q": jax.device_put(ARRAYS["q"], heads)})
    assert out.sharding.is_equivalent_to(heads, 4)
    assert_attention_close({"out": out}, **ARRAYS)


@pytest.mark.parametrize("name", ["q", "k_scale"])
def test_derivatives_are_refused(name):
    def weights(q, k, v, **options):
        return cfj.attention_weights(q, k, **options)

    for function in (cfj.attention, weights, lambda **x: cfj.attention(**x, forward_mode=True)):
        with pytest.raises(ValueError, match="an FP8 call has no gradients"):
            jax.grad(lambda x, f=function: f(**ARRAYS | {name: x}).sum())(ARRAYS[name])


def test_a_ring_refuses_fp8():
    with pytest.raises(TypeError, match="k has dtype float8_e4m3fn; in a ring"):
        cfj.ring_attention(*map(ARRAYS.get, "qkv"), axis_name="x")


@pytest.mark.parametrize("axis", [None, (0, 2)])
def test_quantize(axis):
    x = np.random.default_rng(0).normal(size=(5, 4, 30)).astype("bfloat16")
    x[:, 1], x[0, 0, 0] = 0, 448 / 64  # whose scale any compiler finds exactly
    x8, scale = jax.jit(cfj.quantize, static_argnums=1)(x, axis)
    right = cuflash.reference.quantize(x, axis)
    assert (x8.dtype, scale.dtype, scale.shape) == (right[0].dtype, "float32", right[1].shape)
    np.testing.assert_allclose(scale, right[1], rtol=2**-23)
    assert np.array_equal(np.asarray(x8)[:, :2], right[0][:, :2])
    np.testing.assert_allclose(x8.astype("f4") * scale, x.astype("f4"), 2**-4 * 1.001, 2**-16)
    with pytest.raises(ValueError, match="quantize has no gradients"):
        jax.grad(lambda x: cfj.quantize(x, axis)[1].sum())(x)


def product():
    random = np.random.default_rng(0)
    a, a_scale = cuflash.quantize(random.standard_normal((3, 20, 40), np.float32), -1)
    b, b_scale = cuflash.quantize(random.standard_normal((40, 24), np.float32), 0)
    return a, b, a_scale, b_scale


def test_matmul_takes_scales_that_are_arrays_numbers_traced_or_mapped():
    a, b, a_scale, b_scale = product()
    for function in (jax.jit(cfj.matmul), jax.vmap(cfj.matmul, (0, None, 0, None))):
        out = function(a, b, a_scale, b_scale)
        assert out.dtype == "bfloat16"
        assert_matmul_close(out, a, b, a_scale, b_scale)
    for function in (cfj.matmul, jax.jit(cfj.matmul)):
        assert_matmul_close(function(a, b[:, 0], a_scale, 3), a, b[:, 0], a_scale, 3)
    assert_matmul_close(cfj.matmul(a[0, 0], b), a[0, 0], b)
    outs = jax.vmap(lambda scale: cfj.matmul(a, b, scale))(np.float32([1, 0.1]))
    assert_matmul_close(outs[1], a, b, np.float32(0.1))


def test_an_fp8_matmul_refuses_gradients_and_wrong_scales():
    a, b, a_scale, b_scale = product()
    for argument in range(4):
        with pytest.raises(ValueError, match="an FP8 matmul has no gradients"):
            jax.grad(lambda *x: cfj.matmul(*x).sum(), argument)(a, b, a_scale, b_scale)
    for function, x in ((lambda x: cfj.matmul(x, b), a), (partial(cfj.matmul, a, b), a_scale)):
        with pytest.raises(ValueError, match="an FP8 matmul has no gradients"):
            jax.linear_transpose(function, x)(np.ones((3, 20, 24), "bfloat16"))
    with pytest.raises(ValueError, match=r"a_scale has shape \(1, 24\)"):
        cfj.matmul(a, b, b_scale)
    with pytest.raises(TypeError, match="a_scale is given, and a has dtype float32"):
        cfj.matmul(a_scale, b_scale, 2)
