"""`append_kv`: plain, paged and packed, against the reference, bit for bit."""

from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash._cache import append
from cuflash._core.datasheets import named_device
from cuflash._cuda.device import import_cupy
from cuflash.testing._caches import _twin
from cuflash.testing._calls import memory_of
from cuflash.testing._cases import Layout, arguments
from tests.support.backends import EMULATED_PORTABLE, NUMPY, PORTABLE, on
from tests.support.executors import plans_of
from tests.support.inputs import normal

FP8 = "float8_e4m3fn"
ON_DEVICE = (PORTABLE, EMULATED_PORTABLE)
TABLE = [[7, 2, 5], [0, 8, 3], [6, 1, 4]]
CALLS = {  # the leading axes of the caches and of the new rows, and the index data
    "plain": ((3, 12), (3, 5), {"kv_lengths": [12, 5, 9]}),
    "one length": ((3, 12), (3, 1), {"kv_lengths": 7}),
    "no batch": ((5,), (5,), {"kv_lengths": 5}),
    "paged": ((9, 4), (3, 5), {"kv_lengths": [12, 5, 9], "page_table": TABLE}),
    "freed pages": ((9, 4), (2,), {"kv_lengths": 7, "page_table": [-1, 3, -1]}),
    "packed": (
        (20,),
        (9,),
        {"kv_lengths": [6, 2, 9], "cu_seqlens.q": [1, 4, 4, 8], "cu_seqlens.kv": [2, 8, 10, 19]},
    ),
    "packed pages": (
        (9, 4),
        (9,),
        {"kv_lengths": [12, 0, 6], "page_table": TABLE, "cu_seqlens": [1, 2, 2, 8]},
    ),
    "unused sequences": (
        (9, 4),
        (9,),
        {"kv_lengths": [5, 9, -1], "page_table": TABLE, "cu_seqlens": [0, 5, -1, -1]},
    ),
}


