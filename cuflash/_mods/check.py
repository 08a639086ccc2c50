"""Refuses a mod's line if it cannot compile, or if C would read it otherwise than Python does."""

import difflib
import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from cuflash._mods.syntax import BITWISE, COMPARISONS, LOGIC, POSITIONS, Expr, ModError, fold, parse

# A "flag" is an integer argument, which may well hold only 0 and 1. A "dual" depends on the score
# and carries its slope. A "stray" is ~truth: its lowest bit is right, and all the others are set.
Kind: TypeAlias = Literal["truth", "flag", "integer", "real", "dual", "stray", "unknown"]


class Fact(NamedTuple):
    """What is known of a part of an expression."""

    kind: Kind
    rank: int = 0  # how many indices it still needs


def _counts(*names: str, suffix: str = "") -> dict[str, int]:
    """From the names of the functions of no argument, of one, and so on."""
    ends = {"", suffix}
    return {x + end: n for n, row in enumerate(names) for x in row.split() for end in ends}


_DIFFERENTIABLE = _counts(  # features/dual.cuh
    "", "exp exp2 log log2 log1p sqrt rsqrt tanh sin cos floor fabs", "fmin fmax pow", suffix="f"
) | _counts("", "abs", "min max")
_CUDA = _counts(  # CUDA's math API, less what needs a pointer or a string
    "",
    "acos acosh asin asinh atan atanh cbrt ceil cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc "
    "erfcinv erfcx erfinv exp10 expm1 ilogb j0 j1 lgamma llrint llround log10 logb lrint lround "
    "nearbyint normcdf normcdfinv rcbrt rint round sinh sinpi tan tgamma trunc y0 y1",
    "atan2 copysign fdim fdivide fmod hypot jn ldexp nextafter remainder rhypot scalbln scalbn yn",
    "fma norm3d rnorm3d",
    "norm4d rnorm4d",
    suffix="f",
) | _counts(
    "", "isfinite isinf isnan signbit labs llabs sizeof", "llmax llmin ullmax ullmin umax umin"
)
_OWN = _counts(  # helpers of the kernels that are in scope
    "minus_infinity", "inverse exp2_approx log2_approx reciprocal_approx to_float", "Dual", "clamp"
)
_FUNCTIONS = _DIFFERENTIABLE | _CUDA | _OWN
_GIVES_INTEGERS = re.compile("ilogbf?|ll?(rint|round)f?|ll?abs|(u?ll|u)(min|max)|sizeof")
_TESTS = ("isfinite", "isinf", "isnan", "signbit")
# These have a form for floats and one for doubles, and integers fit neither better.
_OVERLOADED = {x for x in _CUDA if x + "f" in _CUDA and not re.match("fdiv|rhypot|r?norm[34]", x)}
_OVERLOADED |= {*_TESTS, "exp2_approx", "log2_approx", "reciprocal_approx", "to_float"}
MATH = sorted(name for name in _DIFFERENTIABLE if not name.endswith("f"))
_BUILT_IN = {
    **dict.fromkeys(("true", "false"), Fact("truth")),
    **dict.fromkeys(("INFINITY", "kLn2", "kLog2E"), Fact("real")),
    **dict.fromkeys(("warpSize", *POSITIONS), Fact("integer")),
}
_INSTEAD = {
    "True": "write true",
    "False": "write false",
    "inf": "write INFINITY",
    "where": "write c ? x : y",
    "clip": "write min(max(x, low), high)",
    "sigmoid": "write 1 / (1 + exp(-x))",
    "score": "only a ScoreMod has it",
}
# C++ that the parser does not read, and that no slip from Python gives: types of expressions,
# pointers, strings, and assignments ahead of a comma. Only the compiler checks a line with these.
_BEYOND = re.compile(
    r'decltype|<Dual>|(const|reinterpret)_cast|"|\*\s*[)>]|score\s*[-+*/]?=[^=].*,'
)
_FLOATING = {"real", "dual"}
_WHOLE = {"truth", "flag", "integer"}
_MAYBE_TRUTH = ("truth", "flag", "stray", "unknown")
# Operators, with all but their first operand, that leave a flag.
_ONE_BIT = {("%", "2"), ("&", "1"), *(("?:", a, b) for a in "01" for b in "01")}


