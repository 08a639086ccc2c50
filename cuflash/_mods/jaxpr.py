"""Traces a mod that uses JAX: JAX traces it on scalars, and its program then runs on our symbols.

Only a function that has already used JAX brings this module in.
"""
# mypy: allow-untyped-calls

import os
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import Literal

from cuflash._mods.formula import INT64, REAL
from cuflash._mods.trace import Symbol, Table, as_argument

_ALIKE = "add sqrt exp exp2 expm1 log log1p tanh sin cos tan sinh cosh floor ceil sign square abs"
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _ALIKE.split()},
    **dict.fromkeys(("copy", "broadcast_in_dim"), lambda x: x),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "atan": np.arctan,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "is_finite": np.isfinite,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: np.exp(-np.logaddexp(0, -x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}
# JAX's own functions that are better taken whole: their bodies are long, or have the wrong slope.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "logaddexp": np.logaddexp,
    "relu": lambda x: np.maximum(0, x),
    "relu6": lambda x: np.minimum(6, np.maximum(0, x)),
}
_SLICING = ("dynamic_slice", "slice", "squeeze")


class _Slice(NamedTuple):
    """An array on its way to being one element."""

    table: Table
    indices: dict[int, Any]  # by the table's axes
    axes: tuple[int, ...]  # those that have not been squeezed out


