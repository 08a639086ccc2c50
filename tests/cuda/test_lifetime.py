"""Memory outlives the work that uses it: under CUDA graphs, across streams, and through DLPack."""

import ctypes
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cuflash
from cuflash._cuda import dlpack, driver, lifetime
from cuflash._cuda.device import find_device, import_cupy
from cuflash.testing._cases import Case
from tests.support import ROOT
from tests.support.every_kernel import CALLS, download, upload
from tests.support.streams import Foreign, capture, stall

# Between them they have every kind of memory: counters, sums, copies, uploads and saved state.
LABELS = [
    "hopper attention many works",
    "hopper attention masks",
    "hopper attention lengths",
    "hopper matmul ragged",
    "portable attention views",
    "portable attention decode lengths",
    "portable attention decode pages",
    "portable matmul deep",
    "merge",
    "softmax streamed",
]


@pytest.fixture
def cupy():
    """With a pool and a stream of the test's own."""
    cupy = import_cupy()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc), cupy.cuda.Stream(non_blocking=True):
        yield cupy
        cupy.cuda.Device().synchronize()


def call_of(label):
    if "hopper" in label and find_device().arch != 90:
        pytest.skip("needs sm_90")
    return CALLS[label]


def used_bytes(cupy):
    return cupy.cuda.get_allocator().__self__.used_bytes()


def take_free_memory(cupy):
    """Arrays of 7s over all that the pool has free for this stream."""
    pool, taken = cupy.cuda.get_allocator().__self__, []
    while (before := pool.total_bytes()) > pool.used_bytes():
        taken.append(cupy.ndarray(512, np.uint8))
        taken[-1].data.memset_async(7, 512)
        if pool.total_bytes() > before:  # the rest is another stream's
            break
    return taken


def graph_threads():
    return {thread for thread in threading.enumerate() if thread.name == "cuflash-graph"}


def loans_are_settled():
    lifetime._waiter.submit(int).result()


@pytest.mark.gpu
@pytest.mark.parametrize("label", LABELS)
def test_a_graph_keeps_its_memory_until_it_is_destroyed(label, cupy):
    """The capture is of a strict kind, in which CuPy's pool could not otherwise grow."""
    call = call_of(label)
    inputs = call.inputs(0)
    on_gpu = upload(inputs)
    before, others = used_bytes(cupy), graph_threads()
    strict = cupy.cuda.runtime.streamCaptureModeThreadLocal
    graph, results = capture(cupy, lambda: call.run(on_gpu), strict)
    later = take_free_memory(cupy)
    for _ in range(2):
        graph.launch()
    call.check(inputs, download(results))
    assert not later or (cupy.concatenate(later).get() == 7).all()

    (thread,) = graph_threads() - others
    del graph, results, later
    gc.collect()
    thread.join(60)
    assert used_bytes(cupy) == before


@pytest.mark.gpu
def test_a_graph_keeps_inputs_that_the_caller_drops(cupy):
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    on_gpu = [cupy.asarray(x)]
    expected = cuflash.softmax(on_gpu[0]).get()
    graph, result = capture(cupy, lambda: cuflash.softmax(on_gpu.pop()))
    later = take_free_memory(cupy)
    graph.launch()
    assert np.array_equal(result.get(), expected), f"beside {len(later)} later arrays"


@pytest.mark.gpu
def test_the_calls_of_a_graph_share_their_scratch(cupy):
    a, out = cupy.ones((129, 4097), np.float16), cupy.empty((129, 129), np.float16)

    def held(calls):
        before = used_bytes(cupy)
        graph, _ = capture(cupy, lambda: [cuflash.matmul(a, a.T, out=out) for _ in range(calls)])
        return graph, used_bytes(cupy) - before

    graphs, sizes = zip(held(1), held(5), strict=True)
    assert sizes[0] == sizes[1] > 0, graphs


