"""Compiles every contender for one case, checks its results, and times those that are right."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cuflash._cost import count_flops
from cuflash.bench._cases import Case
from cuflash.bench._check import RESULTS, Exact
from cuflash.bench._contenders import CONTENDERS, Attention, NotRunError, require_memory
from cuflash.bench._report import Record
from cuflash.bench._timing import race

_CHECKED_SCORES = 1 << 21
_TF32_EPSILON = 2.0**-10
_TOLERANCE = 4  # in epsilons; rounding a right result costs about a fifth of one


def _forward(attention: Attention, q: Any, k: Any, v: Any, dout: Any) -> tuple[Any, ...]:
    return (attention(q, k, v),)


def _forward_and_backward(
    attention: Attention, q: Any, k: Any, v: Any, dout: Any
) -> tuple[Any, ...]:
    out, pull = jax.vjp(attention, q, k, v)
    return out, *pull(dout)


# Each is named by the directions that it runs, and returns the first few of RESULTS.
_PASSES = {"forward": _forward, "forward+backward": _forward_and_backward}


class Trial:
    """One case. Making it does the slow work for the CPU, so make several at once, in threads."""

    def __init__(self, case: Case, contenders: Sequence[str]) -> None:
        self.case, self._contenders, self._inputs = case, contenders, case.inputs()
        self._compile = functools.cache(self._compile_afresh)
        for name, contender in itertools.product(_PASSES, contenders):
            with contextlib.suppress(Exception):  # `measure` meets it again, and reports it
                compiled = self._compile(name, contender)
                if contender == "cuflash":  # its kernels compile when they first run
                    compiled(*self._inputs.values())[0].block_until_ready()
        self._exact = Exact(self._inputs, _CHECKED_SCORES, causal=case.causal, window=case.window)

    def measure(self) -> Iterator[Record]:
        """A record for each pass. Nothing else may be running."""
        case, exact = self.case, self._exact
        q, k, v, dout, checked_dout = jax.device_put([*self._inputs.values(), exact.dout])
        for name in _PASSES:
            flops = sum(count_flops(case.problem, direction) for direction in name.split("+"))
            results, calls = {}, {}
            for contender in self._contenders:
                build = functools.partial(self._compile, name, contender)
                results[contender], compiled = _qualify(build, case, exact, q, k, v, checked_dout)
                if compiled is not None:
                    calls[contender] = functools.partial(compiled, q, k, v, dout)
            for contender, seconds in race(calls, jax.block_until_ready).items():
                results[contender] |= {"seconds": seconds, "tflops": flops / seconds / 1e12}
            described = {"case": dataclasses.asdict(case), "pass": name, "flops": flops}
            yield described | {"results": results}

    def _compile_afresh(self, name: str, contender: str) -> Any:
        function = jax.jit(functools.partial(_PASSES[name], CONTENDERS[contender](self.case)))
        return function.lower(*self._inputs.values()).compile()


def _qualify(
    build: Callable[[], Any], case: Case, exact: Exact, *arrays: Any
) -> tuple[Record, Callable[..., Any] | None]:
    """What is known of a contender before timing and, if it is right, its compiled pass."""
    try:
        compiled = build()
        peak = _peak_bytes(compiled)
        require_memory(peak, "its buffers")
        error = _worst_error(exact, compiled(*arrays))
    except NotRunError as reason:
        return {"status": "not run", "reason": str(reason)}, None
    except Exception as failure:  # a peer can fail in any way, and the others must still run
        status = "out of memory" if "RESOURCE_EXHAUSTED" in str(failure) else "failed"
        first_line = str(failure).partition("\n")[0]
        return {"status": status, "reason": f"{type(failure).__name__}: {first_line}"}, None
    limit = _TOLERANCE * max(float(np.spacing(case.problem.dtype.type(1))), _TF32_EPSILON)
    if not error <= limit:
        return {"status": "wrong", "reason": f"relative error {error:.2g}, over {limit:.2g}"}, None
    return {"status": "ok", "error": error, "peak_bytes": peak}, compiled


def _peak_bytes(compiled: Any) -> int:
    """Inputs, results and temporaries, as XLA laid them out."""
    sizes = compiled.memory_analysis()
    return int(sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes)


@jax.jit
def _is_finite(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def _worst_error(exact: Exact, results: Sequence[jax.Array]) -> float:
    """The largest relative error; NaN if any element, sampled or not, is not finite."""
    if not all(map(_is_finite, results)):
        return np.nan
    named = zip(RESULTS, map(np.asarray, results), strict=False)
    return max(exact.error(name, result).relative or 0.0 for name, result in named)
