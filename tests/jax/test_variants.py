"""The variants under JAX's transformations, and `merge_attention`.

Each option's meaning is covered with the other backends, in test_variants.py.
"""
# ruff: noqa: E402

import functools
import re

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp

import cuflash
from cuflash._attention.operations import FORWARD
from cuflash.jax import attention, merge_attention
from cuflash.jax._call import OPERATIONS
from cuflash.testing._calls import DIFFERENTIABLE
from cuflash.testing._tolerance import assert_close, expect
from tests.support import emulator
from tests.support.inputs import paged
from tests.support.jax_calls import calls_of, draw, summed
from tests.support.jax_variants import EVERY_OPTION, both_passes, every_array, expect_of, stacked

_NAMES = tuple(every_array(0))


@pytest.mark.parametrize(
    "mapped",
    [_NAMES, ("q",), _NAMES[5::2], _NAMES[6::2]],
    ids=["all", "q", "some-operands", "the-others"],
)
def test_a_mapped_call_is_each_call_alone(mapped):
    shared = every_array(0)
    calls = [shared | {name: every_array(seed)[name] for name in mapped} for seed in (1, 2, 3)]
    given = shared | {name: np.stack([call[name] for call in calls]) for name in mapped}
    axes = {name: 0 if name in mapped else None for name in given}
    step = jax.vmap(functools.partial(both_passes, options=EVERY_OPTION), (axes,))

    assert_close(jax.jit(step)(given), stacked([expect_of(call, EVERY_OPTION) for call in calls]))
    forward, _ = calls_of(step, given)
    repeated = {name for name, shape in forward["operands"].items() if shape[0] == 3}
    assert repeated == {name.removeprefix("block_mask.") for name in mapped} - {"dout", "dlse"}


@pytest.mark.emulated
def test_the_kernels_count_each_mapped_calls_examples_from_0(monkeypatch):
    """Each call has a pool of its own, and a long and a short sequence."""

    def in_the_emulator(problem, arrays):
        emulator.run(forward.plan(problem, emulator.views(arrays), emulator.HOPPER, ()), arrays)

    forward = OPERATIONS[FORWARD.name]
    monkeypatch.setitem(OPERATIONS, FORWARD.name, forward._replace(on_cpu=in_the_emulator))
    arrays, plain = paged([200, 150], 16, queries=64)
    options = {"q_lengths": [64, 3], "dropout": 0.25, "seed": 1}
    values = np.stack([arrays.pop("v")] * 2)
    values[1] *= -1
    attend = jax.vmap(lambda v: attention(**arrays, v=v, **options, return_lse=True))

    out, lse = jax.jit(attend)(values)
    each = [expect(**plain | {"v": v}, **options) for v in (plain["v"], -plain["v"])]
    assert_close({"out": out, "lse": lse}, stacked(each))


def test_the_gradient_of_an_unmapped_bias_and_sinks_is_summed():
    arrays = {name: every_array(0, (3, 2))[name] for name in (*DIFFERENTIABLE, "dout", "dlse")}

    def attend(q, k, v, **shared):
        return jax.vmap(functools.partial(attention, **shared))(q, k, v)

    own = ("q", "k", "v", "dout", "dlse")
    each = stacked([expect_of(arrays | {n: arrays[n][i] for n in own}, {}) for i in range(3)])
    each |= {name: summed(each[name], (0,)) for name in ("dbias", "dsinks")}
    assert_close(both_passes(arrays, {}, attend), each)


def test_packed_sequences_under_nested_vmap():
    arrays = {
        name: every_array(0, (), 40)[name] for name in ("q", "k", "v", "dout", "dlse", "seed")
    }
    starts = np.array([[0, 7, 7, 38], [2, 20, 30, 40]], np.int32)
    segments = np.random.default_rng(0).integers(0, 2, (3, 40), np.int32)
    options = {"causal": True, "dropout": 0.5}

    def step(starts, ids):
        return both_passes(arrays | {"cu_seqlens": starts, "segment_ids": ids}, options)

    results = jax.jit(jax.vmap(jax.vmap(step, (None, 0)), (0, None)))(starts, segments)
    each = [
        [expect_of(arrays | {"cu_seqlens": row, "segment_ids": ids}, options) for ids in segments]
        for row in starts
    ]
    assert_close(results, stacked([stacked(row) for row in each]))


def test_index_data_on_the_host():
    arrays = draw()
    options = {"q_lengths": [20, 3], "q_offset": np.array([5, 0]), "causal": True}
    out = attention(*arrays[:3], **options)
    assert_close({"out": out}, expect(*arrays, **options))
    with pytest.raises(ValueError, match="kv_lengths holds 41"):
        attention(*arrays[:3], kv_lengths=[41, 0])


