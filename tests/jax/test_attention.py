"""`cuflash.jax.attention` under JAX's transformations, on the default device, GPU or CPU.

Shapes, dtypes and options are covered with the other backends, in test_attention.py.
"""
# ruff: noqa: E402

import functools
import inspect
import itertools
import re

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax.sharding import PartitionSpec

import cuflash
from cuflash.jax import attention
from cuflash.testing._tolerance import Expected, assert_close, expect
from tests.support.jax_calls import both_passes, calls_of, causal, draw, summed, with_lse


def in_scan(q, k, v):
    return jax.lax.scan(lambda _, example: (None, with_lse(*example)), None, (q, k, v))[1]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "attend",
    [with_lse, jax.vmap(with_lse), jax.checkpoint(with_lse), in_scan, jax.checkpoint(in_scan)],
    ids=["plain", "vmap", "remat", "scan", "remat-scan"],
)
def test_transformations(attend, wrap):
    arrays = draw()
    results = wrap(functools.partial(both_passes, attend))(*arrays)
    assert_close(results, expect(*arrays, causal=True))


@pytest.mark.parametrize("precision", ["default", "fast"])
def test_options_reach_the_kernels(precision):
    arrays = draw((), queries=150, keys=130, width=128, dtype=jnp.float16)
    options = {"scale": -0.1, "causal": True, "precision": precision}
    results = both_passes(functools.partial(attention, return_lse=True, **options), *arrays)
    assert_close(results, expect(*arrays, **options))


def test_with_jit_disabled():
    arrays = draw()
    with jax.disable_jit():
        assert_close(both_passes(with_lse, *arrays), expect(*arrays, causal=True))


def test_a_program_reruns_on_new_buffers():
    """On a GPU, the later runs replay or update a CUDA graph."""

    @jax.jit
    def step(*batches):
        return [both_passes(with_lse, *arrays) for arrays in batches]

    kept = []
    for run in range(4):
        batches = [[np.roll(x, 3 * run + i, axis=1) for x in draw()] for i in range(3)]
        on_device = jax.device_put(batches)
        kept.append((on_device, step(*on_device)))
        for arrays, results in zip(batches, kept[-1][1], strict=True):
            assert_close(results, expect(*arrays, causal=True))


@pytest.mark.parametrize("sizes", [{"batch": (0,)}, {"queries": 0}, {"keys": 0}], ids=str)
def test_empty_axes(sizes):
    arrays = draw(**sizes)
    results = jax.jit(functools.partial(both_passes, with_lse))(*arrays)
    assert_close(results, expect(*arrays, causal=True))


def test_gradient_through_lse_alone():
    q, k, v, dout, dlse = draw()
    loss = jax.grad(lambda *inputs: (with_lse(*inputs)[1] * dlse).sum(), argnums=(0, 1, 2))
    results = dict(zip(("dq", "dk", "dv"), loss(q, k, v), strict=True))
    assert_close(results, expect(q, k, v, np.zeros_like(dout), dlse, causal=True))


def test_only_what_is_needed_is_written_and_read():
    inputs = draw()[:3]

    def names(function):
        return [
            (set(c["operands"]) - set("qkv"), set(c["results"]))
            for c in calls_of(function, *inputs)
        ]

    def training(attend):
        return jax.value_and_grad(lambda *x: attend(*x)[0].astype(jnp.float32).sum())

    saved = {"out", "stats", "residual"}
    backward = (saved | {"dout"}, {"dq", "dk", "dv"})
    assert names(causal) == [(set(), {"out"})]
    assert names(with_lse) == [(set(), {"out", "lse"})]
    assert names(training(with_lse)) == [(set(), saved), backward]
    assert names(training(jax.checkpoint(with_lse))) == [(set(), {"out"}), (set(), saved), backward]


@pytest.mark.parametrize(
    "axes", [(0, None, None), (None, 0, 0), (None, None, 0), (2, 1, -1), (-1, None, 3)], ids=str
)
def test_vmap_over_any_axes(axes):
    *inputs, dout, dlse = draw((3, 2))
    pairs = list(zip(inputs, axes, strict=True))
    given = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    repeated = [np.broadcast_to(x[0], x.shape) if axis is None else x for x, axis in pairs]
    expected = expect(*repeated, dout, dlse, causal=True)
    for name, axis in zip(("dq", "dk", "dv"), axes, strict=True):
        if axis is None:
            expected[name] = summed(expected[name], (0,))
        else:
            expected[name] = Expected(*(np.moveaxis(x, 0, axis) for x in expected[name]))

    step = functools.partial(both_passes, jax.vmap(with_lse, axes))
    assert_close(jax.jit(step)(*given, dout, dlse), expected)
    forward, backward = calls_of(step, *given, dout, dlse)
    for call, (name, axis) in itertools.product((forward, backward), zip("qkv", axes, strict=True)):
        assert call["operands"][name][0] == (1 if axis is None else 3)