def arrays_of(cache, new, indices, dtype="bfloat16", dims=(16, 24), layouts=None):
    shapes = {"k_cache": (*cache, 2, dims[0]), "v_cache": (*cache, 2, dims[1])}
    shapes |= {"k": (*new, 2, dims[0]), "v": (*new, 2, dims[1])}
    rows = {
        name: normal(shape, dtype, (layouts or {}).get(name), seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return rows | {name: np.array(x, np.int32) for name, x in indices.items()}


def run(module, arrays):
    pair = tuple(arrays[name] for name in arrays if "." in name)
    given = arguments(arrays, {"cu_seqlens": pair} if pair else {})
    assert module.append_kv(**{"v_cache": None, "v": None} | given) is None
    return {}


def check(backend, arrays):
    """Every byte in and around every array must be as the reference leaves it."""
    exact, found = ({name: _twin(x) for name, x in arrays.items()} for _ in range(2))
    for name in {"k", "v"} & arrays.keys():  # these may be broadcast
        exact[name] = found[name] = arrays[name]
    run(cuflash.reference, exact)
    checks = append.check_lengths if backend is NUMPY else mock.DEFAULT
    with mock.patch.object(append, "check_lengths", checks):
        backend._call(lambda own: run(cuflash, own), found)
    for name in arrays:
        assert np.array_equal(memory_of(found[name])[0], memory_of(exact[name])[0]), name
    return found


def test_the_reference_ends_each_sequence_at_its_length():
    pool, k = np.zeros((3, 2, 1, 1)), np.arange(1.0, 6).reshape(5, 1, 1)
    indices = {"cu_seqlens": [0, 3, 5], "kv_lengths": [4, 1], "page_table": [[2, 0], [1, -1]]}
    cuflash.reference.append_kv(pool, None, k, None, **indices)
    assert pool.reshape(3, 2).tolist() == [[2, 3], [5, 0], [0, 1]]


@pytest.mark.quick
@on(NUMPY, *ON_DEVICE)
@pytest.mark.parametrize("name", CALLS)
def test_the_new_rows_end_at_the_lengths(backend, name):
    arrays = arrays_of(*CALLS[name])
    assert check(backend, arrays)["k_cache"].tobytes() != arrays["k_cache"].tobytes()


def into_fp8(arrays):
    return arrays | {x: normal(arrays[x].shape, FP8) for x in ("k_cache", "v_cache")}


@on(NUMPY, *ON_DEVICE)
@pytest.mark.parametrize(
    ("name", "dtype", "dims"),
    [("packed pages", "bfloat16", (32, 16)), ("plain", "float32", (35, 7))],
)
def test_an_fp8_cache_gets_the_rows_over_their_scales(backend, name, dtype, dims):
    arrays = into_fp8(arrays_of(*CALLS[name], dtype, dims))
    arrays["k"][..., :5] = 1, -3e38, np.inf, -np.nan, 0
    scales = {"k_scale": np.float32([0.25, 0]), "v_scale": np.float32([0.003, -70])}
    found = check(backend, arrays | scales)["k_cache"][..., :5].astype(float)
    written = found[np.isnan(found[..., 0, 3])]
    assert len(written) > 5
    assert np.all(written[..., [0, 1, 2, 4]] == [[4, -448, 448, 0], [448, -448, 448, 0]])


@on(NUMPY, PORTABLE)
def test_a_scale_may_be_a_number_and_fp8_rows_are_copied(backend):
    arrays = into_fp8(arrays_of(*CALLS["no batch"]))
    right = arrays | {"k_cache": (arrays["k"] * 4).astype(FP8), "v_cache": arrays["v"].astype(FP8)}
    backend._call(lambda own: cuflash.append_kv(**own, k_scale=0.25) or {}, arrays)
    copied = check(backend, into_fp8(arrays) | {x: right[f"{x}_cache"].copy() for x in "kv"})
    for name in ("k_cache", "v_cache"):
        assert arrays[name].tobytes() == right[name].tobytes() == copied[name].tobytes()


def test_scales_need_rows_to_round():
    arrays = arrays_of(*CALLS["plain"])
    with pytest.raises(TypeError, match="k_scale is given for a cache of bfloat16"):
        cuflash.append_kv(**arrays, k_scale=2)
    with pytest.raises(ValueError, match=r"v_scale has shape \(3,\)"):
        cuflash.append_kv(**into_fp8(arrays), v_scale=np.ones(3, np.float32))
    with pytest.raises(TypeError, match="such rows are copied, so they take no scales"):
        cuflash.append_kv(**arrays_of(*CALLS["plain"], FP8), k_scale=2)


@on(NUMPY, *ON_DEVICE)
@pytest.mark.parametrize("name", ["plain", "paged", "packed pages"])
@pytest.mark.parametrize(("dtype", "dims"), [("float16", (35, 1)), ("float32", (576, 13))])
def test_any_views_and_widths(backend, name, dtype, dims):
    layouts = {
        "k_cache": Layout(swap=(-3, -2), offset=1),
        "v_cache": Layout(steps=((-4, -1), (-1, 2))),
        "k": Layout(steps=((-3, -2),), padding=((-1, 3),)),
        "v": Layout(swap=(-2, -1), steps=((-2, 0),)),
    }
    check(backend, arrays_of(*CALLS[name], dtype, dims, layouts))


@on(NUMPY, *ON_DEVICE)
def test_batch_axes_that_do_not_merge(backend):
    indices = {"kv_lengths": [4, 9, 2]}
    check(backend, arrays_of((2, 3, 9), (2, 3, 2), indices, layouts={"k": Layout(swap=(-5, -4))}))


@on(NUMPY, *ON_DEVICE)
def test_a_cache_of_keys_alone(backend):
    check(backend, {n: x for n, x in arrays_of(*CALLS["paged"]).items() if n[0] != "v"})


@on(NUMPY, *ON_DEVICE)
@pytest.mark.parametrize(("cache", "new"), [((2, 4), (2, 0)), ((0, 4), (0, 1)), ((2, 0), (2, 0))])
def test_nothing_to_write(backend, cache, new):
    check(backend, arrays_of(cache, new, {"kv_lengths": new[-1]}))


@pytest.mark.quick
@on(*ON_DEVICE)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("plain", {"kv_lengths": [14, 2, 0]}),
        ("plain", {"kv_lengths": [2**31 - 1, -(2**31), 17]}),
        ("paged", {"kv_lengths": [14, 3, 9], "page_table": [[7, 2, 5], [0, 8, 3], [6, -1, 9]]}),
        ("packed", {"kv_lengths": [8, 2, 2]}),
        ("packed", {"cu_seqlens.kv": [2, 8, -1, -1]}),
        ("packed pages", {"kv_lengths": [12, 9, 6], "cu_seqlens": [-4, 7, 3, 99]}),
    ],
)
def test_a_device_drops_the_rows_that_have_no_place(backend, name, changes):
    cache, new, indices = CALLS[name]
    check(backend, arrays_of(cache, new, indices | changes))


@pytest.mark.parametrize("name", CALLS)
def test_attention_finds_each_new_row_at_its_query(name):
    arrays = check(NUMPY, arrays_of(*CALLS[name], "float32"))
    pair = tuple(arrays[name] for name in arrays if "." in name)
    given = arguments(arrays, {"cu_seqlens": pair} if pair else {})
    q, v, *caches = (given.pop(name) for name in ("k", "v", "k_cache", "v_cache"))
    out, lse = cuflash.attention(q, *caches, window=(0, 0), return_lse=True, **given)
    assert np.isfinite(lse).any()
    np.testing.assert_array_equal(out[np.isfinite(lse)], v[np.isfinite(lse)])


@pytest.mark.parametrize("name", CALLS)
def test_it_is_one_launch_without_scratch(name):
    arrays = arrays_of(*CALLS[name], layouts={"k_cache": Layout(offset=1)})
    (plan,) = plans_of(lambda: run(cuflash, arrays), named_device("H100"))
    assert (len(plan.steps), plan.scratch_bytes) == (1, 0)


