"""Every way to run attention, matmul and softmax, behind one interface: NumPy arrays in and out.

All of them go through the public functions, with every new array and all scratch memory full of
NaN, and check that the call wrote to none of the caller's memory but `out`. On a GPU, the new
arrays and the scratch also lie between guard zones.
"""

import contextlib
import copy
import functools
import zlib
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, seed, settings

import cuflash
from cuflash._attention import bounds
from cuflash._attention.schema import ROWS
from cuflash._cuda.arrays import to_host
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._calls import by_name, call, copy_back, memory_of, to_gpu
from cuflash.testing._cases import POISON, arguments
from cuflash.testing._eight_bit_tolerance import expect_at_any_precision
from cuflash.testing._guards import guarded_memory
from cuflash.testing._tangents import derivatives
from cuflash.testing._weights import weights_by
from tests.support import emulator, executors

_HALVES = ("float16", "bfloat16")
_FLOATS = (*_HALVES, "float32")


def primal_of(result):
    return result.replace("dmod.", "score_mod.") if "." in result else ROWS[result].name


class Backend:
    """The NumPy path, and the base of the others.

    `family` is what attention gets as `backend`, and matmul as `kernel`.
    """

    longest = 400  # the longest sequence that property tests draw
    effort = 1.0  # their share of the profile's examples

    around = contextlib.nullcontext  # entered around each call, once the executor is in place

    def __init__(self, name, dtypes, family="auto", marks=()):
        self.name, self.dtypes, self.family, self.marks = name, dtypes, family, marks

    def __repr__(self):
        return self.name

    def within(self, around):
        """This backend, with calls made in the context that `around()` gives."""
        other = copy.copy(self)
        other.around = around
        return other

    def param(self, *values, quick=None):
        """This backend as a row for `pytest.mark.parametrize`. `quick` sets the row's tier."""
        tier = [] if quick is None else [pytest.mark.quick if quick else pytest.mark.slow]
        name = "-".join(map(str, (self, *values)))
        return pytest.param(self, *values, marks=[*self.marks, *tier], id=name)

    def check(self, case):
        """Runs a `Case` and holds every result to the reference."""
        arrays = case.arrays()
        results = self.run(arrays, return_lse=case.return_lse, **case.options)
        for name, result in results.items():
            like = arrays.get(primal_of(name), arrays["q"])
            assert result.dtype == ("float32" if name in ("lse", "max") else like.dtype), name
        arrays.pop("out", None)
        tolerance.assert_close(results, expect_at_any_precision(**arguments(arrays, case.options)))

    def run(self, arrays, **options):
        """Like `call`."""
        return self._watched(self._attention(options), arrays)

    def weights(self, arrays, **options):
        weigh = functools.partial(weights_by, cuflash, backend=self.family, **options)
        return self._watched(weigh, {n: x for n, x in arrays.items() if n != "out"})["weights"]

    def derivatives(self, arrays, **options):
        return self._watched(functools.partial(derivatives, backend=self.family, **options), arrays)

    def matmul(self, a, b, out=None, **options):
        if out is not None:
            out[..., None].view(np.uint8)[...] = POISON
        arrays = {"a": a, "b": b} | ({} if out is None else {"out": out})
        arrays |= {n: options.pop(n) for n, x in [*options.items()] if isinstance(x, np.ndarray)}
        product = functools.partial(cuflash.matmul, kernel=self.family, **options)
        return self._watched(lambda own: {"out": product(**own)}, arrays)["out"]

    def softmax(self, x, axis=-1):
        return self._watched(lambda own: {"out": cuflash.softmax(**own, axis=axis)}, {"x": x})[
            "out"
        ]

    def quantize(self, x, axis=None):
        def both(own):
            return dict(zip(("x8", "scale"), cuflash.quantize(**own, axis=axis), strict=True))

        return tuple(self._watched(both, {"x": x}).values())

    def _attention(self, options):
        return functools.partial(call, cuflash, backend=self.family, **options)

    def _watched(self, function, arrays):
        """`function(arrays)`, which must write only to "out". Both go by name."""
        before = {name: memory_of(array)[0].copy() for name, array in arrays.items()}
        results = self._call(function, arrays)
        if "out" in arrays:
            assert results["out"] is arrays["out"]
            out = results["out"] = arrays["out"].copy()
            start = memory_of(arrays["out"])[1]
            np.ndarray(out.shape, out.dtype, before["out"], start, arrays["out"].strides)[...] = out
        for name, array in arrays.items():
            assert np.array_equal(memory_of(array)[0], before[name]), f"wrote in or around {name}"
        return results

    def _call(self, function, arrays):
        with executors.with_results_of_nan(), self.around():
            return function(arrays)


