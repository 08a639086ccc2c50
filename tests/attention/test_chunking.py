"""With pages and `deterministic=True`, a token's bits do not depend on the call that it is in."""

from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash._attention.planning import split
from cuflash._core.datasheets import named_device
from cuflash.testing._tolerance import assert_close, expect
from tests.support.backends import EMULATED, HOPPER, NUMPY, PORTABLE_99K, on
from tests.support.checks import assert_same_bits
from tests.support.executors import plans_of
from tests.support.inputs import paged

LENGTH, QUERIES = 4120, 40  # they straddle the start of the third segment


@on(NUMPY, HOPPER, PORTABLE_99K, EMULATED[1])
@pytest.mark.parametrize("window", [None, (2060, 0)])
def test_whole_in_chunks_or_a_token_at_a_time(backend, window):
    arrays, plain = paged([LENGTH], 16, queries=QUERIES)
    options = {"causal": True, "window": window, "deterministic": True, "return_max": True}

    def chunk(start, stop, **more):
        own = {"q": arrays["q"][:, start:stop], "kv_lengths": np.int32([LENGTH - QUERIES + stop])}
        return backend.run(arrays | own | more, **options)

    with mock.patch.object(split, "_SEGMENT_BYTES", 0):  # as a long prompt is: not split
        whole = chunk(0, QUERIES)
    assert_close(whole, expect(**plain, **options))
    roomier = np.pad(arrays["page_table"], [(0, 0), (0, 300)])
    for start, stop, more in [(0, 1, {}), (1, 23, {"page_table": roomier}), (39, 40, {})]:
        assert_same_bits(
            chunk(start, stop, **more), {n: x[:, start:stop] for n, x in whole.items()}
        )
    q, offsets = arrays["q"][0, 3:20], np.int32([0, 16, 17])
    packed = {"q": q, "cu_seqlens": offsets, "kv_lengths": LENGTH - QUERIES + 3 + offsets[1:]}
    packed["page_table"] = arrays["page_table"].repeat(2, axis=0)
    found = backend.run(arrays | packed, **options)
    assert_same_bits(found, {name: x[0, 3:20] for name, x in whole.items()})


@on(HOPPER, EMULATED[1])
def test_one_segment_alone_or_before_others(backend):
    arrays = paged([2050], 16, queries=4)[0]
    whole = backend.run(arrays, causal=True, deterministic=True)
    first = {"q": arrays["q"][:, :1], "kv_lengths": np.int32([2047])}
    found = backend.run(arrays | first, causal=True, deterministic=True)
    assert_same_bits(found, {name: x[:, :1] for name, x in whole.items()})


@pytest.mark.parametrize(("queries", "most"), [(8192, 0), (1, 2**21)])
def test_scratch_does_not_follow_the_tables_room(queries, most):
    q, pool = np.empty((queries, 32, 128), "bfloat16"), np.empty((64, 16, 8, 128), "bfloat16")
    indices = {"page_table": np.zeros(8192, np.int32), "kv_lengths": np.int32(8192)}

    def attend():
        cuflash.attention(q, pool, pool, deterministic=True, **indices)

    assert plans_of(attend, named_device("H100"))[0].scratch_bytes <= most
