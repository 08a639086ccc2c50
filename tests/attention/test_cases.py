"""Inputs of the kinds that have broken attention libraries, each with an answer known by hand.

Unless a case says otherwise: one head, D = 64, bfloat16, scale 1/8, q = k = 0, dout = 1, and
v[j] = j + 1. A list runs along the sequence.
"""

from math import exp, inf, log, nan
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16

import cuflash
from cuflash._cuda.device import import_cupy
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._calls import call, to_gpu
from cuflash.testing._cases import Case
from tests.support.backends import BACKENDS, HOPPER, JAX, NUMPY, PORTABLE, on


def along_sequence(values, shape, dtype):
    values = np.reshape(np.asarray(values, float), (-1, *[1] * (len(shape) - 1)))
    return np.broadcast_to(values, shape).astype(dtype, order="C")


class Known(NamedTuple):
    queries: int
    keys: int
    inputs: dict
    options: dict
    answers: dict
    operands: dict | None = None  # the options that are arrays beside q
    dtype: type = bfloat16
    dim: int = 64

    def arrays(self):
        rows, columns = (self.queries, 1, self.dim), (self.keys, 1, self.dim)
        shapes = {"q": rows, "k": columns, "v": columns, "dout": rows, "dlse": rows[:2]}
        inputs = {"q": 0, "k": 0, "v": np.arange(self.keys) + 1, "dout": 1} | self.inputs
        return {
            name: along_sequence(values, shapes[name], np.float32 if name == "dlse" else self.dtype)
            for name, values in inputs.items()
        } | (self.operands or {})

    def check(self, results):
        """Allows two roundings to bfloat16, and a few to float32 in the log-sum-exp."""
        expected = {}
        for name, answer in self.answers.items():
            value = along_sequence(answer, results[name].shape, float)
            size = np.where(np.isinf(value), 0, abs(value))
            error = 2.0**-21 * (1 + size) if name == "lse" else 2.0**-7 * size
            expected[name] = tolerance.Expected(value, error)
        tolerance.assert_close({name: results[name] for name in expected}, expected)
        for name in results.keys() - {"lse"}:
            assert np.isfinite(results[name]).all(), name


