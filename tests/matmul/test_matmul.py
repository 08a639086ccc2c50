"""`cuflash.matmul` against float64: in NumPy, in the emulator and on the GPU."""

import contextlib
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import cuflash
from cuflash._core.plan import Policy
from cuflash._cuda import executor
from cuflash._cuda.device import import_cupy
from cuflash._cuda.source import read_source
from cuflash._matmul import api as _matmul
from cuflash._matmul import hopper as matmul_hopper
from cuflash._matmul.problem import LADDER
from cuflash._matmul.tiles import Tiles, candidates
from cuflash.testing._cases import Layout, layouts
from tests.support import emulator
from tests.support.backends import EMULATED_MATMUL, EMULATED_PORTABLE, NUMPY, Emulated, Gpu, on
from tests.support.checks import assert_product
from tests.support.executors import plans_of
from tests.support.inputs import normal

HOPPER = (EMULATED_MATMUL, Gpu("hopper"))
KERNELS = (*HOPPER, EMULATED_PORTABLE, Gpu("portable"))
RUNGS = [*map(Emulated, LADDER), *map(Gpu, LADDER)]
DTYPES = ("bfloat16", "float16", "float32")
TRANSPOSED = Layout(swap=(-1, -2))


def check(backend, a, b, **options):
    result = backend.matmul(a, b, **options)
    assert_product(result, a, b, options.get("precision", "default"))
    return result


@contextlib.contextmanager
def tiled(tiles):
    executor._program.cache_clear()  # another test may have planned the same views
    with mock.patch.object(matmul_hopper, "choose_tiles", return_value=tiles):
        yield


sizes = (
    st.sampled_from([64, 128, 256, 63, 65, 127, 129, 257, 8, 72, 264])
    | st.integers(1, 300)
    | st.sampled_from([1, 2, 7, 0])
)


@st.composite
def calls(draw):
    """The arguments of any valid call."""
    rows, columns, depth = draw(sizes), draw(sizes), draw(sizes)
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3))
    a_shape, b_shape = (
        (depth,) if draw(st.integers(0, 7)) == 7 else (*batch, *core)
        for batch, core in zip(batches.input_shapes, [(rows, depth), (depth, columns)], strict=True)
    )
    dtype, seed = draw(st.sampled_from(DTYPES)), draw(st.integers(0, 99))
    call = {
        name: normal(shape, dtype, draw(st.none() | layouts(len(shape))), seed + (name == "b"))
        for name, shape in {"a": a_shape, "b": b_shape}.items()
    }
    call["precision"] = draw(st.sampled_from(["default", "high", "fast"]))
    out_dtype = draw(st.sampled_from([dtype, dtype, *DTYPES]))
    shape = np.matmul(np.zeros(a_shape, bool), np.zeros(b_shape, bool)).shape
    if shape and draw(st.booleans()):
        call["out"] = draw(layouts(len(shape), writable=True)).empty(shape, out_dtype)
    else:
        call["out_dtype"] = out_dtype
    return call


@on(NUMPY, *KERNELS)
def test_any_shapes_views_and_dtypes(backend):
    @settings(max_examples=round(backend.effort * settings().max_examples))
    @given(calls())
    def run(call):
        result = check(backend, **call)
        assert result.dtype == call.get("out_dtype", result.dtype)

    with mock.patch.object(_matmul, "_TILE", 100):
        run()


@pytest.mark.quick
@on(*RUNGS)
def test_the_ladder_takes_ragged_strided_batches(backend):
    a = normal((2, 131, 45), layout=Layout(steps=((-2, -1),), offset=1))
    check(backend, a, normal((45, 150), layout=TRANSPOSED))


@pytest.mark.quick
@on(*HOPPER)
@pytest.mark.parametrize(
    ("tiles", "a_layout", "b_layout"),
    [
        (Tiles(256, (2, 1), 1), None, None),
        (Tiles(224, (1, 2), 1), TRANSPOSED, None),
        (Tiles(144, (1, 1), 1, height=192), None, TRANSPOSED),
        (Tiles(224, (2, 1), 1), TRANSPOSED, TRANSPOSED),
        (Tiles(128, (1, 2), 3), None, TRANSPOSED),
        (Tiles(200, (2, 1), 1, height=192, swapped=True), None, None),
        (Tiles(112, (1, 2), 1, swapped=True), None, TRANSPOSED),
        (Tiles(64, (2, 1), 2, height=64, swapped=True), TRANSPOSED, None),
    ],
)
def test_every_hopper_tile(backend, tiles, a_layout, b_layout):
    """Several tiles a block, with depths that end both before and after a tile has been written."""
    with tiled(tiles):
        for rows, columns, depth in ((267, 523, 650), (264, 520, 72)):
            a, b = normal((rows, depth), layout=a_layout), normal((depth, columns), layout=b_layout)
            check(backend, a, b)


