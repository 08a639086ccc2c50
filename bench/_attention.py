"""Makes cases of attention, and calls cuflash directly on their arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

import cuflash
from cuflash._core.arrays import Array
from cuflash.bench._cases import Case, Run, Timer, normal, once
from cuflash.bench._check import Exact, Sample, WrongResultError, epsilon

FORWARD, BACKWARD, BOTH = "forward", "backward", "forward+backward"

_PRODUCTS = {FORWARD: 2, BACKWARD: 5, BOTH: 7}  # matrix products in each pass
_CHECKED_SCORES = 1 << 21
_TF32_EPSILON = 2.0**-10
_HIGH_PRECISION = 1 / 32  # in epsilons, beyond the result's rounding; the default adds a fifth


@dataclasses.dataclass(frozen=True)
class Shape:
    """Attention over keys of (batch, length, kv_heads, head_dim)."""

    batch: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    dtype: str = "bfloat16"
    backend: str = "auto"
    model: str = ""
    left: int | None = None  # with `causal`: how many earlier keys a query sees
    queries: int | None = None  # as many as keys, unless given

    @property
    def window(self) -> tuple[int, int] | None:
        return None if self.left is None else (self.left, 0)

    @property
    def options(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": self.window, "backend": self.backend}

    @property
    def pairs(self) -> int:
        """Of a query and a key that it sees, in one head of the batch."""
        reach = np.arange(self.length)[-(self.queries or self.length) :] + 1
        most = self.length if self.left is None else self.left + 1
        return self.batch * int(np.minimum(reach, most).sum() if self.causal else most * len(reach))

    @property
    def mask(self) -> str:
        return f"window {self.left}" if self.window else "causal" if self.causal else "no mask"

    @property
    def label(self) -> str:
        heads = f"h{self.heads}/{self.kv_heads} d{self.head_dim}"
        size = "x".join(str(n) for n in (self.batch, self.queries, self.length) if n)
        return f"{self.model} {heads} {self.mask} {self.dtype} {size}".lstrip()


Contender: TypeAlias = Callable[["Attention", str], Run]  # the string is the pass


class Attention:
    """A shape's arrays and its exact results, which all its passes and contenders share.

    Arrays in `given` replace the noise. `truth` goes to `Exact`: whatever a contender is told
    beyond the shape, the reference must be told here.
    """

    def __init__(
        self,
        xp: Any,
        shape: Shape,
        given: Mapping[str, Array] = {},
        gradients: bool = True,
        **truth: Any,
    ) -> None:
        rows = (shape.batch, shape.queries or shape.length, shape.heads, shape.head_dim)
        keys = (shape.batch, shape.length, shape.kv_heads, shape.head_dim)
        sizes = {"q": rows, "k": keys, "v": keys} | ({"dout": rows} if gradients else {})
        self.xp, self.shape = xp, shape
        self.arrays = {
            name: given[name] if name in given else normal(xp, size, shape.dtype, seed)
            for seed, (name, size) in enumerate(sizes.items())
        }
        truth |= {"causal": shape.causal, "window": shape.window}
        self.exact = once(lambda: Exact(self.arrays, _CHECKED_SCORES, **truth))

    def case(
        self,
        direction: str,
        contenders: Mapping[str, Contender],
        timer: Timer = "device",
        label: str = "",
        pairs: int = 0,  # if not the shape's
        epsilons: float = 2,
    ) -> Case:
        shape = self.shape

        def samples() -> list[Sample]:
            passes, every = {"out": FORWARD, "max": FORWARD}, self.exact().samples
            return [s for s in every if passes.get(s.result, BACKWARD) in direction]

        return Case(
            label or shape.label,
            {name: functools.partial(each, self, direction) for name, each in contenders.items()},
            samples,
            limit=epsilons * max(epsilon(shape.dtype), _TF32_EPSILON),
            flops=2 * _PRODUCTS[direction] * (pairs or shape.pairs) * shape.heads * shape.head_dim,
            timer=timer,
            direction=direction,
            facts=dataclasses.asdict(shape),
        )


def direct(**options: Any) -> Contender:
    """cuflash on CuPy or NumPy arrays, with the shape's options and these. They may replace k."""
    return functools.partial(_direct, options)


def _direct(more: Mapping[str, Any], attention: Attention, direction: str) -> Run:
    packed = "cu_seqlens" in more  # such arrays have no batch axis
    drop, restore = (0, None) if packed else (..., ...)
    arrays = {name: array[drop] for name, array in attention.arrays.items()}
    dout = arrays.pop("dout", None)
    arguments = {**arrays, **attention.shape.options, **more}
    wrt = arguments.pop("wrt", None)
    saved = cuflash.attention_vjp(**arguments) if direction == BACKWARD else None

    def named(result: Any) -> dict[str, Array]:
        return {"out": result[0], "max": result[1]} if "return_max" in more else {"out": result}

    def call(dout: Array = dout) -> dict[str, Array]:
        if direction == FORWARD:
            return named(cuflash.attention(**arguments))
        result, backward = saved or cuflash.attention_vjp(**arguments)
        gradients = dict(vars(backward(dout, wrt=wrt)))
        dmod = {f"dmod.{name}": x for name, x in gradients.pop("dmod", {}).items()}
        return named(result) | gradients | dmod

    def results() -> dict[str, Array]:
        if more.get("deterministic"):
            _require_same_bits(call(), call())
        found = call() if dout is None else call(attention.exact().dout[drop])
        return {name: x[restore] for name, x in found.items() if x is not None}

    is_high = more.get("precision") == "high"
    limit = _HIGH_PRECISION * epsilon(attention.shape.dtype) if is_high else math.inf
    return Run(call, results, limit=limit)


def _require_same_bits(first: Mapping[str, Array], second: Mapping[str, Array]) -> None:
    for name, x in first.items():
        if x is not None and (x.astype(np.float32) != second[name].astype(np.float32)).any():
            raise WrongResultError(f"{name} differs between two deterministic calls")