@functools.lru_cache(maxsize=1024)
def check(line: str, variables: tuple[tuple[str, Fact], ...]) -> None:
    """Raises a `ModError`. `variables` are the arguments, and `score` if there is one."""
    if not _BEYOND.search(line):
        known = _BUILT_IN | dict(variables)
        tree = parse(line, known)
        _check_value(tree, fold(tree, functools.partial(_fact, known)), bits_matter=True)


def _fact(known: Mapping[str, Fact], node: Expr, args: list[Fact]) -> Fact:
    if node.op == "name":
        if node.form not in known:
            advice = _advice(node.form, known) or "; pass it as a keyword argument"
            raise ModError(f"uses {node.form!r}, which is not defined{advice}")
        return known[node.form]
    if node.op == "()":
        return args[0]
    if node.op == "[]":
        _check_index(node, *args)
        return Fact(args[0].kind, args[0].rank - 1)
    for operand, fact in zip(node.args, args, strict=True):
        _check_value(operand, fact, bits_matter=node.op not in (*BITWISE, "~"))
    kinds = [each.kind for each in args]
    if len(args) == 2 and node.op not in ("call", *LOGIC):
        _check_comparisons(node, kinds)
        _check_negation(node, kinds[1])
    return Fact(_kind(node, kinds))


def _advice(name: str, known: Iterable[str]) -> str:
    if name in _INSTEAD:
        return f"; {_INSTEAD[name]}"
    return "".join(f"; did you mean {x!r}?" for x in difflib.get_close_matches(name, known, 1))


def _kind(node: Expr, kinds: list[Kind]) -> Kind:
    op, among = node.op, set(kinds)
    if op in (*BITWISE, "~", "%", "<<", ">>") and among & _FLOATING:
        hint = {"^": "; a power is pow(a, b)", "%": "; for floats write a - b * floor(a / b)"}
        advice = hint.get(op, "; convert a float with int(...)")
        raise ModError(f"has {node}, but {op} takes only integers{advice}")
    match op:
        case "real" | "member":
            return "real"
        case "sizeof":
            return "unknown"
        case "call":
            return _kind_of_call(node, kinds)
        case "cast" if not re.search("float|double|Real", node.name):
            return "truth" if node.name == "bool" else "flag" if "truth" in kinds else "integer"
        case "cast" if "dual" in kinds:
            raise ModError(f"has {node}, which would drop the score's gradient; remove the cast")
        case "cast":
            return "real"
        case "~" if among <= {"truth", "stray"}:
            return "stray" if "truth" in kinds else "truth"
        case "&" if "stray" in kinds and among != {"stray"}:
            return "truth" if "truth" in kinds else "flag"
        case "&" | "|" | "^" if "stray" in kinds:
            return "flag" if op == "^" and among == {"stray"} else "stray"
        case _ if op in (*COMPARISONS, *LOGIC) or (op in BITWISE and among == {"truth"}):
            return "truth"
        case "&" | "~" if among & {"truth", "flag"}:
            return "flag"
    if (op, *(each.form for each in node.args[1:])) in _ONE_BIT:
        return "flag"
    return _common(kinds[op == "?:" :], keeps_flags=op in (*BITWISE, "?:", "*"))


def _common(kinds: list[Kind], keeps_flags: bool) -> Kind:
    order: tuple[Kind, ...] = ("dual", "real", "unknown", "integer")
    return next((kind for kind in order if kind in kinds), "flag" if keeps_flags else "integer")


def _kind_of_call(node: Expr, kinds: list[Kind]) -> Kind:
    name = node.name.rpartition("::")[2]
    intrinsic = name.startswith("__")
    if not intrinsic and name not in _FUNCTIONS:
        raise ModError(f"calls {name!r}, which CUDA does not have{_advice(name, _FUNCTIONS)}")
    if not intrinsic and len(kinds) != _FUNCTIONS[name] and (name, len(kinds)) != ("Dual", 1):
        raise ModError(f"has {node}, but {name} takes {_FUNCTIONS[name]} argument(s)")
    if name in _DIFFERENTIABLE:
        if name == "min" and set(kinds) <= _WHOLE and "1" in map(str, node.args):
            return "flag"
        keeps_integers = re.search("abs|min|max", name)
        return _common(kinds if keeps_integers else [*kinds, "real"], keeps_flags=True)
    if "dual" in kinds and name not in (*_OWN, "sizeof"):
        choices = ", ".join(MATH)
        raise ModError(f"passes the score to {name}, whose derivative is not known; use {choices}")
    if name in _OVERLOADED and set(kinds) <= _WHOLE:
        meant = f"{name}f(...)" if name + "f" in _CUDA else f"{name}(float(...))"
        hint = ", and mind that / between integers drops the fraction" * ("/" in str(node))
        raise ModError(f"has {node}, but {name} needs a float; write {meant}{hint}")
    if name == "clamp":
        if len({"integer" if x in _WHOLE else x for x in kinds} - {"unknown"}) > 1:
            meant = "min(max({}, {}), {})".format(*node.args)
            raise ModError(f"has {node}, but clamp needs arguments of one type; write {meant}")
        return _common(kinds, keeps_flags=True) if set(kinds) & _FLOATING else "unknown"
    if intrinsic or _GIVES_INTEGERS.fullmatch(name):
        return "unknown"
    return "truth" if name in _TESTS else "dual" if name in ("Dual", "inverse") else "real"