@pytest.mark.gpu
def test_a_graph_replays_with_the_stream_ordered_allocator(cupy):
    call = CALLS["portable matmul deep"]
    inputs = call.inputs(0) | {"out": np.zeros((37, 45), np.float16)}
    on_gpu = upload(inputs)
    with cupy.cuda.using_allocator(cupy.cuda.malloc_async):
        graph, results = capture(cupy, lambda: [call.run(on_gpu), call.run(on_gpu)][0])
    for _ in range(2):
        graph.launch()
    call.check(inputs, download(results))


def library_with_stream(stream):
    """A `Foreign` whose library says that it works on `stream`."""

    def current_work_stream(device_type, ordinal, result):
        result[0] = stream
        return 0

    function = dict(dlpack.ExchangeApi._fields_)["current_work_stream"](current_work_stream)
    api, name = dlpack.ExchangeApi(1, 3, current_work_stream=function), b"dlpack_exchange_api"
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(api), name, None)
    return type("Array", (Foreign,), {"__dlpack_c_exchange_api__": capsule, "kept": (api, name)})


def test_a_library_is_asked_for_its_stream():
    assert dlpack.current_stream(library_with_stream(1234), 0) == 1234
    assert dlpack.current_stream(library_with_stream(None), 0) == 0
    assert dlpack.current_stream(Foreign, 0) is None


@pytest.mark.gpu
@pytest.mark.parametrize("label", ["portable attention plain", *LABELS[-3:]])
def test_foreign_inputs_are_held_until_the_kernels_are_done(label, cupy):
    call, theirs = CALLS[label], cupy.cuda.Stream(non_blocking=True)
    inputs = call.inputs(0)
    call.run(upload(inputs))
    with theirs:
        lent = {name: cupy.asarray(array, blocking=True) for name, array in inputs.items()}
    alive = [weakref.ref(array) for array in lent.values()]
    stall(cupy)
    results = call.run({name: Foreign(lent.pop(name)) for name in inputs})
    with theirs:
        later = take_free_memory(cupy)
    call.check(inputs, download(results))
    loans_are_settled()
    assert not any(reference() is not None for reference in alive), f"{len(later)} later arrays"


@pytest.mark.gpu
@pytest.mark.parametrize("says_its_stream", [True, False])
@pytest.mark.parametrize("function", ["attention", "matmul"])
def test_the_owner_of_out_reads_the_result(function, says_its_stream, cupy):
    theirs = cupy.cuda.Stream(non_blocking=True)
    kind = library_with_stream(theirs.ptr) if says_its_stream else Foreign
    x = cupy.asarray(np.random.default_rng(0).standard_normal((2, 64, 64)).astype(np.float16))
    inputs = (x, x, x) if function == "attention" else (x, x)
    expected = getattr(cuflash, function)(*inputs).get()
    out = cupy.zeros_like(x)
    stall(cupy)
    getattr(cuflash, function)(*inputs, out=kind(out))
    assert np.array_equal(out.get(theirs), expected)


@pytest.mark.gpu
def test_the_owner_of_an_input_overwrites_it_only_afterwards(cupy):
    theirs = cupy.cuda.Stream(non_blocking=True)
    x = cupy.asarray(np.random.default_rng(0).standard_normal((64, 64), np.float32))
    expected = cuflash.softmax(x).get()
    stall(cupy)
    result = cuflash.softmax(library_with_stream(theirs.ptr)(x))
    x.data.memset_async(0, x.nbytes, theirs)
    assert np.array_equal(result.get(), expected)


@pytest.mark.gpu
def test_another_framework_warms_up_and_at_once_captures_on_its_own_stream(cupy):
    theirs = cupy.cuda.Stream(non_blocking=True)
    kind = library_with_stream(theirs.ptr)
    foreign = type("Stream", (), {"__cuda_stream__": lambda _: (0, theirs.ptr)})()
    with cupy.cuda.Stream.from_external(foreign):
        x, out = cupy.ones((2, 200, 2, 64), np.float16), cupy.zeros((2, 200, 2, 64), np.float16)

        def call():
            return cuflash.attention(*map(kind, (x, x, x)), kv_lengths=[90, 7], out=kind(out))

        call()
        stall(cupy)
        call()
        graph, _ = capture(cupy, call, cupy.cuda.runtime.streamCaptureModeThreadLocal)
        x *= 2
        graph.launch()
        assert (out.get() == 2).all()


