"""Every way to run `matmul` and `softmax`, behind one interface: NumPy arrays in, one array out.

All go through the public functions, with new arrays and scratch memory full of NaN, and check that
the call wrote to none of the caller's memory but `out`.
"""

import numpy as np
import pytest

import cuflash
from cuflash.testing._calls import copy_back, memory_of, to_gpu
from cuflash.testing._cases import POISON
from cuflash.testing._guards import guarded_memory
from tests.support import emulator, executors


class Runner:
    """The NumPy path, and the base of the others. `kernel` is matmul's."""

    marks = ()
    effort = 1.0  # its share of the profile's examples

    def __init__(self, name, kernel="auto"):
        self.name, self.kernel = name, kernel

    def __repr__(self):
        return self.name

    def matmul(self, a, b, out=None, **options):
        arrays = {"a": a, "b": b} | ({} if out is None else {"out": out})
        return self._run(cuflash.matmul, arrays, {"kernel": self.kernel, **options})

    def softmax(self, x, axis=-1):
        return self._run(cuflash.softmax, {"x": x}, {"axis": axis})

    def _run(self, function, arrays, options):
        before = {name: memory_of(array)[0].copy() for name, array in arrays.items()}
        result = self._call(function, arrays, options)
        if "out" in arrays:
            assert result is arrays["out"]
            start = memory_of(result)[1]
            np.ndarray(result.shape, result.dtype, before["out"], start, result.strides)[...] = (
                result
            )
        for name, array in arrays.items():
            assert np.array_equal(memory_of(array)[0], before[name]), f"wrote in or around {name}"
        return result

    def _call(self, function, arrays, options):
        return function(**arrays, **options)


class Emulated(Runner):
    """The real plans and kernel source, run on the host in the NumPy path's place."""

    marks = (pytest.mark.emulated,)
    effort = 0.5

    def __init__(self, name, device, kernel="auto"):
        super().__init__(f"emulated-{name}", kernel)
        self.device = device

    def _call(self, function, arrays, options):
        if "out" in arrays:
            arrays["out"][..., None].view(np.uint8)[...] = POISON
        with executors.emulating(self.device):
            return function(**arrays, **options)


class Gpu(Runner):
    def __init__(self, kernel):
        super().__init__(f"gpu-{kernel}", kernel)
        self.marks = (pytest.mark.gpu(arch=90) if kernel == "hopper" else pytest.mark.gpu,)

    def _call(self, function, arrays, options):
        on_gpu = {name: to_gpu(array) for name, array in arrays.items()}
        with guarded_memory():
            result = function(**on_gpu, **options)
        for name, array in arrays.items():
            copy_back(array, on_gpu[name])
        return arrays["out"] if result is on_gpu.get("out") else result.get()


NUMPY = Runner("numpy")
EMULATED_HOPPER = Emulated("hopper", emulator.HOPPER._replace(multiprocessors=4))
EMULATED_PORTABLE = Emulated("portable", emulator.CONSUMER)


def on(*runners):
    """Runs a test once for each `runner`."""
    rows = [pytest.param(runner, marks=runner.marks, id=runner.name) for runner in runners]
    return pytest.mark.parametrize("runner", rows)
