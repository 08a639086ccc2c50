"""Forward mode and second derivatives on the arrays of a `Case`.

Each "t" in front of a result's name is a derivative along one direction. Only JAX offers the second
ones, so these run their operations as it does.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import cuflash
from cuflash._attention.api import _prepare, check_arguments, results_of
from cuflash._attention.jvp import with_tangents
from cuflash._attention.operations import HVP, JVP
from cuflash._attention.problem import Problem
from cuflash._attention.schema import DIRECTIONS, MOVING
from cuflash._attention.weights import with_defaults
from cuflash._core.arrays import Array
from cuflash._core.operation import Operation
from cuflash._core.plan import Device, Kernel
from cuflash._core.view import View
from cuflash._cuda import executor
from cuflash.testing._cases import arguments

_FIRST, _SECOND = ([direction + name for name in MOVING] for direction in DIRECTIONS)
_COTANGENTS = ("dout", "dlse")
_WIDEST = 128  # wider heads spill, and take long to compile


def drawn_tangents(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Noise for two directions, with NaN wherever its array has it.

    Beside a large k, the tangent of q is small, and the other way round, to stay within float16.
    """
    random, tangents = np.random.default_rng(0), {}
    wide = {name: arrays[name].astype(np.float64) for name in MOVING if name in arrays}
    sizes = {x: np.nan_to_num(abs(wide[y])).max(initial=8) / 8 for x, y in ("qk", "kq")}
    for direction in DIRECTIONS:
        for name, array in wide.items():
            noise = random.normal(size=array.shape) / sizes.get(name, 1)
            tangents[direction + name] = np.where(np.isnan(array), np.nan, noise).astype(
                arrays[name].dtype
            )
    return tangents


def fuzzed_tangents(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The fuzzer checks these derivatives in each case that has a dlse, a v and narrow heads."""
    is_narrow = "v" in arrays and max(arrays[name].shape[-1] for name in "qv") <= _WIDEST
    return drawn_tangents(arrays) if "dlse" in arrays and is_narrow else {}


def split(
    arrays: Mapping[str, Array], options: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The arguments of attention, and the tangents and cotangents."""
    moved = {name: x for name, x in arrays.items() if name in (*_FIRST, *_SECOND, *_COTANGENTS)}
    others = (*moved, "out", "wrt", "return_lse")
    return {n: x for n, x in arguments(arrays, options).items() if n not in others}, moved


def _results(given: Mapping[str, Any]) -> tuple[str, ...]:
    return results_of(True, given.get("return_max", False))


def _second_calls(
    problem: Problem, moved: Mapping[str, Array]
) -> Iterator[tuple[Operation, dict[str, Array], tuple[str, ...]]]:
    """Each operation, what it reads beside the inputs, and what it writes."""
    if "dout" in moved:
        yield HVP, {n: x for n, x in moved.items() if n not in _SECOND}, problem.gradients
    if moved.keys() & _SECOND:
        yield JVP, {n: x for n, x in moved.items() if n not in _COTANGENTS}, ("tout", "tlse")


def derivatives(arrays: Mapping[str, Array], **options: Any) -> dict[str, Array]:
    """What the tangents in `arrays` determine, and the "jvp out" and so on beside them."""
    given, moved = split(arrays, options)
    first: dict[str, Any] = {name: moved.get(name) for name in _FIRST}
    primals, (tout, tlse) = cuflash.attention_jvp(**given, **first, return_lse=True)
    found = {f"jvp {name}": x for name, x in zip(_results(given), primals, strict=True)}
    found |= {"tout": tout, "tlse": tlse}
    problem, inputs, words = _prepare(with_defaults({}, "") | given)
    for operation, read, names in _second_calls(problem, moved):
        results = executor.run(
            operation, problem, with_tangents(problem, inputs, read), names, words
        )
        found |= {"t" + name: results[name] for name in names}
    return found


def derivatives_kernels(arrays: Mapping[str, Array], device: Device, **options: Any) -> set[Kernel]:
    """Those that `derivatives` runs."""
    given, moved = split(arrays, options)
    problem, inputs, _ = check_arguments(given)
    first = {name: x for name, x in moved.items() if name in _FIRST}
    kernels: set[Kernel] = set()
    for operation, read, names in (
        (JVP, first, (*_results(given), "tout", "tlse")),
        *_second_calls(problem, moved),
    ):
        views = {name: View.of(name, array) for name, array in (inputs | read).items()}
        kernels.update(operation.plan(problem, views, device, names).kernels)
    return kernels
