"""FP8 caches and `quantize` under JAX's transformations."""

import numpy as np
import pytest

import cuflash
from cuflash.testing import assert_attention_close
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
