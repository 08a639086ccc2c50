"""`cuflash.jax.matmul` under JAX's transformations, on JAX's default device."""
# ruff: noqa: E402

import functools

import numpy as np
import pytest

from cuflash.testing._cases import poisoned
from tests.support import emulator
from tests.support.checks import assert_product
from tests.support.inputs import normal

jax = pytest.importorskip("jax")

from cuflash.jax import _call, _primitive, matmul
from tests.support.jax_calls import attributes, lower_for


def exact(a, b):
    return jax.numpy.matmul(a, b, precision="highest")


def assert_same(function, *arrays):
    """`function(product, *arrays)` gives the same with our product as with JAX's."""
    ours, theirs = (jax.jit(function, static_argnums=0)(f, *arrays) for f in (matmul, exact))
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert np.linalg.norm(found - expected) <= 1e-5 * np.linalg.norm(expected)


def value_and_gradients(product, a, b):
    out, pull = jax.vjp(product, a, b)
    return out, pull(normal(out.shape, out.dtype, seed=2))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((33, 9), (9, 20)),
        ((9,), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 5, 9), (9,)),
        ((3, 7, 9), (9, 5)),
        ((2, 1, 5, 9), (3, 9, 4)),
        ((5, 0), (0, 4)),
    ],
)
def test_values_and_gradients(a, b):
    assert_same(value_and_gradients, normal(a, "float32"), normal(b, "float32", seed=1))


def test_second_derivatives():
    def second(product, a, b):
        first = jax.grad(lambda a, b: (product(a, b) ** 2).sum(), (0, 1))
        return jax.grad(lambda a, b: sum((g**2).sum() for g in first(a, b)), (0, 1))(a, b)

    assert_same(second, normal((6, 9), "float32"), normal((9, 4), "float32"))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 2)])
def test_vmap(in_axes):
    def mapped(product, a, b):
        return value_and_gradients(jax.vmap(product, in_axes), a, b)

    assert_same(mapped, normal((4, 4, 4), "float32"), normal((4, 4, 4), "float32", seed=1))


def test_out_dtype_changes_the_result_but_not_the_gradients():
    a, b, dout = normal((33, 40)), normal((40, 24)), normal((33, 24))
    out, pull = jax.vjp(lambda a, b: matmul(a, b, out_dtype="float32"), a, b)
    da, db = map(np.asarray, pull(dout.astype("float32")))
    assert (out.dtype, da.dtype, db.dtype) == ("float32", a.dtype, b.dtype)
    assert_product(np.asarray(out), a, b)
    assert_product(da, dout, b.T)
    assert_product(db, a.T, dout)


def test_gradients_transpose_nothing():
    a = normal((8, 8))
    text = jax.jit(value_and_gradients, static_argnums=0).lower(matmul, a, a).as_text()
    assert text.count("custom_call @cuflash") == 3
    assert "stablehlo.transpose" not in text


@pytest.mark.emulated
def test_the_cuda_program_reads_transposed_buffers_as_they_lie(monkeypatch):
    monkeypatch.setattr(_primitive, "find_device", lambda: emulator.HOPPER)
    step = functools.partial(value_and_gradients, matmul)
    texts = attributes(lower_for(("cuda",), step, normal((16, 24)), normal((24, 40))))
    calls = [*map(_call.CustomCall.decode, texts)]
    assert {tuple(call.operands) for call in calls} == {("a", "b"), ("a", "b^T"), ("a^T", "b")}
    for call in calls:
        operands = {name: normal(*spec) for name, spec in call.operands.items()}
        out, plan = poisoned(*call.result_specs()["out"]), call.plan(emulator.HOPPER)
        emulator.run(plan, operands | {"out": out})
        assert len(plan.steps) == 1
        assert_product(out, *(x.T if "^T" in name else x for name, x in operands.items()))


def test_bad_input_is_named():
    a = normal((3, 4))
    with pytest.raises(ValueError, match="a's 4 columns must match b's 3 rows"):
        matmul(a, a)
    with pytest.raises(ValueError, match="kernel is 'hopper', but the arrays are on the CPU"):
        matmul(*jax.device_put((a, a.T), jax.devices("cpu")[0]), kernel="hopper")
