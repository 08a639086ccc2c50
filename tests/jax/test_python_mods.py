"""A mod that uses JAX's functions and closes over its arrays, against the same with NumPy's."""
# ruff: noqa: E402

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import cuflash
from cuflash import MaskMod, ScoreMod
from cuflash._mods import split_mod
from cuflash._mods.jaxpr import _PRIMITIVES
from cuflash._mods.twins import bind_twin
from cuflash.jax import attention
from cuflash.testing._tolerance import assert_close, expect
from tests.support.meshes import mesh_of

RANDOM = np.random.default_rng(0)
Q, K, V, DOUT = RANDOM.standard_normal((4, 2, 24, 4, 16), np.float32)
HEAT, TABLE = (RANDOM.standard_normal(shape, np.float32) / 2 for shape in ((4,), (4, 9)))
ONE_INPUT = "sqrt exp exp2 expm1 log log1p tanh sin cos tan sinh cosh floor ceil sign square abs"


def names():
    arrays = {"heat": HEAT, "t": TABLE, "ids": np.int32([3, -1, 0, 2]), "c": np.float32(0.7)}
    arrays |= {"bits": np.uint32([2**32 - 3, 5, 2**31]), "live": np.array([True, False, True])}
    return {name: jnp.asarray(x) for name, x in arrays.items()} | {"jax": jax, "jnp": jnp}


@pytest.mark.parametrize(
    "body",
    [
        " + ".join(f"jnp.{name}(1 + s / 9)" for name in ONE_INPUT.split()),
        " + ".join(f"jax.nn.{x}(s)" for x in ("relu", "sigmoid", "softplus", "log_sigmoid")),
        " + ".join(f"jax.nn.{x}(s)" for x in ("gelu", "silu", "elu", "leaky_relu", "hard_tanh")),
        "jax.nn.relu6(3 * s) + jax.nn.hard_sigmoid(2 * s) + jax.nn.hard_silu(s)",
        "jnp.arctan(s) + jax.lax.rsqrt(1.0 + j) + 2.0**s + s**3 + (s + 9) ** -2 + jnp.round(s * 2)",
        "jnp.where((i >= j) & ~(j == 3) | (i > 2) ^ (j <= 1), s, -jnp.inf) + jnp.isfinite(s)",
        "jnp.minimum(i, 2) // 3 + i % -4 + (i << 2) + (i >> 1) + s // 0.7 + s % 0.7 + i / 4",
        "s * c + c * heat[h] + jnp.exp(heat)[h] + t[h, jnp.clip(j - i, -4, 4) + 4]",
        "t[h][j] + t[h, 3 * i] + t[0, j] + t[h][-1] + t[:, j][h] + t[ids[h], ids[j]] + t.T[j, h]",
        "t[h, j.astype(jnp.uint8)] + jnp.arange(5)[i] + jnp.sqrt(2.0) + t.shape[1] + heat.sum()",
        "(bits[j] * jnp.uint32(2654435761) >> 29) + live[i] * s + ids[j].astype(jnp.uint8)",
        "jax.lax.clamp(-1.0, s, 1.0) + jax.lax.dynamic_slice(heat, (i,), (1,))[0] + jnp.array(c)",
        "bits[j] % (i + 13) + (bits[j] // (j + 1) < 0) + (bits[j] % (j + 9) >> 1)",
        "s + (bits[j] % jnp.where(i < j, 1000, 77) * jnp.uint32(2654435761) >> 29)",
        "s * heat.astype(jnp.bfloat16)[h] + jnp.ones(4, jnp.float16)[h] * 0.5 * j",
        "jnp.float32(i) * s + jnp.asarray(j) + (jnp.uint32(i) * jnp.uint32(2654435761) >> 28)",
    ],
    ids=lambda body: body[:30],
)
def test_the_formula_gives_what_jax_does(body):
    function = eval(f"lambda s, b, h, i, j: {body}", names())
    h, i, j = (x.ravel() for x in np.mgrid[:4, -12:12, :11])
    score = np.random.default_rng(1).uniform(-3, 3, h.size).astype(np.float32)
    spec, arrays = split_mod(ScoreMod(function))
    twin = bind_twin(spec, jax.device_get(arrays))
    found = twin(score=score, example=0, head=h, q_pos=i, kv_pos=j)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.vmap(function)(score, 0 * h, h, i, j)
    np.testing.assert_allclose(found, expected, 1e-5, 2e-5)


