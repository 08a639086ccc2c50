"""Reads a mod's line of C into a tree, which can be written as C again."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

_T = TypeVar("_T")

POSITIONS = ("example", "head", "q_pos", "kv_pos")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
BITWISE = ("&", "|", "^")
ARITHMETIC = ("+", "-", "*", "/", "%", "~", "<<", ">>", *BITWISE)
LOGIC = ("&&", "||", "!", "not")

_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops.split()}
_WORDS = {"not": "not", "and": "&&", "or": "||", "not_eq": "!="}
_WORDS |= {"compl": "~", "bitand": "&", "bitor": "|", "xor": "^"}
_TYPES = frozenset(
    ("bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double", "const")
) | {"size_t", "ptrdiff_t", "u8", "u16", "u32", "u64", "i64", "Real"}
_TOKEN = r"""(?x)
      (?P<cast>   \( \s* TYPE \) )
    | (?P<type>   TYPE | static_cast \s* < \s* TYPE > )
    | (?P<types>  < \s* TYPE (, \s* TYPE)? > )  # of a template
    | (?P<sizeof> sizeof \s* \( \s* TYPE \) )
    | (?P<number> \.?\d ([eEpP][-+] | [\w.'])* | '[^']' )
    | (?P<name>   ((mods|np)?::)? [A-Za-z_]\w* )
    | (?P<member> \. \s* (value|slope)\b )  # of a `Dual`
    | \*\* | \+\+ | -- | << | >> | && | \|\| | [<>=!]= | \S | $
"""
_INTEGER = re.compile(r"(0x[\da-f]+|0b[01]+|0[0-7]*|[1-9]\d*)(u?l{0,2}|ll?u)")
_REAL = re.compile(r"((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+)[fl]?")
_SETS_SCORE = re.compile(r"score\s*=(?!=|[-\s\w.]*\?)")  # but `score = 0 ? ...` wants ==
_HABITS = {
    "**": "write a ** b as pow(a, b), or as a product",
    "=": "a comparison is written ==, <= or >=",
    "if": "write x if c else y as c ? x : y",
    "in": "write x in (a, b) as x == a || x == b",
    "is": "a comparison is written == or !=",
    ",": "write a[i, j] as a[i][j]; C has no tuples",
    ":": "C has no slices",
    ".": "write np.exp(x) as exp(x), and pass a.shape[0] as an argument",
}


@dataclass(eq=False)
class Expr:
    """A part of a line. Parentheses are parts too, so that the tree says all that the line did."""

    op: str  # an operator of C, or: (), [], ?:, name, integer, real, call, cast, member, sizeof
    form: str  # its text, with {} for each of `args`
    args: Sequence["Expr"] = ()
    name: str = ""  # the function of a call, or the type of a cast
    literal: tuple[int, bool, str] | None = None  # an integer's value, whether decimal, its suffix

    def __str__(self) -> str:
        return fold(self, lambda node, args: node.form.format(*args))


class ModError(ValueError):
    """A mistake in an expression. The message continues "the expression ..."."""


def parse(line: str, variables: Collection[str]) -> Expr:
    """The names of the `variables` hide those of types."""
    found = _SETS_SCORE.match(line) if "score" in variables else None
    start = found.end() if found else 0  # an assignment's value is its right side
    types = "|".join(_TYPES.difference(variables))
    token = re.compile(_TOKEN.replace("TYPE", rf"(({types})\b\s*)+"))
    try:
        return _Parser(list(token.finditer(line, start))).until("")
    except RecursionError:
        raise ModError("is nested too deeply") from None


def fold(tree: Expr, visit: Callable[[Expr, list[_T]], _T]) -> _T:
    """Visits each node with the results for its `args`. A long sum is too deep to recurse into."""
    nodes = [tree]
    for node in nodes:
        nodes += node.args
    results: dict[Expr, _T] = {}
    for node in reversed(nodes):
        results[node] = visit(node, [results.pop(each) for each in node.args])
    return results[tree]


def _integer(text: str) -> tuple[int, bool, str] | None:
    if text[0] == "'":
        return ord(text[1]), True, ""
    if not (found := _INTEGER.fullmatch(text.lower().replace("'", ""))):
        return None
    digits, suffix = found.groups()
    return int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0), digits[0] != "0", suffix


class _Parser:
    def __init__(self, tokens: list[re.Match[str]]) -> None:
        self._tokens = tokens[::-1]

    @property
    def _next(self) -> str:
        """The next token's group in `_TOKEN`, or else the operator that it is."""
        token = self._tokens[-1]
        return _WORDS.get(token[0]) or token.lastgroup or token[0]

    def _take(self) -> str:
        return self._tokens.pop()[0]

    def _accept(self, token: str) -> bool:
        return self._next == token and bool(self._tokens.pop())

    def _fail(self, needed: str) -> NoReturn:
        token, at = self._tokens[-1][0].rstrip(), self._tokens[-1].start()
        found = f"has {token!r} at column {at + 1}," if token else "ends"
        hint = f"; {_HABITS[token]}" if token in _HABITS else ""
        raise ModError(f"{found} where C needs {needed}{hint}")

    def until(self, end: str) -> Expr:
        inner = self._expression()
        if not self._accept(end):
            self._fail(repr(end) if end else "an operator")
        return inner

    def _expression(self) -> Expr:
        condition = self._binary(0)
        if not self._accept("?"):
            return condition
        return Expr("?:", "{} ? {} : {}", (condition, self.until(":"), self._expression()))

    def _binary(self, lowest: int) -> Expr:
        left = self._unary()
        while (level := _PRECEDENCE.get(op := self._next, -1)) >= lowest:
            self._take()
            left = Expr(op, f"{{}} {op} {{}}", (left, self._binary(level + 1)))
        return left

    def _unary(self) -> Expr:
        if (op := self._next) in ("+", "-", "~", "!", "not"):
            self._take()
            gap = " " if op == "not" or self._next in ("+", "-") else ""
            return Expr(op, op + gap + "{}", (self._unary(),))
        if op == "cast":
            return _cast(self._take(), self._unary())
        node = self._primary()
        while self._accept("["):
            node = Expr("[]", "{}[{}]", (node, self.until("]")))
        return Expr("member", "{}" + self._take(), (node,)) if self._next == "member" else node

    def _primary(self) -> Expr:
        group, text = self._next, self._tokens[-1][0]
        if self._accept("("):
            return Expr("()", "({})", (self.until(")"),))
        if self._accept("type"):
            return _cast(text, self._primary()) if self._next == "(" else self._fail("'('")
        if self._accept("name"):
            types = self._take().split(",") if self._next == "types" else []
            if self._accept("("):
                return self._call(text, types)
            return self._fail("'('") if types else Expr("name", text)
        if group == "sizeof":
            return Expr("sizeof", self._take())
        if group == "number" and (literal := _integer(text)):
            return Expr("integer", self._take(), literal=literal)
        if _REAL.fullmatch(text.lower().replace("'", "")):
            return Expr("real", self._take())
        self._fail("a number, a name or '('")

    def _call(self, name: str, types: list[str]) -> Expr:
        args = [] if self._next == ")" else [self._expression()]
        while self._accept(","):
            args.append(self._expression())
        if not self._accept(")"):
            self._fail("')'")
        types = types * 3 if name.endswith("clamp") else types  # its one type is that of all three
        for i, (each, arg) in enumerate(zip(types, args, strict=False)):
            args[i] = _cast(each, Expr("()", "({})", (arg,)))
        return Expr("call", f"{name}({', '.join(['{}'] * len(args))})", args, name)


def _cast(token: str, operand: Expr) -> Expr:
    name = " ".join(word for word in re.findall(r"\w+", token) if word in _TYPES)
    return Expr("cast", f"({name}){{}}", (operand,), name)
