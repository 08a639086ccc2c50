"""Offsets that end in unused sequences, and device offsets that are out of order."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash._attention import bounds
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._cases import Case
from cuflash.testing._variants import pair
from tests.support.backends import BACKENDS, EMULATED, HOPPER, JAX, NUMPY, PORTABLE, on

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def check(backend, arrays, given, meant):
    """Runs with the `given` (q, kv) offsets on the device, and expects what `meant` gives."""
    offsets = {"cu_seqlens.q": np.int32(given[0]), "cu_seqlens.kv": np.int32(given[1])}
    with mock.patch.object(bounds, "check_bounds"):  # NumPy's arrays stand for a device's
        results = backend.run(arrays | offsets, causal=True, cu_seqlens=partial(pair))
    tolerance.assert_close(results, tolerance.expect(**arrays, causal=True, cu_seqlens=meant))


@on(*BACKENDS)
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (([0, 70, 80, 150, -1, -1, -1],) * 2, ([0, 70, 80, 150],) * 2),
        (([3, 140, -1, _LOWEST], [0, 9, 30, -7]), ([3, 140, 140, 140], [0, 9, 30, 30])),
        (([-1, -1], [0, 170]), ([0, 0], [0, 170])),
        (([-9, -2, 40, _HIGHEST],) * 2, ([0, 0, 40, 170],) * 2),
    ],
    ids=["trailing", "unlike sides", "all unused", "leading"],
)
def test_negative_offsets(backend, given, meant):
    check(backend, Case(queries=170, keys=170).arrays(), given, meant)


@on(*BACKENDS)
@pytest.mark.parametrize("seed", range(3))
def test_any_device_offsets_give_the_references_result(backend, seed):
    offsets = tuple(np.random.default_rng(seed).integers(-40, 190, (2, 7)))
    check(backend, Case(queries=170, keys=150).arrays(), offsets, offsets)


@on(NUMPY, JAX, HOPPER, PORTABLE, EMULATED[1])
def test_unused_sequences_of_paged_queries(backend):
    """The keys are long and unequal, so they are balanced, split and combined."""
    random = np.random.default_rng(0)
    shapes = {"q": (9, 2, 32), "k": (10, 64, 1, 32), "v": (10, 64, 1, 32)}
    arrays = {name: random.normal(size=shape).astype(np.float16) for name, shape in shapes.items()}
    table, lengths = np.int32([range(10)] * 2 + [[-1] * 10] * 2), np.int32([600, 70, 640, -1])
    given = {"page_table": table, "kv_lengths": lengths, "cu_seqlens": np.int32([0, 1, 5, -1, -1])}
    results = backend.run(arrays | given, causal=True)
    k, v = (arrays[name].reshape(640, 1, 32) for name in "kv")
    k, v = (np.concatenate([x[:600], x[:70]]) for x in (k, v))
    expected = tolerance.expect(
        arrays["q"], k, v, causal=True, cu_seqlens=([0, 1, 5], [0, 600, 670])
    )
    tolerance.assert_close(results, expected)
    exact = cuflash.reference.attention(**arrays, **given, causal=True)
    np.testing.assert_allclose(exact, expected["out"].value, atol=1e-12)


def test_the_host_refuses_a_negative_offset_before_a_real_one():
    q = np.zeros((5, 1, 8), np.float32)
    with pytest.raises(ValueError, match="cu_seqlens for q holds -1; it must be from 0 to 5"):
        cuflash.attention(q, q, q, cu_seqlens=[0, -1, 4, -1])


@on(JAX, HOPPER, PORTABLE)
def test_host_lengths_of_unused_sequences_beside_device_offsets(backend):
    arrays = Case(queries=20, keys=20).arrays()
    given = arrays | {"cu_seqlens": np.int32([0, 8, 20, -1, -1])}
    expected = tolerance.expect(**arrays, cu_seqlens=[0, 8, 20], kv_lengths=[5, 9])
    tolerance.assert_close(backend.run(given, kv_lengths=[5, 9, -1, -1]), expected)
    with pytest.raises(ValueError, match="kv_lengths holds -2"):
        backend.run(given, kv_lengths=[-2, 9, -1, -1])
