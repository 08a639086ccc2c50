"""The "window", "scale" and "softcap" operands: on each family, and through cuflash.jax."""

import functools

import numpy as np
import pytest

import cuflash
from cuflash.testing._cases import Case
from cuflash.testing._tolerance import assert_close, expect
from tests.support.backends import BACKENDS, JAX, on
from tests.support.executors import with_operands

on_arrays = on(*(backend for backend in BACKENDS if backend is not JAX))
_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def run_with(backend, arrays, operands, **options):
    return backend.within(lambda: with_operands(**operands)).run(arrays, **options)


def band(queries, keys, left, right):
    distance = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
    return (-left <= distance) & (distance <= right)


@on_arrays
@pytest.mark.parametrize(
    "sides", [(9, 140), (-3, 20), (150, -131), (4, -5), (_HIGHEST, _HIGHEST), (_LOWEST, _HIGHEST)]
)
def test_any_window(backend, sides):
    arrays = Case(queries=140, keys=190).arrays()
    results = run_with(backend, arrays, {"window": np.int32(sides)})
    assert_close(results, expect(**arrays, mask=band(140, 190, *sides)))


@on_arrays
@pytest.mark.parametrize("sides", [(900, 7), (600, -40), (-2, 1)])
def test_decoding_with_a_window_a_scale_and_the_options_too(backend, sides):
    arrays = Case(batch=(2,), queries=2, keys=800, group=2, given=()).arrays()
    options = {"causal": True, "window": (700, None), "kv_lengths": [800, 800]}
    operands = {"window": np.int32(sides), "scale": np.float32(-0.5).reshape(1)}
    results = run_with(backend, arrays, operands, scale=0.25, **options)
    assert_close(results, expect(**arrays, mask=band(2, 800, *sides), scale=-0.125, **options))


@on_arrays
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("along", ["heads", "queries", "keys"])
def test_a_scale_is_like_a_scaled_q_or_k_and_dbias_does_not_get_it(backend, along, softcap):
    """The factors are powers of two, so that scaling an input is exact."""
    random, arrays = np.random.default_rng(0), Case(queries=70, keys=90, kv_heads=2).arrays()
    arrays["bias"] = random.standard_normal((70, 90), np.float32)
    name, rows = {"heads": ("q", 1), "queries": ("q", 70), "keys": ("k", 90)}[along]
    factor = random.choice(np.float32([-2, 0.25, 0.5]), (rows, 2, 1))
    scale = factor.transpose((1, 2, 0) if along == "keys" else (1, 0, 2)).copy()
    options = {"causal": True, "softcap": softcap}
    results = run_with(backend, arrays, {"scale": scale}, **options)
    results[f"d{name}"] = (results[f"d{name}"] / factor).astype(arrays[name].dtype)
    arrays[name] = (arrays[name] * factor).astype(arrays[name].dtype)
    assert_close(results, expect(**arrays, **options))


