"""GPU memory that shows what a kernel failed to write, and what it wrote out of bounds."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cuflash._core.arrays import Array
from cuflash._cuda.device import import_cupy
from cuflash.testing._cases import POISON

_GUARD_BYTES = 64 * 1024  # a tile of 128 rows of 256 halves, or 64 of 512


@contextlib.contextmanager
def guarded_memory() -> Iterator[None]:
    """This thread's new arrays and scratch start as NaN, between zones that must not change."""
    cupy = import_cupy()
    pool = cupy.get_default_memory_pool()
    blocks: list[tuple[Any, int]] = []

    def allocate(size: int) -> Any:
        if not size:
            return pool.malloc(0)  # a null pointer, as any caller's empty array has
        block = pool.malloc(size + 2 * _GUARD_BYTES)
        block.memset_async(POISON, size + 2 * _GUARD_BYTES)
        blocks.append((block, size))
        return block + _GUARD_BYTES

    with cupy.cuda.using_allocator(allocate):
        yield
    places = [
        (number, start)
        for number, (_, size) in enumerate(blocks)
        for start in (-_GUARD_BYTES, size)
    ]
    zones = _read([blocks[number][0] + (_GUARD_BYTES + start) for number, start in places])
    for (number, start), zone in zip(places, zones, strict=True):
        if (changed := np.flatnonzero(zone != POISON)).size:
            raise AssertionError(
                f"wrote byte {start + changed[0]} of allocation {number}, "
                f"which has {blocks[number][1]}"
            )


def _read(zones: Sequence[Any]) -> Array:
    """It waits only once: among many processes, every wait is for another turn at the GPU."""
    cuda, size = import_cupy().cuda, len(zones) * _GUARD_BYTES
    host = np.frombuffer(cuda.alloc_pinned_memory(size + 1), np.uint8, size)
    rows, stream = host.reshape(-1, _GUARD_BYTES), cuda.get_current_stream()
    for zone, row in zip(zones, rows, strict=True):
        zone.copy_to_host_async(row.ctypes.data, _GUARD_BYTES, stream)
    stream.synchronize()
    return rows
