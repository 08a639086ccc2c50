"""Global memory: a sparse file with a copy of each array, which the kernel's process maps."""

import mmap
import os
import tempfile

import numpy as np

from cuflash._core.plan import SCRATCH, round_up
from cuflash._core.view import VECTOR_BYTES, Pointer, View
from tests.support.emulator.errors import KernelError

_ADDRESS = 1 << 36
_GUARD_BYTES = 1 << 24  # between buffers, so that a stray access does not land in the next
_READ, _WRITE = 1, 2  # as in runtime/memory.h


def views(arrays):
    """What a planner needs to know about these NumPy arrays."""
    return {
        name: View(Pointer(name), x.shape, x.strides, x.itemsize, x.ctypes.data % VECTOR_BYTES == 0)
        for name, x in arrays.items()
    }


def _nameless_file():
    if hasattr(os, "memfd_create"):  # conda's builds of Python lack it
        return os.memfd_create("global memory")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class GlobalMemory:
    """Only the arrays' elements may be touched, not the gaps that their strides leave."""

    def __init__(self, arrays):
        self._arrays = arrays
        self._offsets = {}
        end = 0
        for name, view in views(arrays).items():
            low, high = view.bounds if arrays[name].size else (0, 0)
            # No buffer is better aligned than a plan may assume.
            skew = (
                256 if name == SCRATCH else VECTOR_BYTES + arrays[name].ctypes.data % VECTOR_BYTES
            )
            self._offsets[name] = round_up(end - low, _GUARD_BYTES) + _GUARD_BYTES + skew
            end = self._offsets[name] + high
        self._bytes = round_up(end, _GUARD_BYTES) + _GUARD_BYTES
        self.file = _nameless_file()
        os.ftruncate(self.file, 2 * self._bytes)
        self._map = mmap.mmap(self.file, 2 * self._bytes)
        for name, array in arrays.items():
            self._mirror(name)[...] = array
            permissions = self._mirror(name, self._bytes)[..., None].view(np.uint8)
            permissions[...] = _WRITE if array.flags.writeable else _READ

    def close(self):
        """Copies what the kernels wrote back into the arrays."""
        os.close(self.file)
        written = [
            name
            for name, array in self._arrays.items()
            if array.flags.writeable and array.tobytes() != self._mirror(name).tobytes()
        ]
        for name in written:
            self._arrays[name][...] = self._mirror(name)

    @property
    def arguments(self):
        """This memory, as runtime/main.cpp takes it."""
        buffers = [item for name in self._arrays for item in (name, self.address(Pointer(name)))]
        return [self.file, _ADDRESS, self._bytes, *buffers]

    def address(self, pointer):
        return (_ADDRESS + self._offsets[pointer.buffer] + pointer.offset) % 2**64

    def zero(self, start, words):
        offset, size = self.address(start) - _ADDRESS, 4 * words
        permissions = self._map[self._bytes + offset : self._bytes + offset + size]
        if offset % 4 or permissions != bytes([_WRITE]) * size:
            raise KernelError(f"clearing {words} words at {start} is misaligned or out of bounds")
        self._map[offset : offset + size] = bytes(size)

    def _mirror(self, name, shift=0):
        array = self._arrays[name]
        return np.ndarray(
            array.shape, array.dtype, self._map, self._offsets[name] + shift, array.strides
        )
