"""What the fuzzer can test: cuflash's backends, and anyone's function."""

import functools
import inspect
import math
import pkgutil
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, cast

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import cuflash
from cuflash._attention.api import check_arguments, results_of
from cuflash._attention.arguments import check_wrt
from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.schema import ROWS
from cuflash._core.arrays import Array
from cuflash._core.plan import Device, Kernel
from cuflash._core.view import View
from cuflash._cuda.arrays import to_host
from cuflash._cuda.device import UnavailableError, find_device
from cuflash.testing._caches import check_caches
from cuflash.testing._calls import DIFFERENTIABLE, call, copy_back, memory_of, to_gpu
from cuflash.testing._cases import POISON, Case, arguments, poisoned
from cuflash.testing._eight_bit_tolerance import expect_at_any_precision
from cuflash.testing._guards import guarded_memory
from cuflash.testing._palette import KernelVariant
from cuflash.testing._problems import DTYPES, OPTIONS, attention_problems
from cuflash.testing._tangent_tolerance import expect_derivatives
from cuflash.testing._tangents import derivatives, derivatives_kernels, fuzzed_tangents
from cuflash.testing._tolerance import Expected, assert_close, excess
from cuflash.testing._weights import expect_weights, fuzzed_weights, weights_kernels

BACKENDS = ("numpy", "portable", "hopper")
ARRAYS = ("numpy", "cupy", "jax")

_LONGEST = 300


class Call(Protocol):
    """What a check needs of a `Case`, or of a saved finding."""

    @property
    def options(self) -> Mapping[str, Any]: ...
    @property
    def return_lse(self) -> bool: ...
    def arrays(self) -> dict[str, Array]: ...


class Declined(Exception):
    """A target raises this on an input that it does not claim to handle. The text says why."""


@dataclass(frozen=True)
class Backend:
    """cuflash itself, by one of `BACKENDS`."""

    name: str

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(name for name in DTYPES if (self.name, name) != ("hopper", "float32"))

    def run(self, arrays: dict[str, Array], case: Call) -> dict[str, Array]:
        options = {**case.options, "return_lse": case.return_lse}
        tangents = fuzzed_tangents(arrays)
        check_caches(arrays, case.options, None if self.name == "numpy" else to_gpu)
        if self.name == "numpy":
            results = call(cuflash, arrays, **options) | fuzzed_weights(arrays, **options)
            if tangents:
                results |= derivatives(arrays | tangents, **options)
        else:
            on_gpu = {name: to_gpu(array) for name, array in arrays.items()}
            moved = on_gpu | {name: to_gpu(array) for name, array in tangents.items()}
            with guarded_memory():
                results = call(cuflash, on_gpu, backend=self.name, **options)
                results |= fuzzed_weights(on_gpu, backend=self.name, **options)
                if tangents:
                    results |= derivatives(moved, backend=self.name, **options)
            if "out" in arrays:
                copy_back(arrays["out"], on_gpu["out"])
        if "out" in arrays:
            out = arrays["out"]
            results["out"], out[...] = out.copy(), poisoned(out.shape, out.dtype)
            if (memory_of(out)[0] != POISON).any():
                raise AssertionError("wrote between or around the elements of out")
        return results

    def kernels(self, case: Case, device: Device) -> set[Kernel]:
        """All that a family compiles to run the case."""
        given = {"v": None} | case.arguments() | {"backend": self.name}
        problem, inputs, _ = check_arguments(given)
        inputs |= {name: given[name] for name in case.given}
        passes = {FORWARD: [*results_of(case.return_lse, "return_max" in given)]}
        if "dout" in inputs:
            passes[FORWARD] += problem.saved
            passes[BACKWARD] = ["out", *problem.saved, *check_wrt(problem, given.get("wrt"))]
        views = {name: View.of(name, array) for name, array in inputs.items()}
        plans = (
            operation.plan(problem, views, device, [name for name in made if name not in views])
            for operation, made in passes.items()
        )
        kernels = {kernel for plan in plans for kernel in (*plan.kernels, *plan.spares)}
        if tangents := fuzzed_tangents(inputs):
            kernels |= derivatives_kernels(given | tangents, device)
        return kernels | weights_kernels(given, device)


