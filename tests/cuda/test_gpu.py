"""What only a GPU can show: streams, graphs, threads, DLPack, compilation and large problems."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash._cuda.compile import _loaded
from cuflash._cuda.device import import_cupy
from cuflash.testing import _mods as mods
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._calls import call
from cuflash.testing._cases import Case, arguments
from cuflash.testing._variants import Normal, Pattern, Segments
from tests.support.backends import HOPPER, PORTABLE, PORTABLE_99K, on
from tests.support.choices import choosing
from tests.support.every_kernel import download, upload
from tests.support.streams import capture, stall

pytestmark = pytest.mark.gpu

SMALL = Case(batch=(2,), queries=200, keys=300, kv_heads=2, group=2)


@pytest.fixture
def cupy():
    module = import_cupy()
    yield module
    module.get_default_memory_pool().free_all_blocks()


def overwrite(targets, sources):
    """Enqueues the copies on the current stream."""
    for name, source in sources.items():
        targets[name].data.copy_from_device_async(source.data, source.nbytes)


@on(HOPPER, PORTABLE)
def test_runs_on_the_current_stream(backend, cupy):
    """The right inputs arrive late on the stream, so work on any other stream would miss them."""
    arrays = replace(SMALL, seed=1).arrays()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs, late = upload(SMALL.arrays()), upload(arrays)
        call(cuflash, inputs, backend=backend.family)
        stream.synchronize()
        stall(cupy)
        overwrite(inputs, late)
        results = download(call(cuflash, inputs, backend=backend.family))
    tolerance.assert_close(results, tolerance.expect(**arrays))


@on(HOPPER, PORTABLE)
def test_a_captured_graph_replays_on_new_values(backend, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = upload(SMALL.arrays())
        call(cuflash, inputs, backend=backend.family, causal=True)
        stream.begin_capture()
        try:
            results = call(cuflash, inputs, backend=backend.family, causal=True)
        finally:
            graph = stream.end_capture()
        for seed in (1, 2):
            arrays = replace(SMALL, seed=seed).arrays()
            overwrite(inputs, upload(arrays))
            graph.launch(stream)
            tolerance.assert_close(download(results), tolerance.expect(**arrays, causal=True))


@on(HOPPER, PORTABLE)
@pytest.mark.parametrize(
    ("size", "case"),
    [
        ((1, 64), SMALL),
        ((64, 64), SMALL),
        ((1, 64), replace(SMALL, queries=1, keys=2000, given=())),
    ],
    ids=["by query", "by tile", "decoding"],
)
@pytest.mark.parametrize("in_a_graph", [False, True], ids=["stream", "graph"])
def test_indices_are_read_when_the_kernels_run(backend, cupy, size, case, in_a_graph):
    """They arrive late on the stream, or after the capture, and under the same mask."""
    case = choosing(case, size)
    arrays = replace(case, seed=1).arrays()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs, late = upload(case.arrays()), upload(arrays)
        run = partial(call, cuflash, arguments(inputs, case.options), backend=backend.family)
        run()
        if in_a_graph:
            graph, results = capture(cupy, run)
            graph.launch(stream)
            overwrite(inputs, late)
            graph.launch(stream)
        else:
            stream.synchronize()
            stall(cupy)
            overwrite(inputs, late)
            results = run()
        tolerance.assert_close(
            download(results), tolerance.expect(**arguments(arrays, case.options))
        )


@on(HOPPER, PORTABLE)
def test_threads_share_a_plan(backend, cupy):
    problems = [replace(SMALL, seed=seed).arrays() for seed in range(4)]
    uploaded = [upload(arrays) for arrays in problems]
    cupy.cuda.Device().synchronize()

    def work(inputs):
        first = download(call(cuflash, inputs, backend=backend.family))  # the thread's first CUDA
        with cupy.cuda.Stream(non_blocking=True):
            later = [call(cuflash, inputs, backend=backend.family) for _ in range(10)]
            return [first, *map(download, later)]

    with ThreadPoolExecutor(len(problems)) as pool:
        for arrays, runs in zip(problems, pool.map(work, uploaded), strict=True):
            expected = tolerance.expect(**arrays)
            for results in runs:
                tolerance.assert_close(results, expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_takes_other_gpu_arrays_through_dlpack(dtype, cupy):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX is installed without its CUDA plugin")
    arrays = replace(SMALL, dtype=dtype).arrays()
    inputs = jax.device_put(arrays)
    results = call(cuflash, inputs)
    assert all(isinstance(result, cupy.ndarray) for result in results.values())
    tolerance.assert_close(download(results), tolerance.expect(**arrays))


@on(HOPPER, PORTABLE)
def test_a_new_scale_or_length_compiles_nothing(backend):
    backend.check(SMALL)
    compiled = len(_loaded)
    backend.check(replace(SMALL, options={"scale": -0.3}))
    backend.check(replace(SMALL, queries=1, keys=1500))
    backend.check(replace(SMALL, batch=(3,), queries=700, keys=9))
    assert len(_loaded) == compiled


@on(HOPPER, PORTABLE)
def test_a_new_seed_length_or_offset_compiles_nothing(backend):
    def check(seed, lengths, offsets, **options):
        operands = {"kv_lengths": np.int32(lengths), "q_offset": np.int32(offsets)}
        options |= {"seed": seed, "dropout": 1 / (2 + seed % 7)}
        backend.check(replace(SMALL, options=options, operands=operands))

    check(0, [300, 10], [100, 0])
    compiled = len(_loaded)
    check(2**64 - 1, [0, 129], [-7, 500])
    check(5, [128, 299], [0, 64], window=(70, 3), q_lengths=[1, 200])
    backend.check(
        replace(SMALL, options={"dropout": 0.9, "seed": 6, "q_offset": 9, "q_lengths": 3})
    )
    backend.check(
        replace(SMALL, batch=(), options={"dropout": 0.1, "seed": 7, "cu_seqlens": [0, 9, 200]})
    )
    assert len(_loaded) == compiled


@on(HOPPER, PORTABLE)
def test_new_arguments_of_a_mod_compile_nothing(backend):
    def check(gain, reach, prefix):
        options = {
            "score_mod": partial(mods.TABLE, gain=gain, reach=reach),
            "mask_mod": mods.PREFIX,
        }
        operands = {
            "score_mod.table": Normal((4, 2 * reach + 1)),
            "mask_mod.prefix": np.int32(prefix),
        }
        backend.check(replace(SMALL, options=options, operands=operands))

    check(0.5, 3, [0, 250])
    compiled = len(_loaded)
    check(-1.0, 100, [130])
    assert len(_loaded) == compiled


@on(HOPPER, PORTABLE)
def test_a_captured_variant_replays_on_new_lengths_and_masks(backend, cupy):
    options = {"causal": True, "deterministic": True}

    def arrays_for(seed, q_lengths, kv_lengths):
        operands = {
            "q_lengths": np.int32(q_lengths),
            "kv_lengths": np.int32(kv_lengths),
            "mask": Pattern((2, 1, 200, 300), patch=128),
        }
        return replace(SMALL, head_dim=128, value_dim=128, operands=operands, seed=seed).arrays()

    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs = upload(arrays_for(0, [5, 0], [3, 100]))
        call(cuflash, inputs, backend=backend.family, **options)
        stream.begin_capture()
        try:
            results = call(cuflash, inputs, backend=backend.family, **options)
        finally:
            graph = stream.end_capture()
        for arrays in (arrays_for(1, [200, 129], [300, 257]), arrays_for(2, [64, 200], [0, 70])):
            overwrite(inputs, upload(arrays))
            graph.launch(stream)
            tolerance.assert_close(download(results), tolerance.expect(**arrays, **options))


@on(HOPPER, PORTABLE)
def test_a_captured_step_follows_sequences_from_one_kernel_to_the_other(backend, cupy):
    """Decoding runs beside the long sequences, so it must not see an earlier replay's pieces."""
    table = np.arange(3 * 64, dtype=np.int32).reshape(3, 64)
    mixes = ([200, 1, 3], [1024, 900, 17]), ([2, 64, 1], [1000, 300, 1024]), ([1] * 3, [9, 600, 1])
    steps = []
    for seed, (q_lengths, kv_lengths) in enumerate(mixes):
        lengths = {"q_lengths": np.int32(q_lengths), "kv_lengths": np.int32(kv_lengths)}
        case = replace(SMALL, batch=(3,), keys=1024, given=(), pool=(table.size, 16), seed=seed)
        steps.append(replace(case, operands=lengths | {"page_table": table}).arrays())

    with cupy.cuda.Stream(non_blocking=True) as stream:
        inputs, uploaded, found = upload(steps[0]), [upload(x) for x in steps], []
        attend = partial(call, cuflash, inputs, backend=backend.family, causal=True)
        attend()
        graph, results = capture(cupy, attend)
        for arrays in uploaded:
            overwrite(inputs, arrays)
            graph.launch(stream)
            found.append({name: cupy.ndarray(x.shape, x.dtype) for name, x in results.items()})
            overwrite(found[-1], results)
        for arrays, own in zip(steps, found, strict=True):
            tolerance.assert_close(download(own), tolerance.expect(**arrays, causal=True))


