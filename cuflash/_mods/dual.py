"""Dual numbers for NumPy: running a score mod's twin on them gives its derivatives too."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cuflash._core.arrays import Array

_LN2 = float(np.log(2))

# For each input of a function, the partial derivative from the result and the inputs.
_PARTIALS: dict[Any, tuple[Callable[..., Array], ...]] = {
    np.add: (lambda y, a, b: 1, lambda y, a, b: 1),
    np.subtract: (lambda y, a, b: 1, lambda y, a, b: -1),
    np.multiply: (lambda y, a, b: b, lambda y, a, b: a),
    np.divide: (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    np.power: (lambda y, a, b: _times(a ** (b - 1), b), lambda y, a, b: _times(np.log(a), y)),
    np.remainder: (lambda y, a, b: 1, lambda y, a, b: -(a // b)),
    np.logaddexp: (lambda y, a, b: np.exp(a - y), lambda y, a, b: np.exp(b - y)),
    np.positive: (lambda y, a: 1,),
    np.negative: (lambda y, a: -1,),
    np.absolute: (lambda y, a: np.sign(a),),
    np.fabs: (lambda y, a: np.sign(a),),
    np.square: (lambda y, a: 2 * a,),
    np.reciprocal: (lambda y, a: -y * y,),
    np.sqrt: (lambda y, a: 0.5 / y,),
    np.exp: (lambda y, a: y,),
    np.exp2: (lambda y, a: y * _LN2,),
    np.expm1: (lambda y, a: y + 1,),
    np.log: (lambda y, a: 1 / a,),
    np.log2: (lambda y, a: 1 / (a * _LN2),),
    np.log1p: (lambda y, a: 1 / (1 + a),),
    np.tanh: (lambda y, a: 1 - y * y,),
    np.sin: (lambda y, a: np.cos(a),),
    np.cos: (lambda y, a: -np.sin(a),),
    np.arctan: (lambda y, a: 1 / (1 + a * a),),
    np.sinh: (lambda y, a: np.cosh(a),),
    np.cosh: (lambda y, a: np.sinh(a),),
}
_CHOOSERS = (np.minimum, np.maximum, np.fmin, np.fmax)
_FLAT: set[Any] = {np.sign, np.floor, np.ceil, np.rint, np.trunc, np.floor_divide}
_FLAT |= {np.zeros_like, np.ones_like, np.full_like}


@dataclass(frozen=True, eq=False)
class Source:
    """What a slope is taken by: the score, or the elements of an array at these flat places."""

    array: str = ""
    places: Array = None


SCORE = Source()


class Dual(NDArrayOperatorsMixin):
    """Values, and their derivatives. Each slope and its places broadcast against the values.

    The values may be dual numbers themselves, and the slopes' own slopes are then second ones.
    """

    def __init__(self, value: Array, slopes: Mapping[Source, Array]) -> None:
        self.value, self.slopes = value, slopes

    @classmethod
    def of_array(cls, name: str, array: Array) -> Self:
        places = np.arange(array.size).reshape(array.shape)
        return cls(array, {Source(name, places): array.dtype.type(1)})

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "ndim", "size", "dtype"):
            raise AttributeError(*_unknown(f"ndarray.{name}").args)
        return getattr(self.value, name)

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, key: Any) -> "Dual":
        def chosen(x: Array) -> Array:
            return np.broadcast_to(x, self.shape)[key] if np.ndim(x) else x

        moved = (x if x is SCORE else Source(x.array, chosen(x.places)) for x in self.slopes)
        return Dual(
            self.value[key], dict(zip(moved, map(chosen, self.slopes.values()), strict=True))
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if isinstance(keywords.get("out", (None,))[0], Dual):
            del keywords["out"]  # `score += x` binds the name to a new number instead
        if method != "__call__" or keywords:
            raise _unknown(f"{ufunc.__name__}.{method} with keywords {list(keywords)}")
        values = [parts(each)[0] for each in inputs]
        result = ufunc(*values)
        if ufunc in _CHOOSERS:
            return Dual(result, _slopes_where(result == values[0], *inputs))
        if ufunc in _PARTIALS:
            slopes: dict[Source, Array] = {}
            for partial, operand in zip(_PARTIALS[ufunc], inputs, strict=True):
                for source, slope in parts(operand)[1].items():
                    slopes[source] = slopes.get(source, 0) + _times(partial(result, *values), slope)
            return Dual(result, slopes)
        if ufunc in _FLAT or getattr(result, "dtype", None) == np.bool_:
            return result
        raise _unknown(ufunc.__name__)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function is np.where:
            values = [parts(each)[0] for each in args]
            return Dual(np.where(*values), _slopes_where(values[0], *args[1:]))
        if function is np.clip:
            return Dual.clip(*args, **keywords)
        if function in _FLAT:
            return function(self.value, *args[1:], **keywords)
        raise _unknown(function.__name__)

    def __array__(self, *args: Any, **keywords: Any) -> Any:
        raise _unknown("asarray")

    def __bool__(self) -> bool:
        raise TypeError("score is an array; choose with numpy.where instead of if")

    def astype(self, dtype: Any) -> Any:
        value = self.value.astype(dtype)
        return value if value.dtype.kind in "biu" else Dual(value, self.slopes)

    def clip(self, a_min: Any = None, a_max: Any = None) -> Any:
        raised = self if a_min is None else np.maximum(self, a_min)
        return raised if a_max is None else np.minimum(raised, a_max)


def parts(number: Any) -> tuple[Array, Mapping[Source, Array]]:
    """The value and slopes of a `Dual`, or of a constant."""
    return (number.value, number.slopes) if isinstance(number, Dual) else (number, {})


def _slopes_where(condition: Array, a: Any, b: Any) -> dict[Source, Array]:
    """Those of a or of b. The other's are dropped, even if they are infinite."""
    da, db = parts(a)[1], parts(b)[1]
    return {x: np.where(condition, da.get(x, 0), db.get(x, 0)) for x in {**da, **db}}


def _times(partial: Array, slope: Array) -> Array:
    """A product that is 0 where `slope` is, so that sqrt(max(score, 0)) has no NaN in its slope."""
    value, slopes = parts(slope)
    is_flat = functools.reduce(np.logical_and, (x == 0 for x in slopes.values()), value == 0)
    return np.where(is_flat, 0, partial * slope)


def _unknown(name: str) -> TypeError:
    known = ", ".join(["where", "clip", *(each.__name__ for each in (*_CHOOSERS, *_PARTIALS))])
    return TypeError(
        f"score_mod's twin passes the score or a trained array to numpy.{name}, whose derivative "
        f"is not known here; it may use comparisons, {known}"
    )
