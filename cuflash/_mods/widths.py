"""Makes a mod's signed integers act as 64-bit ones, and pays for that only where 32 could overflow.

Each part of the expression gets the range of its values in this call. It is an `int` if the range
fits one, and otherwise a `long long`. Unsigned 32-bit arithmetic wraps, as in C: hashes need that.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from cuflash._mods.syntax import BITWISE, COMPARISONS, Expr, fold, integer_parts, parse, spell

Range: TypeAlias = tuple[int, int]
# None is any type that stays as it is: a float, or an integer that was given 64 bits by name.
Values: TypeAlias = Range | type["Unsigned"] | None

INT: Range = (-(2**31), 2**31 - 1)
_LONG: Range = (-(2**63), 2**63 - 1)
_TRUTH: Range = (0, 1)


class Unsigned:
    """Stands for any value of an `unsigned`."""


_NARROW: Range = (-(2**15), 2**16)
_CASTS: dict[str, Values] = {  # the first that is found in the type's name counts
    "long|64|_t|float|double|Real": None,
    "bool": _TRUTH,
    "char|short|u8|u16": _NARROW,
    "unsigned|u32": Unsigned,
    "": INT,
}
_RESULTS: dict[str, Values] = {  # the first that matches the function's name counts
    "is(finite|inf|nan)|signbit": _TRUTH,
    "__(popc|clz|ffs)(ll)?": (0, 64),
    r"__(mul24|mulhi|r?hadd|\w+(2|_as_)int(_r.)?)|ilogbf?": INT,
    r"__(u(mul24|mulhi|r?hadd)|u?sad|brev|byte_perm|fns|funnelshift\w+|\w+uint(_r.)?)": Unsigned,
    "umin|umax": Unsigned,
    ".*": None,
}


class _Part(NamedTuple):
    text: str
    values: Values
    changed: bool = False

    def cast(self, name: str) -> "_Part":
        return self._replace(text=f"({name})({self.text})", changed=True)


def widen(line: str, variables: Mapping[str, Values]) -> str:
    """`line` itself if nothing in it can overflow. An array's values are those of its elements."""
    known = {"true": _TRUTH, "false": _TRUTH, **variables}

    def visit(node: Expr, args: list[_Part]) -> _Part:
        return _Part(node.text, known.get(node.text)) if node.op == "name" else _part(node, args)

    result = fold(parse(line, variables), visit)
    return result.text if result.changed else line


def _part(node: Expr, args: list[_Part]) -> _Part:
    op = node.text.removeprefix("mods::") if node.op == "call" else node.op
    op = found[1] if (found := re.fullmatch("(?:::|f)?(abs|min|max)f?", op)) else op
    arithmetic = op in (*BITWISE, "+", "-", "*", "/", "%", "~", "<<", ">>", "abs")
    if not (arithmetic or op in (*COMPARISONS, "?:", "min", "max", "clamp")):
        return _joined(node, args, _fixed_values(node, args))

    # The operands that C converts to one type.
    shared = range(op == "?:", 1 if op in ("<<", ">>") else len(args))
    types = [args[i].values for i in shared]
    values: Values = None
    if None in types:
        pass
    elif Unsigned in types:
        values = Unsigned
        args = [
            x.cast("unsigned") if i in shared and _is_wide(x.values) else x
            for i, x in enumerate(args)
        ]
    elif op not in COMPARISONS:
        return _signed(node, op, args, shared)
    return _joined(node, args, _TRUTH if op in COMPARISONS else values)


def _signed(node: Expr, op: str, args: list[_Part], shared: range) -> _Part:
    ranges = [x.values if isinstance(x.values, tuple) else _LONG for x in args[shared.start :]]
    values = _range(op, *ranges)
    values = values if _LONG[0] <= values[0] and values[1] <= _LONG[1] else _LONG
    far_shift = op == ">>" and ranges[1][1] >= 32
    traps = op == "%" and _is_wide(_range("/", *ranges))  # the lowest int, by -1
    if not (far_shift or traps or any(map(_is_wide, (values, *ranges[: len(shared)])))):
        return _joined(node, args, values)
    args = [
        x.cast("long long") if i in shared and not _is_wide(x.values) else x
        for i, x in enumerate(args)
    ]
    if op in ("/", "%") and node.args[1].op != "integer":  # the compiler inlines only that kind
        function = "wide_quotient" if op == "/" else "wide_remainder"
        bits = 38 if _largest(ranges[0]) < 2**38 else 64  # few choices, so few kernels
        node = Expr("call", text=f"mods::{function}<{bits}>")
    part = _joined(node, args, values)
    return part if _is_wide(values) else part.cast("int")


def _joined(node: Expr, args: list[_Part], values: Values) -> _Part:
    return _Part(spell(node, [x.text for x in args]), values, any(x.changed for x in args))


def _fixed_values(node: Expr, args: list[_Part]) -> Values:
    """Of a node that does no arithmetic of its own."""
    match node.op:
        case "()" | "[]":
            return args[0].values
        case "&&" | "||" | "!" | "not":
            return _TRUTH
        case "call":
            name = node.text.removeprefix("::")
            return next(x for pattern, x in _RESULTS.items() if re.fullmatch(pattern, name))
        case "cast":
            values = next(x for pattern, x in _CASTS.items() if re.search(pattern, node.text))
            before = args[0].values
            return (
                before
                if values == INT and isinstance(before, tuple) and not _is_wide(before)
                else values
            )
        case "integer":
            value, decimal, suffix = integer_parts(node.text)
            if not suffix and value <= INT[1]:
                return value, value
            if value < 2**32 and (suffix == "u" or not (suffix or decimal)):
                return Unsigned
    return None


def _is_wide(values: Values) -> bool:
    return isinstance(values, tuple) and not INT[0] <= values[0] <= values[1] <= INT[1]


def _largest(values: Range) -> int:
    return max(-values[0], values[1])


def _range(op: str, a: Range, *others: Range) -> Range:
    """Holds every result that is defined."""
    if not others:
        return {"+": a, "-": (-a[1], -a[0]), "~": (~a[1], ~a[0]), "abs": (0, _largest(a))}[op]
    b = others[0]
    shifts = [min(max(n, 0), 64) for n in b]
    match op:
        case "+":
            ends = [a[0] + b[0], a[1] + b[1]]
        case "-":
            ends = [a[0] - b[1], a[1] - b[0]]
        case "*":
            ends = [x * y for x in a for y in b]
        case "/":
            divisors = [y for y in (*b, -1, 1) if y and b[0] <= y <= b[1]] or [1]
            ends = [abs(x) // abs(y) * (-1 if x * y < 0 else 1) for x in a for y in divisors]
        case "%":
            most = max(_largest(b) - 1, 0)
            ends = [0, max(min(a[0], 0), -most), min(max(a[1], 0), most)]
        case "<<":
            ends = [x << n for x in (*a, 1) for n in shifts]  # the 1 widens any shift by 32
        case ">>":
            ends = [x >> n for x in a for n in shifts]
        case "min" | "max":
            ends = list(map(min if op == "min" else max, a, b))
        case "&" if max(a[0], b[0]) >= 0:
            ends = [0, min(high for low, high in (a, b) if low >= 0)]
        case "&" | "|" | "^":
            top = 2 ** max((~x if x < 0 else x).bit_length() for x in (*a, *b))
            ends = [-top if min(a[0], b[0]) < 0 else 0, top - 1]
        case _:  # one of the operands
            ends = [x for values in (a, *others) for x in values]
    return min(ends), max(ends)