CAUSAL = {"causal": True}
LOWEST = float(np.finfo(np.float32).min)
SINK = {"sinks": np.float32([0])}
FIRST_TWO_KEYS_THEN_NONE = {"out": [1.5, 0], "lse": [log(2), -inf], "dv": [0.5, 0.5, 0, 0]}
KNOWN = {
    "huge_logits": Known(
        1, 1, dict.fromkeys("qkv", 133120), {}, {"out": 133120, "dq": 0, "dk": 0, "dv": 1}
    ),
    "lse_too_coarse_to_rebuild_the_weights": Known(
        2, 2, {"q": 1024, "k": 1024}, {}, {"out": 1.5, "dv": 1}
    ),
    "logits_near_the_largest_float32": Known(
        2, 2, {"q": 2**60, "k": 2**60}, {"scale": 3.0}, {"out": 1.5, "lse": 3.0 * 2**126, "dv": 1}
    ),
    "logits_near_the_lowest_float32": Known(
        2, 2, {"q": 2**60, "k": -(2**60)}, {"scale": 3.0}, {"out": 1.5, "dv": 1}
    ),
    "logits_further_apart_than_the_largest_float32": Known(
        1, 2, {"q": 2**60, "k": [-(2**60), 2**60]}, {"scale": 3.0}, {"out": 2, "dv": [0, 1]}
    ),
    "running_max_stuck_at_zero": Known(128, 192, {"q": 4, "k": -8, "v": 1}, CAUSAL, {"out": 1}),
    "empty_rows_beside_full_ones": Known(
        4,
        2,
        {},
        CAUSAL,
        {"out": [0, 0, 1, 1.5], "lse": [-inf, -inf, 0, log(2)], "dq": 0, "dv": [1.5, 0.5]},
    ),
    "whole_tiles_of_empty_rows": Known(
        400, 1, {}, CAUSAL, {"out": [0] * 399 + [1], "lse": [-inf] * 399 + [0], "dq": 0, "dv": 1}
    ),
    "no_keys": Known(2, 0, {}, {}, {"out": 0, "lse": -inf, "dq": 0}),
    "no_queries": Known(0, 2, {}, {}, {"dk": 0, "dv": 0}),
    "causal_lines_up_with_the_last_key": Known(2, 5, {}, CAUSAL, {"out": [2.5, 3]}),
    "lengths_off_the_tile_size": Known(192, 192, {}, {}, {"out": 96.5, "lse": log(192)}),
    "gradient_through_lse": Known(1, 2, {"k": [1, 2], "dout": 0, "dlse": 1}, {}, {"dq": 0.1875}),
    "running_max_stuck_at_zero_after_a_masked_tile": Known(
        1, 256, {"q": 4, "k": -8, "v": 1}, {}, {"out": 1}, {"mask": np.arange(256) >= 128}
    ),
    "most_negative_bias": Known(
        1,
        256,
        {"v": 1},
        {},
        {"out": 1, "lse": log(128)},
        {"bias": np.float32([LOWEST] * 128 + [0] * 128)},
    ),
    "most_negative_bias_on_every_key": Known(
        1, 2, {}, {}, {"out": 1.5, "lse": LOWEST, "dv": 0.5}, {"bias": np.float32([LOWEST] * 2)}
    ),
    "one_empty_row_in_a_mask": Known(
        2, 4, {}, {}, FIRST_TWO_KEYS_THEN_NONE, {"mask": np.bool_([[1, 1, 0, 0], [0, 0, 0, 0]])}
    ),
    "one_empty_row_in_a_bias": Known(
        2,
        4,
        {},
        {},
        FIRST_TWO_KEYS_THEN_NONE,
        {"bias": np.array([[0, 0, -inf, -inf], [-inf] * 4], bfloat16)},
    ),
    "nan_in_the_dlse_of_an_empty_row": Known(
        2, 1, {"k": 1, "dlse": [nan, 1]}, CAUSAL, {"dq": [0, 0.125], "dv": 1}
    ),
    "kv_length_of_zero": Known(2, 4, {}, {"kv_lengths": 0}, {"out": 0, "lse": -inf, "dv": 0}),
    "nan_in_an_unused_cache": Known(
        1,
        4,
        {"k": [0, 0, nan, nan], "v": [1, 2, nan, nan]},
        {"kv_lengths": 2},
        {"out": 1.5, "dq": 0, "dv": [0.5, 0.5, 0, 0]},
    ),
    "rows_after_the_last_packed_sequence": Known(
        6,
        6,
        {},
        {"cu_seqlens": [0, 4]},
        {"out": [2.5] * 4 + [0] * 2, "lse": [log(4)] * 4 + [-inf] * 2, "dv": [1] * 4 + [0] * 2},
    ),
    "unused_packed_sequences": Known(
        6,
        6,
        {},
        {"cu_seqlens": [0, 1, 4, -1, -1, -1], "kv_lengths": [1, 2, -1, -1, 9]},
        {"out": [1, 2.5, 2.5, 2.5, 0, 0], "dv": [1, 1.5, 1.5, 0, 0, 0]},
    ),
    "no_packed_sequences": Known(2, 2, {}, {"cu_seqlens": [0]}, {"out": 0, "lse": -inf, "dv": 0}),
    "empty_packed_sequence": Known(
        2,
        5,
        {},
        {"cu_seqlens": ([0, 0, 2], [0, 3, 5])},
        {"out": 4.5, "dv": [0, 0, 0, 1, 1]},
        dim=256,
    ),
    "positions_restart_in_each_sequence": Known(
        3, 5, {}, CAUSAL | {"cu_seqlens": ([0, 1, 3], [0, 2, 5])}, {"out": [1.5, 3.5, 4]}
    ),
    "window_without_causal": Known(4, 4, {}, {"window": (1, 0)}, {"out": [1, 1.5, 2.5, 3.5]}),
    "window_alone": Known(4, 4, {}, {"window": (0, 0)}, {"out": [1, 2, 3, 4]}),
    "kv_length_alone": Known(4, 4, {}, {"kv_lengths": 2}, {"out": 1.5}),
    "one_length_means_padded_self_attention": Known(
        4, 4, {}, CAUSAL | {"kv_lengths": 2}, {"out": [1, 1.5, 1.5, 1.5]}
    ),
    "causal_lines_up_the_real_ends": Known(
        4, 4, {}, CAUSAL | {"q_lengths": 2, "kv_lengths": 3}, {"out": [1.5, 2, 0, 0]}
    ),
    "causal_from_the_first_key": Known(2, 5, {}, CAUSAL | {"q_offset": 0}, {"out": [1, 1.5]}),
    "farthest_offset_and_widest_window": Known(
        2, 2, {}, {"q_offset": 2**30 - 1, "window": (2**30 - 1, 2**40)}, {"out": [1.5, 2]}
    ),
    "soft_cap_comes_before_the_bias": Known(
        1,
        2,
        {},
        {"softcap": 1},
        {"out": 2 - 1 / (1 + exp(2))},
        {"bias": np.array([0, 2], bfloat16)},
    ),
    "soft_cap_of_huge_logits": Known(
        1, 2, {"q": 2**60, "k": [-(2**60), 2**60]}, {"softcap": 30}, {"out": 2, "dq": 0, "dk": 0}
    ),
    "gradient_of_a_sink": Known(1, 1, {}, {}, {"out": 0.5, "dsinks": -16}, SINK),
    "sink_in_empty_and_padded_rows": Known(
        2,
        2,
        {"dlse": [3, 5]},
        {"q_lengths": 1, "kv_lengths": 0},
        {"out": 0, "lse": [0, -inf], "dsinks": 3},
        SINK,
    ),
    "sink_without_keys": Known(2, 0, {"dlse": 1}, {}, {"out": 0, "lse": 0, "dsinks": 2}, SINK),
}
KNOWN["most_negative_bias_in_float32"] = KNOWN["most_negative_bias"]._replace(dtype=np.float32)


