"""Keeps memory alive, and its owner waiting, for as long as the GPU may use it.

CuPy's pool gives freed memory only to later work on the same stream, so an ordinary call needs
none of this. Two kinds of memory do:

- What a captured call touches is in use at every replay, so the graph holds it.
- A *loan* is memory that another library, or another stream, would reuse as soon as it is freed.
  It is held until the kernels are done.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuflash._cuda import dlpack, driver
from cuflash._cuda.device import import_cupy

_SEMAPHORE_BYTES = 64  # at least a sem_t
_WRITTEN = ("out", "k_cache", "v_cache")  # the caller's arrays that a call may write to

loans: dict[int, type | None] = {}
"""From the `id` of an allocation to the type of the foreign array that owns it, if one does."""

_holdings: dict[int, "Holding"] = {}
_waiter = ThreadPoolExecutor(1, thread_name_prefix="cuflash-loans")


def as_loan(array: Any, lender: type | None = None) -> Any:
    """Marks a CuPy array's memory, for as long as it or a view of it exists."""
    if (key := id(array.data.mem)) not in loans:
        loans[key] = lender
        weakref.finalize(array, loans.pop, key, None)
    return array


def settle_loans(arrays: Mapping[str, Any], stream: int, ordinal: int) -> None:
    """Holds the loans among `arrays` until `stream` gets here, and makes their lenders wait too."""
    lent = {name: array for name, array in arrays.items() if id(array.data.mem) in loans}
    if not lent:
        return
    event, held = driver.record_event(stream), [*lent.values()]
    lenders = {name: loans[id(array.data.mem)] for name, array in lent.items()}
    streams = {kind: dlpack.current_stream(kind, ordinal) for kind in {*lenders.values()} if kind}
    for theirs in {*streams.values()} - {stream, None}:
        driver.call("cuStreamWaitEvent", ctypes.c_void_p(theirs), event, 0)
    if any((owner := lenders.get(name)) and streams[owner] is None for name in _WRITTEN):
        driver.call("cuEventSynchronize", event)  # it may read its result on any stream
    try:
        _waiter.submit(_release_after, event, held, ordinal)
    except RuntimeError:  # a pool takes no work once the main thread has ended
        _release_after(event, held, ordinal)


def _release_after(event: ctypes.c_void_p, held: list[Any], ordinal: int) -> None:
    with driver.on_gpu(ordinal), driver.beside_captures():
        driver.call("cuEventSynchronize", event)
        driver.call("cuEventDestroy_v2", event)
        held.clear()


class Holding:
    """The memory of one captured graph. It goes when the graph and all its copies have gone."""

    def __init__(self) -> None:
        self._memory: dict[int, Any] = {}
        self._scratch: dict[int, tuple[int, Any]] = {}

    @classmethod
    def of(cls, stream: int, ordinal: int) -> "Holding":
        """That of the graph into which `stream` is being captured."""
        number, graph = driver.capture_of(stream)
        if _holdings.setdefault(number, fresh := cls()) is fresh:
            _when_destroyed(graph, ordinal, functools.partial(_holdings.pop, number))
        return _holdings[number]

    def keep(self, arrays: Iterable[Any]) -> None:
        for array in arrays:
            if id(array.data.mem) in loans or not _is_stream_ordered(array.data):
                self._memory[id(array.data.mem)] = array.data

    def scratch(self, size: int, stream: int) -> Any:
        """A stream's calls run one after another, so they share the largest so far."""
        room, pointer = self._scratch.get(stream, (0, None))
        if room < size:
            pointer = import_cupy().cuda.alloc(size)
            if not _is_stream_ordered(pointer):
                self._scratch[stream] = size, pointer
                self._memory[id(pointer.mem)] = pointer
        return pointer


def _is_stream_ordered(pointer: Any) -> bool:
    """A graph records such an allocation and its release, and cannot replay without the second."""
    return isinstance(pointer.mem, import_cupy().cuda.MemoryAsync)


def _when_destroyed(graph: ctypes.c_void_p, ordinal: int, release: Callable[[], object]) -> None:
    """The driver tells of it on a thread that must neither wait for the GIL nor call CUDA.

    So what it calls is C's `sem_post`, and a thread of ours waits for that.
    """
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(_SEMAPHORE_BYTES)
    libc.sem_init(semaphore, 0, 0)

    def wait() -> None:
        while libc.sem_wait(semaphore):  # a signal interrupted it
            pass
        with driver.on_gpu(ordinal), driver.beside_captures():
            release()

    threading.Thread(target=wait, name="cuflash-graph", daemon=True).start()
    driver.call_at_destruction(graph, libc.sem_post, semaphore)


def is_capturing(stream: int) -> bool:
    return bool(stream and import_cupy().cuda.runtime.streamIsCapturing(stream))
