"""What XLA calls. A handler knows only its frame: nothing is kept from tracing.

Each call of one waits for the GIL, for 5 ms if another thread is busy. So on a GPU there is none
that XLA calls on every run: it records `run_on_cuda` in a CUDA graph and replays that, until the
buffers move to addresses that it has no record for.
"""

import atexit
import contextlib
import ctypes
import functools
from typing import Any

import jax
import numpy as np

from cuflash._core.arrays import DType
from cuflash._core.plan import SCRATCH
from cuflash._core.view import VECTOR_BYTES, View
from cuflash._cuda.device import find_device
from cuflash._cuda.launch import Program
from cuflash.jax import _twins, _xla
from cuflash.jax._call import ATTRIBUTE, OPERATIONS, TARGET, CustomCall, stale

_ATTRIBUTE = ATTRIBUTE.encode()


def load_on_cuda(frame: _xla.Frame) -> None:
    """Compiles and loads ahead of the run, where that could deadlock with a waiting collective.

    An executable may run on any of JAX's GPUs, so it fails here only if all of them refuse it.
    """
    frame.belong_to_this_process()
    ordinals, refusals = _local_gpus(), []
    for ordinal in ordinals:
        try:
            _cuda_program(frame.string(_ATTRIBUTE), ordinal)
        except Exception as refusal:
            refusals.append(refusal)
    if refusals and len(refusals) == len(ordinals):
        raise refusals[0]


def _local_gpus() -> list[int]:
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:  # a process may compile for GPUs that it lacks
        return []


def run_on_cuda(frame: _xla.Frame) -> None:
    """Only enqueues, and what it enqueues depends on nothing but the text and the addresses.

    XLA has made the device's primary context current, and that is the one CuPy loads into.
    """
    program, names = _cuda_program(frame.string(_ATTRIBUTE), frame.device_ordinal())
    addresses = dict(zip(names, frame.addresses(), strict=True))
    for name, address in addresses.items():
        if address % VECTOR_BYTES:
            raise ValueError(f"{name} is at {address:#x}; it must be {VECTOR_BYTES}-byte aligned")
    program.run(addresses, frame.stream())


@functools.lru_cache(maxsize=1024)
def _cuda_program(text: bytes, ordinal: int) -> tuple[Program, tuple[str, ...]]:
    call = CustomCall.decode(text)
    return Program(call.fitting_plan(find_device(ordinal)), ordinal), (*call.buffers(), SCRATCH)


def run_on_cpu(frame: _xla.Frame) -> None:
    operation, problem, layouts = _cpu_program(frame.string(_ATTRIBUTE))
    try:
        problem = problem._replace(options=_twins.redeem(problem.options))
    except KeyError:
        raise stale("on a CPU, a mod calls a NumPy function of another process") from None
    placed = zip(layouts, frame.addresses(), strict=True)
    arrays = {name: _array_at(address, view, dtype) for (name, view, dtype), address in placed}
    OPERATIONS[operation].on_cpu(problem, arrays)


@functools.lru_cache(maxsize=1024)
def _cpu_program(text: bytes) -> tuple[str, Any, list[tuple[str, View, DType]]]:
    finish_before_exit()
    call = CustomCall.decode(text)
    return call.operation, call.problem(), [*call.seen(call.buffers())]


def _array_at(address: int, view: View, dtype: DType) -> np.ndarray[Any, Any]:
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    memory = (ctypes.c_char * view.bounds[1]).from_address(address)
    return np.ndarray(view.shape, dtype, memoryview(memory), strides=view.strides)


@functools.cache
def finish_before_exit() -> None:
    """Makes Python wait for running CPU programs while their handlers can still take the GIL.

    JAX waits for them later, holding it, and that would never end.
    """

    @atexit.register
    def wait() -> None:
        with contextlib.suppress(RuntimeError):  # a process may export for a CPU that it lacks
            for device in jax.local_devices(backend="cpu"):  # each runs its programs in order
                (jax.device_put(0, device) + 1).block_until_ready()


def register() -> None:
    _xla.register(TARGET, "cpu", execute=run_on_cpu)
    _xla.register(TARGET, "CUDA", capturable=True, instantiate=load_on_cuda, execute=run_on_cuda)
