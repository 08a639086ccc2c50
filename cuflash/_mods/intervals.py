"""Spells a mask's line of C in interval arithmetic, which bounds it over a whole box of pairs.

Each part becomes a call of features/intervals.cuh. It names the rule that bounds the operation, and
passes the operation itself, so that the compiler, and nothing here, decides every type.
"""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cuflash._mods.syntax import Expr, ModError, fold, parse

BODY = "plan/mask_bounds"
IN_DOUBT = "return intervals::anything<bool>();"

_MOST_STEPS = 128  # more would take seconds to compile
_MOVING = {"q_pos": "_q_pos", "kv_pos": "_kv_pos"}
_LOGIC = {"&&": "both", "||": "either", "!": "opposite", "not": "opposite", "?:": "choose"}
_RULES = {  # by the number of operands, and then the operators and functions that follow each
    1: {
        "same": "+ cast",
        "negate": "-",
        "invert": "~",
        "magnitude": "abs fabs fabsf labs llabs",
        "round_down": "floor floorf",
        "root": "sqrt sqrtf",
    },
    2: {
        "add": "+ np::add",
        "subtract": "- np::subtract",
        "multiply": "* np::multiply",
        "divide": "/ quotient wide_quotient",
        "floor_divide": "np::floor_divide",
        "remainder": "% wide_remainder",
        "floor_remainder": "np::remainder",
        "shift_left": "<< np::left_shift",
        "shift_right": ">> np::right_shift",
        "bits_and": "&",
        "bits_or": "|",
        "bits_xor": "^",
        "less": "<",
        "at_most": "<=",
        "greater": ">",
        "at_least": ">=",
        "equal": "==",
        "unequal": "!=",
        "least": "min fmin fminf np::minimum",
        "greatest": "max fmax fmaxf np::maximum",
    },
    3: {"limit": "clamp"},
}
_RULE_OF = {
    (x, n): rule for n, row in _RULES.items() for rule, xs in row.items() for x in xs.split()
}
# Both sides of && and ?: are computed here, so an operation must be defined for all operands.
_GUARDS = {
    **dict.fromkeys(("/", "%", "quotient", "wide_quotient", "wide_remainder"), "_b == 0"),
    **dict.fromkeys(("<<", ">>"), "(unsigned long long)_b >= 8 * sizeof(+_a)"),
}
_BITS = re.compile(r"(?<=mods::wide_)(quotient|remainder)<\d+>")  # as widths.py writes them
# Calls that may give something other than a number that depends only on their arguments.
_OBSCURE = re.compile(r"decltype|Dual|inverse|__(?!(popc|clz|ffs|brev)(ll)?$).*")


class _Indexed(NamedTuple):
    """An array that needs more indices."""

    name: str
    indices: tuple[str, ...] = ()


def bound(line: str, variables: Collection[str], ranks: Mapping[str, int]) -> str:
    """Statements that return the `Interval` of a line from `widen`. `ranks` are its arrays'."""
    steps: dict[str, str] = {}

    def visit(node: Expr, args: list[str | _Indexed]) -> str | _Indexed:
        if node.op == "name" and node.form in ranks:
            return _Indexed(node.form)
        if node.op == "()":
            return args[0]
        if node.op == "[]" and isinstance(array := args[0], _Indexed):
            indices = (*array.indices, _number(args[1]))
            if len(indices) < ranks[array.name]:
                return _Indexed(array.name, indices)
            value = f"_element({array.name}, {', '.join(indices)})"
        else:
            value = _step(node, [_number(each) for each in args])
        return steps.setdefault(value, f"_{len(steps)}")

    try:
        result = _number(fold(parse(_BITS.sub(r"\1", line), variables), visit))
    except ModError:  # C++ that only the compiler reads
        return IN_DOUBT
    if len(steps) > _MOST_STEPS:
        return IN_DOUBT
    return (
        "".join(f"const auto {x} = {value};\n" for value, x in steps.items()) + f"return {result};"
    )


def _number(value: str | _Indexed) -> str:
    if isinstance(value, _Indexed):
        raise ModError(f"uses {value.name} as a number")
    return value


def _step(node: Expr, args: list[str]) -> str:
    op = node.name.removeprefix("mods").removeprefix("::") if node.op == "call" else node.op
    if op in ("member", "[]") or _OBSCURE.fullmatch(op):
        raise ModError(f"has {op}")
    if not args:
        return _MOVING.get(node.form, f"intervals::exactly({node.form})")
    listed = ", ".join(args)
    if op == "np::from_end":
        return f"{op}({listed})"
    if op == "cast" and "bool" in node.name:
        return f"intervals::truth({listed})"
    if op in _LOGIC:
        return f"intervals::{_LOGIC[op]}({listed})"
    names = [f"_{letter}" for letter in "abcd"[: len(args)]]
    exact = node.form.format(*names)
    if op.startswith("wide_"):
        exact = exact.replace("(", "<64>(")
    if op in _GUARDS:
        exact = f"{_GUARDS[op]} ? 0 : {exact}"
    operation = f"[]({', '.join(f'auto {x}' for x in names)}) {{ return {exact}; }}"
    rule = _RULE_OF.get((op, len(args)))
    if rule == "multiply" and args[0] == args[1]:
        rule = "square"
    function = f"step<intervals::{rule}>" if rule else "pointwise"
    return f"intervals::{function}({operation}, {listed})"