@dataclass(frozen=True)
class Target:
    """A function f(q, k, v, ...), named "MODULE:FUNCTION", and the library of its arrays."""

    name: str
    arrays: str = "numpy"

    def __reduce__(self) -> tuple[Any, ...]:
        return Target, (self.name, self.arrays)  # without the function, which may be a closure

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return cast(Callable[..., Any], pkgutil.resolve_name(self.name))

    @functools.cached_property
    def named(self) -> dict[str, bool]:
        """Its parameters after q, k and v, and whether each is required."""
        signature = inspect.signature(self.function)
        taken = signature.bind_partial("q", "k", "v").arguments
        return {
            name: parameter.default is parameter.empty
            for name, parameter in signature.parameters.items()
            if name not in taken
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    @property
    def options(self) -> list[str]:
        """Those that are drawn for it."""
        unpaired = () if {"dropout", "seed"} <= self.named.keys() else ("dropout", "seed")
        return [name for name in OPTIONS if name in self.named and name not in unpaired]

    def run(self, arrays: dict[str, Array], case: Call) -> dict[str, Array]:
        if self.arrays == "jax":
            return self._run_with_gradients(arrays, case)
        if self.arrays == "cupy":
            arrays = {name: to_gpu(array) for name, array in arrays.items()}
        return self._forward(arrays, case)

    def _forward(self, arrays: dict[str, Array], case: Call) -> dict[str, Array]:
        unused = {n: 0.0 if n == "dropout" else None for n in self.named if self.named[n]}
        given = unused | arguments(arrays, case.options) | {"return_lse": True}
        options = {name: value for name, value in given.items() if name in self.named}
        try:
            result = self.function(given["q"], given["k"], given["v"], **options)
        except AssertionError as error:  # which must not read as one of the fuzzer's own
            said = str(error) or traceback.extract_tb(error.__traceback__)[-1].line
            raise AssertionError(f"raised AssertionError: {said}") from error
        if "return_lse" not in options:
            return {"out": _checked("out", result)}
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise AssertionError("with return_lse=True, the result must be a pair (out, lse)")
        return {"out": _checked("out", result[0]), "lse": _checked("lse", result[1])}

    def _run_with_gradients(self, arrays: dict[str, Array], case: Call) -> dict[str, Array]:
        import jax

        def both(arrays: dict[str, Array], dout: Array) -> dict[str, Array]:
            def forward(varied: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
                results = self._forward(arrays | varied, case)
                return results["out"], results

            varied = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
            out, backward, results = jax.vjp(forward, varied, has_aux=True)
            if out.shape != dout.shape:
                raise AssertionError(f"out has shape {out.shape}; it must be {dout.shape}")
            gradients = backward(dout.astype(out.dtype))[0]
            return {**results, **{str(ROWS[name].gradient): x for name, x in gradients.items()}}

        dout = arrays.pop("dout")
        return dict(jax.jit(both)(arrays, dout))


def _checked(name: str, result: Any) -> Array:
    dtype = getattr(result, "dtype", None)
    if not isinstance(dtype, np.dtype) or not (dtype.kind == "f" or dtype == ml_dtypes.bfloat16):
        found = type(result).__name__ + ("" if dtype is None else f" of {dtype}")
        raise AssertionError(f"{name} is a {found}; it must be an array of floats")
    return result


class Trial(NamedTuple):
    subject: Backend | Target
    case: Case

    def check(self) -> float:
        return check(*self)


def check(subject: Backend | Target, case: Call) -> float:
    """The largest error over its tolerance. Raises AssertionError if that is above 1."""
    arrays = case.arrays()
    kept = {name: array.copy() for name, array in arrays.items()}  # a target may write to them
    with np.errstate(all="ignore"):
        results = {name: to_host(x) for name, x in subject.run(arrays, case).items()}
    right = expected(kept, case.options)
    if "weights" in results:
        right |= expect_weights(kept, **case.options)
    if "tout" in results:
        right |= expect_derivatives(kept | fuzzed_tangents(kept), **case.options)
    worst = max(_worst(x, right[name]) for name, x in results.items())
    if worst > 1:
        assert_close(results, right)
    return worst


def expected(arrays: Mapping[str, Array], options: Mapping[str, Any]) -> dict[str, Expected]:
    given = arguments(arrays, options)
    given.pop("out", None)
    return expect_at_any_precision(**given)


def outcome_of(check: Callable[[], float]) -> float | str | Declined:
    """The error over the tolerance, or what is wrong, or why there is no result."""
    try:
        return check()
    except Declined as declined:
        return declined
    except (Exception, SystemExit) as error:
        explained = isinstance(error, AssertionError) and str(error)
        return explained or f"raised {type(error).__name__}: {error}"


def _worst(result: Array, expected: Expected) -> float:
    if result.shape != expected.value.shape:
        return math.inf
    return float(excess(result, expected).max(initial=0))


def backends() -> list[Backend]:
    """Those that can run here."""
    try:
        families = ["portable"] if find_device().hopper_refusal else ["portable", "hopper"]
    except UnavailableError:
        families = []
    return [Backend(name) for name in ("numpy", *families)]


def backend_trials(backend: Backend, variant: KernelVariant) -> st.SearchStrategy[Trial]:
    return _trials(backend, variant.cases(_LONGEST), variant.precision)


def target_trials(
    target: Target, shapes: Mapping[str, Any], precision: str
) -> st.SearchStrategy[Trial]:
    """`shapes` has arguments of `attention_problems`."""
    gradients = target.arrays == "jax"
    problems = attention_problems(options=target.options, gradients=gradients, **shapes)
    return _trials(target, cast(st.SearchStrategy[Case], problems), precision)


def _trials(
    subject: Backend | Target, strategy: st.SearchStrategy[Case], precision: str
) -> st.SearchStrategy[Trial]:
    def trial(case: Case) -> Trial:
        return Trial(subject, replace(case, options={**case.options, "precision": precision}))

    return strategy.map(trial)