LARGE = [
    Case("bfloat16", (2,), 2100, 2100, 1, 1, 64, 64, options={"causal": True}),
    Case("float16", (2,), 1030, 2050, 1, 2, 128, 128),
    Case("bfloat16", (2,), 1500, 1100, 1, 2, 128, 128, options={"causal": True}),
    Case("bfloat16", (2,), 1300, 1700, 1, 1, 256, 256, options={"causal": True}),
    Case("float32", (2,), 1100, 1300, 1, 2, 64, 64, options={"causal": True}),
]


@pytest.mark.parametrize(
    ("backend", "index"),
    [
        backend.param(index)
        for backend in (HOPPER, PORTABLE, PORTABLE_99K)
        for index, case in enumerate(LARGE)
        if case.dtype in backend.dtypes
    ],
)
def test_many_more_tiles_than_multiprocessors(backend, index):
    """Each of 4 x 9 key heads is one of two problems, so a small reference checks every element."""
    case = LARGE[index]
    choice = np.random.default_rng(0).integers(2, size=(4, 9))
    arrays = case.arrays()

    def spread(array):
        """From (2, length, heads, ...) to (4, length, 9 * heads, ...)."""
        return np.concatenate([array[column] for column in choice.T], axis=2)

    inputs = upload({name: spread(array) for name, array in arrays.items()})
    results = download(backend.call(inputs, **case.options))
    expected = tolerance.expect(**arrays, **case.options)
    for name, result in results.items():
        whole = tolerance.Expected(*map(spread, expected[name]))
        tolerance.assert_close({name: result}, {name: whole})


