"""`cuflash.jax.attention_weights` under JAX's transformations."""
# ruff: noqa: E402

import functools

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cuflash
from cuflash.jax import attention, attention_weights
from cuflash.testing._tolerance import assert_close
from cuflash.testing._weights import expect_weights
from tests.support.jax_calls import H100, calls_of, lower_for, specifications
from tests.support.meshes import mesh_of, place, run

_normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
Q, K, COTANGENT = _normal((2, 6, 4, 8)), _normal((2, 9, 2, 8)), _normal((2, 4, 6, 9))
VARIED = {"q": Q, "k": K, "bias": _normal((4, 1, 9)), "sinks": _normal(4), "scale": np.float32(0.3)}


def assert_alike(ours, theirs):
    """Two float32 computations of numbers near 1."""
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), ours, theirs)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(ours))


def test_vmap_gives_each_call_its_own_result_in_one_custom_call():
    options = {"dropout": 0.5, "seed": 7, "scale": 0.5, "window": (2, 1)}

    @functools.partial(jax.vmap, in_axes=(0, None, 0))
    def mapped(q, k, left):
        return attention_weights(q, k, **options | {"window": (left, 1), "scale": left / 4})

    arguments = Q, K[0], np.int32([2, 2])
    for q, weights in zip(Q, jax.jit(mapped)(*arguments), strict=True):
        assert_close({"weights": weights}, expect_weights({"q": q, "k": K[0]}, **options))
    assert [call["operation"] for call in calls_of(mapped, *arguments)] == ["attention_weights"]


def test_it_is_planned_for_a_gpu(monkeypatch):
    monkeypatch.setattr("cuflash.jax._primitive.find_device", lambda: H100)
    (call,) = specifications(lower_for(("cuda",), attention_weights, Q, K))
    assert (call["results"], call["scratch_bytes"]) == ({"weights": (2, 4, 6, 9)}, 0)


def test_gradients_are_those_of_attention_to_an_identity():
    """There is NaN in the padding, a padded query, and a row that sees no key."""
    options = {"causal": True, "q_offset": -1, "dropout": 0.25, "seed": 1}
    options |= {"q_lengths": [6, 5], "kv_lengths": [9, 3], "alibi_slopes": abs(VARIED["sinks"])}
    varied = VARIED | {"q": Q.copy(), "k": K.copy()}
    varied["q"][1, 5:] = varied["k"][1, 3:] = np.nan
    identity = np.broadcast_to(np.eye(9, dtype=np.float32)[:, None], (2, 9, 2, 9))

    def by_attention(**given):
        return attention(v=identity, **given).swapaxes(1, 2)

    def passes(weigh):
        loss = jax.value_and_grad(lambda own: (weigh(**own, **options) * COTANGENT).sum())
        return jax.jit(loss)(varied)

    assert_alike(passes(attention_weights), passes(by_attention))


def test_forward_mode_and_second_derivatives():
    def dense(q, k, bias, sinks, scale):
        logits = scale * jnp.einsum("bthd,bshd->bhts", q, k.repeat(2, 2), precision="highest")
        sinks = jnp.broadcast_to(sinks[:, None, None], (2, 4, 6, 1))
        return jax.nn.softmax(jnp.concatenate([logits + bias, sinks], -1))[..., :-1]

    def passes(weigh):
        gradient = jax.value_and_grad(lambda own: (weigh(**own) * COTANGENT).sum())
        return jax.jit(lambda own: jax.jvp(gradient, (own,), (own,)))(VARIED)

    assert_alike(passes(attention_weights), passes(dense))


def test_a_second_derivative_in_a_scan_that_recomputes():
    """There JAX strips a `custom_jvp` of its rule."""

    def loss(around, x):
        def layer(x, _):
            return (attention_weights(Q * x, K) ** 2).mean() + x, None

        return jax.lax.scan(around(layer), x, length=2)[0]

    found, usual = (
        jax.grad(jax.grad(functools.partial(loss, around)))(jnp.float32(1))
        for around in (jax.checkpoint, lambda f: f)
    )
    assert abs(usual) > 1e-4
    np.testing.assert_allclose(found, usual, rtol=1e-4)


_NOT_BUILT = {
    "q beside softcap": lambda x: attention_weights(Q * x, K, softcap=2.0),
    "bias beside score_mod": lambda x: attention_weights(Q, K, bias=x, score_mod=_squared),
    "k beside page_table": lambda x: attention_weights(
        Q, K * x, page_table=[[1], [0]], kv_lengths=[9, 4]
    ),
    "alibi_slopes": lambda x: attention_weights(Q, K, alibi_slopes=x * jnp.ones(4)),
    "score_mod.gain": lambda x: attention_weights(
        Q, K, score_mod=cuflash.ScoreMod(_gained, gain=x * jnp.ones(4))
    ),
}


def _squared(score, b, h, i, j):
    return score * score


def _gained(score, b, h, i, j, gain):
    return score * gain[h]


@pytest.mark.parametrize("what", _NOT_BUILT)
def test_a_derivative_that_is_not_built_is_refused_where_it_is_used(what):
    weigh, x = _NOT_BUILT[what], jnp.float32(1)
    for derivative in (jax.grad(lambda x: weigh(x).sum()), jax.jacfwd(weigh)):
        with pytest.raises(NotImplementedError, match=f"with respect to {what};"):
            jax.jit(derivative)(x)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_model_trains_beside_weights_that_have_no_derivative(around):
    @jax.checkpoint
    def layer(x, _):
        return 2 * x, attention_weights(Q * x, K, softcap=2.0)

    model = jax.grad(lambda x: jax.lax.scan(layer, x, length=2), has_aux=True)
    gradient, weights = around(model)(jnp.float32(1))
    assert gradient == 4
    assert_close({"weights": weights[1]}, expect_weights({"q": 2 * Q, "k": K}, softcap=2.0))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("parts", [2, 4])
def test_batch_and_heads_may_be_sharded(kind, parts):
    weigh = functools.partial(attention_weights, dropout=0.5, seed=3)
    mesh, spec = mesh_of(kind, data=2, model=parts), P("data", None, "model")
    given = place({"q": Q, "k": K}, mesh, {"q": spec, "k": spec if parts == 2 else P("data")})
    gradient = jax.jit(jax.grad(lambda own: (weigh(**own) ** 2).sum()))
    with jax.set_mesh(mesh):
        weights, collectives = run(lambda own: weigh(**own), given)
        gradients = gradient(given)
    assert collectives == set()
    assert_close({"weights": weights}, expect_weights({"q": Q, "k": K}, **weigh.keywords))
    assert_alike(gradients, gradient({"q": Q, "k": K}))


def test_bad_input_is_refused_by_name():
    with pytest.raises(TypeError, match="return_lse is given"):
        attention_weights(Q, K, return_lse=True)
    with pytest.raises(TypeError, match="k is of type list"):
        attention_weights(Q, [1])
