"""The float64 check that `demo` and `bench` share."""

import tracemalloc

import numpy as np
import pytest

from cuflash import reference
from cuflash.bench import _check
from cuflash.bench._check import RESULTS, Exact, Sample, WrongResultError, verify


def make_inputs(queries, keys, batch=2, heads=4, kv_heads=2):
    random = np.random.default_rng(0)
    shapes = {
        "q": (queries, heads, 8),
        "k": (keys, kv_heads, 8),
        "v": (keys, kv_heads, 5),
        "dout": (queries, heads, 5),
    }
    return {name: random.standard_normal((batch, *shape)) for name, shape in shapes.items()}


def dense(inputs, dout, **options):
    out, backward = reference.attention_vjp(inputs["q"], inputs["k"], inputs["v"], **options)
    grads = backward(dout)
    return dict(zip(RESULTS, (out, grads.dq, grads.dk, grads.dv), strict=True))


@pytest.mark.parametrize("budget", [1, 10**6])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(100, 100), (70, 130), (130, 70), (20, 3)])
def test_blocks_add_up_to_the_dense_reference(monkeypatch, queries, keys, causal, budget):
    monkeypatch.setattr(_check, "_BLOCK_PAIRS", 1)
    inputs = make_inputs(queries, keys)
    exact = Exact(inputs, budget, causal=causal, scale=0.7)
    assert exact.whole == (budget > 1)
    for name, result in dense(inputs, exact.dout, causal=causal, scale=0.7).items():
        assert exact.error(name, result).relative < 1e-13


@pytest.mark.parametrize("budget", [1, 10**6])
def test_the_figures_mean_what_they_say(budget):
    inputs = make_inputs(100, 100)
    exact = Exact(inputs, budget, causal=True)
    for name, result in dense(inputs, exact.dout, causal=True).items():
        assert exact.error(name, result.astype(np.float16)).over_floor == pytest.approx(1)
        assert exact.error(name, 1.25 * result).relative == pytest.approx(0.25)


def test_memory_stays_far_below_the_score_matrix(monkeypatch):
    monkeypatch.setattr(_check, "_BLOCK_PAIRS", 1)
    inputs = make_inputs(1500, 1500, batch=1, heads=1, kv_heads=1)
    tracemalloc.start()
    exact = Exact(inputs, 10**7, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert exact.whole
    assert peak < 8 * 1500**2 / 4


@pytest.mark.parametrize(
    ("found", "exact"),
    [
        ([1.001, 1], 1),
        ([np.nan, 1], 1),
        ([1, np.nan], 1),
        ([1, np.inf], 1),
        ([1, 1], np.nan),
        ([1e-9, 1], 0),
        ([3e38, 1], 1e39),
    ],
)
def test_a_wrong_sample_never_passes_nor_does_nan_anywhere(found, exact):
    with pytest.raises(WrongResultError):
        verify({"out": np.float32(found)}, [Sample("out", slice(1), np.float64([exact]))], 1e-4)