class Translation:
    """Stands for the function in `trace`."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._function, self._arguments = function, arguments
        self._unwrapped: dict[int, Any] = {}  # what a selection gives when its condition fails
        self._closed: dict[str, Any] = {}

    def __call__(self, /, *given: Symbol, **named: Any) -> Any:
        self._origin = given[0]
        scalars = (np.float32(0) if x.dtype == REAL else np.int32(0) for x in given)

        def function(places: Any, values: Any) -> Any:  # a new one, which no cache of JAX's knows
            return self._function(*places, **dict(zip(named, values, strict=True)))

        try:
            program = jax.make_jaxpr(function)([*scalars], [*self._arguments.values()])
        except jax.errors.TracerBoolConversionError:
            self._origin.__bool__()
        except jax.errors.ConcretizationTypeError:
            self._origin.__float__()
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "it mixes JAX with NumPy; use jax.numpy throughout, and give an array that it "
                "closes over to jnp.asarray first"
            ) from error
        if [x.shape for x in program.out_avals] != [()]:
            raise TypeError("it must return one number")
        inputs = (x if isinstance(x, Symbol) else self._arguments[n] for n, x in named.items())
        return self._scalar(self._run(program, [*given, *inputs])[0])

    def _run(self, program: Any, inputs: list[Any]) -> list[Any]:
        """A value is a symbol, a number, a slice, or an array that no position bears on."""
        jaxpr = program.jaxpr
        values = dict(zip(jaxpr.constvars, program.consts, strict=True))
        values |= zip(jaxpr.invars, inputs, strict=True)

        def read(x: Any) -> Any:
            if not isinstance(x, Literal):
                return values[x]
            value = np.asarray(x.val, cast(Any, x.aval).dtype)
            return value if value.ndim else _converted(value[()], value.dtype)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [*map(read, equation.invars)])
            values |= zip(equation.outvars, results, strict=True)
        return [*map(read, jaxpr.outvars)]

    def _equation(self, equation: Any, args: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        whole = any(x.aval.shape for x in equation.outvars)
        fixed = not any(isinstance(x, Symbol | _Slice) for x in args)
        if inner := params.get("jaxpr" if name == "jit" else "call_jaxpr"):
            own, _, place = inner.jaxpr.debug_info.func_src_info.partition(" at ")
            is_jax = place.startswith(os.path.dirname(jax.__file__) + os.sep)
            if name != "jit" and fixed and any(isinstance(x, jax.Array) for x in args):
                return _evaluate(equation, args)  # its body alone has another derivative
            if is_jax and own in _FUNCTIONS and not whole:
                dtype = equation.outvars[0].aval.dtype  # their bodies would promote to it
                scalars = (
                    x if type(x) is int else _converted(self._scalar(x), dtype) for x in args
                )
                return [_FUNCTIONS[own](*scalars)]
            if name == "jit" or (fixed and is_jax):
                return self._run(inner, args)
            raise TypeError(f"{own} has a derivative rule of its own, which cannot be traced")
        if fixed and (whole or not all(isinstance(x, int | float | np.generic) for x in args)):
            return _evaluate(equation, args)
        if name in _SLICING:
            return [self._slice(params, *args)]
        if name == "pvary":
            return args
        if whole:
            raise TypeError(f"JAX's {name} gives an array here; index arrays first, as a[i, j]")
        dtype = equation.outvars[0].aval.dtype
        if name == "convert_element_type" and _rounds(equation.invars[0].aval, dtype):
            raise TypeError(f"it converts to {dtype}; use bool, an integer type or float")
        return [self._operation(name, params, dtype, *map(self._scalar, args))]

    def _operation(self, name: str, params: Any, dtype: Any, *args: Any) -> Any:
        match name, dtype.kind:
            case "convert_element_type", _:
                return _converted(args[0], dtype)
            case "select_n", _ if len(args) == 3:
                chosen: Any = np.where(self._origin.lift(args[0]), args[2], args[1])
                self._unwrapped[chosen.number] = args[1]
                return chosen
            case "integer_pow", _:
                return args[0] ** params["y"]
            case "round", _ if params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
                return np.rint(args[0])
            case ("shift_right_arithmetic", "i") | ("shift_right_logical", "u"):
                return np.right_shift(*args)
        if name not in _PRIMITIVES or (name == "div" and dtype.kind in "iu"):
            raise TypeError(f"JAX's {name} cannot be traced; use operators and plainer functions")
        return _PRIMITIVES[name](*args)

    def _slice(self, params: Any, array: Any, *starts: Any) -> Any:
        if not isinstance(array, _Slice):
            array = _Slice(self._table(array), {}, tuple(range(array.ndim)))
        table, indices, axes = array.table, dict(array.indices), array.axes
        if "dimensions" in params:
            axes = tuple(axis for n, axis in enumerate(axes) if n not in params["dimensions"])
            whole = (indices.get(axis, 0) for axis in range(table.ndim))
            return _Slice(table, indices, axes) if axes else table[tuple(whole)]
        starts = starts or params["start_indices"]
        sizes = params.get("slice_sizes") or np.subtract(params["limit_indices"], starts)
        for axis, start, size in zip(axes, starts, sizes, strict=True):
            if size == 1:
                indices.setdefault(axis, self._index(self._scalar(start), table.shape[axis]))
            elif size != table.shape[axis] or params.get("strides"):
                raise TypeError("it takes a slice of an array; give each axis one integer")
        return _Slice(table, indices, axes)

    def _index(self, start: Any, size: int) -> Any:
        """JAX has counted a negative index from the end, and our table would do so again."""
        start = self._origin.lift(start)
        given = self._origin.lift(self._unwrapped.get(start.number, start))
        if given.dtype in (np.int32, INT64):
            wrapped: Any = np.where(given < 0, given + size, given)
            if wrapped.number == start.number:
                return given
        return np.maximum(start, 0)

    def _table(self, array: Any) -> Any:
        known = (name for name, x in (self._arguments | self._closed).items() if x is array)
        if (name := next(known, None)) is None:
            self._closed[name := f"_closed{len(self._closed)}"] = array
        return as_argument(self._origin, name, _with_an_axis(array))

    def closed(self) -> dict[str, Any]:
        """The arrays that the function closes over. No keyword starts with _, as their names do."""
        return {name: _with_an_axis(array) for name, array in self._closed.items()}

    def _scalar(self, value: Any) -> Any:
        return self._table(value)[0] if isinstance(value, jax.Array) else value


def _evaluate(equation: Any, args: list[Any]) -> list[Any]:
    """By JAX itself, where no position bears on the arguments."""
    typed = [jax.numpy.asarray(x, v.aval.dtype) for x, v in zip(args, equation.invars, strict=True)]
    results = equation.primitive.bind(*typed, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def _with_an_axis(array: Any) -> Any:
    """A scalar that JAX holds, traced or not, travels as an array of one element."""
    return array if array.ndim else array[None]


def _rounds(source: Any, dtype: Any) -> bool:
    """Whether a float is narrowed on purpose. Promotion narrows only weak types."""
    floats = all(jax.numpy.issubdtype(x, np.floating) for x in (source.dtype, dtype))
    return floats and not source.weak_type and dtype.itemsize < min(source.dtype.itemsize, 4)


def _converted(value: Any, dtype: Any) -> Any:
    """JAX's int32 stands for a position's 64 bits, and every float is the kernel's own."""
    if dtype.kind not in "biu":
        return value.astype(REAL) if isinstance(value, Symbol) else float(value)
    if not isinstance(value, Symbol):
        value = np.asarray(value).astype(dtype)[()]
        return int(value) if dtype == np.int32 else value
    return value if (value.dtype, dtype) == (INT64, np.int32) else value.astype(dtype)