def test_nested_vmap_pairs_every_query_with_every_memory():
    q, k, v, dout, dlse = draw((3, 2))
    attend = jax.vmap(jax.vmap(with_lse, (None, 0, 0)), (0, None, None))
    step, given = functools.partial(both_passes, attend), (q[:, 0], k[0], v[0], dout, dlse)
    repeated = (np.broadcast_to(part, x.shape) for part, x in ((q[:, :1], q), (k[0], k), (v[0], v)))
    expected = expect(*repeated, dout, dlse, causal=True)
    for name, axis in {"dq": 1, "dk": 0, "dv": 0}.items():
        expected[name] = summed(expected[name], (axis,))

    assert_close(jax.jit(step)(*given), expected)
    forward, _ = calls_of(step, *given)
    assert [forward["operands"][name][:2] for name in "qkv"] == [(3, 1), (1, 2), (1, 2)]


def test_per_example_gradients_of_a_shared_memory():
    q, k, v, dout, dlse = draw((3,))
    step = jax.vmap(functools.partial(both_passes, with_lse), (0, None, None, 0, 0))
    repeated = (np.broadcast_to(x[0], x.shape) for x in (k, v))
    assert_close(step(q, k[0], v[0], dout, dlse), expect(q, *repeated, dout, dlse, causal=True))


def test_jacrev():
    q, k, v, _, _ = draw()
    jacobian = jax.jacrev(lambda *inputs: causal(*inputs)[1, 20, 3, :5], argnums=(0, 1, 2))
    dout = np.zeros((5, *q.shape), q.dtype)
    dout[range(5), 1, 20, 3, range(5)] = 1
    repeated = (np.broadcast_to(x, (5, *x.shape)) for x in (q, k, v))

    results = dict(zip(("dq", "dk", "dv"), jacobian(q, k, v), strict=True))
    assert_close(results, expect(*repeated, dout, causal=True))
    _, backward = calls_of(jacobian, q, k, v)
    assert [name for name, shape in backward["operands"].items() if shape[0] == 5] == ["dout"]


def test_shard_map_with_a_replicated_memory():
    count = jax.device_count()
    q, k, v, dout, dlse = draw((count,))
    split, whole = PartitionSpec("data"), PartitionSpec()
    attend = jax.shard_map(
        lambda q, k, v: with_lse(q, k[None], v[None]),
        mesh=jax.make_mesh((count,), ("data",), axis_types=(jax.sharding.AxisType.Auto,)),
        in_specs=(split, whole, whole),
        out_specs=split,
    )
    expected = expect(q, *(np.broadcast_to(x[0], x.shape) for x in (k, v)), dout, dlse, causal=True)
    expected |= {name: summed(expected[name], (0,)) for name in ("dk", "dv")}
    assert_close(
        jax.jit(functools.partial(both_passes, attend))(q, k[0], v[0], dout, dlse), expected
    )


def test_the_cpu_runs_beside_any_default_device():
    arrays = draw(width=5, dtype=np.float64)
    with jax.enable_x64(True):
        results = both_passes(with_lse, *jax.device_put(arrays, jax.devices("cpu")[0]))
    assert results["dq"].devices() == {jax.devices("cpu")[0]}
    assert_close(results, expect(*arrays, causal=True))


def test_a_gpu_family_is_refused_on_the_cpu():
    inputs = jax.device_put(draw()[:3], jax.devices("cpu")[0])
    with pytest.raises(ValueError, match="backend is 'hopper', but the arrays are on the CPU"):
        attention(*inputs, backend="hopper")


@pytest.mark.parametrize(
    "transform",
    [lambda f: lambda x: jax.jvp(f, (x,), (x,)), lambda f: jax.jit(jax.jacfwd(f))],
    ids=["jvp", "jacfwd"],
)
def test_forward_mode_needs_its_flag(transform):
    q, k, v, _, _ = draw()
    with pytest.raises(TypeError, match="forward-mode"):
        transform(lambda gain: causal(gain * q, k, v).sum())(jnp.ones((), q.dtype))


@pytest.mark.parametrize(
    "change",
    [
        {"q": np.zeros((4, 64), jnp.bfloat16)},
        {"q": np.zeros((2, 24, 3, 64), jnp.bfloat16)},
        {"q": np.zeros((2, 24, 4, 64), np.int32)},
        {"k": np.zeros((1, 40, 2, 64), jnp.bfloat16)},
        {"v": np.zeros((2, 40, 2, 64), np.float32)},
        {"scale": float("nan")},
        {"causal": 1},
        {"return_lse": "yes"},
        {"precision": "highest"},
        {"backend": "cudnn"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_input_gets_the_same_error_as_with_numpy_while_tracing(change):
    options = dict(zip("qkv", draw(), strict=False)) | change
    inputs = [options.pop(name) for name in "qkv"]
    with pytest.raises((TypeError, ValueError)) as expected:
        cuflash.attention(*inputs, **options)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        jax.eval_shape(functools.partial(attention, **options), *inputs)


def test_what_only_jax_can_pass_is_refused_by_name():
    q, k, v, _, _ = draw()
    with pytest.raises(TypeError, match="k is of type list"):
        attention(q, k.tolist(), v)
    with pytest.raises(TypeError, match=r"dropout is .*on the host"):
        jax.jit(lambda share: attention(q, k, v, dropout=share, seed=0))(0.5)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 2, 64"), q.dtype)
    with pytest.raises(NotImplementedError, match="fixed shapes"):
        jax.export.export(jax.jit(attention))(any_length, any_length, any_length)


def test_the_options_are_those_of_attention_vjp():
    def options(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert options(cuflash.jax.attention)[:-1] == options(cuflash.attention_vjp)
