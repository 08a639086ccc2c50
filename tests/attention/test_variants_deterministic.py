"""deterministic=True: the same bits on every run, and for an example whatever is in its batch."""

from dataclasses import replace

import numpy as np
import pytest

from cuflash._cuda.device import import_cupy
from cuflash.testing._calls import to_gpu
from cuflash.testing._cases import Case
from cuflash.testing._variants import Normal
from tests.support.backends import BACKENDS, EMULATED, HOPPER, PORTABLE, on
from tests.support.checks import assert_same_bits


def upload_repeated(array, copies):
    """A GPU array of `copies` of this one along the first axis."""
    words = to_gpu(np.ascontiguousarray(array).view(np.uint16))
    return import_cupy().concatenate([words] * copies).view(array.dtype)


SCORES = {"bias": Normal((1, 2048, 2048)), "sinks": Normal((8,))}
RUNS = {
    "plain": ({}, {}),
    "causal_grouped": ({"kv_heads": 2, "group": 4, "options": {"causal": True}}, {}),
    "bias_and_sinks": ({}, SCORES),
    "bias_of_each_key": ({}, SCORES | {"bias": Normal((8, 1, 2048))}),
}


@on(HOPPER, PORTABLE)
@pytest.mark.parametrize("name", RUNS)
def test_every_run_gives_the_same_bits(backend, name):
    changes, operands = RUNS[name]
    case = replace(Case("bfloat16", (1,), 2048, 2048, 8, operands=operands), **changes)
    inputs = {
        key: to_gpu(array) if key in operands else upload_repeated(array, 8)
        for key, array in case.arrays().items()
    }
    first = backend.call(inputs, deterministic=True, **case.options)
    for _ in range(19):
        for key, result in backend.call(inputs, deterministic=True, **case.options).items():
            assert (result.view(np.uint16) == first[key].view(np.uint16)).all(), key


@on(*BACKENDS)
@pytest.mark.parametrize("causal", [False, True])
def test_an_example_gives_the_same_bits_alone_and_in_a_batch(backend, causal):
    tokens = backend.longest
    operands = {
        "q_lengths": np.int32([3, tokens - 9, tokens]),
        "kv_lengths": np.int32([tokens, tokens - 20, 70]),
        "bias": Normal((3, 1, tokens, tokens)),
    }
    arrays = Case(batch=(3,), queries=tokens, keys=tokens, group=2, operands=operands).arrays()
    options = {"deterministic": True, "causal": causal}
    together = backend.run(arrays, **options)
    alone = backend.run({name: array[1:2] for name, array in arrays.items()}, **options)
    assert_same_bits(alone, {name: result[1:2] for name, result in together.items()})


@on(HOPPER, EMULATED[0])
@pytest.mark.parametrize(
    ("dim", "queries", "keys"), [(128, 128, 480), (96, 192, 448), (64, 384, 300)]
)
def test_lengths_that_hide_nothing_change_no_bits(backend, dim, queries, keys):
    """Without lengths, these shapes suit other tiles than the rule's."""
    arrays = Case("bfloat16", (1,), queries, keys, 1, 1, dim, dim).arrays()
    padded = backend.run(arrays | {"kv_lengths": np.int32([keys])}, deterministic=True)
    assert_same_bits(backend.run(arrays, deterministic=True), padded)


@on(HOPPER, PORTABLE)
@pytest.mark.parametrize(("queries", "keys"), [(1, 8192), (1500, 1500)])
def test_a_long_example_gives_the_same_bits_alone_and_among_many(backend, queries, keys):
    arrays = Case("bfloat16", (1,), queries, keys, 1, 2, 128, 128).arrays()
    lengths = np.random.default_rng(0).integers(0, keys, 64, np.int32)
    lengths[37] = keys

    def run(lengths, example):
        inputs = {name: upload_repeated(array, len(lengths)) for name, array in arrays.items()}
        results = backend.call(inputs | {"kv_lengths": to_gpu(lengths)}, deterministic=True)
        return {name: result[example].get() for name, result in results.items()}

    assert_same_bits(run(lengths[37:38], 0), run(lengths, 37))
