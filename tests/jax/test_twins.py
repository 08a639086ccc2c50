"""A mod's NumPy twin lives as long as the mod, or a program that can call it, and no longer."""
# ruff: noqa: E402

import functools
import gc
import threading
import weakref

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from cuflash import MaskMod, ScoreMod
from cuflash.jax import attention
from cuflash.testing._tolerance import assert_close, expect

X = np.random.default_rng(0).standard_normal((2, 8, 2, 8)).astype(np.float32)
EXPECTED = expect(X, X, X, np.ones_like(X), causal=True)


@pytest.fixture
def x():
    return jax.device_put(X, jax.devices("cpu")[0])


@pytest.fixture
def twins():
    return weakref.WeakSet()


def causal(twins, q):
    """Makes its mods anew, so that nothing outside JAX and cuflash holds their twins."""
    visible, same = (lambda q_pos, kv_pos: kv_pos <= q_pos), (lambda score: score)
    twins.update([visible, same])
    mask_mod, score_mod = MaskMod("kv_pos <= q_pos", numpy=visible), ScoreMod("score", numpy=same)
    return attention(q, X, X, mask_mod=mask_mod, score_mod=score_mod)


def gradient(function):
    return jax.grad(lambda q: function(q).sum())


def alive(twins):
    """XLA lets go of a finished program's objects when it is next called."""
    for _ in range(3):
        gc.collect()
        jax.block_until_ready(jax.jit(lambda: 0)())
    return len(twins)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "name"),
    [
        pytest.param(lambda f: f, "out", id="eager"),
        pytest.param(gradient, "dq", id="grad"),
        pytest.param(lambda f: lambda q: jax.vmap(f)(q[None])[0], "out", id="vmap"),
        pytest.param(jax.jit, "out", id="jit"),
        pytest.param(lambda f: jax.jit(gradient(jax.checkpoint(f))), "dq", id="jit-grad-remat"),
    ],
)
def test_nothing_keeps_a_twin_after_its_call(transform, name, twins, x):
    assert_close({name: transform(functools.partial(causal, twins))(x)}, EXPECTED)
    assert alive(twins) == 0


@pytest.mark.slow
@pytest.mark.parametrize("ahead_of_time", [False, True])
def test_a_program_keeps_its_twins(ahead_of_time, twins, x):
    program = jax.jit(functools.partial(causal, twins))
    if ahead_of_time:
        program = program.lower(x).compile()
    for _ in range(2):
        assert_close({"out": program(x)}, EXPECTED)
        assert alive(twins) == 2
    del program
    assert alive(twins) == 0


def test_a_sharded_program_keeps_its_twins(twins):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))
    q = jax.device_put(X, jax.NamedSharding(mesh, jax.P("batch")))
    assert_close({"out": causal(twins, q)}, EXPECTED)
    program = jax.jit(functools.partial(causal, twins)).lower(q).compile()
    assert alive(twins) == 2
    assert_close({"out": program(q)}, EXPECTED)


def test_a_backward_function_keeps_its_twins(twins, x):
    out, backward = jax.vjp(functools.partial(causal, twins), x)
    assert alive(twins) == 2
    assert_close({"dq": backward(np.ones_like(out))[0]}, EXPECTED)
    del backward
    assert alive(twins) == 0


def test_an_exported_program_keeps_its_twins(twins, x):
    allow = [jax.export.DisabledSafetyCheck.custom_call("cuflash")]
    export = jax.export.export(
        jax.jit(functools.partial(causal, twins)), platforms=["cpu"], disabled_checks=allow
    )
    exported = export(x)
    del export
    assert alive(twins) == 2
    assert_close({"out": exported.call(x)}, EXPECTED)


def test_a_running_program_keeps_its_twins(twins):
    """The first call holds the program up until Python has let go of it."""
    gate, caller = threading.Event(), threading.get_ident()

    def wait(score):
        assert threading.get_ident() == caller or gate.wait(60)
        return score

    def layers(big):
        zero = attention(big, big, big, score_mod=ScoreMod("score", numpy=wait)).sum()
        return causal(twins, X + jax.numpy.sin(big).sum() * zero)

    out = jax.jit(layers)(jax.device_put(np.zeros((256, 1, 64), "f4"), jax.devices("cpu")[0]))
    gc.collect()
    gate.set()
    assert_close({"out": out}, EXPECTED)


def test_eager_calls_that_share_a_program_call_their_own_twins(x):
    for count in (1, 2, 3):
        mod = MaskMod("kv_pos < 3", numpy=lambda kv_pos, count=count: kv_pos < count)
        first = X[:, :count]
        assert_close({"out": attention(x, X, X, mask_mod=mod)}, expect(X, first, first))
