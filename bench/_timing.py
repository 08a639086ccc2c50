"""The two timers. In both, contenders take turns in short bursts, and each reports its median.

`race` reads the host's clock, and serves any library. `race_on_device` reads the GPU's, through
CuPy, and leaves the host's work out.
"""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_BURST_SECONDS = 0.02
_REST_SECONDS = 0.02  # so that every burst starts from the same power state
_ROUNDS = 5
_MOST_CALLS = 100
_SLOW_SECONDS = 0.2  # a call this long is steady enough to time once

_DEVICE_BURST_SECONDS = _DEVICE_REST_SECONDS = 0.01
_DEVICE_ROUNDS = 3
_DEVICE_MOST_CALLS = 30
_HOLD = """extern "C" __global__ void hold(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""
_FASTEST_CLOCK = 3e9


def race(calls: Mapping[str, Callable[[], Any]], wait: Callable[[Any], Any]) -> dict[str, float]:
    """Seconds per call, by name. Each must have run before; `wait` blocks until a result is ready.

    A burst enqueues calls back to back and waits once, so the host's work overlaps the device's.
    """

    def burst(name: str, count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            result = calls[name]()
        wait(result)
        return (time.perf_counter() - started) / count

    first = {name: burst(name, 1) for name in calls}
    rounds: dict[str, list[float]] = {name: [] for name in calls if first[name] < _SLOW_SECONDS}
    for _ in range(_ROUNDS):
        for name, times in rounds.items():
            time.sleep(_REST_SECONDS)
            burst(name, 1)  # an idle GPU's first call is slow, and would make the burst too short
            count = int(_BURST_SECONDS / burst(name, 1))
            times.append(burst(name, max(1, min(_MOST_CALLS, count))))
    return first | {name: statistics.median(times) for name, times in rounds.items()}


def hold(seconds: float) -> None:
    """Keeps the stream busy for at least this long, with one thread."""
    _hold_kernel()((1,), (1,), (np.int64(seconds * _FASTEST_CLOCK),))


@functools.cache
def _hold_kernel() -> Any:
    import cupy

    return cupy.RawKernel(_HOLD, "hold")


def race_on_device(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The GPU's seconds per call, by name: the median of short bursts, taken in turns.

    A burst queues up behind `hold`, so the host's time is left out, whichever library is slower.
    """
    from cupy import cuda

    start, end = cuda.Event(), cuda.Event()

    def burst(name: str, count: int, host_seconds: float) -> tuple[float, float]:
        hold(2 * count * host_seconds)
        start.record()
        began = time.perf_counter()
        for _ in range(count):
            calls[name]()
        host_seconds = (time.perf_counter() - began) / count
        end.record()
        end.synchronize()
        return cuda.get_elapsed_time(start, end) / 1e3 / count, host_seconds

    for call in calls.values():
        call()
    first = {name: burst(name, 1, 0) for name in calls}
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_DEVICE_ROUNDS):
        for name, (seconds, host_seconds) in first.items():
            time.sleep(_DEVICE_REST_SECONDS)
            count = max(1, min(_DEVICE_MOST_CALLS, int(_DEVICE_BURST_SECONDS / seconds)))
            rounds[name].append(burst(name, count, host_seconds)[0])
    return {name: statistics.median(times) for name, times in rounds.items()}
