"""Forward mode and second derivatives in JAX. Their numbers on each backend are in attention/."""
# ruff: noqa: E402

import functools

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import cuflash
from cuflash._attention.schema import MOVING
from cuflash.jax import (
    attention,
    dot_product_attention,
    flax_attention,
    matmul,
    merge_attention,
    ring_attention,
)
from cuflash.testing._cases import arguments
from cuflash.testing._tangent_tolerance import expect_derivatives
from cuflash.testing._tangents import drawn_tangents
from cuflash.testing._tolerance import assert_close
from tests.support.jax_calls import calls_of, draw
from tests.support.jax_variants import EVERY_OPTION, every_array
from tests.support.meshes import mesh_of, place, run

forward = functools.partial(attention, forward_mode=True)


@pytest.fixture(autouse=True)
def on_the_cpu(request):
    """The rules are the same on a GPU, where each of these calls would compile many kernels."""
    device = jax.devices(None if request.node.get_closest_marker("gpu") else "cpu")[0]
    with jax.default_device(device):
        yield


@pytest.fixture
def doubles():
    """Small float64 arrays by shape, which only the CPU takes."""
    normal = np.random.default_rng(0).standard_normal
    with jax.enable_x64():
        yield lambda *shapes: tuple(jnp.asarray(normal(shape)) for shape in shapes)


QKV = (2, 5, 4, 3), (2, 6, 2, 3), (2, 6, 2, 3)


def all_derivatives(arrays, options, route):
    """What `derivatives` gives, where `route` leads to the tangents of the gradients."""
    x, t, u = ({n: arrays[letter + n] for n in MOVING if n in arrays} for letter in ("", "t", "u"))
    fixed = {n: y for n, y in arrays.items() if n[1:] not in (*MOVING, "out", "lse")}
    cotangents = arrays["dout"], arrays["dlse"]

    def attend(x, forward_mode=True):
        return attention(
            **arguments(fixed | x, options), return_lse=True, forward_mode=forward_mode
        )

    def tangents(x):
        return jax.jvp(attend, (x,), (t,))[1]

    def gradients(x):
        return jax.vjp(functools.partial(attend, forward_mode=False), x)[1](cotangents)[0]

    first, second = jax.jvp(tangents, (x,), (u,))
    moved = {
        "jvp of grad": lambda: jax.jvp(gradients, (x,), (t,))[1],
        "grad of grad": lambda: jax.vjp(gradients, x)[1](t)[0],
        "grad of jvp": lambda: jax.vjp(tangents, x)[1](cotangents)[0],
    }[route]()
    found = dict(zip(("tout", "tlse", "ttout", "ttlse"), (*first, *second), strict=True))
    return found | {f"td{name}": y for name, y in moved.items()}


def expect_of(arrays, options):
    seed = {"seed": int(arrays["seed"][0]) | int(arrays["seed"][1]) << 32}
    return expect_derivatives(arrays, **options | seed)


@pytest.mark.parametrize("route", ["jvp of grad", "grad of grad", "grad of jvp"])
def test_every_option(route):
    arrays = every_array(0)
    arrays |= drawn_tangents(arrays)
    found = jax.jit(lambda own: all_derivatives(own, EVERY_OPTION, route))(arrays)
    assert_close(found, expect_of(arrays, EVERY_OPTION))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_by_batch_and_by_more_devices_than_key_heads(kind):
    arrays = every_array(0, kv_heads=1)
    arrays = {n: arrays[n] for n in ("q", "k", "v", "sinks", "seed", "dout", "dlse")}
    arrays = {n: x.astype(np.float32) if n != "seed" else x for n, x in arrays.items()}
    arrays |= drawn_tangents(arrays)
    specs = dict.fromkeys(("q", "tq", "uq", "dout", "dlse"), P("data", None, "model"))
    mesh, options = mesh_of(kind, data=2, model=2), {"dropout": 0.5}
    with jax.set_mesh(mesh):
        step = functools.partial(all_derivatives, options=options, route="grad of grad")
        found, _ = run(step, place(arrays, mesh, specs))
    assert_close(found, expect_of(arrays, options))