def _check_value(node: Expr, fact: Fact, bits_matter: bool) -> None:
    if fact.rank:
        raise ModError(f"uses {node} as a number; it needs {'[i]' * fact.rank} after it")
    if fact.kind == "stray" and bits_matter:
        raise ModError(f"has {node}, which is never 0, for ~ flips every bit; negate with !")


def _check_index(node: Expr, array: Fact, index: Fact) -> None:
    _check_value(node.args[1], index, bits_matter=True)
    if not array.rank:
        raise ModError(f"has {node}, but {node.args[0]} is a number and takes no index")
    if index.kind in _FLOATING:
        raise ModError(f"has {node}, whose index is a float; convert it with int(...)")
    if re.fullmatch(r"-[1-9]\d*", str(node.args[1])):
        raise ModError(f"has {node}, but an index is clamped to 0 and never counts from the end")


def _check_comparisons(node: Expr, kinds: list[Kind]) -> None:
    """Those beside a binary operator. One in parentheses is a "()" node, and is taken as meant."""
    op, (left, right) = node.op, node.args
    if op in ("==", "!=") and {left.op, right.op} <= {"<", "<=", ">", ">="}:
        return  # `a < b == c < d` compares two truths
    for side, other in ((left, kinds[1]), (right, kinds[0])):
        if side.op not in COMPARISONS:
            continue
        a, b = side.args
        if op in COMPARISONS:
            meant = f"{left} && {b} {op} {right}" if side is left else f"{left} {op} {a} && {right}"
            raise ModError(
                f"has {node}, but C does not chain comparisons; write {meant}, "
                f"or ({side}) to compare its truth"
            )
        # As in `bits[head] & 4 != 0`, but not `valid[kv_pos] & kv_pos <= q_pos`.
        tests_bits = not (_moves(a) and _moves(b)) and (side.op in ("==", "!=") or b.form == "0")
        if other not in _MAYBE_TRUTH or (other == "flag" and tests_bits):
            meant = f"({left} {op} {a}) {side.op} {b}"
            if side is left:
                meant = f"{a} {side.op} ({b} {op} {right})"
            _object(node, side, meant, is_sure=other != "flag" or a.op == b.op == "integer")


def _check_negation(node: Expr, right_kind: Kind) -> None:
    """One on the left of a binary operator."""
    op, (left, right) = node.op, node.args
    if left.op not in ("!", "not"):
        return
    if op in ("==", "!="):
        harmless = right_kind == "truth" or right.form == "0"
    elif op in BITWISE:
        harmless = right_kind in _MAYBE_TRUTH or right.form == "1"
    else:  # `!a * b` is how C turns a truth into a weight
        weighs = left.op == "!" or (op == "*" and left.args[0].op == "()")
        harmless = weighs and op not in (*COMPARISONS, "%")
    if not harmless:
        compares_flags = left.op == "!" and op in ("==", "!=") and right_kind == "flag"
        _object(node, left, f"!({left.args[0]} {op} {right})", is_sure=not compares_flags)


def _moves(tree: Expr) -> bool:
    """Whether it reads a position."""
    return fold(tree, lambda node, args: node.form in POSITIONS or any(args))


def _object(node: Expr, side: Expr, meant: str, is_sure: bool) -> None:
    """An argument that holds only 0 and 1 can make C's reading right, so that is only warned of."""
    words = (
        f"has {node}, but in C {side.op} comes before {node.op}; write {meant}, "
        f"or ({side}) to keep C's order"
    )
    if is_sure:
        raise ModError(words)
    warnings.warn(f"a mod's expression {words}", stacklevel=1)
