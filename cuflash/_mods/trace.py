"""Runs a mod's Python function on symbols, and records what it does as a `Formula`.

NumPy itself says which type each operation has, so integers promote and wrap as they do there.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cuflash._core.arrays import DType, Shape
from cuflash._mods.formula import BOOL, INT64, REAL, SPELLINGS, UINT64, Formula, Step

_Tape = dict[Step, int]  # each step, with its number

# Functions that are written with others.
_REWRITES: dict[Any, Callable[..., Any]] = {
    np.positive: lambda x: x,
    np.square: lambda x: x.astype(np.int8 if x.dtype == BOOL else x.dtype) ** 2,
    np.fabs: lambda x: abs(x.astype(REAL)),
    np.log10: lambda x: np.log2(x) * math.log10(2),
    np.tan: lambda x: np.sin(x) / np.cos(x),
    np.hypot: lambda x, y: np.sqrt(np.square(x * 1.0) + np.square(y * 1.0)),
    np.float_power: lambda x, y: (x * 1.0) ** y,
    np.logaddexp2: lambda x, y: np.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2),
    np.fmin: lambda x, y: np.where((x <= y) | (y != y), x, y),
    np.fmax: lambda x, y: np.where((x >= y) | (y != y), x, y),
    np.heaviside: lambda x, at_0: np.where(x == 0, at_0 * 1.0, np.maximum(np.sign(x * 1.0), 0)),
    np.isnan: lambda x: x != x,
    np.isinf: lambda x: abs(x) == math.inf,
    np.isfinite: lambda x: abs(x) < math.inf,
    np.logical_not: lambda x: ~x.astype(BOOL),
    np.logical_and: lambda x, y: (x != 0) & (y != 0),
    np.logical_or: lambda x, y: (x != 0) | (y != 0),
    np.logical_xor: lambda x, y: (x != 0) ^ (y != 0),
    np.divmod: lambda x, y: (x // y, x % y),
    np.clip: lambda a, *bounds, **named: Symbol.clip(a, *bounds, **named),
    np.round: lambda a, decimals=0: a.round(decimals),
    np.zeros_like: lambda a, dtype=None: np.full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: np.full_like(a, 1, dtype),
    np.full_like: lambda a, fill_value, dtype=None: a.lift(fill_value).astype(dtype or a.dtype),
}
# Those whose result may not fit its type, if that is narrower than C's.
_WRAPS = {np.add, np.subtract, np.multiply, np.floor_divide, np.negative, np.absolute}
_WRAPS |= {np.invert, np.left_shift}
_POWERS_OF_2 = {2**n for n in range(63)}


class TraceError(TypeError):
    """A function cannot be traced, and it is not for want of JAX."""


class Symbol(NDArrayOperatorsMixin):
    """A number that only the kernel knows."""

    __slots__ = ("_number", "dtype", "tape")

    def __init__(self, tape: _Tape, step: Step) -> None:
        self.tape, self.dtype = tape, step.dtype
        self._number: int | None = tape.setdefault(step, len(tape))

    @property
    def number(self) -> int:
        if self._number is None:  # an array would have changed, and a scalar would not
            raise TraceError(
                "it uses a value that += or the like has changed under another name; "
                "write x = x + y"
            )
        return self._number

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if keywords.get("out", (None,))[0] is inputs[0] is self:
            del keywords["out"]  # `score += x` binds the name to a new number instead
            result = self.__array_ufunc__(ufunc, method, *inputs, **keywords)
            if result is not self:
                self._number = None
            return result
        if method != "__call__" or keywords:
            raise _unknown(f"{ufunc.__name__}.{method} with keywords {list(keywords)}")
        return self.__array_function__(ufunc, (), inputs, {})

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function in _REWRITES:
            return _REWRITES[function](*args, **keywords)
        if function not in SPELLINGS or (function is np.where and len(args) != 3):
            raise _unknown(function.__name__)
        if function is np.where:
            args = self.lift(args[0]).astype(BOOL), *args[1:]
        *types, result = _signature(function, *map(_type_of, args))
        if result == BOOL and {*types} == {INT64, UINT64}:
            return _compare_mixed(function, *map(self.lift, args))
        if result is not REAL and (exact := _on_integers(function, result, *args)) is not None:
            return exact
        if function is np.power and type(args[1]) in (int, float) and args[1] in (2, 3, 4):
            return _power(args[0].astype(REAL), int(args[1]))
        numbers = tuple([self.lift(x, dtype).number for x, dtype in zip(args, types, strict=True)])
        value = Symbol(self.tape, Step(function, result, numbers))
        return value._cast(result) if result.itemsize < 8 and function in _WRAPS else value

    def lift(self, value: Any, dtype: DType | None = None) -> "Symbol":
        """An operand on this tape, for an operation on `dtype`. C widens integers by itself."""
        if not isinstance(value, Symbol):
            dtype = _own(np.dtype(_type_of(value))) if dtype is None else dtype
            text = repr(float(value)) if dtype is REAL else str(int(value))
            return Symbol(self.tape, _leaf("number", dtype, text))
        if value.tape is not self.tape:
            raise TraceError("it uses a traced value that was kept from another call")
        return value.astype(dtype) if dtype is REAL or dtype is UINT64 else value

    def astype(self, dtype: Any) -> "Symbol":
        if dtype is self.dtype:
            return self
        if (dtype := np.dtype(dtype)).kind not in "biu" and dtype not in (np.float32, REAL):
            raise TraceError(f"it converts to {dtype}; use bool, an integer type or float")
        return self if _own(dtype) == self.dtype else self._cast(_own(dtype))

    def _cast(self, dtype: DType) -> "Symbol":
        return Symbol(self.tape, Step("cast", dtype, (self.number,)))

    def clip(
        self, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
    ) -> Any:
        low, high = a_min if min is None else min, a_max if max is None else max
        raised = self if low is None else np.maximum(self, low)
        return raised if high is None else np.minimum(raised, high)

    def round(self, decimals: int = 0) -> Any:
        if decimals:
            raise TraceError("numpy.round cannot take decimals; write np.rint(10 * x) / 10")
        return np.rint(self) if self.dtype == REAL else self

    def __round__(self, digits: int | None = None) -> NoReturn:  # JAX's values can
        raise TypeError("round() cannot take a traced value; write np.round(x)")

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "if, and, or, not, in, a chained comparison, min() and max() cannot take a traced "
            "value; write np.where(c, x, y), (a) & (b), (a) | (b), ~(a), (a <= x) & (x <= b), "
            "np.minimum(x, y) and np.maximum(x, y)"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "float() and the functions of math cannot take a traced value; "
            "write x.astype(float), and np.exp(x) for math.exp(x)"
        )

    def __index__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TraceError(
            "a traced value cannot become an int or an array, or index one that the function "
            "closes over; write x.astype(int), and pass an array by keyword, as in "
            "ScoreMod(f, table=table)"
        )

    __array__, __trunc__ = __index__, __float__


class Table(NDArrayOperatorsMixin):
    """An array argument, with the indices that it has been given so far."""

    def __init__(
        self, origin: Symbol, name: str, shape: Shape, dtype: DType, indices: tuple[int, ...] = ()
    ) -> None:
        self._origin, self._name, self._indices = origin, name, indices
        self.shape, self.ndim, self.size, self.dtype = shape, len(shape), math.prod(shape), dtype

    def __getitem__(self, key: Any) -> "Table | Symbol":
        key = key if isinstance(key, tuple) else (key,)
        if len(key) > self.ndim:
            raise TraceError(f"it gives {self._name} too many indices")
        indices = (*self._indices, *map(self._index, key))
        if rest := self.shape[len(key) :]:
            return Table(self._origin, self._name, rest, self.dtype, indices)
        return Symbol(self._origin.tape, Step("element", self.dtype, indices, self._name))

    def _index(self, index: Any) -> int:
        is_number = isinstance(index, (Symbol, int, np.integer))
        if is_number and (symbol := self._origin.lift(index)).dtype.kind in "iu":
            return symbol.number
        raise TraceError(
            f"it gives {self._name} an index that is no integer; "
            "convert a float or a bool with x.astype(int), and use no slices"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[n] for n in range(len(self)))

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise TraceError(f"it uses {self._name} as a number; that needs {self.ndim} more index(es)")

    __array_ufunc__ = __array_function__ = __bool__ = __array__


_INSTEAD_OF_METHODS: dict[type, str] = {
    Symbol: "a traced value is one number, so write np.abs(x), x.clip(a, b) or x.astype(float)",
    Table: "an array can only be indexed, so do that first, or do the rest before passing it",
}


def trace(
    function: Callable[..., Any], variables: tuple[str, ...], arguments: Mapping[str, Any]
) -> Formula:
    """`variables` go to the function by position. With "score" among them, it gives a score."""
    tape: _Tape = {}
    given = [Symbol(tape, _leaf("name", REAL if x == "score" else INT64, x)) for x in variables]
    named = {name: as_argument(given[0], name, value) for name, value in arguments.items()}
    try:
        result = given[0].lift(function(*given, **named))
    except AttributeError as error:
        if type(error.obj) not in _INSTEAD_OF_METHODS:
            raise
        hint = _INSTEAD_OF_METHODS[type(error.obj)]
        raise TraceError(f".{error.name} cannot be traced; {hint}") from None
    if "score" not in variables and result.dtype == REAL:
        raise TraceError("it returns a float; a mask must be a bool, as a comparison is")
    result = result.astype(REAL if "score" in variables else BOOL)
    return Formula(tuple(tape)[: result.number + 1])


def as_argument(origin: Symbol, name: str, value: Any) -> Table | Symbol:
    if isinstance(value, int | float):
        return Symbol(origin.tape, _leaf("name", _own(np.dtype(type(value))), name))
    dtype = value.dtype
    if not isinstance(dtype, np.dtype):  # another library's, which prints as "library.int32"
        dtype = np.dtype(str(dtype).rpartition(".")[2])
    return Table(origin, name, tuple(value.shape), _own(dtype))


@functools.lru_cache(maxsize=1024)
def _leaf(op: str, dtype: DType, text: str) -> Step:
    if op == "number" and dtype is not REAL:
        dtype.type(int(text))  # NumPy refuses one that does not fit
    return Step(op, dtype, (), text)


def _own(dtype: DType) -> DType:
    return UINT64 if dtype == UINT64 else dtype if dtype.kind in "biu" else REAL


def _type_of(value: Any) -> Any:
    """As NumPy promotes it: Python's int takes the type of the other operand."""
    if type(value) is Symbol:
        return value.dtype
    if type(value) is int:
        return int
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, float | np.floating | ml_dtypes.bfloat16):
        return REAL
    if isinstance(value, bool | np.bool_ | np.integer):
        return np.dtype(type(value))
    if isinstance(value, int):  # such as an IntEnum
        return INT64
    if isinstance(value, Table):
        value.__array__()
    hint = "; pass an array by keyword, and index it" * hasattr(value, "shape")
    error = TypeError if type(value).__module__.startswith("jax") else TraceError
    raise error(f"it has a {type(value).__name__} where a number is needed{hint}")