class Emulated(Backend):
    """The real plans and kernel source, run on the host in the NumPy path's place."""

    longest = 200
    effort = 0.5

    def __init__(self, name, dtypes=_FLOATS, family=None, device=None):
        super().__init__(f"emulated-{name}", dtypes, family or name, [pytest.mark.emulated])
        self.device = device

    def _call(self, function, arrays):
        device = self.device or (emulator.HOPPER if self.family == "hopper" else emulator.CONSUMER)
        # These NumPy arrays stand for arrays on a device, whose values the host does not check.
        unchecked = mock.patch.object(bounds, "check_bounds")
        with executors.emulating(device), unchecked, self.around():
            return function(arrays)


@functools.cache  # or each call would be planned anew
def _planned_for(device, operation):
    def planner(builder, problem, views):
        builder.device = device(builder.device)
        operation.planner(builder, problem, views)

    return operation._replace(planner=planner)


class Gpu(Backend):
    """One family of kernels, planned for the real GPU or for one with less shared memory."""

    def __init__(self, name, dtypes=_FLOATS, family=None, shared_bytes=None):
        marker = pytest.mark.gpu(arch=90) if (family or name) == "hopper" else pytest.mark.gpu
        super().__init__(name, dtypes, family or name, [marker])
        self.shared_bytes = shared_bytes

    def device(self, real):
        return real._replace(shared_bytes=min(real.shared_bytes, self.shared_bytes or 2**31))

    def call(self, arrays, **options):
        """Like `call`, on CuPy arrays."""
        return self._guarded(self._attention(options), arrays)

    def _guarded(self, function, arrays):
        retarget = executors.changed(lambda each, *rest: (_planned_for(self.device, each), *rest))
        with retarget, self.around(), guarded_memory():
            return function(arrays)

    def _call(self, function, arrays):
        on_gpu = {name: to_gpu(array) for name, array in arrays.items()}
        results = self._guarded(function, on_gpu)
        for name, array in arrays.items():
            copy_back(array, on_gpu[name])
        return {
            name: arrays[name] if result is on_gpu.get(name) else to_host(result)
            for name, result in results.items()
        }


class Jax(Backend):
    """`cuflash.jax.attention` under jit on JAX's default device. JAX has no views or `out=`."""

    effort = 0.5

    def run(self, arrays, *, return_lse=True, wrt=("bias", "sinks"), **options):
        jax = pytest.importorskip("jax")
        from cuflash.jax import attention

        def both(inputs, dout, dlse):
            def forward(varied):
                result = attention(**arguments(inputs | varied, options), return_lse=return_lse)
                return by_name(result, return_lse, options.get("return_max", False))

            if dout is None:
                return forward({})
            names = (*"qkv", *wrt, *(f"score_mod.{name}" for name in wrt))
            varied = {name: inputs[name] for name in names if name in inputs}
            results, backward = jax.vjp(forward, varied)
            cotangents = jax.tree.map(jax.numpy.zeros_like, results) | {"out": dout}
            if dlse is not None:
                cotangents["lse"] = dlse
            found = backward(cotangents)[0]
            return results | {"d" + name.removeprefix("score_"): x for name, x in found.items()}

        inputs = {name: array.copy() for name, array in arrays.items() if name != "out"}
        dout, dlse = inputs.pop("dout", None), inputs.pop("dlse", None)
        return jax.device_get(jax.jit(both)(inputs, dout, dlse))

    def weights(self, arrays, **options):
        jax, module = pytest.importorskip("jax"), pytest.importorskip("cuflash.jax")
        weigh = jax.jit(functools.partial(weights_by, module, **options))
        return np.asarray(weigh({name: x.copy() for name, x in arrays.items()})["weights"])


NUMPY = Backend("numpy", (*_FLOATS, "float64"))
JAX = Jax("jax", _FLOATS)
HOPPER = Gpu("hopper", _HALVES)
PORTABLE = Gpu("portable")
PORTABLE_99K = Gpu("portable-99k", family="portable", shared_bytes=emulator.CONSUMER.shared_bytes)
EMULATED = EMULATED_HOPPER, EMULATED_PORTABLE = Emulated("hopper", _HALVES), Emulated("portable")
# matmul chooses its own kernel here, with room for two clusters.
EMULATED_MATMUL = Emulated(
    "hopper", family="auto", device=emulator.HOPPER._replace(multiprocessors=4)
)
BACKENDS = (NUMPY, JAX, HOPPER, PORTABLE, PORTABLE_99K, *EMULATED)


def on(*backends):
    """Runs a test once for each `backend`."""
    return pytest.mark.parametrize("backend", [backend.param() for backend in backends])


def check_drawn(backend, strategy, label, always=None, share=1.0):
    """Checks the case `always`, then `share` of the backend's examples. `label` seeds the draws."""

    @settings(max_examples=round(settings.default.max_examples * backend.effort * share))
    @given(strategy)
    def check(case):
        backend.check(case)

    if always is not None:
        check = example(always)(check)
    if settings.default.derandomize:  # or else every test would draw the same cases
        check = seed(zlib.crc32(f"{backend} {label}".encode()))(check)
    check()
