"""Refuses a mod's line if it cannot compile, or if C would read it otherwise than Python does."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

from cuflash._mods.syntax import BITWISE, COMPARISONS, POSITIONS, Expr, ModError, fold, parse, spell

# A "flag" is an integer argument, which may well hold only 0 and 1. A "dual" depends on the score
# and carries its slope. A "stray" is ~truth: its lowest bit is right, and all the others are set.
Kind: TypeAlias = Literal["truth", "flag", "integer", "real", "dual", "stray", "unknown"]


class Fact(NamedTuple):
    """What is known of a part of an expression."""

    kind: Kind
    rank: int = 0  # how many indices it still needs
    text: str = ""
    moves: bool = False  # whether it reads a position


def _counts(*names: str, suffix: str = "") -> dict[str, int]:
    """From the names of the functions of no argument, of one, and so on."""
    ends = {"", suffix}
    return {x + end: n for n, row in enumerate(names) for x in row.split() for end in ends}


DIFFERENTIABLE = _counts(  # features/dual.cuh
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
_FUNCTIONS = DIFFERENTIABLE | _CUDA | _OWN
_CONSTANTS: dict[str, Kind] = {
    "true": "truth",
    "false": "truth",
    "INFINITY": "real",
    "kLn2": "real",
    "kLog2E": "real",
    "warpSize": "integer",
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
_BEYOND = re.compile(r'decltype|(const|reinterpret)_cast|"|\*\s*[)>]|score\s*[-+*/]?=[^=].*,')
_FLOATING = ("real", "dual")
_MAYBE_TRUTH = ("truth", "flag", "stray", "unknown")


@functools.lru_cache(maxsize=1024)
def check(line: str, variables: tuple[tuple[str, Fact], ...]) -> None:
    """Raises a `ModError`. `variables` are the arguments, and `score` if there is one."""
    if _BEYOND.search(line):
        return
    known = {name: Fact(kind) for name, kind in _CONSTANTS.items()}
    known |= dict.fromkeys(POSITIONS, Fact("integer", moves=True)) | dict(variables)
    sides: dict[int, list[Fact]] = {}

    def visit(node: Expr, args: list[Fact]) -> Fact:
        text = spell(node, [each.text for each in args])
        if node.op == "name":
            return _look_up(node.text, known)._replace(text=text)
        if node.op == "()":
            return args[0]._replace(text=text)
        for each in args[node.op == "[]" :]:
            _check_value(each, bits_matter=node.op not in (*BITWISE, "~"))
        if node.op in COMPARISONS:
            sides[id(node)] = args
        if node.op in (*COMPARISONS, *BITWISE, "+", "-", "*", "/", "%", "<<", ">>") and args[1:]:
            _check_precedence(node, args, sides, text)
        rank = args[0].rank - 1 if node.op == "[]" else 0
        return Fact(_kind(node, args, text), rank, text, any(each.moves for each in args))

    _check_value(fold(parse(line, dict(variables)), visit), bits_matter=True)


def _look_up(name: str, known: Mapping[str, Fact]) -> Fact:
    if name not in known:
        advice = _advice(name, known) or "; pass it as a keyword argument"
        raise ModError(f"uses {name!r}, which is not defined{advice}")
    return known[name]


def _advice(name: str, known: Iterable[str]) -> str:
    if name in _INSTEAD:
        return f"; {_INSTEAD[name]}"
    return "".join(f"; did you mean {x!r}?" for x in difflib.get_close_matches(name, known, 1))


def _check_value(fact: Fact, bits_matter: bool) -> None:
    if fact.rank:
        raise ModError(f"uses {fact.text} as a number; it needs {'[i]' * fact.rank} after it")
    if fact.kind == "stray" and bits_matter:
        raise ModError(f"has {fact.text}, which is never 0, for ~ flips every bit; negate with !")


def _kind(node: Expr, args: list[Fact], text: str) -> Kind:
    op, kinds = node.op, [each.kind for each in args]
    if op in (*COMPARISONS, "&&", "||", "!", "not"):
        return "truth"
    if op in ("integer", "real", "."):
        return "integer" if op == "integer" else "real"
    if op == "[]":
        _check_index(args[0], args[1], text)
        return kinds[0]
    if op == "call":
        return _kind_of_call(node.text, kinds, text)
    if op == "cast":
        if not re.search("float|double|Real", node.text):
            return "truth" if node.text == "bool" else "flag" if "truth" in kinds else "integer"
        if "dual" in kinds:
            raise ModError(f"has {text}, which would drop the score's gradient; remove the cast")
        return "real"
    if op in (*BITWISE, "~", "%", "<<", ">>") and any(kind in _FLOATING for kind in kinds):
        hint = {"^": "; a power is pow(a, b)", "%": "; for floats write a - b * floor(a / b)"}
        raise ModError(f"has {text}, but {op} takes only integers{hint.get(op, '')}")
    if op == "~" and kinds[0] in ("truth", "stray"):
        return "stray" if kinds[0] == "truth" else "truth"
    if op in BITWISE and "stray" in kinds:
        if op == "&" and set(kinds) != {"stray"}:
            return "truth" if "truth" in kinds else "flag"
        return "flag" if op == "^" and set(kinds) == {"stray"} else "stray"
    if op in BITWISE and set(kinds) == {"truth"}:
        return "truth"
    if op == "%" and args[1].text == "2":
        return "flag"
    if op in ("&", "~") and ({"truth", "flag"} & set(kinds) or text.endswith("& 1")):
        return "flag"
    if op == "?:" and {each.text for each in args[1:]} <= {"0", "1"}:
        return "flag"
    return _common(kinds[op == "?:" :], keeps_flags=op in (*BITWISE, "?:", "*"))


def _common(kinds: list[Kind], keeps_flags: bool) -> Kind:
    order: tuple[Kind, ...] = ("dual", "real", "unknown", "integer")
    return next((kind for kind in order if kind in kinds), "flag" if keeps_flags else "integer")


def _check_index(array: Fact, index: Fact, text: str) -> None:
    if not array.rank:
        raise ModError(f"has {text}, but {array.text} is a number and takes no index")
    if index.kind in _FLOATING:
        raise ModError(f"has {text}, whose index is a float; convert it with int(...)")
    if re.fullmatch(r"-[1-9]\d*", index.text):
        raise ModError(f"has {text}, but an index is clamped to 0 and never counts from the end")


def _kind_of_call(written: str, kinds: list[Kind], text: str) -> Kind:
    name = written.rpartition("::")[2]
    intrinsic = name.startswith("__")
    if not intrinsic and name not in _FUNCTIONS:
        raise ModError(f"calls {name!r}, which CUDA does not have{_advice(name, _FUNCTIONS)}")
    if not intrinsic and len(kinds) != _FUNCTIONS[name]:
        raise ModError(f"has {text}, but {name} takes {_FUNCTIONS[name]} argument(s)")
    if name in DIFFERENTIABLE:
        keeps_integers = re.search("abs|min|max", name)
        return _common(kinds if keeps_integers else [*kinds, "real"], keeps_flags=True)
    if "dual" in kinds and name not in (*_OWN, "sizeof"):
        choices = ", ".join(sorted(x for x in DIFFERENTIABLE if not x.endswith("f")))
        raise ModError(f"passes the score to {name}, whose derivative is not known; use {choices}")
    return "truth" if name in ("isfinite", "isinf", "isnan", "signbit") else "unknown"


def _check_precedence(
    node: Expr, args: list[Fact], sides: Mapping[int, list[Fact]], text: str
) -> None:
    """Of a binary operator. A side in parentheses is a "()" node, and so is taken as meant."""
    op, (left, right) = node.op, args
    for side, fact, other in zip(node.args, args, args[::-1], strict=True):
        if side.op not in COMPARISONS:
            continue
        a, b = sides[id(side)]
        if op in COMPARISONS:
            second = f"{b.text} {op} {right.text}" if fact is left else right.text
            first = left.text if fact is left else f"{left.text} {op} {a.text}"
            raise ModError(
                f"has {text}, but C does not chain comparisons; write {first} && {second}, "
                f"or ({fact.text}) to compare its truth"
            )
        # As in `bits[head] & 4 != 0`, but not `valid[kv_pos] & kv_pos <= q_pos`.
        tests_bits = not (a.moves and b.moves) and (side.op in ("==", "!=") or b.text == "0")
        if other.kind not in _MAYBE_TRUTH or (other.kind == "flag" and tests_bits):
            if fact is left:
                meant = f"{a.text} {side.op} ({b.text} {op} {right.text})"
            else:
                meant = f"({left.text} {op} {a.text}) {side.op} {b.text}"
            raise ModError(
                f"has {text}, but in C {side.op} comes before {op}; write {meant}, "
                f"or ({fact.text}) to keep C's order"
            )
    negation = node.args[0]
    if negation.op not in ("!", "not"):
        return
    if op in ("==", "!="):
        harmless = right.kind == "truth" or right.text == "0"
    elif op in BITWISE:
        harmless = right.kind in _MAYBE_TRUTH or right.text == "1"
    else:  # `!a * b` is how C turns a truth into a weight
        weighs = negation.op == "!" or (op == "*" and negation.args[0].op == "()")
        harmless = weighs and op not in (*COMPARISONS, "%")
    if not harmless:
        inner = text.removeprefix(negation.op).lstrip()
        raise ModError(
            f"has {text}, but in C {negation.op} comes before {op}; write !({inner}), "
            f"or ({left.text}) to keep C's order"
        )
