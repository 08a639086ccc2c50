"""Runs a plan on raw addresses and a raw stream, whoever allocated them."""

import ctypes
import functools
import struct
import threading
from collections.abc import Mapping

from cuflash._core.plan import Launch, Plan, Zero
from cuflash._cuda import driver
from cuflash._cuda.compile import load, load_all
from cuflash._cuda.params import TENSOR_MAP_ALIGNMENT, pack

_write_address = struct.Struct("=Q").pack_into


class Program:
    """A plan with its kernels compiled and its parameters packed, for one GPU.

    Running it only fills in addresses and enqueues. It never allocates or synchronises, so it
    can be captured in a CUDA graph.
    """

    def __init__(self, plan: Plan, ordinal: int) -> None:
        self.plan = plan
        load_all((*plan.kernels, *plan.spares), ordinal)
        self._steps = [
            _ReadyLaunch(step, ordinal) if isinstance(step, Launch) else _ReadyZero(step)
            for step in plan.steps
        ]
        self._lock = threading.Lock()  # the packed parameters are patched in place

    def run(self, addresses: Mapping[str, int], stream: int) -> None:
        """`addresses` holds the first element of each buffer. The GPU's context must be current."""
        with self._lock:
            for step in self._steps:
                step.run(addresses, stream)


class _ReadyZero:
    def __init__(self, step: Zero) -> None:
        self._buffer, self._offset = step.start
        self._address, self._stream = ctypes.c_void_p(), ctypes.c_void_p()
        arguments = (self._address, ctypes.c_uint(0), ctypes.c_size_t(step.words), self._stream)
        self._clear = functools.partial(driver.library().cuMemsetD32Async, *arguments)

    def run(self, addresses: Mapping[str, int], stream: int) -> None:
        self._address.value, self._stream.value = addresses[self._buffer] + self._offset, stream
        if status := self._clear():
            driver.check(status)


class _ReadyLaunch:
    def __init__(self, step: Launch, ordinal: int) -> None:
        packed = pack(step)
        self._storage = ctypes.create_string_buffer(len(packed.data) + TENSOR_MAP_ALIGNMENT)
        padding = -ctypes.addressof(self._storage) % TENSOR_MAP_ALIGNMENT
        params = ctypes.addressof(self._storage) + padding
        ctypes.memmove(params, bytes(packed.data), len(packed.data))
        self._pointers = [(padding + offset, *pointer) for offset, pointer in packed.pointers]
        self._tensor_maps = [
            (params + at, *tensor.start, tensor) for at, tensor in packed.tensor_maps
        ]
        self._encoded: dict[int, int] = {}  # where a map lies -> the address that it describes
        self._config = driver.launch_config(step.kernel, step.blocks)
        function = ctypes.c_void_p(load(step.kernel, ordinal).ptr)
        arguments = (ctypes.byref(self._config), function, (ctypes.c_void_p * 1)(params), None)
        self._launch = functools.partial(driver.library().cuLaunchKernelEx, *arguments)

    def run(self, addresses: Mapping[str, int], stream: int) -> None:
        for position, buffer, offset in self._pointers:
            _write_address(self._storage, position, addresses[buffer] + offset)
        for target, buffer, offset, tensor in self._tensor_maps:
            address, previous = addresses[buffer] + offset, self._encoded.get(target)
            if previous == address:
                continue
            self._encoded.pop(target, None)  # an interrupt must not leave the old address here
            if previous is None:
                driver.encode_tensor_map(target, tensor, address)
            else:
                driver.check(driver.library().cuTensorMapReplaceAddress(target, address))
            self._encoded[target] = address
        self._config.stream = stream
        if status := self._launch():
            driver.check(status)