@on(*HOPPER)
def test_any_tiles_that_the_planner_weighs(backend):
    """Small problems seldom choose large tiles, so this draws among all of the candidates."""

    @settings(max_examples=round(backend.effort * settings().max_examples / 2))
    @given(calls(), st.randoms())
    def run(call, random):
        def choose(planning):
            return random.choice([tiles for _, tiles in candidates(planning)])

        executor._program.cache_clear()
        with mock.patch.object(matmul_hopper, "choose_tiles", choose):
            check(backend, **call)

    run()


@pytest.mark.gpu(arch=90)
def test_overlapping_tiles_write_the_same_bits():
    """The last tiles move back over their neighbours, and either may write last."""
    a, b = normal((264, 1000)), normal((1000, 520), seed=1)
    results = []
    for tiles in (Tiles(256, (2, 1), 1), Tiles(64, (1, 1), 1), Tiles(112, (1, 2), 1, swapped=True)):
        with tiled(tiles):
            results.append(Gpu("hopper").matmul(a, b).tobytes())
    assert len(set(results)) == 1


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("at.advance()) shared.ring.claim(at);", "at.advance()) {}", "which has exited"),
        ("stage()], lane_index())", "stage()], cluster_rank())", "in flight|still copying"),
        ("start % (1 << 14)", "start", "stray bits"),
        ("cluster_share_mbarriers();", ";", "not initialised"),
    ],
)
def test_faults_planted_in_the_cluster_protocol_are_found(right, wrong, report):
    assert (read_source("matmul/hopper.cu") + read_source("hopper/cluster.cuh")).count(right) == 1
    faulty = functools.partial(emulator.run, read=lambda f: read_source(f).replace(right, wrong))
    with (
        tiled(Tiles(64, (2, 1), 1)),
        mock.patch.object(emulator, "run", faulty),
        pytest.raises(emulator.KernelError, match=report),
    ):
        EMULATED_MATMUL.matmul(normal((256, 1024)), normal((1024, 128)))


@on(*KERNELS)
def test_rows_of_the_result_start_and_end_anywhere(backend):
    for columns, offset in itertools.product((1, 6, 9, 25, 64), (0, 3)):
        out = Layout(padding=((-1, 1),), offset=offset).empty((19, columns), "bfloat16")
        check(backend, normal((19, 8)), normal((8, columns)), out=out)


@on(NUMPY, *KERNELS)
def test_a_long_depth_with_few_tiles(backend):
    check(backend, normal((3, 5000)), normal((5000, 21)))


@pytest.mark.quick
@on(NUMPY, *KERNELS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((9,), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 5, 9), (9,)),
        ((3, 1, 9), (9, 5)),
        ((2, 1, 5, 9), (3, 9, 4)),
        ((5, 0), (0, 4)),
        ((0,), (0,)),
        ((0, 9), (9, 4)),
        ((0, 5, 9), (9, 4)),
    ],
)
def test_vectors_broadcasts_and_zero_sizes(backend, a, b):
    check(backend, normal(a), normal(b, seed=1))


@on(NUMPY, *KERNELS)
def test_float32_is_as_accurate_as_float32_arithmetic(backend):
    """Positive terms would show truncated sums as a bias."""
    a, b = (abs(normal(shape, "float32")) for shape in ((40, 2048), (2048, 40)))
    exact = cuflash.reference.matmul(a, b)
    in_order = np.cumsum(a[:, :, None] * b, axis=1, dtype=np.float32)[:, -1]
    assert np.linalg.norm(backend.matmul(a, b) - exact) <= np.linalg.norm(in_order - exact)


@on(NUMPY, *KERNELS)
@pytest.mark.parametrize("precision", ["default", "fast"])
def test_float32_keeps_infinities_nan_and_its_largest_values(backend, precision):
    largest = np.finfo(np.float32).max
    a = np.float32([np.inf, -np.inf, np.nan, 0, 1 / 3, -1.001, largest * 0.999])[:, None]
    b = np.float32([np.inf, -np.inf, np.nan, 0, 1 / 3, -0.999])[None]
    with np.errstate(invalid="ignore"):
        expected = a * b
    np.testing.assert_allclose(backend.matmul(a, b, precision=precision), expected, rtol=2.0**-14)


def plan(a, b, device=emulator.HOPPER, **options):
    """The plan of a call, which is not run."""
    return plans_of(lambda: cuflash.matmul(a, b, **options), device)[0]


@pytest.mark.parametrize("device", [emulator.HOPPER, emulator.CONSUMER])
def test_transposed_and_broadcast_arrays_are_not_copied(device):
    for a, b, out in itertools.product([Layout(), TRANSPOSED], repeat=3):
        arrays = a.empty((3, 264, 72), "float16"), b.empty((72, 520), "float16")
        found = plan(*arrays, device, out=out.empty((3, 264, 520), "float16"))
        assert [kernel.name for kernel in found.kernels] == [f"matmul_{found.family}"]


@pytest.mark.parametrize("shape", [(1792,) * 3, (1793,) * 3, (768, 3072, 16384), (1, 8, 1 << 17)])
def test_the_tiles_fill_an_h100(shape):
    rows, columns, depth = shape
    a, b = np.empty((rows, depth), "float16"), np.empty((depth, columns), "float16")
    steps = plan(a, b, emulator.HOPPER._replace(multiprocessors=132)).steps
    (blocks,) = (step.blocks for step in steps if step.kernel.name == "matmul_hopper")
    assert blocks >= 0.8 * 132