def zeros(*shape, dtype="bfloat16"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("plain", {"kv_lengths": [13, 5, 9]}, ValueError, "kv_lengths holds 13"),
        ("plain", {"kv_lengths": [12, 4, 9]}, ValueError, "gives 4 keys to .* 5 new rows"),
        ("plain", {"kv_lengths": None}, TypeError, "kv_lengths is None"),
        ("plain", {"kv_lengths": [5, 5]}, ValueError, r"kv_lengths has shape \(2,\)"),
        ("plain", {"k": zeros(2, 5, 2, 16)}, ValueError, "k_cache has shape .* k's batch axes"),
        ("plain", {"k": zeros(2, 16)}, ValueError, r"k has shape \(2, 16\)"),
        ("plain", {"k": zeros(3, 5, 1, 16)}, ValueError, r"k_cache has .* \(3, 12, 1, 16\)"),
        ("plain", {"v": zeros(3, 4, 2, 24)}, ValueError, r"v has shape .* \(3, 5, 2, 24\)"),
        ("plain", {"v_cache": zeros(3, 9, 2, 24)}, ValueError, "v_cache has shape"),
        ("plain", {"v": None}, TypeError, "v is of type NoneType"),
        ("plain", {"v": zeros(3, 5, 2, 24, dtype="float16")}, TypeError, "v has dtype float16"),
        ("plain", {"k": zeros(3, 5, 2, 16, dtype="int32")}, TypeError, "k has dtype int32"),
        ("plain", {"cu_seqlens": [0, 5]}, ValueError, r"\(T, Hkv, D\) with cu_seqlens"),
        ("freed pages", {"kv_lengths": 5}, ValueError, "page_table holds -1"),
        ("freed pages", {"page_table": [0, 9, 0]}, ValueError, "page_table holds 9"),
        ("freed pages", {"k_cache": zeros(4, 2, 16)}, ValueError, "k_cache .* with a page_table"),
        ("packed", {"kv_lengths": [7, 2, 9]}, ValueError, "kv_lengths holds 7"),
        ("packed", {"cu_seqlens.kv": [2, 8, -1, -1]}, ValueError, "gives 0 keys"),
        ("packed pages", {"kv_lengths": [1, 0, 5]}, ValueError, "gives 5 keys to .* 6 new rows"),
        ("packed pages", {"cu_seqlens": [0, 2, 1, 8]}, ValueError, "falls from 2 to 1"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(name, changes, error, message):
    arrays = arrays_of(*CALLS[name]) | changes
    before = arrays["k_cache"].tobytes()
    with pytest.raises(error, match=message):
        run(cuflash, arrays)
    assert arrays["k_cache"].tobytes() == before


def test_a_cache_is_writable_memory_of_its_own():
    both, new = zeros(8, 2, 1, 4), zeros(2, 1, 4)
    k_cache, v_cache = both[:, 0], both[:, 1]
    repeated = np.lib.stride_tricks.as_strided(both.view(np.uint16), k_cache.shape, (0, 0, 2))
    for rows, message in (
        ((k_cache, v_cache, k_cache[:2], new), "k_cache overlaps k"),
        ((k_cache, v_cache, v_cache[:2], new), "v_cache overlaps k"),
        ((k_cache, k_cache, new, new), "k_cache overlaps v_cache"),
        ((k_cache, np.broadcast_to(new[0], (8, 1, 4)), new, new), "v_cache is read-only"),
        ((repeated.view(both.dtype), zeros(8, 1, 4), new, new), "k_cache has strides"),
    ):
        with pytest.raises(ValueError, match=message):
            cuflash.append_kv(*rows, kv_lengths=5)
    cuflash.append_kv(k_cache, v_cache, new + 1, new + 2, kv_lengths=5)
    assert both[3, :, 0, 0].tolist() == [1, 2]


@pytest.mark.gpu
def test_a_graph_appends_where_the_lengths_now_say():
    cupy = import_cupy()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cache, k = cupy.zeros((3, 2, 1, 8), np.float32), cupy.zeros((1, 1, 8), np.float32)
        length = cupy.zeros((), np.int32)

        def step():
            k[...] += 1
            length[...] += 1
            cuflash.append_kv(cache, None, k, None, kv_lengths=length, page_table=[2, 0])

        step()
        stream.begin_capture()
        step()
        graph = stream.end_capture()
        for _ in range(4):  # the last has no place
            graph.launch(stream)
        assert cache[..., 0, 0].get().tolist() == [[3, 4], [0, 0], [1, 2]]


@pytest.mark.gpu
def test_debugging_refuses_what_a_device_would_drop(monkeypatch):
    monkeypatch.setenv("CUFLASH_DEBUG", "1")
    cupy = import_cupy()
    cache, k = cupy.zeros((4, 1, 8), np.float32), cupy.zeros((2, 1, 8), np.float32)
    for length in (1, 5):
        with pytest.raises(ValueError, match="kv_lengths"):
            cuflash.append_kv(cache, None, k, None, kv_lengths=cupy.array(length, np.int32))