@pytest.mark.parametrize("name", KNOWN)
def test_the_reference_gives_the_known_answer(name):
    known = KNOWN[name]
    known.check(call(cuflash.reference, known.arrays(), **known.options))


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        backend.param(name)
        for backend in BACKENDS
        for name, known in KNOWN.items()
        if np.dtype(known.dtype).name in backend.dtypes
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_known_answer(backend, name):
    known = KNOWN[name]
    known.check(backend.run(known.arrays(), **known.options))


@on(*BACKENDS)
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_visible_nan_shows_and_stays_in_its_head(backend, name):
    arrays = Case(batch=(2,), queries=40, keys=150, kv_heads=2).arrays()
    arrays[name][1, 3, 0, 5] = np.nan
    results = backend.run(arrays)
    reached = np.zeros(results["out"].shape, bool)
    reached[1, 3 if name == "q" else slice(None), 0, 5 if name == "v" else slice(None)] = True
    np.testing.assert_array_equal(np.isnan(results["out"]), reached)
    for gradient in ("dq", "dk"):
        assert np.isnan(results[gradient]).any(axis=(1, 3)).tolist() == [[0, 0], [1, 0]]


@on(*BACKENDS)
def test_a_query_of_nan_reaches_neither_another_heads_dbias_nor_padded_keys(backend):
    arrays = Case(batch=(1,), queries=1, keys=8, kv_heads=2).arrays()
    arrays["q"][0, 0, 0] = nan
    arrays["bias"] = np.zeros((2, 1, 8), np.float32)
    results = backend.run(arrays, kv_lengths=[5])
    assert np.isnan(results["dbias"]).any(axis=(1, 2)).tolist() == [True, False]
    assert not results["dk"][0, 5:].any()
    assert not results["dv"][0, 5:].any()


@on(*BACKENDS)
@pytest.mark.parametrize("name", ["q", "k", "v", "dout", "dlse"])
@pytest.mark.parametrize("value", [nan, inf])
def test_a_packed_sequence_of_nan_reaches_no_other(backend, name, value):
    """Its neighbours share tiles with it, on both sides."""
    starts = {"q": [0, 70, 100, 200], "kv": [0, 30, 140, 190]}
    options = {"cu_seqlens": (starts["q"], starts["kv"])}
    arrays = Case(queries=200, keys=190, group=2).arrays()
    expected = tolerance.expect(**arrays, **options)

    def middle(name):
        return slice(*starts["kv" if name in ("k", "v", "dk", "dv") else "q"][1:3])

    arrays[name][middle(name)] = value
    results = backend.run(arrays, **options)
    assert not np.isfinite(results["dk"][middle("dk")]).any()
    for key, result in results.items():
        result, *bounds = (np.delete(x, middle(key), axis=0) for x in (result, *expected[key]))
        tolerance.assert_close({key: result}, {key: tolerance.Expected(*bounds)})


@on(*BACKENDS)
def test_empty_results_merge_to_an_empty_one(backend):
    known = KNOWN["kv_length_of_zero"]
    results = backend.run(known.arrays(), **known.options)
    out, lse = cuflash.merge_attention([results["out"]] * 2, [results["lse"]] * 2)
    known.check(results | {"out": out, "lse": lse})


