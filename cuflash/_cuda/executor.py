"""Allocates an operation's results and runs it, on the CPU or on the GPU that holds its arrays.

Every public function on NumPy or CuPy arrays ends in `run`.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from cuflash._core.arrays import Array, Arrays, Shape
from cuflash._core.operation import Operation
from cuflash._core.plan import SCRATCH
from cuflash._core.view import VECTOR_BYTES, Pointer, View
from cuflash._cuda import driver, lifetime
from cuflash._cuda.arrays import allocator
from cuflash._cuda.device import find_device, import_cupy
from cuflash._cuda.launch import Program

Words: TypeAlias = Mapping[str, int]
"""64-bit values that change from call to call. A plan reads each as the address of a buffer."""

NO_WORDS: Words = {}

_AS_USUAL = contextlib.nullcontext()
_Layout = tuple[str, Shape, Shape, int, int]  # name, shape, strides, item size and misalignment


def run(
    operation: Operation,
    problem: Any,
    given: Arrays,
    wanted: tuple[str, ...],
    words: Words = NO_WORDS,
) -> Arrays:
    """The `given` arrays, which all lie where the first does, and new ones for the `wanted`."""
    first = next(iter(given.values()))
    if isinstance(first, np.ndarray):
        operation.check_cpu(problem)
        arrays = given | {name: np.empty(*problem.spec(name)) for name in wanted}
        operation.on_cpu(problem, {**arrays, **words})
        return arrays
    ordinal = first.data.device_id
    if import_cupy().cuda.driver.ctxGetCurrent() == driver.primary_context(ordinal):
        return _on_gpu(operation, problem, given, wanted, words, ordinal)
    with driver.on_gpu(ordinal):
        return _on_gpu(operation, problem, given, wanted, words, ordinal)


def _on_gpu(
    operation: Operation,
    problem: Any,
    given: Arrays,
    wanted: tuple[str, ...],
    words: Words,
    ordinal: int,
) -> Arrays:
    """On the current stream, with memory from CuPy's pool. All is allocated before any launch."""
    cupy = import_cupy()
    stream = cupy.cuda.get_current_stream(ordinal).ptr
    graph = lifetime.Holding.of(stream, ordinal) if lifetime.is_capturing(stream) else None
    arrays, addresses, layouts = dict(given), {SCRATCH: 0, **words}, []
    for name, array in given.items():
        address = addresses[name] = array.data.ptr
        layouts.append((name, array.shape, array.strides, array.itemsize, address % VECTOR_BYTES))
    program, allocators = _program(operation, problem, tuple(layouts), wanted, ordinal)
    with driver.beside_captures() if graph else _AS_USUAL:
        for name, allocate in allocators:
            array = arrays[name] = allocate()
            addresses[name] = array.data.ptr
        if size := program.plan.scratch_bytes:
            scratch = graph.scratch(size, stream) if graph else cupy.cuda.alloc(size)
            addresses[SCRATCH] = scratch.ptr
    try:
        program.run(addresses, stream)
    finally:
        if graph:
            graph.keep(arrays.values())
        elif lifetime.loans:
            lifetime.settle_loans(given, stream, ordinal)
    return arrays


@functools.lru_cache(maxsize=1024)
def _program(
    operation: Operation,
    problem: Any,
    layouts: tuple[_Layout, ...],
    wanted: tuple[str, ...],
    ordinal: int,
) -> tuple[Program, list[tuple[str, Callable[[], Array]]]]:
    views = {}
    for name, shape, strides, itemsize, misalignment in layouts:
        if any(offset % itemsize for offset in (misalignment, *strides)):
            raise ValueError(
                f"{name} starts or steps between elements (strides {strides}); "
                f"its address and strides must be multiples of {itemsize} bytes"
            )
        views[name] = View(Pointer(name), shape, strides, itemsize, aligned=not misalignment)
    plan = operation.plan(problem, views, find_device(ordinal), wanted)
    return Program(plan, ordinal), [(name, allocator(*problem.spec(name))) for name in wanted]