@pytest.mark.gpu
def test_foreign_views_that_overlap_are_refused(cupy):
    x = cupy.zeros((96, 64), np.float16)
    with pytest.raises(ValueError, match="out overlaps a"):
        cuflash.matmul(Foreign(x[:64]), cupy.zeros((64, 64), np.float16), out=Foreign(x[32:]))


@pytest.mark.gpu
def test_saved_state_outlives_a_backward_pass_on_another_stream(cupy):
    q, k, v, dout = map(upload(Case(queries=200, keys=300).arrays()).get, ("q", "k", "v", "dout"))
    options = {"kv_lengths": 170, "deterministic": True}
    backward = cuflash.attention_vjp(q, k, v, **options)[1]
    expected = backward(dout).dq.get()
    with cupy.cuda.Stream(non_blocking=True) as other:
        stall(cupy)
        dq = backward(dout).dq
    del backward
    later = take_free_memory(cupy)
    assert np.array_equal(dq.get(other), expected), f"beside {len(later)} later arrays"


@pytest.mark.gpu
def test_a_block_masks_copy_outlives_the_mask(cupy):
    q = upload(Case(queries=256, keys=256).arrays())["q"]
    masks = [cuflash.BlockMask(np.eye(2, dtype=bool))]
    expected = cuflash.attention(q, q, q, block_mask=masks[0]).get()
    stall(cupy)
    result = cuflash.attention(q, q, q, block_mask=masks.pop())
    cuflash.attention(q, q, q, block_mask=cuflash.BlockMask(np.ones((2, 2), bool)))
    assert np.array_equal(result.get(), expected)


@pytest.mark.gpu
def test_saved_state_is_held_when_each_thread_has_its_own_default_stream(cupy):
    q = upload(Case(queries=64, keys=64).arrays())["q"]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream.ptds:
        out, backward = cuflash.attention_vjp(q, q, q)
        backward(out)
    assert id(out.data.mem) in lifetime.loans


@pytest.mark.gpu
def test_a_new_thread_is_left_on_no_gpu(cupy):
    """Leaving it on GPU 0, as `cupy.cuda.Device` does, would open that GPU."""
    call = CALLS["portable attention lengths"]
    on_gpu, dense = upload(call.inputs(0)), cupy.asarray(np.eye(4, dtype=bool))
    cupy.cuda.Device().synchronize()

    def work():
        call.run(on_gpu)
        mask = cuflash.BlockMask.from_dense(dense, block_size=2)
        assert (mask & mask).density == 0.5
        return cupy.cuda.driver.ctxGetCurrent()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == 0


def test_only_the_arrays_gpu_is_opened(monkeypatch):
    calls = []

    def record(function, *arguments):
        calls.append((function, arguments[1]) if function == "cuDeviceGet" else function)

    monkeypatch.setattr(driver, "call", record)
    monkeypatch.setattr(driver, "primary_context", driver.primary_context.__wrapped__)
    with driver.on_gpu(3):
        assert calls[-1] == "cuCtxPushCurrent_v2"
    assert [each for each in calls if each[0] == "cuDeviceGet"] == [("cuDeviceGet", 3)]
    assert calls[-1] == "cuCtxPopCurrent_v2"
    package = Path(cuflash.__file__).parent
    switching = ("cuda.Device(", "setDevice(", ".device:")
    assert not [f for f in package.glob("**/*.py") if any(map(f.read_text().count, switching))]


@pytest.mark.gpu
def test_a_process_ends_cleanly_with_a_graph_and_a_loan_outstanding():
    code = """if True:
        import cupy, cuflash
        from tests.support.streams import Foreign, capture, stall
        cupy.cuda.Stream(non_blocking=True).use()
        x = cupy.ones((4, 1 << 20), "f4")
        graph, _ = capture(cupy, lambda: cuflash.softmax(x))
        stall(cupy)
        cuflash.softmax(Foreign(x))
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
