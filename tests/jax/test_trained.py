"""Gradients of what a score mod reads, and of ALiBi's slopes, against JAX's own of dense scores."""
# ruff: noqa: E402

import functools

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cuflash import ScoreMod
from cuflash.jax import attention, attention_weights, ring_attention
from cuflash.jax._call import OPERATIONS
from tests.support import emulator
from tests.support.meshes import mesh_of, place, run

RANDOM = np.random.default_rng(0)
Q, K, V, DOUT = RANDOM.standard_normal((4, 2, 24, 4, 16), np.float32)
DATA = {"q": Q, "k": K, "v": V, "dout": DOUT}
SHAPES = {"gain": (), "heat": (4,), "table": (4, 9), "gate": (2, 4, 24), "slopes": (4,)}
WEIGHTS = {x: jnp.asarray(RANDOM.standard_normal(SHAPES[x]) / 4, np.float32) for x in SHAPES}


def score(w, s, b, h, i, j):
    near = w["table"][h, jnp.clip(j - i, -4, 4) + 4]
    return s * jnp.exp(w["heat"])[h] + w["gain"] * near + w["gate"][b, h, i] - w["gate"][b, h, j]


def fused(w, data=DATA):
    mod = functools.partial(score, w)
    out = attention(*map(data.get, "qkv"), causal=True, alibi_slopes=w["slopes"], score_mod=mod)
    return (out * data["dout"]).sum()


def dense(w, data=DATA):
    b, h, i, j = jnp.ogrid[:2, :4, :24, :24]
    s = jnp.einsum("bthd,bshd->bhts", data["q"], data["k"], precision="highest") / 4
    s = score(w, s - w["slopes"][h] * abs(i - j), b, h, i, j)
    p = jax.nn.softmax(jnp.where(j <= i, s, -jnp.inf))
    return (jnp.einsum("bhts,bshd->bthd", p, data["v"], precision="highest") * data["dout"]).sum()


def assert_alike(found, exact):
    for name, array in found.items():
        assert array.dtype == exact[name].dtype, name
        np.testing.assert_allclose(
            array, exact[name], 0, 1e-4 * abs(exact[name]).max(), err_msg=name
        )


@functools.cache
def exact():
    return jax.jit(jax.grad(dense))(WEIGHTS)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "remat"]
)
def test_closed_over_values_have_gradients(wrap):
    assert_alike(jax.grad(wrap(fused))(WEIGHTS), exact())


def biased(w, q):
    out = attention(q, K, V, bias=w["gate"][:, :, None], sinks=w["heat"], alibi_slopes=w["slopes"])
    return (out * DOUT).sum()


def in_a_ring(w, q):
    def share(w, *qkv):
        return ring_attention(*qkv, axis_name="ring", score_mod=functools.partial(score, w))

    specs = P(), *[P(None, "ring")] * 3
    whole = jax.shard_map(share, mesh=mesh_of(ring=2), in_specs=specs, out_specs=specs[1])
    return (whole(w, q, K, V) * DOUT).sum()


@pytest.mark.parametrize("loss", [biased, in_a_ring])
def test_a_gradient_does_not_depend_on_which_was_taken_last(loss):
    """JAX reuses the first one's trace of the forward rule, with the second's residual tree."""
    loss = jax.jit(loss)
    first = jax.grad(loss)(WEIGHTS, Q)
    jax.grad(loss, 1)(WEIGHTS, Q)
    assert first["heat"].all()
    assert_alike(jax.grad(jax.checkpoint(loss))(WEIGHTS, Q), first)


@pytest.mark.parametrize("mapped", ["weights", "data"])
def test_under_vmap_each_call_has_its_own_or_they_share_one(mapped):
    def twice(tree):
        return jax.tree.map(lambda x: jnp.stack([x, -x / 2]), tree)

    axes, given = (
        ((0, None), (twice(WEIGHTS), DATA))
        if mapped == "weights"
        else ((None, 0), (WEIGHTS, twice(DATA)))
    )

    def both_ways(loss):
        inside = jax.vmap(jax.grad(loss), axes)(*given)
        return inside, jax.grad(lambda *x: jax.vmap(loss, axes)(*x).sum())(*given)

    for found, right in zip(
        *(jax.jit(both_ways, static_argnums=0)(f) for f in (fused, dense)), strict=True
    ):
        assert_alike(found, right)


