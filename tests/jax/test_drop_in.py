"""`dot_product_attention` against JAX's own, and `flax_attention` inside Flax's modules."""
# ruff: noqa: E402

import functools
import inspect
from unittest import mock

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp

from cuflash.jax import dot_product_attention, flax_attention
from cuflash.testing._tolerance import assert_close, expect
from tests.support.jax_calls import calls_of

_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape, np.float32)


def assert_alike(ours, theirs):
    """Two float32 computations of numbers near 1, from sums of at most a few thousand terms."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-4, equal_nan=False, strict=True)


@pytest.fixture(autouse=True)
def _same_data_in_any_order():
    _random.bit_generator.state = np.random.PCG64(1).state


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):  # on a GPU, XLA's default is TF32
        yield


def test_the_signature_is_jaxs():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(dot_product_attention) == parameters(jax.nn.dot_product_attention)


_MASK = (normal(2, 4, 12, 20) > 0) | np.eye(12, 20, dtype=bool)
_ARGUMENTS = {
    "nothing": {},
    "bias": {"bias": normal(4, 1, 20)},
    "mask": {"mask": _MASK[:, :1]},
    "scale": {"scale": jnp.asarray(-0.3)},
    "causal": {"is_causal": True},
    "query-lengths": {"query_seq_lengths": np.array([12, 5], np.int32)},
    "key-lengths": {"key_value_seq_lengths": np.array([3, 25], np.int32), "is_causal": True},
    "window": {"local_window_size": 2},
    "negative-window": {"local_window_size": (-1, 6)},
    "jnp-window": {"local_window_size": (jnp.int32(3), np.inf)},
    "array-scale": {"scale": normal(2, 1, 1)},
    "all": {
        "bias": normal(2, 4, 12, 20),
        "mask": _MASK,
        "is_causal": True,
        "query_seq_lengths": np.array([9, 12], np.int32),
        "key_value_seq_lengths": np.array([10, 20], np.int32),
        "local_window_size": (4, 1),
        "implementation": "xla",
    },
}


@pytest.mark.parametrize("name", _ARGUMENTS)
def test_results_and_gradients_are_jaxs(name):
    options = dict(_ARGUMENTS[name])
    inputs = (
        normal(2, 12, 4, 8),
        normal(2, 20, 2, 8),
        normal(2, 20, 2, 8),
        options.pop("bias", None),
    )
    real = np.arange(12) < np.reshape(options.get("query_seq_lengths", 12), (-1, 1))
    cotangents = normal(2, 12, 4, 8), normal(2, 12, 4)

    def passes(attend, *inputs):
        (out, lse), backward = jax.vjp(
            lambda *x: attend(*x, **options, return_residual=True), *inputs
        )
        return out, jnp.where(real[..., None], lse, 0), backward(cotangents)

    run = jax.jit(passes, static_argnums=0)
    assert_alike(run(dot_product_attention, *inputs), run(jax.nn.dot_product_attention, *inputs))


def test_no_batch_axis_and_a_traced_scale():
    q, k, v, bias = normal(12, 4, 8), normal(1, 20, 1, 8), normal(20, 1, 8), normal(1, 4, 12, 20)

    def passes(attend):
        return jax.jit(jax.value_and_grad(lambda s: (attend(q, k, v, bias, scale=s) * q).sum()))(
            0.4
        )

    assert_alike(passes(dot_product_attention), passes(jax.nn.dot_product_attention))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "shape"),
    [(4, ()), (4, (4, 1, 1)), (2, (2, 1, 1)), (2, (3, 1, 4, 1)), (2, (4,)), (2, (3, 2, 1, 4))],
)
def test_a_traced_scale_broadcasts_as_jaxs_does(heads, shape):
    """T == S == H, so no shape tells the axes apart. One element of the scale is 0."""
    scale = np.array(normal(*shape))
    scale.flat[0] = 0
    inputs = normal(3, 4, 4, 8), *normal(2, 3, 4, heads, 8), normal(4, 4, 4), scale

    def passes(attend):
        def loss(inputs):
            return (attend(*inputs[:4], scale=inputs[4]) ** 2).sum()

        return jax.jit(jax.value_and_grad(loss))(inputs)

    assert_alike(passes(dot_product_attention), passes(jax.nn.dot_product_attention))


def test_a_scale_for_each_pair_has_no_gradient_of_its_own():
    q, k, scale = normal(12, 4, 8), normal(20, 2, 8), normal(2, 12, 20) * _MASK[0, 0]
    scale *= 8**-0.5  # so that logits, and so gradients, are near 1

    def passes(attend, argnums=(0, 1)):
        loss = jax.value_and_grad(lambda q, k, s: (attend(q, k, k, scale=s) ** 2).sum(), argnums)
        return jax.jit(loss)(q, k, scale)

    assert_alike(passes(dot_product_attention), passes(jax.nn.dot_product_attention))
    with pytest.raises(NotImplementedError, match="scale varies along both"):
        passes(dot_product_attention, 2)
    with pytest.raises(ValueError, match=r"scale has shape \(4, 1\).*\(1, 2, 12, 20\)"):
        dot_product_attention(q, k, k, scale=normal(4, 1))


def test_a_scale_may_be_any_python_number():
    q = normal(12, 4, 8)
    for scale in (True, 2):
        ours = dot_product_attention(q, q, q, scale=scale)
        assert_alike(ours, jax.nn.dot_product_attention(q, q, q, scale=scale))


def test_a_traced_scale_rounds_nothing_more():
    q, k, v = (4 * normal(3, 64, 2, 64)).astype(jnp.bfloat16)
    out = jax.jit(lambda scale: dot_product_attention(q, k, v, scale=scale))(0.1)
    assert_close({"out": out}, expect(q, k, v, scale=0.1))


@pytest.mark.parametrize("dtype", ["int32", "int8", "float32"])
def test_traced_windows(dtype):
    q, k, sides = normal(12, 4, 8), normal(20, 2, 8), np.array([[2, 1], [-1, 5], [3.5, 0]], dtype)

    def mapped(attend, sides):
        return jax.jit(jax.vmap(lambda side: attend(q, k, k, local_window_size=side)))(sides)

    theirs = mapped(jax.nn.dot_product_attention, sides)
    assert_alike(mapped(dot_product_attention, sides), theirs)
    both = mapped(jax.nn.dot_product_attention, np.int32([[3, 3]]))
    assert_alike(mapped(dot_product_attention, np.array([3], dtype)), both)


def test_no_infinity_comes_unasked():
    q = normal(2, 6, 1, 8)
    attend = functools.partial(dot_product_attention, query_seq_lengths=np.int32([6, 2]))
    with jax.debug_infs(True):
        assert not attend(q, q, q)[1, 2:].any()
    (call,) = calls_of(attend, q, q, q)
    assert list(call["results"]) == ["out"]


def test_a_row_that_sees_no_key_gives_zero_and_the_residual_has_the_inputs_dtype():
    q, k, v = normal(3, 2, 1, 8).astype(jnp.bfloat16)
    mask = np.array([[True, True], [False, False]])
    out, lse = dot_product_attention(q, k, v, mask=mask, return_residual=True)
    assert_close({"out": out}, expect(q, k, v, mask=mask))
    assert (lse.dtype, lse.shape, lse[1, 0], out[1].any()) == (q.dtype, (2, 1), -np.inf, False)
    with pytest.raises(ValueError, match="implementation is 'triton'"):
        dot_product_attention(q, k, v, implementation="triton")


@pytest.fixture
def linen():
    return pytest.importorskip("flax.linen")


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx")


def nnx_module(nnx, **options):
    return nnx.MultiHeadAttention(4, 16, num_kv_heads=2, rngs=nnx.Rngs(0), **options)


def test_linen_with_a_mask_and_two_batch_axes(linen):
    x = normal(2, 3, 10, 16)
    mask = linen.make_causal_mask(x[:1, :, :, 0])
    theirs = linen.MultiHeadDotProductAttention(4)
    weights = jax.jit(theirs.init)(jax.random.key(0), x)

    def passes(module):
        return jax.jit(jax.value_and_grad(lambda w: (module.apply(w, x, mask=mask) * x).sum()))(
            weights
        )

    assert_alike(passes(theirs.clone(attention_fn=flax_attention)), passes(theirs))


@pytest.mark.slow
def test_nnx_with_grouped_heads_a_mask_and_more_keys_than_queries(nnx):
    x, memory = normal(2, 12, 16), normal(2, 20, 16)

    @nnx.jit
    @nnx.value_and_grad
    def passes(module):
        return (module(x, memory, mask=_MASK.astype(float), is_causal=True, decode=False) * x).sum()

    assert_alike(passes(nnx_module(nnx, attention_fn=flax_attention)), passes(nnx_module(nnx)))


def test_linen_decodes_from_a_cache(linen):
    x = normal(2, 5, 16)
    ours = linen.MultiHeadDotProductAttention(4, decode=True, attention_fn=flax_attention)
    state = jax.jit(ours.init)(jax.random.key(0), x)
    step, outs = jax.jit(functools.partial(ours.apply, mutable="cache")), []
    for token in np.split(x, 5, axis=1):
        out, cache = step(state, token)
        state, outs = state | cache, [*outs, out]
    theirs = jax.jit(linen.MultiHeadDotProductAttention(4).apply)
    assert_alike(np.hstack(outs), theirs(state, x, mask=np.tri(5)))


@pytest.mark.parametrize("is_causal", [False, True])
def test_nnx_decodes_from_a_cache(nnx, is_causal):
    x, ours = normal(2, 5, 16), nnx_module(nnx, attention_fn=flax_attention, decode=True)
    ours.init_cache(x.shape)
    step = nnx.jit(lambda module, token: module(token, is_causal=is_causal))
    outs = [step(ours, token) for token in np.split(x, 5, axis=1)]
    assert_alike(np.hstack(outs), nnx_module(nnx)(x, is_causal=True, decode=False))


def test_dropout_in_both_kinds_of_module(linen, nnx):
    x, options = normal(2, 10, 16), {"dropout_rate": 0.5, "attention_fn": flax_attention}
    first, second = linen.MultiHeadDotProductAttention(4, **options), nnx_module(nnx, **options)
    weights = jax.jit(functools.partial(first.init, deterministic=True))(jax.random.key(0), x)
    for call in (
        lambda key, off: first.apply(weights, x, deterministic=off, rngs={"dropout": key}),
        lambda key, off: second(x, deterministic=off, decode=False, rngs=nnx.Rngs(dropout=key)),
    ):
        run = jax.jit(call, static_argnums=1)
        for off, distinct in ((True, 1), (False, 2)):
            outs = [run(jax.random.key(seed), off).tobytes() for seed in (0, 0, 1)]
            assert (len(set(outs)), outs[0]) == (distinct, outs[1])


@pytest.mark.slow
@pytest.mark.parametrize("broadcast", [True, False])
def test_broadcast_dropout_is_one_pattern_for_all_examples_and_heads(broadcast):
    q, k, v, bias = normal(2, 12, 4, 8), normal(2, 20, 2, 8), normal(2, 20, 2, 8), normal(4, 1, 20)
    mask, identity = (
        _MASK[:, :1],
        np.broadcast_to(np.eye(20, dtype=np.float32)[:, None], (2, 20, 2, 20)),
    )
    ours = functools.partial(
        flax_attention, broadcast_dropout=broadcast, dropout_rate=0.5, dropout_rng=jax.random.key(0)
    )
    kept = np.asarray(ours(q, k, identity) > 0).swapaxes(1, 2)
    assert len({pattern.tobytes() for pattern in kept.reshape(8, -1)}) == (1 if broadcast else 8)

    def dense(q, k, v, bias, mask):
        logits = jnp.einsum("bthd,bshd->bhts", q, k.repeat(2, 2)) / 8**0.5 + bias
        weights = 2 * kept * jax.nn.softmax(logits, where=mask)
        return jnp.einsum("bhts,bshd->bthd", weights, v.repeat(2, 2))

    def passes(attend):
        loss = jax.value_and_grad(lambda inputs: (attend(*inputs, mask) * q).sum())
        return jax.jit(loss)((q, k, v, bias))

    assert_alike(passes(ours), passes(dense))


def test_flaxs_dtype_and_precision():
    q = normal(1, 4, 1, 8)

    def call(**options):
        (found,) = calls_of(
            functools.partial(flax_attention, **options), q, q, q.astype(np.float16)
        )
        return found["options"]["precision"]

    assert (call(), call(precision=jax.lax.Precision.DEFAULT)) == ("default", "fast")
    assert flax_attention(q, q, q, dtype=jnp.bfloat16).dtype == jnp.bfloat16


def test_every_keyword_of_flaxs_is_taken(linen, nnx):
    for theirs in (linen.dot_product_attention, nnx.dot_product_attention):
        missing = inspect.signature(theirs).parameters.keys()
        assert not missing - inspect.signature(flax_attention).parameters.keys()
    q = normal(1, 4, 1, 8)

    def doubled(arrays, dtype):
        return [2 * jnp.asarray(x, dtype) for x in arrays]

    theirs = nnx.dot_product_attention(q, q, q, promote_dtype=doubled)
    assert_alike(flax_attention(q, q, q, promote_dtype=doubled), theirs)
    for x, options in (
        (q.astype(np.int32), {"einsum_dot_general": jax.lax.dot_general}),
        (q.astype(jnp.bfloat16), {"force_fp32_for_softmax": True}),
    ):
        ours, theirs = (
            jax.eval_shape(functools.partial(attend, **options), x, x, x)
            for attend in (flax_attention, linen.dot_product_attention)
        )
        assert ours.dtype == theirs.dtype == np.float32
    with pytest.raises(ValueError, match="einsum_dot_general is given"):
        flax_attention(q, q, q, einsum_dot_general=print)


def test_linen_sows_its_weights_and_a_loss_may_use_them(linen):
    x, mask = normal(2, 3, 10, 16), np.tri(10)
    theirs = linen.MultiHeadDotProductAttention(4)
    variables = jax.jit(theirs.init)(jax.random.key(0), x)

    def passes(module, penalty):
        def loss(variables):
            y, sown = module.apply(variables, x, mask=mask, sow_weights=True, mutable=True)
            (weights,) = sown["intermediates"]["attention_weights"]
            return (y * x).sum() + penalty(weights), weights

        return jax.jit(jax.value_and_grad(loss, has_aux=True))(variables)

    ours = theirs.clone(attention_fn=flax_attention)
    for penalty in (lambda weights: 0, lambda weights: (weights**2).sum()):
        assert_alike(passes(ours, penalty), passes(theirs, penalty))


def test_nnx_sows_its_weights_while_it_trains(nnx):
    x, memory = normal(2, 12, 16), normal(2, 20, 16)

    @nnx.jit
    @functools.partial(nnx.grad, has_aux=True)
    def passes(module):
        sowing = nnx.capture(module, nnx.Intermediate)
        y, sown = sowing(x, memory, mask=_MASK, is_causal=True, decode=False, sow_weights=True)
        return (y * x).sum(), sown

    ours, theirs = passes(nnx_module(nnx, attention_fn=flax_attention)), passes(nnx_module(nnx))
    assert ours[1]["attention_weights"][0].shape == (2, 4, 12, 20)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("force_fp32", [False, True])
def test_sown_weights_are_from_before_dropout_and_in_flaxs_dtype(linen, force_fp32):
    q = normal(2, 6, 2, 8).astype(jnp.bfloat16)
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}

    def sown(attend):
        module = mock.Mock()
        attend(q, q, q, module=module, force_fp32_for_softmax=force_fp32, **options)
        return module.sow.call_args.args[2]

    ours, theirs = jax.jit(lambda: (sown(flax_attention), sown(linen.dot_product_attention)))()
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=2.0**-6)