def bent(q, k, v, bias, sinks, scale, **options):
    mod = cuflash.ScoreMod(lambda s, b, h, i, j: s + jnp.sin(s) * (i + 1) / 4)
    return attention(
        q,
        k,
        v,
        bias=bias,
        sinks=sinks,
        scale=scale,
        softcap=2.0,
        causal=True,
        score_mod=mod,
        **options,
    )


def test_check_grads_in_both_modes(doubles):
    arrays = doubles(*QKV, (4, 1, 6), (4,), ())
    check_grads(jax.jit(functools.partial(bent, forward_mode=True)), arrays, 2)
    check_grads(jax.jit(bent), arrays, 2, ["rev"])


def hessians(attend, q, k, v):
    """By gains that reach the arrays in different ways, so that `vmap` leaves some unmapped."""

    def loss(gains):
        return jnp.sin(attend(q * gains[0], k + gains[1] * k**2, v * gains[2])).sum()

    pairs = [(a, b) for a in (jax.jacfwd, jax.jacrev) for b in (jax.jacfwd, jax.jacrev)]
    return jax.jit(lambda x: [a(b(loss))(x) for a, b in pairs])(jnp.array([0.5, 0.25, 2]))


def dense(q, k, v):
    k, v = (x.repeat(q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", q, k) / np.sqrt(q.shape[-1]))
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def in_scan(q, k, v):
    return jax.lax.scan(lambda _, x: (None, jax.checkpoint(forward)(*x)), None, (q, k, v))[1]


def by_query(q, k, v):
    return jax.vmap(lambda row: forward(row[:, None], k, v)[:, 0], 1, 1)(q)


def in_shard_map(q, k, v):
    return jax.shard_map(forward, mesh=mesh_of(x=2), in_specs=P("x"), out_specs=P("x"))(q, k, v)


@pytest.mark.parametrize(
    "attend", [dot_product_attention, flax_attention, in_scan, by_query, in_shard_map]
)
def test_hessians_by_every_route(doubles, attend):
    arrays = doubles(*QKV)
    exact = jax.hessian(
        lambda g, q, k, v: jnp.sin(dense(q * g[0], k + g[1] * k**2, v * g[2])).sum()
    )
    exact = jax.jit(exact)(jnp.array([0.5, 0.25, 2]), *arrays)
    for found in hessians(attend, *arrays):
        np.testing.assert_allclose(found, exact, rtol=1e-10)


def test_matmul_and_merge(doubles):
    check_grads(jax.jit(matmul), doubles((2, 1, 3, 4), (3, 4, 2)), 2)

    def halves(q, k, v):
        parts = (forward(q, k[:, x], v[:, x], return_lse=True) for x in (np.s_[:2], np.s_[2:]))
        return merge_attention(*zip(*parts, strict=True))[0]

    arrays = doubles(*QKV)
    for found, exact in zip(hessians(halves, *arrays), hessians(dense, *arrays), strict=True):
        np.testing.assert_allclose(found, exact, rtol=1e-5)  # lse is float32


def test_each_derivative_runs_only_what_it_needs():
    q, k, v, dout, _ = draw()

    def pulled(attend):
        return lambda *x: jax.vjp(attend, *x)[1](dout)

    assert calls_of(pulled(forward), q, k, v) == calls_of(pulled(attention), q, k, v)
    compiled = jax.jit(lambda *x: jax.jvp(forward, x, x)[1]).lower(q, k, v).compile()
    assert compiled.as_text().count('custom_call_target="cuflash"') == 1


def test_gradients_without_a_forward_mode_are_still_there():
    q, k, v, _, _ = draw(dtype=np.float32)

    def loss(attend, table, slopes):
        mod = cuflash.ScoreMod(lambda s, b, h, i, j, table: s * table[h], table=table)
        return attend(q, k, v, score_mod=mod, alibi_slopes=slopes, deterministic=True).sum()

    ones = np.ones(4, np.float32)
    found, usual = (jax.grad(loss, (1, 2))(f, ones, ones / 8) for f in (forward, attention))
    np.testing.assert_array_equal(found, usual)


def jvp(f):
    return lambda x: jax.jvp(f, (x,), (x,))[1]


def transposed(f):
    return lambda x: jax.linear_transpose(f, x)(x)


def by_table(x, q):
    return forward(
        q, q, q, score_mod=cuflash.ScoreMod(lambda s, b, h, i, j, t: s * t[0], t=x[None])
    )


def by_slopes(x, q):
    return forward(q, q, q, alibi_slopes=jnp.full(2, x))


def by_ring(x, q):
    ring = functools.partial(ring_attention, axis_name="x")
    return jax.shard_map(ring, mesh=mesh_of(x=2), in_specs=P("x"), out_specs=P("x"))(x * q, q, q)


def by_own_slope(x, q):
    mod = cuflash.ScoreMod("score * score.slope", numpy=lambda score: score)
    return forward(x * q, q, q, score_mod=mod)


@pytest.mark.parametrize(
    ("attend", "transforms", "message"),
    [
        (lambda x, q: forward(x * q, q, q), [jax.grad] * 3, "no third derivatives"),
        (lambda x, q: forward(x * q, q, q), [jvp] * 3, "no third derivatives"),
        (lambda x, q: forward(q, q, x * q), [transposed], "no transpose in v; use jax.vjp"),
        (by_table, [jvp], "score_mod.t has .* no forward mode"),
        (by_table, [jax.grad] * 2, "score_mod.t has .* no second derivatives"),
        (by_slopes, [jvp, jax.jit], "alibi_slopes has .* no forward mode"),
        (by_slopes, [jax.grad, jvp], "alibi_slopes has .* no second derivatives"),
        (by_ring, [jvp], "ring_attention has no forward mode"),
        (by_ring, [jax.jacfwd, jax.jit], "ring_attention has no forward mode"),
        (by_ring, [jax.grad] * 2, "ring_attention has .* no second derivatives"),
        (by_ring, [jax.hessian], "ring_attention has .* no second derivatives"),
        (by_own_slope, [jax.grad] * 2, "sets its own slope"),
    ],
)
def test_what_is_not_built_is_refused_by_name(attend, transforms, message):
    q = np.ones((4, 2, 8), np.float32)
    function = functools.reduce(lambda f, each: each(f), transforms, lambda x: attend(x, q).sum())
    with pytest.raises(NotImplementedError, match=message):
        function(jnp.float32(1))


@pytest.mark.gpu
def test_128k_tokens_take_under_2_gb():
    x = jax.random.normal(jax.random.key(0), (6, 2**17, 1, 128), jnp.bfloat16)
    causal = functools.partial(forward, causal=True)

    def size(q, k, v):
        return sum(jnp.square(g.astype(jnp.float32)).sum() for g in jax.vjp(causal, q, k, v)[1](v))

    for function in (
        lambda x: jax.jvp(causal, (*x[:3],), (*x[3:],)),
        lambda x: jax.grad(size, (0, 1, 2))(*x[:3]),
    ):
        compiled = jax.jit(function).lower(x).compile()
        memory = compiled.memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes + x.nbytes < 2e9
        assert all(jnp.isfinite(each).all() for each in compiled(x))


@pytest.mark.parametrize(
    "dtype",  # on a CPU, XLA has no such products in float16, and exact ones in float32
    ["bfloat16", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("float16", "float32"))],
)
def test_errors_are_no_larger_than_those_of_xla(dtype):
    """tdv is a tie on a GPU: both round the weights' tangents once, and then the result."""
    q, k, v, dout, _ = draw(queries=256, keys=256, dtype=jnp.dtype(dtype))
    arrays = {"q": q, "k": k, "v": v, "dout": dout}
    arrays |= {n: x for n, x in drawn_tangents(arrays).items() if n[0] == "t"}
    exact = expect_derivatives(arrays, causal=True)

    @functools.partial(jax.jit, static_argnums=0)
    def both(attend, x, t):
        causal = functools.partial(attend, is_causal=True)
        moved = jax.vjp(lambda *y: jax.vjp(causal, *y)[1](dout), *x)[1](t)
        return dict(
            zip(("tout", "tdq", "tdk", "tdv"), (jax.jvp(causal, x, t)[1], *moved), strict=True)
        )

    given = (q, k, v), tuple(arrays["t" + name] for name in "qkv")
    ours, theirs = (both(f, *given) for f in (dot_product_attention, jax.nn.dot_product_attention))
    for name in ours:
        own, other = (
            np.linalg.norm(np.float64(x[name]) - exact[name].value) for x in (ours, theirs)
        )
        assert own <= other * (1.05 if name == "tdv" else 1), name
