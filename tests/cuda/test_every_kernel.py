"""A call for every kernel: between guard zones, out of memory, and on many threads."""

import gc
import itertools

import numpy as np
import pytest

import cuflash
from cuflash._core.datasheets import named_device
from cuflash._cuda.device import import_cupy
from cuflash.testing._calls import copy_back, memory_of
from cuflash.testing._guards import guarded_memory
from tests.support.every_kernel import CALLS, FILES, SOME, calls_for, download, plans, upload
from tests.support.processes import run_python


def over(labels):
    def marks(label):
        return pytest.mark.gpu(arch=90) if "hopper" in label else pytest.mark.gpu

    return pytest.mark.parametrize("label", [pytest.param(x, marks=marks(x)) for x in labels])


def assert_unchanged(inputs, on_gpu):
    for name, array in inputs.items():
        before = memory_of(array)[0].copy()
        copy_back(array, on_gpu[name])
        assert np.array_equal(memory_of(array)[0], before), f"wrote in or around {name}"


@pytest.mark.parametrize("name", ["H100", "RTX 4090"])
def test_the_calls_reach_every_kernel_file(name):
    device = named_device(name)
    kernels = [
        kernel for plan in plans(calls_for(device).values(), device) for kernel in plan.kernels
    ]
    from_sm90 = {
        x
        for x in FILES
        if any(word in x for word in ("hopper", "squares", "wide_", "eight_bit", "turn"))
    }
    wanted = FILES if name == "H100" else FILES - from_sm90
    assert {kernel.file for kernel in kernels} == wanted
    if name == "H100":
        clustered = {kernel.file for kernel in kernels if kernel.cluster > 1}
        assert clustered == {"matmul/hopper.cu", "softmax/stashed.cu"}
        for constant in (("kPageBoxes", True), ("kRowMajorOut", False), ("kSkewed", True)):
            assert any(constant in kernel.constants for kernel in kernels)
        for flag, direction in (("kSplitKeys", "forward"), ("kSplitGroup", "backward")):
            split = {kernel.file for kernel in kernels if (flag, True) in kernel.constants}
            assert split >= {
                f"attention/pipelines/{x}_{direction}.cu" for x in ("hopper", "portable")
            }


@over(CALLS)
def test_nothing_is_written_outside_the_results_and_scratch(label):
    call = CALLS[label]
    inputs = call.inputs(0)
    on_gpu = upload(inputs)
    with guarded_memory():
        results = call.run(on_gpu)
    call.check(inputs, download(results))
    inputs.pop("out", None)
    assert_unchanged(inputs, on_gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [-1, 100, 5000])
def test_a_guard_zone_shows_a_stray_write(offset):
    with pytest.raises(AssertionError, match=f"wrote byte {offset} of"), guarded_memory():
        (import_cupy().cuda.alloc(100) + offset).memset_async(0, 1)


def run_out_of_memory(function, survivors):
    """Calls it with a full pool at each allocation in turn, then with none, and gives its result.

    `survivors()` checks what a failure must leave alone.
    """
    cuda = import_cupy().cuda
    pool, full = cuda.MemoryPool(), cuda.MemoryPool()
    full.set_limit(size=1)
    for failures in itertools.count():
        pools = itertools.chain([pool] * failures, itertools.repeat(full))
        try:
            with cuda.using_allocator(lambda size, pools=pools: next(pools).malloc(size)):
                result = function()
        except cuda.memory.OutOfMemoryError:
            pass
        else:
            assert failures > 0
            return result
        gc.collect()
        assert pool.used_bytes() == 0
        survivors()


@over(SOME)
def test_running_out_of_memory_changes_nothing(label):
    """That includes `out`, for all is allocated before the first launch."""
    call = CALLS[label]
    inputs = call.inputs(0)
    on_gpu = upload(inputs)
    results = run_out_of_memory(lambda: call.run(on_gpu), lambda: assert_unchanged(inputs, on_gpu))
    call.check(inputs, download(results))


@over(["hopper attention plain", "portable attention plain"])
def test_backward_can_be_called_again_after_running_out_of_memory(label):
    inputs = CALLS[label].inputs(0)
    on_gpu = upload(inputs)
    q, k, v, dout, dlse = (on_gpu[name] for name in ("q", "k", "v", "dout", "dlse"))
    out, backward = cuflash.attention_vjp(q, k, v, causal=True, backend=label.split()[0])
    found = run_out_of_memory(
        lambda: backward(dout, dlse), lambda: assert_unchanged(inputs, on_gpu)
    )
    CALLS[label].check(
        inputs, download({"out": out, "dq": found.dq, "dk": found.dk, "dv": found.dv})
    )


@pytest.mark.slow
@pytest.mark.gpu
def test_threads_plan_compile_and_run_at_once(tmp_path):
    """In a new process with an empty cache, so that every first call compiles."""
    code = "from tests.support.every_kernel import call_from_threads; call_from_threads()"
    run_python(code, CUPY_CACHE_DIR=str(tmp_path))
    assert any(tmp_path.iterdir())