def test_every_primitive_is_one_of_jaxs():
    assert all(hasattr(jax.lax, f"{name}_p") for name in _PRIMITIVES.keys() - {"copy"})


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s if jnp.abs(i) > j else 0", r"if, and, or.*np\.where"),
        ("float(jnp.abs(s))", "functions of math"),
        ("np.exp(jnp.abs(s))", "mixes JAX with NumPy"),
        ("jax.lax.erf(s)", "erf cannot be traced"),
        ("jax.lax.div(i, 2)", "div cannot be traced"),
        ("jax.lax.stop_gradient(s)", "stop_gradient cannot be traced"),
        ("straight_through(s)", "straight_through has a derivative rule of its own"),
        ("s * straight_through(heat[h])", "straight_through has a derivative rule"),
        ("jnp.tanh(s).astype(jnp.bfloat16)", "converts to bfloat16"),
        ("(s * heat)[h]", "gives an array here"),
        ("t[h, 2:4][j]", "slice"),
        ("s * heat", "must return one number"),
    ],
)
def test_what_cannot_be_traced_is_named(body, message):
    function = eval(f"lambda s, b, h, i, j: {body}", globals() | names())
    with pytest.raises(TypeError, match=f"ScoreMod cannot trace .*{message}"):
        attention(Q, K, V, score_mod=function)


def both_passes(heat, gain, table):
    def score(s, b, h, i, j, table, n):
        return gain * s * jnp.exp(heat[h]) + table[h, jnp.clip(j - i, -n, n) + n]

    def attend(q, k, v):
        mask = MaskMod(lambda b, h, i, j: jnp.abs(i - j) // 3 != 2)
        return attention(q, k, v, score_mod=ScoreMod(score, table=table, n=4), mask_mod=mask)

    out, backward = jax.vjp(attend, Q, K, V)
    return dict(zip(("out", "dq", "dk", "dv"), (out, *backward(DOUT)), strict=True))


def expected(gain):
    def score(s, b, h, i, j):
        return gain * s * np.exp(np.float64(HEAT[h])) + TABLE[h, np.clip(j - i, -4, 4) + 4]

    return expect(Q, K, V, DOUT, score_mod=score, mask_mod=lambda b, h, i, j: abs(i - j) // 3 != 2)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_closed_over_values_may_be_traced(transform):
    for gain in (0.5, 1.25):
        assert_close(transform(both_passes)(jnp.asarray(HEAT), gain, TABLE), expected(gain))


def test_a_traced_scalar_by_keyword_is_told_to_take_an_axis():
    with pytest.raises(TypeError, match=r"gain is of type .*pass x\[None\]"):
        jax.jit(lambda x: ScoreMod(lambda s, b, h, i, j, gain: s * gain, gain=x))(2.0)


def test_they_may_be_mapped():
    gains = np.float32([0.5, 1.25])
    results = jax.vmap(both_passes, (None, 0, None))(jnp.asarray(HEAT), gains, TABLE)
    for n, gain in enumerate(gains):
        assert_close({name: x[n] for name, x in results.items()}, expected(gain))


def test_they_may_vary_over_a_shard_map():
    def attend(q, heat):
        return attention(q, q, q, score_mod=lambda s, b, h, i, j: s * jnp.exp(heat[h]))

    heads = P(None, None, "x")
    split = jax.shard_map(attend, mesh=mesh_of(x=2), in_specs=(heads, P("x")), out_specs=heads)
    exact = cuflash.reference.attention(Q * np.exp(HEAT)[:, None], Q, Q)
    np.testing.assert_allclose(jax.jit(split)(Q, HEAT), exact, 0, 1e-5)


def test_the_reference_takes_no_differences_in_float32():
    def dq(tanh):
        _, backward = cuflash.reference.attention_vjp(Q, K, V, score_mod=lambda s, *_: tanh(s))
        return backward(DOUT).dq

    with pytest.raises(TypeError, match="returned float32"):
        dq(jnp.tanh)
    with jax.enable_x64():
        np.testing.assert_allclose(dq(jnp.tanh), dq(np.tanh), 0, 1e-8)


def test_an_index_costs_what_it_does_in_numpy():
    table = jnp.asarray(TABLE)
    with_jax = ScoreMod(lambda s, b, h, i, j: s + table[h, j - i])
    plain = ScoreMod(lambda s, b, h, i, j, t: s + t[h, j - i], t=table)
    assert repr(with_jax).replace("_closed0", "t") == repr(plain)
