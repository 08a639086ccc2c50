"""What the studies do on the GPU through CuPy: make inputs, check results, and time calls."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from cuflash._arrays import Array
from cuflash._cuda.device import import_cupy

Row: TypeAlias = dict[str, Any]

_BURST_SECONDS = 0.01
_REST_SECONDS = 0.01  # so that every burst starts from the same power state
_ROUNDS = 3
_MOST_CALLS = 30
_TOLERANCE = 64 * 2.0**-23  # for float32 sums; the result's own rounding comes on top

_HOLD = """extern "C" __global__ void hold(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""
_FASTEST_CLOCK = 3e9


class WrongResultError(Exception):
    """A result is too far from float64 to be worth timing."""


def normal(shape: tuple[int, ...], dtype: str, seed: int = 0) -> Array:
    random = import_cupy().random.default_rng(seed)
    return random.standard_normal(shape, dtype=np.float32).astype(np.dtype(dtype))


def relative_error(what: str, result: Array, exact: Array, epsilons: float = 1) -> float:
    """Of two NumPy arrays. It may be so many `epsilons` of the result's dtype."""
    error = float(np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact))
    limit = max(epsilons * float(ml_dtypes.finfo(result.dtype).eps), _TOLERANCE)  # type: ignore[no-untyped-call]
    if not error <= limit:
        raise WrongResultError(f"{what}: relative error {error:.2g}, over {limit:.2g}")
    return error


def hold(seconds: float) -> None:
    """Keeps the stream busy for at least this long, with one thread."""
    _hold_kernel()((1,), (1,), (np.int64(seconds * _FASTEST_CLOCK),))


@functools.cache
def _hold_kernel() -> Any:
    return import_cupy().RawKernel(_HOLD, "hold")


def race_on_device(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The GPU's seconds per call, by name: the median of short bursts, taken in turns.

    A burst queues up behind `hold`, so the host's time is left out, whichever library is slower.
    """
    cuda = import_cupy().cuda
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
    for _ in range(_ROUNDS):
        for name, (seconds, host_seconds) in first.items():
            time.sleep(_REST_SECONDS)
            count = max(1, min(_MOST_CALLS, int(_BURST_SECONDS / seconds)))
            rounds[name].append(burst(name, count, host_seconds)[0])
    return {name: statistics.median(times) for name, times in rounds.items()}
