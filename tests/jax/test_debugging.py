"""`jax.debug_nans` and `jax.debug_infs` stop at the caller's results, and at nothing inside."""
# ruff: noqa: E402

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp

from cuflash._attention import cpu as _cpu
from cuflash.jax import _call, _handlers, attention, matmul, merge_attention, ring_attention
from cuflash.testing._tolerance import assert_close, expect

X = np.random.default_rng(0).standard_normal((8, 2, 8)).astype(np.float32)
# The last two queries see no key.
SEGMENTS = (np.array([0, 0, 0, 0, 0, 0, 1, 1], np.int32), np.zeros(8, np.int32))


def padded(x, **options):
    return attention(x, x, x, segment_ids=SEGMENTS, **options)


def merged(x):
    """The first part is empty, and holds what an empty part may."""
    lse = x[..., 0]
    return merge_attention([np.full_like(X, np.nan), x], [np.full(lse.shape, -np.inf, "f4"), lse])[
        0
    ]


def ring(x):
    def share(x, segments):
        return ring_attention(x, x, x, segment_ids=segments, axis_name="ring")

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("ring",))
    return jax.shard_map(share, mesh=mesh, in_specs=jax.P("ring"), out_specs=jax.P("ring"))(
        x, SEGMENTS
    )


def gradient(function):
    return jax.grad(lambda x: function(x).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "spoiler"),
    [
        pytest.param(padded, np.nan, id="attention"),
        pytest.param(lambda x: matmul(x, x.swapaxes(1, 2)), np.nan, id="matmul"),
        pytest.param(merged, np.nan, id="merge"),
        # A score overflows. Given a NaN, any `shard_map` of JAX 0.10 ends in a RecursionError.
        pytest.param(ring, 1e30, id="ring"),
    ],
)
@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, gradient, lambda f: jax.jit(gradient(f))],
    ids=["eager", "jit", "grad", "jit-grad"],
)
def test_only_a_real_nan_stops_a_call(function, spoiler, transform):
    run, spoilt = transform(function), X.copy()
    spoilt[0, 0, 0] = spoiler
    with jax.debug_nans(True), jax.debug_infs(True):
        for _ in range(2):  # JAX checks a repeated call by another route
            assert np.isfinite(run(X)).all()
        with pytest.raises(FloatingPointError):
            run(spoilt)


def test_the_error_names_the_operation():
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="attention_forward"):
        padded(X * np.nan)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="attention_backward"):
        jax.vjp(padded, X)[1](X * np.nan)
    huge = np.full((2, 2), 1e30, np.float32)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match="cuflash's matmul"):
        matmul(huge, huge)


def test_an_lse_that_was_asked_for_is_a_result():
    with jax.debug_infs(True), pytest.raises(FloatingPointError):
        padded(X, return_lse=True)


def test_a_numpy_bias_may_hide_a_key():
    bias = np.where(np.arange(8) == 3, -np.inf, 0).astype(np.float32)
    with jax.debug_infs(True):
        out = attention(X, X, X, bias=bias)
    assert_close({"out": out}, expect(X, X, X, bias=bias))


def test_merging_empty_rows_forms_no_nan():
    lse = jnp.full(X.shape[:-1], -jnp.inf)
    with jax.debug_nans(True), jax.disable_jit():
        out, total = merge_attention([X, X], [lse, lse])
    assert not out.any()
    assert (total == lse).all()


@pytest.mark.parametrize("disable_jit", [False, True])
def test_infinities_in_the_saved_state_are_private(disable_jit, monkeypatch):
    """The kernels mark an empty row with one. Here the CPU does too."""

    def forward(problem, arrays):
        _cpu.forward(problem, arrays)
        arrays["stats"][..., 6:, 1] = np.inf

    operation = _call.OPERATIONS["attention_forward"]._replace(on_cpu=forward)
    monkeypatch.setitem(_call.OPERATIONS, "attention_forward", operation)
    monkeypatch.setattr(_handlers, "_cpu_program", _handlers._cpu_program.__wrapped__)
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit(disable_jit):
        out, backward = jax.vjp(lambda q: attention(q, X, X, segment_ids=SEGMENTS), X)
        results = {"out": out, "dq": backward(X)[0]}
    assert_close(results, expect(X, X, X, X, segment_ids=SEGMENTS))