@on(*BACKENDS)
def test_both_passes_drop_the_same_weights(backend):
    identity, options = np.eye(64, dtype=bfloat16)[:, None], {"dropout": 0.5, "seed": 2**64 - 1}
    zeros = np.zeros_like(identity)
    arrays = {"q": zeros, "k": zeros, "v": identity, "dout": identity}
    results = backend.run(arrays, **options)
    assert set(results["out"].ravel().tolist()) == {0, 1 / 32}
    assert np.array_equal(results["dv"], results["out"].T)
    assert np.array_equal(results["out"], call(cuflash.reference, arrays, **options)["out"])


def test_a_broadcast_mask_under_vmap():
    jax = pytest.importorskip("jax")
    from cuflash.jax import attention

    q, k = np.zeros((1, 4, 4, 64), bfloat16), np.zeros((1, 4, 2, 64), bfloat16)
    v = along_sequence([1, 2, 3, 4], k.shape[1:], bfloat16)[None]
    masks = np.tri(3, 4, dtype=bool).reshape(3, 1, 1, 1, 4)
    out = jax.vmap(lambda mask: attention(q, k, v, mask=mask))(masks)
    assert np.array_equal(out, along_sequence([1, 1.5, 2], (3, *q.shape), bfloat16))


@pytest.mark.slow
@on(NUMPY, JAX, HOPPER, PORTABLE)
@pytest.mark.parametrize("size", [{"batch": (65537,)}, {"kv_heads": 65537}], ids=str)
def test_no_axis_stops_at_65535(backend, size):
    arrays = Case(given=("dout",), **size).arrays()
    results = backend.run(arrays)
    assert np.array_equal(results["out"], arrays["v"])
    assert np.array_equal(results["dv"], arrays["dout"])


@pytest.mark.slow
@on(HOPPER, PORTABLE)
def test_offsets_pass_two_to_the_31(backend):
    cupy = import_cupy()
    examples, keys, dim = 129, 131072, 128
    numbers = np.arange(examples).astype(bfloat16)
    v = cupy.empty((examples, keys, 1, dim), np.uint16)
    for example, bits in enumerate(numbers.view(np.uint16)):
        v[example].fill(int(bits))
    v = v.view(bfloat16)
    rows = (examples, 1, 1, dim)
    q, dout = to_gpu(np.zeros(rows, bfloat16)), to_gpu(np.ones(rows, bfloat16))
    try:
        results = backend.call({"q": q, "k": v, "v": v, "dout": dout})  # q = 0, so any k will do
        assert np.array_equal(results["out"].get(), along_sequence(numbers, rows, bfloat16))
        for example in (0, 64, 128):
            assert (results["dv"][example].get() == bfloat16(1 / keys)).all()
            assert (results["dk"][example].get() == bfloat16(0)).all()
    finally:
        v = results = None
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.slow
@on(HOPPER, PORTABLE)
def test_mask_offsets_pass_two_to_the_32(backend):
    cupy, tokens = import_cupy(), 65792
    v = along_sequence(np.arange(tokens) % 251, (tokens, 1, 64), bfloat16)
    zeros, values = to_gpu(np.zeros_like(v)), to_gpu(v)
    mask = cupy.zeros((tokens, tokens), bool)
    try:
        mask.ravel()[:: tokens + 1] = True
        results = backend.call({"q": zeros, "k": zeros, "v": values, "dout": values, "mask": mask})
        assert np.array_equal(results["out"].get(), v)
        assert np.array_equal(results["dv"].get(), v)
    finally:
        mask = results = None
        cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.slow
@on(HOPPER, PORTABLE)
def test_the_dropout_counter_does_not_wrap(backend):
    """Each head has 2^32 weights."""
    tokens, options = 65536, {"dropout": 0.5, "seed": 1}
    v = Case(keys=tokens).arrays()["v"]
    q, k = np.zeros((tokens, 2, 64), bfloat16), np.zeros_like(v)
    out = backend.run({"q": q, "k": k, "v": v}, **options)["out"]
    assert (out[:, 0] != out[:, 1]).any(axis=-1).all()
    assert (out[: tokens // 2] != out[tokens // 2 :]).any(axis=-1).all()
    tolerance.assert_close({"out": out[:2]}, tolerance.expect(q[:2], k, v, **options))
