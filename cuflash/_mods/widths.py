"""Makes a mod's signed integers act as 64-bit ones, and pays for that only where 32 could overflow.

Each part of the expression gets the range of its values in this call. It is an `int` if the range
fits one, and otherwise a `long long`. Unsigned 32-bit arithmetic wraps, as in C: hashes need that.

It also refines the approximate division of floats wherever the last bit can decide something.
"""

import re
from collections.abc import Mapping
from typing import Literal, TypeAlias

from cuflash._mods.syntax import ARITHMETIC, COMPARISONS, LOGIC, Expr, ModError, fold, parse

Range: TypeAlias = tuple[int, int]
# None is any type that stays as it is: a float, or an integer that was given 64 bits by name.
Values: TypeAlias = Range | Literal["unsigned"] | None

INT: Range = (-(2**31), 2**31 - 1)
LONG: Range = (-(2**63), 2**63 - 1)
_TRUTH: Range = (0, 1)
_NARROW: Range = (-(2**15), 2**16)
_CASTS: dict[str, Values] = {  # the first that is found in the type's name counts
    "long|64|_t|float|double|Real": None,
    "bool": _TRUTH,
    "char|short|u8|u16": _NARROW,
    "unsigned|u32": "unsigned",
    "": INT,
}
_RESULTS: dict[str, Values] = {  # the first that matches the function's name counts
    "is(finite|inf|nan)|signbit": _TRUTH,
    "__(popc|clz|ffs)(ll)?": (0, 64),
    r"__(mul24|mulhi|r?hadd|\w+(2|_as_)int(_r.)?)|ilogbf?": INT,
    r"__(u(mul24|mulhi|r?hadd)|u?sad|brev|byte_perm|fns|funnelshift\w+|\w+uint(_r.)?)": "unsigned",
    "umin|umax": "unsigned",
    ".*": None,
}
# Operators and functions through which a small error stays small.
SMOOTH = re.compile(
    r"[-+*/]|\(\)|\?:|f?(abs|min|max|exp2?|log(2|1p)?|r?sqrt|tanh|sin|cos|pow)f?"
    r"|np::(minimum|maximum|logaddexp|expm1|arctan|sinh|cosh)"
)
# NumPy's forms of operators, which are defined for all operands.
_TOTAL = {
    "np::add": "+",
    "np::subtract": "-",
    "np::multiply": "*",
    "np::floor_divide": "/",
    "np::remainder": "%",
    "np::left_shift": "<<",
    "np::right_shift": ">>",
}


def widen(line: str, variables: Mapping[str, Values]) -> str:
    """`line` itself if nothing needs to change. An array's values are those of its elements."""
    known = {"true": _TRUTH, "false": _TRUTH, **variables}
    try:
        tree = parse(line, variables)
    except ModError:  # C++ that only the compiler reads
        return line
    before = str(tree)
    fold(tree, lambda node, args: known.get(node.form) if node.op == "name" else _visit(node, args))
    _refine(tree, decides="score" not in variables)
    return line if str(tree) == before else str(tree)


def _refine(tree: Expr, decides: bool) -> None:
    """Refines each division that feeds a step, such as floor, a comparison or a mask's result."""
    nodes = [(tree, decides)]
    for node, decides in nodes:
        if decides and node.op == "real /":
            node.form = "mods::quotient({}, {})"
        steps = decides or not SMOOTH.fullmatch(node.name or node.op.removeprefix("real "))
        nodes += [(x, steps or (node.op, i) == ("?:", 0)) for i, x in enumerate(node.args)]


def _visit(node: Expr, args: list[Values]) -> Values:
    """Casts those of a node's operands that need it, and returns its values."""
    found = re.fullmatch("(?:mods::)?(?:(?:::|f)?(abs|min|max)f?|clamp)", node.name)
    op = (found[1] or "clamp") if found else _TOTAL.get(node.name, node.op)
    if not found and op not in (*ARITHMETIC, *COMPARISONS, "?:"):
        return _fixed_values(node, args)

    # The operands that C converts to one type.
    shared = slice(op == "?:", 1 if op in ("<<", ">>") else None)
    operands = dict(zip(node.args[shared], args[shared], strict=True))
    wide = [x for x, values in operands.items() if _is_wide(values)]
    if None in args[shared]:
        node.op = "real /" if node.op == "/" else node.op  # for `_refine`
        return _TRUTH if op in COMPARISONS else None
    if "unsigned" in args[shared]:
        _cast("unsigned", *wide)
        return _TRUTH if op in COMPARISONS else "unsigned"
    if op in COMPARISONS:
        return _TRUTH

    ranges = [x if isinstance(x, tuple) else LONG for x in args[shared.start :]]
    values = (_total_range if node.name in _TOTAL else range_of)(op, *ranges)
    values = values if LONG[0] <= values[0] and values[1] <= LONG[1] else LONG
    far_shift = op == ">>" and ranges[1][1] >= 32
    traps = op == "%" and _is_wide(range_of("/", *ranges))  # the lowest int, by -1
    if wide or far_shift or traps or _is_wide(values):
        _cast("long long", *(x for x in operands if x not in wide))
        if node.op in ("/", "%") and node.args[1].op != "integer":  # only that kind is inlined
            function = "wide_quotient" if op == "/" else "wide_remainder"
            bits = 38 if _largest(ranges[0]) < 2**38 else 64  # few choices, so few kernels
            node.form = f"mods::{function}<{bits}>({{}}, {{}})"
        if not _is_wide(values):
            _cast("int", node)
    return values


def _cast(name: str, *nodes: Expr) -> None:
    for node in nodes:
        node.form = f"({name})({node.form})"


def _fixed_values(node: Expr, args: list[Values]) -> Values:
    """Of a node that does no arithmetic of its own."""
    if node.op in ("()", "[]"):
        return args[0]
    if node.op == "call":
        name = node.name.removeprefix("::")
        return next(x for pattern, x in _RESULTS.items() if re.fullmatch(pattern, name))
    if node.op == "cast":
        values = next(x for pattern, x in _CASTS.items() if re.search(pattern, node.name))
        unchanged = values == INT and isinstance(args[0], tuple) and not _is_wide(args[0])
        return args[0] if unchanged else values
    if node.op == "integer" and node.literal:
        value, decimal, suffix = node.literal
        if not suffix and value <= INT[1]:
            return value, value
        if value < 2**32 and (suffix == "u" or not (suffix or decimal)):
            return "unsigned"
    return _TRUTH if node.op in LOGIC else None


def _is_wide(values: Values) -> bool:
    return isinstance(values, tuple) and not INT[0] <= values[0] <= values[1] <= INT[1]


def _largest(values: Range) -> int:
    return max(-values[0], values[1])


def _total_range(op: str, a: Range, *others: Range) -> Range:
    """Holds every result of NumPy's form of `op`."""
    (b,) = others
    if op == "/":
        ends = [x // y for x in a for y in (*b, -1, 1) if y and b[0] <= y <= b[1]]
    elif op == "%":
        ends = [*b]
    else:
        ends = [*range_of(op, a, b), max(a[0], -1) if op == ">>" else 0]
    return min([0, *ends]), max([0, *ends])


def range_of(op: str, a: Range, *others: Range) -> Range:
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