@pytest.mark.parametrize("asked", [(), ("bias",), ("sinks",), ("bias", "sinks")], ids=str)
def test_a_gradient_is_computed_only_when_asked_for(asked):
    arrays = {name: every_array(0)[name] for name in DIFFERENTIABLE}

    def step(arrays):
        varied = {name: arrays[name] for name in ("q", *asked)}
        return jax.grad(lambda x: attention(**arrays | x).astype(jnp.float32).sum())(varied)

    _, backward = calls_of(step, arrays)
    assert set(backward["results"]) == {f"d{name}" for name in ("q", "k", "v", *asked)}


def test_every_kind_of_seed():
    inputs = draw()[:3]
    dropped = functools.partial(attention, *inputs, dropout=0.5)
    traced = jax.jit(lambda seed: dropped(seed=seed))
    words = np.array([7, 9], np.uint32)
    for out, seed in [
        (dropped(seed=2**64 - 1), 2**64 - 1),
        (traced(5), 5),
        (traced(words), 9 << 32 | 7),
        (traced(jax.random.wrap_key_data(words)), 9 << 32 | 7),
    ]:
        assert_close({"out": out}, expect(*inputs, dropout=0.5, seed=seed))
    with jax.default_prng_impl("rbg"):
        typed = [traced(jax.random.key(seed)) for seed in (1, 2)]
        assert not np.array_equal(*typed)
        assert np.array_equal(traced(jax.random.PRNGKey(1)), typed[0])
    with pytest.raises(ValueError, match="must be a single key"):
        dropped(seed=jax.random.split(jax.random.key(0)))


def test_new_values_compile_nothing(caplog):
    inputs = draw()[:3]

    def run(number):
        for seed in (number, jax.random.key(number)):
            attention(*inputs, dropout=0.5, seed=seed, kv_lengths=[number, 9])

    run(1)
    with jax.log_compiles():
        run(2)
    assert "Compiling" not in caplog.text


def test_a_mod_without_a_twin_is_refused_on_the_cpu():
    inputs = jax.device_put(draw()[:3], jax.devices("cpu")[0])
    with pytest.raises(ValueError, match="no NumPy twin"):
        attention(*inputs, mask_mod=cuflash.MaskMod("kv_pos < 3"))


def test_mods_that_differ_only_in_their_twins_are_told_apart():
    inputs = jax.device_put(draw()[:3], jax.devices("cpu")[0])
    for twin in (lambda kv_pos: kv_pos < 3, lambda kv_pos: kv_pos < 5):
        mod = cuflash.MaskMod("true", numpy=twin)
        assert_close({"out": attention(*inputs, mask_mod=mod)}, expect(*draw()[:3], mask_mod=mod))


def test_merged_parts_are_the_whole_and_so_are_their_gradients():
    """The first rows are empty in some parts, and rows past a length are empty in all."""
    arrays = dict(
        zip(("q", "k", "v", "dout", "dlse"), draw(queries=40, dtype=np.float32), strict=True)
    )
    options = {"causal": True, "q_lengths": [40, 30], "q_offset": 0}

    def in_parts(q, k, v, q_offset, **options):
        parts = [
            attention(q, k[:, start:stop], v[:, start:stop], q_offset=q_offset - start, **options)
            for start, stop in [(0, 7), (7, 7), (7, 25), (25, 40)]
        ]
        return merge_attention(*zip(*parts, strict=True))

    results = jax.jit(lambda arrays: both_passes(arrays, options, in_parts))(arrays)
    assert_close(results, expect_of(arrays, options))


def test_an_empty_part_counts_for_nothing_even_if_it_is_nan():
    outs = [jnp.full((2, 1, 4), value, jnp.bfloat16) for value in (3, np.nan)]
    lses = [jnp.array([[1e30], [-np.inf]]), jnp.full((2, 1), -np.inf, jnp.float32)]
    (out, lse), backward = jax.vjp(merge_attention, outs, lses)
    douts, dlses = backward((jnp.ones_like(out), jnp.array([[2], [np.nan]])))
    assert (out.dtype, out[:, 0, 0].tolist()) == (jnp.bfloat16, [3, 0])
    assert np.array_equal(lse, lses[0])
    assert [x[:, 0, 0].tolist() for x in douts] == [[1, 0], [0, 0]]
    assert [x[:, 0].tolist() for x in dlses] == [[2, 0], [0, 0]]


def test_parts_that_do_not_fit_get_the_same_error_as_with_numpy():
    parts = [np.zeros((2, 1, 4), np.float32)], [np.zeros((1, 2), np.float32)]
    with pytest.raises(ValueError, match=r"lses\[0\]") as expected:
        cuflash.merge_attention(*parts)
    with pytest.raises(ValueError, match=re.escape(str(expected.value))):
        merge_attention(*parts)