@pytest.mark.parametrize("size", range(1536, 4096, 328))
def test_the_last_wave_is_nearly_full_at_any_size(size):
    square = np.empty((size, size), "float16")
    (launch,) = plan(square, square, emulator.HOPPER._replace(multiprocessors=132)).steps
    constants = dict(launch.kernel.constants)
    waves = -(-launch.params["schedule"]["works"] * launch.kernel.cluster // 132)
    assert size**2 >= 0.8 * waves * 132 * constants["kTileM"] * constants["kTileN"]


@pytest.mark.parametrize("device", [emulator.HOPPER, emulator.CONSUMER])
def test_a_very_long_sum_is_split_even_where_the_tiles_fill_the_gpu(device):
    """The tensor cores truncate, so one sum of it all would fall short by 0.3%."""
    a = np.broadcast_to(np.float16(1), (4096, 1 << 21))
    (launch,) = (x for x in plan(a, a.T, device).steps if "schedule" in x.params)
    assert launch.params["schedule"]["splits"] == 4


@on(*KERNELS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_splits_that_only_the_length_asks_for(backend, dtype):
    rows = 2300 if isinstance(backend, Gpu) else 270
    with mock.patch("cuflash._matmul.call._DEEPEST_SPLIT", 256):
        check(backend, normal((rows, 600), dtype), normal((600, rows), dtype, seed=1))


def test_a_frugal_plan_needs_no_scratch():
    """Exported JAX programs count on it."""
    a, b = np.empty((3, 1 << 16), "float16"), np.empty((1 << 16, 24), "float16")
    assert plan(a, b).scratch_bytes
    (frugal,) = plans_of(lambda: cuflash.matmul(a, b), emulator.HOPPER, Policy(frugal=True))
    assert not frugal.scratch_bytes


square = np.zeros((4, 4), "float32")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": [[1.0]]}, TypeError, "a is of type list"),
        ({"a": square.astype(int)}, TypeError, "a has dtype int64"),
        ({"b": square.astype("float16")}, TypeError, "b has dtype float16; it must match a's"),
        ({"b": square[0, 0, ...]}, ValueError, r"b has shape \(\)"),
        ({"b": square[:3]}, ValueError, "a's 4 columns must match b's 3 rows"),
        ({"a": square.reshape(2, 2, 4), "b": square.reshape(4, 4, 1)}, ValueError, "broadcast"),
        ({"out": square[:3].copy()}, ValueError, r"out has shape \(3, 4\); it must be \(4, 4\)"),
        ({"out": square.astype(int)}, TypeError, "out has dtype int64"),
        ({"out": square.copy(), "out_dtype": "float16"}, TypeError, "must match out_dtype"),
        ({"out": square.T}, ValueError, "out overlaps a"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype is 'int8'"),
        ({"out_dtype": "no such"}, TypeError, "out_dtype is 'no such'"),
        ({"precision": "best"}, ValueError, "precision is 'best'"),
        ({"kernel": "cublas"}, ValueError, "kernel is 'cublas'; it must be one of"),
        ({"kernel": "hopper"}, ValueError, "the arrays are on the CPU"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        cuflash.matmul(**{"a": square, "b": square} | changes)


def test_what_a_gpu_cannot_run_is_named():
    with pytest.raises(ValueError, match="kernel is 'hopper', which cannot run this call"):
        plan(square, square, emulator.CONSUMER, kernel="hopper")
    with pytest.raises(ValueError, match="it takes float16 and bfloat16, not float32"):
        plan(square, square, kernel="tensor_core")
    with pytest.raises(TypeError, match="the result has dtype float64"):
        plan(square, square, out_dtype=float)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["auto", "portable", "shared"])
def test_a_batch_goes_past_65535(kernel):
    check(Gpu(kernel), normal((65537, 1, 1)), normal((65537, 1, 1), seed=1))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["auto", "portable"])
def test_offsets_go_past_32_bits(kernel):
    cupy = import_cupy()
    a, b = normal((47_001, 8), "float16"), normal((8, 47_001), "float16")
    out = cuflash.matmul(cupy.asarray(a), cupy.asarray(b), kernel=kernel)
    assert_product(out[::-1000].get(), a[::-1000], b)


@pytest.mark.gpu
def test_a_chain_of_calls_waits_for_each_result_also_in_a_graph():
    """Each launch starts before the last has ended, and reuses its scratch memory."""
    cupy = import_cupy()
    start = cupy.asarray(normal((1001, 1001), "float16"))
    shift = cupy.asarray(np.roll(np.eye(1001, dtype="float16"), 1, axis=1))

    def chain():
        x = start
        for _ in range(20):
            x = cuflash.matmul(x, shift)
        return x

    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        eager = chain()
        stream.begin_capture()
        captured = chain()
        stream.end_capture().launch(stream)
        for result in (eager, captured):
            assert np.array_equal(result.get(), np.roll(start.get(), 20, axis=1))
