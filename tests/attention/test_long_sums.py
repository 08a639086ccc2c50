"""Rows and columns of over 16,384 terms, which the tensor cores must not sum in one run."""

from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash._attention.planning import split
from cuflash._core.datasheets import named_device
from cuflash.testing._cases import Case
from cuflash.testing._tolerance import assert_close, expect
from tests.support.backends import EMULATED, HOPPER, PORTABLE, on
from tests.support.checks import assert_same_bits
from tests.support.executors import plans_of

on_kernels = on(HOPPER, PORTABLE, *EMULATED)
LONG, LONGER, FEW = 6 * 4096, 6 * 16384, 17  # six runs of the output, and six of a gradient
OPTIONS = {"deterministic": True}  # which keeps the keys in one piece


def swamped(count=LONG):
    """Two huge terms that cancel. A float32 sum that holds one of them absorbs all the rest."""
    terms = np.full((count, 1, 32), 2.0**-16, np.float32)
    terms[0], terms[-1] = 2.0**15, -(2.0**15)
    return terms.astype("bfloat16")


@on_kernels
def test_small_terms_reach_the_output_and_dv(backend):
    """Only the runs that hold a huge term lose their small ones."""
    few, many, more = (np.zeros((n, 1, 32), "bfloat16") for n in (FEW, LONG, LONGER))
    out = backend.run({"q": few, "k": many, "v": swamped()}, **OPTIONS)["out"]
    arrays = {"q": more, "k": few[:16], "v": few[:16], "dout": swamped(LONGER)}
    dv = backend.run(arrays, **OPTIONS)["dv"]
    for share in (np.float32(out) * 2**16, np.float32(dv) * 2**16 * 16 / LONGER):
        assert (share > 0.6).all()
        assert (share < 1.01).all()


@on_kernels
def test_high_precision_counts_the_terms_of_a_whole_group(backend):
    dout = np.ascontiguousarray(swamped().reshape(6, -1, 32).swapaxes(0, 1))
    keys = np.zeros((16, 1, 32), "bfloat16")
    arrays = {"q": np.zeros_like(dout), "k": keys, "v": keys, "dout": dout}
    share = np.float32(backend.run(arrays, precision="high", **OPTIONS)["dv"]) * 2**16 * 16 / LONG
    assert (share > 0.6).all()
    assert (share < 1.01).all()


@on(HOPPER, EMULATED[1])
def test_small_terms_reach_the_output_in_decoding(backend):
    few, many = (np.zeros((n, 1, 32), "bfloat16") for n in (1, 4 * LONG))
    values = swamped(4 * LONG)  # four warps share the keys out
    values[-49] = values[-1]  # so that the same warp has both
    values[-1] = values[1]
    with mock.patch.object(split, "_LEAST_DECODE_KEYS", 4 * LONG):  # as in a large batch: one piece
        out = backend.run({"q": few, "k": many, "v": values})["out"]
    assert (np.float32(out) * 2**16 > 0.9).all()


@on_kernels
@pytest.mark.parametrize(("queries", "keys"), [(FEW, 16500), (16500, FEW)])
@pytest.mark.parametrize("precision", ["default", "high"])
def test_values_with_a_mean_and_maxima_that_move(backend, queries, keys, precision):
    case = Case("float16", (), queries, keys, 1, 2, 32, 32, sharpness=3, mean=1)
    options = OPTIONS | {"precision": precision}
    arrays = case.arrays()
    assert_close(backend.run(arrays, **options), expect(**arrays, **options))


@on_kernels
def test_a_short_sequence_has_the_same_bits_in_a_long_batch(backend):
    arrays = Case("bfloat16", (), FEW, 16500, 1, 1, 32, 32, given=(), mean=1).arrays()
    cut = arrays | {name: arrays[name][:9000] for name in "kv"}
    assert_same_bits(*(backend.run(x, kv_lengths=9000, **OPTIONS) for x in (arrays, cut)))


def test_only_long_calls_pay():
    def long_kernels(tokens, queries=None, **options):
        k = np.empty((tokens, 4, 64), "bfloat16")
        q = k[:queries]

        def both_passes():
            cuflash.attention_vjp(q, k[:, :1], k[:, :1], **options)[1](q)

        plans = plans_of(both_passes, named_device("H100"))
        return sum("kLongSums" in dict(x.constants) for plan in plans for x in plan.kernels)

    assert long_kernels(16385) == 2
    assert long_kernels(2**16, queries=128) == 0  # split into short pieces
    assert long_kernels(16384) == long_kernels(2**20, window=(4096, 0)) == 0
