"""A case: one computation, its exact results, and the contenders that race to give them."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cuflash._core.arrays import Array
from cuflash.bench._check import Sample

T = TypeVar("T")
Timer: TypeAlias = Literal["host", "device"]

PEERS = ("cudnn", "fa3", "xla", "cuBLAS")
"""The contenders that are not ours. They may fail without failing the command."""


class NotRunError(Exception):
    """A contender does not take a case. The message says why."""


class Run(NamedTuple):
    """A contender that is ready for one case."""

    call: Callable[[], Any]  # what is timed
    results: Callable[[], Mapping[str, Array]]  # what is checked, by name
    facts: Mapping[str, Any] = {}  # for its JSON
    limit: float = math.inf  # where it promises more than the case asks


class Case(NamedTuple):
    """Its functions do the slow work, such as compiling, so that many can run side by side."""

    label: str
    contenders: Mapping[str, Callable[[], Run]]
    samples: Callable[[], Sequence[Sample]]
    limit: float  # of the relative error
    flops: int = 0
    traffic: int = 0  # the bytes that it must move
    timer: Timer = "device"
    direction: str = "forward"
    facts: Mapping[str, Any] = {}  # for its JSON


def giving(function: Callable[..., Array], *arguments: Any, **options: Any) -> Callable[[], Run]:
    """The contender that makes one call, whose result is named "out"."""
    call = functools.partial(function, *arguments, **options)
    return lambda: Run(call, lambda: {"out": call()})


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Keeps the result. Threads that ask for it meanwhile wait."""
    cached, lock = functools.cache(function), threading.Lock()

    def result() -> T:
        with lock:
            return cached()

    return result


def normal(xp: Any, shape: Sequence[int], dtype: str, seed: int = 0) -> Array:
    """Seeded noise from `xp`, which is CuPy or NumPy. Cases share it, so never write to it."""
    return _noise(xp, math.prod(shape), dtype, seed).reshape(shape)


@functools.lru_cache(maxsize=4)
def _noise(xp: Any, size: int, dtype: str, seed: int) -> Array:
    noise = xp.random.default_rng(seed).standard_normal((size,), dtype=np.float32)
    return noise.astype(np.dtype(dtype))