@pytest.mark.emulated
def test_under_nested_vmap_the_kernels_keep_each_calls_sums_apart(monkeypatch):
    def in_the_emulator(operation, problem, arrays):
        emulator.run(operation.plan(problem, emulator.views(arrays), emulator.CONSUMER, ()), arrays)

    for name, operation in OPERATIONS.items():
        on_cpu = functools.partial(in_the_emulator, operation)
        monkeypatch.setitem(OPERATIONS, name, operation._replace(on_cpu=on_cpu))
    given = jax.tree.map(lambda x: np.stack([x, -x / 2]), (WEIGHTS, DATA))

    def gradients(loss):
        mapped = jax.vmap(jax.vmap(jax.grad(loss), (None, 0)), (0, None))
        return jax.device_get(jax.jit(mapped)(*given))

    assert_alike(gradients(fused), gradients(dense))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_devices_that_split_examples_and_heads_sum_their_shares(kind):
    mesh = mesh_of(kind, data=2, model=2)
    given = place(DATA | WEIGHTS, mesh, dict.fromkeys(DATA, P("data", None, "model")))
    with jax.set_mesh(mesh):
        found, _ = run(lambda x: jax.grad(fused)({name: x[name] for name in WEIGHTS}, x), given)
    assert_alike(found, exact())


@pytest.mark.parametrize("devices", [2, 3])
def test_a_ring_trains_them(devices):
    def share(w, data):
        def mod(s, b, h, i, j):
            return score(w, s - w["slopes"][h] * abs(i - j), b, h, i, j)

        out = ring_attention(*map(data.get, "qkv"), axis_name="ring", causal=True, score_mod=mod)
        return jax.lax.psum((out * data["dout"]).sum(), "ring")

    loss = jax.shard_map(
        share, mesh=mesh_of(ring=devices), in_specs=(P(), P(None, "ring")), out_specs=P()
    )
    assert_alike(jax.jit(jax.grad(loss))(WEIGHTS, DATA), exact())


def test_a_mask_is_flat_in_its_arrays():
    def loss(reach):
        near = {"mask_mod": lambda b, h, i, j: jnp.abs(i - j) < reach[h]}
        return attention(Q, K, V, **near).sum() + attention_weights(Q, K, **near).std()

    assert not jax.grad(loss)(jnp.float32([1.5, 2.5, 3.5, 4.5])).any()


def test_only_what_is_differentiated_needs_a_known_derivative():
    def loss(a, b):
        def twin(score, head, a, b):
            return score * a[head] * np.cbrt(b[head])

        mod = ScoreMod("score * a[head] * cbrtf(b[head])", numpy=twin, a=a, b=b)
        return (attention(Q, K, V, score_mod=mod) * DOUT).sum()

    ones = jnp.ones(4)
    assert jax.grad(loss)(ones, ones).all()
    with pytest.raises(ValueError, match=r"b has no gradient.*cbrtf"):
        jax.grad(loss, 1)(ones, ones)


@jax.custom_vjp
def rounded(x):
    return jnp.round(x)


rounded.defvjp(lambda x: (rounded(x), None), lambda _, gradient: (gradient,))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_function_of_a_whole_array_keeps_its_own_derivative(wrap):
    """At 0, the bodies of these have other slopes than their rules."""

    def bias(w):
        gates = jax.nn.log_sigmoid(w).cumsum(-1) + jax.nn.softplus(w) + jax.nn.relu(w)
        slope = jax.nn.relu6(w[0, 0]) + jax.nn.relu(w[0, 1]) + jax.nn.softplus(w[0, 2])
        return gates + rounded(w) + slope * jnp.arange(24)

    def inside(w):
        return (attention(Q, K, V, score_mod=lambda s, b, h, i, j: s + bias(w)[h, j]) * DOUT).sum()

    def outside(w):
        return (attention(Q, K, V, bias=bias(w)[:, None]) * DOUT).sum()

    assert_alike(*({"w": wrap(jax.grad(f))(jnp.zeros((4, 24)))} for f in (inside, outside)))
