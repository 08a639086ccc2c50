"""Runs plans on CuPy arrays: on their device, the current stream and CuPy's memory pool."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from cuflash._core.plan import SCRATCH, VECTOR_BYTES, Device, Plan, Pointer, View
from cuflash._cuda import driver, lifetime
from cuflash._cuda.device import find_device, import_cupy
from cuflash._cuda.launch import Program

Planner = Callable[[Any, Mapping[str, View], Device], Plan]
"""Makes a plan from a problem and the views of its arrays."""

_Layout = tuple[str, tuple[int, ...], tuple[int, ...], int, int]  # ends with the misalignment


def run(
    planner: Planner,
    problem: Hashable,
    given: Mapping[str, Any],
    wanted: Mapping[str, tuple[tuple[int, ...], Any]],
    words: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Allocates the `wanted` arrays, runs the plan, and returns them with the `given` ones.

    `words` are 64-bit values that the plan reads as the addresses of buffers with those names.
    """
    cuda = import_cupy().cuda
    ordinal = next(iter(given.values())).data.device_id
    if cuda.driver.ctxGetCurrent() != driver.primary_context(ordinal):
        with driver.on_gpu(ordinal):
            return run(planner, problem, given, wanted, words)
    stream = cuda.get_current_stream(ordinal).ptr
    if _is_capturing(stream):
        holding = lifetime.holding_of(stream, ordinal)
        with driver.beside_captures():
            arrays, addresses, program = _prepare(planner, problem, given, wanted, words, ordinal)
            scratch = holding.scratch(program.plan.scratch_bytes, stream)
        for array in arrays.values():
            holding.keep(array)
        program.run(addresses | {SCRATCH: scratch.ptr if scratch is not None else 0}, stream)
        return arrays
    arrays, addresses, program = _prepare(planner, problem, given, wanted, words, ordinal)
    size = program.plan.scratch_bytes
    scratch = cuda.alloc(size) if size else None
    addresses[SCRATCH] = scratch.ptr if scratch is not None else 0
    try:
        program.run(addresses, stream)
    finally:
        if lifetime.loans:
            lifetime.settle_loans(given, stream, ordinal)
    return arrays


def borrow(value: Any, ordinal: int) -> Any:
    """Another library's array as CuPy's. The current stream waits for the work that writes it."""
    cupy = import_cupy()
    with driver.on_gpu(ordinal):
        return lifetime.as_loan(cupy.from_dlpack(value), type(value))


def upload(array: Any, ordinal: int, *, lasting: bool = False) -> Any:
    """A NumPy array's copy on a GPU, for the current stream or, if `lasting`, for any."""
    cupy = import_cupy()
    with driver.on_gpu(ordinal):
        if not (lasting or _is_capturing(cupy.cuda.get_current_stream().ptr)):
            return cupy.asarray(array, order="C")
        # A graph would copy from the host anew at each replay, long after that memory has gone.
        with driver.beside_captures(), _upload_stream(ordinal):
            return lifetime.as_loan(cupy.asarray(array, order="C", blocking=True))


def current_stream(array: Any) -> int:
    return int(import_cupy().cuda.get_current_stream(array.data.device_id).ptr)


@functools.cache
def _upload_stream(ordinal: int) -> Any:
    return import_cupy().cuda.Stream(non_blocking=True)


def _is_capturing(stream: int) -> bool:
    return bool(stream and import_cupy().cuda.runtime.streamIsCapturing(stream))


def _prepare(
    planner: Planner,
    problem: Hashable,
    given: Mapping[str, Any],
    wanted: Mapping[str, tuple[tuple[int, ...], Any]],
    words: Mapping[str, int] | None,
    ordinal: int,
) -> tuple[dict[str, Any], dict[str, int], Program]:
    arrays, addresses, layouts = dict(given), dict(words) if words else {}, []
    for name, (shape, dtype) in wanted.items():
        arrays[name] = import_cupy().ndarray(shape, dtype)
    for name, array in arrays.items():
        address = addresses[name] = array.data.ptr
        layouts.append((name, array.shape, array.strides, array.itemsize, address % VECTOR_BYTES))
    return arrays, addresses, _program(planner, problem, tuple(layouts), ordinal)


@functools.lru_cache(maxsize=1024)
def _program(
    planner: Planner, problem: Hashable, layouts: tuple[_Layout, ...], ordinal: int
) -> Program:
    views = {}
    for name, shape, strides, itemsize, misalignment in layouts:
        if any(offset % itemsize for offset in (misalignment, *strides)):
            raise ValueError(
                f"{name} starts or steps between elements (strides {strides}); "
                f"its address and strides must be multiples of {itemsize} bytes"
            )
        views[name] = View(Pointer(name), shape, strides, itemsize, aligned=not misalignment)
    return Program(planner(problem, views, find_device(ordinal)), ordinal)