@functools.lru_cache(maxsize=1024, typed=True)
def _signature(function: Any, *operands: Any) -> tuple[DType, ...]:
    """The types that a function takes these operands as, and then that of its result."""
    if function is np.where:
        common = _own(np.result_type(*(0 if x is int else x for x in operands[1:])))
        return BOOL, common, common, common
    try:
        *types, result = map(_own, function.resolve_dtypes((*operands, None)))
    except TypeError as error:
        raise TraceError(error) from None
    if (
        result == BOOL and types[0].kind in "iu" and types[0].itemsize < 8
    ):  # a uint8 may be compared with -1
        types = [INT64] * len(types)
    return *types, result


def _on_integers(function: Any, dtype: DType, x: Any, y: Any = None, *_: Any) -> Any:
    """What C has no spelling for, or a quicker one. None for the rest."""
    if function in (np.floor, np.ceil, np.trunc):
        return x
    if function is np.sign:
        return x.clip(-1 if dtype.kind == "i" else 0, 1)
    if function is np.invert and dtype == BOOL:
        return Symbol(x.tape, Step(np.logical_not, BOOL, (x.number,)))
    if function is np.power:
        if not (isinstance(y, int | np.integer) and 0 <= y < 64):
            raise TraceError(
                "an integer's exponent must be a constant from 0 to 63; write 2.0 ** x, or 1 << x"
            )
        return _power(x.astype(dtype), int(y))
    if function in (np.floor_divide, np.remainder) and type(y) is int and y in _POWERS_OF_2:
        return x >> (y.bit_length() - 1) if function is np.floor_divide else x & (y - 1)
    return None


def _compare_mixed(function: Any, x: Symbol, y: Symbol) -> Any:
    """A uint64 with a signed integer. C would take a negative one for a huge one."""
    signed, if_negative = (y, function(0, -1)) if x.dtype == UINT64 else (x, function(-1, 0))
    return np.where(signed < 0, if_negative, function(x.astype(UINT64), y.astype(UINT64)))


def _power(x: Symbol, exponent: int) -> Any:
    return functools.reduce(operator.mul, [x] * exponent) if exponent else np.ones_like(x)


def _unknown(name: str) -> TraceError:
    known = ", ".join(sorted({function.__name__ for function in (*SPELLINGS, *_REWRITES)}))
    return TraceError(f"numpy.{name} cannot be traced; write it with {known}")
