"""What a traced function computes, which can be spelled as a line of C or evaluated in NumPy."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cuflash._core.arrays import Array, DType
from cuflash._mods.dual import parts
from cuflash._mods.syntax import POSITIONS, ModError
from cuflash._mods.widths import INT, LONG, Range, range_of

BOOL, INT64, UINT64, REAL = map(np.dtype, ("bool", "int64", "uint64", "float64"))  # REAL: any float

# Each function's spelling in C or, in a pair, that for integers and that for floats.
# Namespace np is features/numpy.cuh.
SPELLINGS: dict[Any, str | tuple[str, str]] = {
    np.add: ("np::add({}, {})", "({} + {})"),
    np.subtract: ("np::subtract({}, {})", "({} - {})"),
    np.multiply: ("np::multiply({}, {})", "({} * {})"),
    np.divide: "({} / {})",
    np.floor_divide: ("np::floor_divide({}, {})", "np::floor_dividef({}, {})"),
    np.remainder: ("np::remainder({}, {})", "np::remainderf({}, {})"),
    np.power: "pow({}, {})",
    np.negative: "(-{})",
    np.less: "({} < {})",
    np.less_equal: "({} <= {})",
    np.greater: "({} > {})",
    np.greater_equal: "({} >= {})",
    np.equal: "({} == {})",
    np.not_equal: "({} != {})",
    np.bitwise_and: "({} & {})",
    np.bitwise_or: "({} | {})",
    np.bitwise_xor: "({} ^ {})",
    np.invert: "(~{})",
    np.logical_not: "(!{})",
    np.left_shift: "np::left_shift({}, {})",
    np.right_shift: "np::right_shift({}, {})",
    np.where: "({} ? {} : {})",
    np.minimum: ("min({}, {})", "np::minimum({}, {})"),
    np.maximum: ("max({}, {})", "np::maximum({}, {})"),
    np.logaddexp: "np::logaddexp({}, {})",
    np.absolute: "abs({})",
    **{f: f.__name__ + "({})" for f in (np.sqrt, np.exp, np.exp2, np.log, np.log2, np.log1p)},
    **{f: f.__name__ + "({})" for f in (np.tanh, np.sin, np.cos, np.floor)},
    **{f: f"np::{f.__name__}({{}})" for f in (np.ceil, np.rint, np.trunc, np.sign)},
    **{f: f"np::{f.__name__}({{}})" for f in (np.expm1, np.arctan, np.sinh, np.cosh)},
}
_CASTS = {
    "bool": "({} != 0)",
    "int8": "(signed char){}",
    "uint8": "(unsigned char){}",
    "int16": "(short){}",
    "uint16": "(unsigned short){}",
    "int32": "(int){}",
    "uint32": "(long long)(unsigned){}",  # or C would make unsigned whatever it meets
    "int64": "(long long){}",
    "uint64": "(unsigned long long){}",
    "float64": "(Real){}",
}
_BOUNDED = {np.add: "+", np.subtract: "-", np.minimum: "min", np.maximum: "max", np.absolute: "abs"}
_LONGEST, _DEEPEST = 100_000, 64  # a line's characters, and its brackets within brackets


class Step(NamedTuple):
    op: Any  # a key of SPELLINGS, or: name, number, element, cast
    dtype: DType
    args: tuple[int, ...] = ()  # earlier steps
    text: str = ""  # a name, or a number's digits: as values, 0.0 and -0.0 are equal


@dataclass(frozen=True)
class Formula:
    """The result is that of the last step. As a callable, it is a mod's NumPy twin."""

    steps: tuple[Step, ...]

    @np.errstate(all="ignore")
    def __call__(self, /, **variables: Any) -> Any:
        values: list[Any] = []
        for step in self.steps:
            values.append(_evaluate(step, [values[n] for n in step.args], variables))
        return values[-1]


def _evaluate(step: Step, args: list[Any], variables: Mapping[str, Any]) -> Any:
    real = step.dtype == REAL
    match step.op:
        case "number":
            return float(step.text) if real else step.dtype.type(int(step.text))
        case "cast":
            return np.asarray(parts(parts(args[0])[0])[0]).astype(step.dtype)
        case "name":
            value = variables[step.text]
        case "element":
            array = variables[step.text]
            value = array[tuple(map(_within, args, array.shape))]
        case function:
            return function(*args)
    return value if real else np.asarray(value, step.dtype)


def _within(index: Array, size: int) -> Array:
    index = index if index.dtype == UINT64 else index.astype(INT64)
    return np.clip(np.where(index < 0, index + size, index), 0, size - 1)


@functools.lru_cache(maxsize=1024)
def spell(formula: Formula) -> str:
    """The line of C. It repeats a value at each use, and the compiler finds the repeats."""
    steps, texts, ranges = formula.steps, list[str](), list[Range]()
    for step in steps:
        operands = [ranges[n] for n in step.args]
        ranges.append(_range(step, operands))
        form, args = _form(step, operands), [texts[n] for n in step.args]
        if form.startswith("({} ") and len(args) == 2 and steps[step.args[0]].op is step.op:
            args[0] = args[0][1:-1]  # a long chain of | or + need not nest
        texts.append(form.format(*args))
        if len(texts[-1]) > _LONGEST:
            raise ModError(
                f"is over {_LONGEST} characters of C, in which a value is written out at each "
                "use; reuse fewer values, or look the result up in an array"
            )
    if max(itertools.accumulate((c in "([") - (c in ")]") for c in texts[-1])) > _DEEPEST:
        raise ModError(f"nests over {_DEEPEST} operations; look the result up in an array")
    return texts[-1]


def _form(step: Step, operands: list[Range]) -> str:
    match step.op:
        case "name":
            return step.text
        case "number" if step.dtype == REAL:
            digits = step.text.replace("inf", "INFINITY").replace("nan", "(INFINITY * 0)")
            return f"(Real){digits}"
        case "number":
            digits = step.text.replace(str(-(2**63)), f"~{2**63 - 1}")  # 2^63 is no long long
            return digits + "ull" * (step.dtype == UINT64) if digits.isdigit() else f"({digits})"
        case "cast":
            return _CASTS[step.dtype.name]
        case "element":
            return step.text + "".join(
                "[np::from_end({})]" if x[0] < 0 else "[{}]" for x in operands
            )
    spelling = SPELLINGS[step.op]
    return spelling if isinstance(spelling, str) else spelling[step.dtype == REAL]


def _range(step: Step, operands: list[Range]) -> Range:
    """Holds an integer's values in any call. It knows enough for a clipped index."""
    whole = (0, 2**64 - 1) if step.dtype.kind == "u" else LONG
    if step.op == "name" and step.text in POSITIONS:
        return INT[0] * (step.text == "q_pos"), INT[1]
    if step.op == "number" and step.dtype != REAL:
        return int(step.text), int(step.text)
    low, high = range_of(_BOUNDED[step.op], *operands) if step.op in _BOUNDED else whole
    return (low, high) if whole[0] <= low and high <= whole[1] else whole