@on(*(x for x in BACKENDS if x is not JAX and "hopper" not in x.name))
def test_a_scale_for_each_pair_that_makes_rows_nearly_one_hot(backend):
    arrays = Case(
        dtype="float32", queries=12, keys=20, kv_heads=2, head_dim=8, value_dim=8
    ).arrays()
    scale = np.random.default_rng(1).standard_normal((2, 12, 20), np.float32)
    results = run_with(backend, arrays, {"scale": 4 * scale}, scale=0.25)
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, by: s * by[h, i - 8, j], by=4 * scale)
    assert_close(results, expect(**arrays, scale=0.25, score_mod=mod))


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def test_jax_maps_over_scales_and_windows_and_finds_the_scales_gradient(jax):
    from cuflash.jax import attention

    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 20, 2, 8), np.float32)
    options = {"q_lengths": [20, 7], "causal": True}
    padded = q.copy()
    padded[1, 7:] = np.nan

    def loss(scale, left):
        out = attention(padded, k, v, scale=scale, window=(left, 3), **options)
        return out.sum(), out

    scales, lefts = np.float32([0.3, 0, -1]), np.uint32([4, 2**32 - 1, 1])
    dscales, outs = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(scales, lefts)
    for scale, left, dscale, out in zip(scales.tolist(), lefts, dscales, outs, strict=True):
        exact = functools.partial(expect, q, k, v, window=(int(left), 3), **options)
        assert_close({"out": out}, exact(scale=scale))
        above, below = (exact(scale=scale + step)["out"].value.sum() for step in (1e-6, -1e-6))
        np.testing.assert_allclose(dscale, (above - below) / 2e-6, rtol=1e-4)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_scales_and_windows(jax, kind):
    from cuflash.jax import dot_product_attention
    from tests.support.meshes import mesh_of, place

    random, heads = np.random.default_rng(0), jax.P("data", None, "model")
    shapes = {"q": (2, 6, 4, 8), "k": (2, 6, 2, 8), "scale": (2, 1, 1)}
    arrays = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    @jax.jit
    @jax.grad
    def step(x, side):
        q, k = x["q"], x["k"]
        return (dot_product_attention(q, k, k, scale=x["scale"], local_window_size=side) ** 2).sum()

    mesh = mesh_of(jax.sharding.AxisType[kind], data=2, model=2)
    alone = step(jax.device_put(arrays, mesh.devices.flat[0]), 2)
    with jax.set_mesh(mesh):
        split = step(place(arrays, mesh, {"q": heads, "k": heads, "scale": jax.P("model")}), 2)
    for name in arrays:
        np.testing.assert_allclose(split[name], alone[name], rtol=1e-4, atol=1e-5, equal_nan=False)


def test_known_scalars_stay_options_and_other_tracers_are_refused(jax):
    from cuflash.jax import attention, dot_product_attention, ring_attention
    from tests.support.jax_calls import calls_of

    q, half, two = np.ones((4, 1, 8), np.float32), jax.numpy.float32(0.5), jax.numpy.int32(2)
    for attend in (
        functools.partial(attention, scale=half, window=(two, 2)),
        functools.partial(dot_product_attention, scale=half, local_window_size=two),
    ):
        (call,) = calls_of(attend, q, q, q)
        assert (call["options"]["scale"], call["options"]["window"]) == (0.5, [2, 2])
    ring = functools.partial(ring_attention, axis_name="tokens")
    for attend, name, value in (
        (attention, "scale", np.ones(2)),
        (attention, "window", (1.5, 2)),
        (ring, "scale", 0.5),
        (ring, "window", (1, 2)),
    ):
        with pytest.raises(TypeError, match=f"{name} is "):
            jax.eval_shape(functools.partial(attend, q, q, q), **{name: value})


@on_arrays
@pytest.mark.parametrize("cap", [1.5, 2.0**64])
def test_a_soft_cap(backend, cap):
    arrays = Case(queries=40, keys=90).arrays()
    results = run_with(backend, arrays, {"softcap": np.float32([cap])}, softcap=1.0)
    assert_close(results, expect(**arrays, softcap=cap))


def test_jax_may_trace_and_map_a_soft_cap_but_not_differentiate_it():
    jax = pytest.importorskip("jax")
    from cuflash.jax import attention, attention_weights

    arrays = Case("float32", queries=9, keys=12, given=("dout",)).arrays()
    q, k, v, dout = (arrays[name].copy() for name in ("q", "k", "v", "dout"))

    def both_passes(cap):
        out, backward = jax.vjp(lambda q: attention(q, k, v, softcap=cap), q)
        return {"out": out, "dq": backward(dout)[0]}, attention_weights(q, k, softcap=cap)

    results, weights = jax.jit(jax.vmap(both_passes))(np.float32([0.5, np.inf, 0, -1]))
    for n, cap in enumerate([0.5, None]):
        assert_close({name: x[n] for name, x in results.items()}, expect(**arrays, softcap=cap))
        exact = cuflash.reference.attention_weights(q, k, softcap=cap)
        np.testing.assert_allclose(weights[n], exact, 1e-4)
    assert np.isnan(results["out"][2:]).all()
    with pytest.raises(NotImplementedError, match="softcap has no gradient"):
        jax.grad(lambda cap: attention(q, k, v, softcap=cap).sum())(1.0)
    with pytest.raises(ValueError, match=r"softcap is -1\.0"):
        attention(q, k, v, softcap=jax.numpy.float32(-1))