STARTS = np.int32([0, 1, 130, 130, 900, 1156, 1200, 2450])
LARGE_VARIANTS = {
    "packed": ("bfloat16", 64, {"causal": True}, {"cu_seqlens": STARTS}),
    "segments": ("float16", 128, {"causal": True}, {"segment_ids": Segments((2500,), 400, False)}),
    "block_sparse": (
        "float16",
        128,
        {"block_mask": partial(cuflash.BlockMask)},
        {"block_mask.blocks": Pattern((20, 20), patch=2)},
    ),
    "window": ("bfloat16", 64, {"window": (700, 130)}, {}),
}


@on(HOPPER, PORTABLE)
@pytest.mark.parametrize("name", LARGE_VARIANTS)
def test_variants_with_many_more_tiles_than_multiprocessors(backend, name):
    """All 24 heads are the same problem, so a reference for one checks every element."""
    dtype, dim, options, operands = LARGE_VARIANTS[name]
    arrays = Case(dtype, (), 2500, 2500, 1, 1, dim, dim, operands=operands).arrays()
    expected = tolerance.expect(**arguments(arrays, options))
    inputs = {key: x if key in operands else x.repeat(24, axis=1) for key, x in arrays.items()}
    for key, result in download(backend.call(upload(inputs), **options)).items():
        whole = tolerance.Expected(*(np.broadcast_to(x, result.shape) for x in expected[key]))
        tolerance.assert_close({key: result}, {key: whole})


@on(HOPPER, PORTABLE)
def test_dropout_with_many_more_tiles_than_multiprocessors(backend):
    """No two heads drop alike, and the reference runs for the first one only."""
    options = {"dropout": 0.2, "seed": 2**40 + 3}
    arrays = Case("bfloat16", (), 2100, 2100, 24, 1, 128, 128).arrays()
    results = download(backend.call(upload(arrays), **options))
    first_head = tolerance.expect(**{name: x[:, :1] for name, x in arrays.items()}, **options)
    tolerance.assert_close({name: x[:, :1] for name, x in results.items()}, first_head)

    # Both passes drop the same weights in every head: out . dout and v . dv are the same sum.
    rows, columns = (
        results[result].astype(float) * arrays[factor].astype(float)
        for result, factor in [("out", "dout"), ("dv", "v")]
    )
    difference = rows.sum(axis=(0, 2)) - columns.sum(axis=(0, 2))
    spread = np.sqrt(np.square(rows).sum(axis=(0, 2)) + np.square(columns).sum(axis=(0, 2)))
    assert (abs(difference) < 5 * 2.0**-8 * spread).all()


@on(HOPPER, PORTABLE)
def test_a_million_tokens_in_linear_memory(backend, cupy):
    tokens, rows = 2**20, 4
    case = Case(queries=tokens, keys=tokens, head_dim=32, value_dim=32, given=("dout",))
    arrays = case.arrays()
    inputs = upload(arrays)

    bytes_per_token = []
    for length in (2**14, 2**17, tokens):
        pool = cupy.cuda.MemoryPool()  # it never shrinks, so its final size is its peak
        with cupy.cuda.using_allocator(pool.malloc):
            prefixes = {name: array[:length] for name, array in inputs.items()}
            results = download(call(cuflash, prefixes, backend=backend.family, causal=True))
        bytes_per_token.append(pool.total_bytes() / length)
    assert max(bytes_per_token) <= 1.01 * bytes_per_token[0]
    assert all(np.isfinite(result).all() for result in results.values())

    # A causal row depends only on the keys up to it, and the last keys only on the last rows.
    for stop in (rows, 2**16 + 2, tokens):
        last = slice(stop - rows, stop)
        q, k, v, dout = (
            arrays["q"][last],
            arrays["k"][:stop],
            arrays["v"][:stop],
            arrays["dout"][last],
        )
        expected = {
            name: tolerance.Expected(value[-rows:], error[-rows:])
            for name, (value, error) in tolerance.expect(q, k, v, dout, causal=True).items()
        }
        names = results if stop == tokens else ("out", "lse", "dq")
        tolerance.assert_close({name: results[name][last] for name in names}, expected)
        # Over so many terms the elementwise bound is wide. In the norm, only truncation adds up.
        allowed = tolerance.Arithmetic.of(q.dtype, "default").summed(tokens)
        for name in names:
            exact = expected[name].value
            error = np.linalg.norm(results[name][last].astype(float) - exact)
            assert error <= allowed * np.linalg.norm(exact), (name, stop)
