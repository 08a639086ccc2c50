"""A page table may hold -1, and a pool NaN, wherever no query looks."""

import numpy as np
import pytest

import cuflash
from cuflash._attention.arguments import check_call
from cuflash._core.arrays import ArraySpec
from cuflash.reference._variant import Pairs, Variant
from cuflash.testing import _tolerance as tolerance
from tests.support.backends import EMULATED, HOPPER, JAX, NUMPY, PORTABLE_99K, on
from tests.support.inputs import packed, paged


def keys_seen(queries, keys, examples, **options):
    """By the reference's definition, as (examples, keys)."""
    return Pairs((examples, 1, queries, keys), Variant(**options)).visible().any(axis=(1, 2))


@pytest.mark.parametrize("seed", range(60))
def test_an_entry_may_be_minus_one_just_where_no_query_looks(seed):
    random = np.random.default_rng(seed)
    size, pages, is_packed = random.integers(1, 5), 4, seed % 2
    keys = size * pages
    rooms = random.choice([0, 1, 3, keys], 3) if is_packed else [random.choice([1, 3, keys])] * 3
    drawn = {
        "causal": True,
        "window": [(2, None), (0, 0), (None, 1), (2**40, 2**70)][random.integers(4)],
        "q_offset": random.integers(-5, keys + 5, 3) if seed % 4 < 2 else 3,
        "q_lengths": random.integers(0, np.add(rooms, 1)),
    }
    options = {name: x for name, x in drawn.items() if random.random() < 0.5}
    options["kv_lengths"] = random.integers(0, keys + 1, 3)
    seen = [
        keys_seen(room, keys, 1, **{n: x[[i]] if hasattr(x, "shape") else x for n, x in own})
        for i, room in enumerate(rooms)
        for own in [options.items()]
    ]
    seen = np.reshape(seen, (3, pages, size)).any(axis=-1)
    q, pool = np.zeros((3, rooms[0], 1, 1)), np.zeros((1, size, 1, 1))
    if is_packed:
        q, options["cu_seqlens"] = np.zeros((sum(rooms), 1, 1)), np.cumsum([0, *rooms])

    cuflash.attention(q, pool, pool, page_table=seen - 1, **options)
    for entry in np.argwhere(seen):
        table = seen - 1
        table[*entry] = -1
        with pytest.raises(ValueError, match="page_table holds -1; it must be from 0 to 0"):
            cuflash.attention(q, pool, pool, page_table=table, **options)


def test_an_entry_behind_the_window_is_still_a_page_or_minus_one():
    q, pool = np.zeros((1, 1, 1)), np.zeros((2, 4, 1, 1))
    with pytest.raises(ValueError, match="page_table holds 2; it must be from -1 to 1"):
        cuflash.attention(q, pool, pool, page_table=[2, 0], kv_lengths=8, window=(1, 0))


def test_offsets_on_the_device_leave_open_what_a_window_sees():
    q, pool = np.zeros((1, 1, 1)), np.zeros((2, 4, 1, 1))
    call = {"q": q, "k": pool, "v": pool, "page_table": [0, -1], "kv_lengths": 8}
    call["q_offset"] = type("OnDevice", (), ArraySpec((), np.dtype(np.int32))._asdict())
    check_call(call | {"window": (1, 0)}, lambda name, value: value)
    with pytest.raises(ValueError, match="page_table holds -1"):
        check_call(call, lambda name, value: value)


@on(NUMPY, JAX, HOPPER, PORTABLE_99K, *EMULATED)
@pytest.mark.parametrize(("queries", "page_size"), [(1, 16), (5, 7), (150, 16), (150, 64)])
def test_nothing_outside_the_band_reaches_the_result(backend, queries, page_size):
    """Both edges fall within a page and within a tile. Page 0, where -1 is clamped to, is NaN."""
    arrays, plain = paged([420, 333], page_size, queries)
    options = {"window": (37, 2), "q_offset": np.int32([203, 171])}
    seen = keys_seen(queries, plain["k"].shape[1], 2, kv_lengths=plain["kv_lengths"], **options)
    seen = seen.reshape(2, -1, page_size)
    table = np.where(seen.any(axis=-1), 1 + np.arange(seen[..., 0].size).reshape(2, -1), -1)
    for name in "kv":
        arrays[name][...] = np.nan
        rows = plain[name].reshape(*seen.shape, 2, 64)
        arrays[name][1:-1].reshape(rows.shape)[seen] = rows[seen]
    arrays["page_table"] = table.astype(np.int32)
    tolerance.assert_close(backend.run(arrays, **options), tolerance.expect(**plain, **options))
    if backend is NUMPY:
        for function, names in (
            (cuflash.reference.attention, "qkv"),
            (cuflash.attention_weights, "qk"),
        ):
            given = {n: x for n, x in arrays.items() if n in names or len(n) > 1}
            assert np.isfinite(function(**given, **options)).all()


@on(NUMPY, JAX, HOPPER, PORTABLE_99K, *EMULATED)
def test_packed_queries_read_nothing_behind_their_windows(backend):
    counts, lengths, left = [150, 1, 0, 7], [420, 333, 50, 90], 37
    arrays = packed(counts, lengths)[0]
    exact = cuflash.reference.attention(**arrays, window=(left, 0))
    before = backend.run(arrays, window=(left, 0))["out"]
    for ids, count, length in zip(arrays["page_table"], counts, lengths, strict=True):
        behind = np.arange(length - count - left if count else length)
        for name in "kv":
            arrays[name][ids[behind // 16], behind % 16] = np.nan
        ids[: len(behind) // 16] = -1
    assert np.isfinite(before).all()
    assert backend.run(arrays, window=(left, 0))["out"].tobytes() == before.tobytes()
    np.testing.assert_array_equal(cuflash.reference.attention(**arrays, window=(left, 0)), exact)
