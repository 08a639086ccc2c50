"""Attention on arrays that are sharded over eight CPU devices, under plain `jit`."""
# ruff: noqa: E402

import functools

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cuflash.jax import attention, flax_attention, matmul
from cuflash.testing._tolerance import Expected, assert_close
from tests.support.inputs import packed, paged
from tests.support.jax_variants import EVERY_OPTION, both_passes, every_array, expect_of, stacked
from tests.support.meshes import mesh_of, place, run

either_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
_PLAIN = ("q", "k", "v", "dout", "dlse")


def rounded_twice(expected, *names):
    """Each device rounds its share of a sum. No share here is as large as the largest total."""
    for name in names:
        value, error = expected[name]
        expected[name] = Expected(value, error + 2.0**-8 * abs(value).max())
    return expected


@either_kind
def test_batch_and_heads_need_no_communication(kind):
    arrays = {name: every_array(0, (4,))[name] for name in _PLAIN}
    specs = dict.fromkeys(_PLAIN, P("data", None, "model"))
    given = place(arrays, mesh_of(kind, data=4, model=2), specs)
    results, collectives = run(functools.partial(both_passes, options={"causal": True}), given)
    assert collectives == set()
    assert_close(results, expect_of(arrays, {"causal": True}))
    for result in results.values():
        assert result.sharding.is_equivalent_to(given["q"].sharding, result.ndim)


@either_kind
def test_every_option_gives_what_one_device_does(kind):
    arrays, mesh = every_array(0, (4,)), mesh_of(kind, data=2, model=2)
    specs = dict.fromkeys(_PLAIN, P("data", None, "model")) | {"mask": P("data")}
    with jax.set_mesh(mesh):
        step = functools.partial(both_passes, options=EVERY_OPTION)
        results, collectives = run(step, place(arrays, mesh, specs | {"sinks": P("model")}))
    assert collectives == {"all-reduce"}  # of dbias and dsinks
    assert_close(results, expect_of(arrays, EVERY_OPTION))


@either_kind
@pytest.mark.parametrize("is_packed", [False, True], ids=["batched", "packed"])
def test_a_paged_cache_is_split_by_head(kind, is_packed):
    arrays = (packed([2, 5], [40, 9]) if is_packed else paged([40, 9], 16))[0]
    specs = dict.fromkeys("qkv", P(None, None, "model"))
    specs |= {"q": P(None, "model")} if is_packed else {"page_table": P("data")}
    given = place(arrays, mesh_of(kind, data=2, model=2), specs)
    out, collectives = run(lambda own: attention(**own, causal=True), given)
    assert collectives == set()
    on_one = jax.device_put(arrays, jax.devices("cpu")[0])  # a GPU would round otherwise
    np.testing.assert_array_equal(out, attention(**on_one, causal=True))


@either_kind
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_more_devices_than_key_heads(kv_heads, kind):
    arrays = {n: every_array(0, heads=8, kv_heads=kv_heads)[n] for n in (*_PLAIN, "seed")}
    specs = dict.fromkeys(("q", "dout", "dlse"), P(None, None, "model"))
    step = functools.partial(both_passes, options={"dropout": 0.5})
    results, collectives = run(step, place(arrays, mesh_of(kind, model=4), specs))
    assert collectives == {"all-reduce"}
    assert_close(results, rounded_twice(expect_of(arrays, {"dropout": 0.5}), "dk", "dv"))


@pytest.mark.parametrize(
    ("sizes", "specs"),
    [
        ({}, {"q": P("x")}),
        ({}, {"q": P("x"), "k": P(None, None, "x"), "v": P(None, "x"), "dout": P(None, "x")}),
        ({}, dict.fromkeys(_PLAIN, P(None, "x"))),
        ({"heads": 6, "kv_heads": 3}, {"q": P(None, None, "x")}),
        ({"batch": (2, 2)}, dict.fromkeys(_PLAIN, P(None, "x"))),
    ],
    ids=["only-q", "all-unlike", "tokens", "cut-groups", "second-batch-axis"],
)
def test_any_other_sharding_is_still_right(sizes, specs):
    arrays = {name: every_array(0, **sizes)[name] for name in (*_PLAIN, "seed")}
    step = functools.partial(both_passes, options={"dropout": 0.5})
    results, _ = run(step, place(arrays, mesh_of(x=2), specs))
    assert_close(results, expect_of(arrays, {"dropout": 0.5}))


@either_kind
def test_a_mapped_axis_stays_sharded(kind):
    calls = [{name: every_array(seed)[name] for name in (*_PLAIN, "seed")} for seed in range(2)]
    arrays = jax.tree.map(lambda *each: np.stack(each), *calls)
    specs = dict.fromkeys(_PLAIN, P("x", "y")) | {"seed": P("x")}
    step = jax.vmap(functools.partial(both_passes, options={"dropout": 0.5}))
    results, collectives = run(step, place(arrays, mesh_of(kind, x=2, y=2), specs))
    assert collectives == set()
    assert_close(results, stacked([expect_of(call, {"dropout": 0.5}) for call in calls]))


@either_kind
def test_flaxs_broadcast_dropout_with_a_replicated_mask(kind):
    arrays = {name: every_array(0)[name] for name in ("q", "k", "v", "mask", "seed")}

    def step(x):
        inputs = (x[name] for name in "qkv")
        return flax_attention(*inputs, mask=x["mask"], dropout_rate=0.5, dropout_rng=x["seed"])

    mesh, specs = mesh_of(kind, x=2, y=2), dict.fromkeys("qkv", P("x", None, "y"))
    out, collectives = run(step, place(arrays, mesh, specs))
    assert collectives == set()
    assert np.array_equal(out, jax.jit(step)(jax.device_put(arrays, jax.devices("cpu")[0])))


def test_an_eager_call_on_sharded_arrays():
    arrays = {name: every_array(0)[name] for name in "qkv"}
    given = place(arrays, mesh_of(x=2), dict.fromkeys("qkv", P("x")))
    out = attention(**given)
    assert out.sharding.is_equivalent_to(given["q"].sharding, 4)
    assert_close({"out": out}, expect_of(arrays, {}))


@either_kind
@pytest.mark.parametrize("batch", [(), (2,)])
def test_matmuls_gradients_on_sharded_arrays(kind, batch):
    normal, mesh = np.random.default_rng(0).standard_normal, mesh_of(kind, x=2, y=2)
    a, b = normal((*batch, 8, 16), np.float32), normal((16, 4), np.float32)
    given = place({"a": a, "b": b}, mesh, {"a": P("x"), "b": P(None, "y")})
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(lambda own: matmul(**own).sum()))(given)
    np.testing.assert_allclose(found["a"], np.broadcast_to(b.sum(1), a.shape), atol=1e-5)
    np.testing.assert_allclose(
        found["b"], a.reshape(-1, 16).T @ np.ones((a.size // 16, 4)), 0, 1e-5
    )
