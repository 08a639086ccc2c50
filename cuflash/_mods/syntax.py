"""Reads a mod's line of C into a tree, and writes a tree as C."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, NoReturn, TypeVar

_T = TypeVar("_T")

POSITIONS = ("example", "head", "q_pos", "kv_pos")
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
BITWISE = ("&", "|", "^")

_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops.split()}
_SPELLED = {
    "and": "&&",
    "or": "||",
    "bitand": "&",
    "bitor": "|",
    "xor": "^",
    "not_eq": "!=",
    "compl": "~",
}
_TYPES = frozenset(
    ("bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double", "const")
) | {"size_t", "ptrdiff_t", "u8", "u16", "u32", "u64", "i64", "Real"}
_TOKEN = re.compile(
    r"\.?\d(?:[eEpP][-+]|[\w.'])*|'[^']'|(?:(?:mods)?::)?[A-Za-z_]\w*"
    r"|\*\*|\+\+|--|<<|>>|&&|\|\||[<>=!]=|\S"
)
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


class Expr(NamedTuple):
    """`op` is an operator of C with one or two `args`, or one of:

    name, integer, real   `text` as it was written
    call, cast, .         `text` is the function, the type or the member
    (), [], ?:            parentheses are kept, so that the tree says all that the line did
    """

    op: str
    args: tuple["Expr", ...] = ()
    text: str = ""


class ModError(ValueError):
    """A mistake in an expression. The message continues "the expression ..."."""


def parse(line: str, variables: Collection[str]) -> Expr:
    """The names of the `variables` hide those of types."""
    if "score" in variables and (found := _SETS_SCORE.match(line)):
        line = " " * found.end() + line[found.end() :]  # an assignment's value is its right side
    parser = _Parser(line, _TYPES.difference(variables))
    try:
        tree = parser.expression()
    except RecursionError:
        raise ModError("is nested too deeply") from None
    parser.expect("")
    return tree


def fold(tree: Expr, visit: Callable[[Expr, list[_T]], _T]) -> _T:
    """Visits each node with the results for its `args`. A long sum is too deep to recurse into."""
    nodes = [tree]
    for node in nodes:
        nodes += node.args
    results: dict[int, _T] = {}
    for node in reversed(nodes):
        results[id(node)] = visit(node, [results.pop(id(each)) for each in node.args])
    return results[id(tree)]


def spell(node: Expr, args: Sequence[str]) -> str:
    """One node as C, given the text of its `args`."""
    match node.op, args:
        case "call", _:
            return f"{node.text}({', '.join(args)})"
        case _, []:
            return node.text
        case "cast", [x]:
            return f"({node.text}){x}"
        case ".", [x]:
            return f"{x}.{node.text}"
        case "()", [x]:
            return f"({x})"
        case "[]", [array, index]:
            return f"{array}[{index}]"
        case "?:", [condition, a, b]:
            return f"{condition} ? {a} : {b}"
        case op, [x]:
            return f"{op} {x}" if op == "not" or x[0] in "+-" else op + x
    return f" {node.op} ".join(args)


def integer_parts(text: str) -> tuple[int, bool, str]:
    """An integer literal's value, whether it is decimal, and its suffix."""
    if text[0] == "'":
        return ord(text[1]), True, ""
    found = _INTEGER.fullmatch(text.lower().replace("'", ""))
    assert found
    digits, suffix = found.groups()
    return int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0), digits[0] != "0", suffix


class _Parser:
    def __init__(self, line: str, types: frozenset[str]) -> None:
        found = [(_SPELLED.get(each[0], each[0]), each.start()) for each in _TOKEN.finditer(line)]
        self._tokens = [("", len(line)), *reversed(found)]
        self._types = types

    @property
    def _next(self) -> str:
        return self._tokens[-1][0]

    def _take(self) -> str:
        return self._tokens.pop()[0]

    def _accept(self, token: str) -> bool:
        return self._next == token and bool(self._take())

    def expect(self, token: str) -> None:
        if self._next != token:
            self._fail(repr(token) if token else "an operator")
        self._take()

    def _fail(self, needed: str) -> NoReturn:
        token, at = self._tokens[-1]
        found = f"has {token!r} at column {at + 1}," if token else "ends"
        hint = f"; {_HABITS[token]}" if token in _HABITS else ""
        raise ModError(f"{found} where C needs {needed}{hint}")

    def expression(self) -> Expr:
        condition = self._binary(0)
        if not self._accept("?"):
            return condition
        return Expr("?:", (condition, self._until(":"), self.expression()))

    def _until(self, end: str) -> Expr:
        inner = self.expression()
        self.expect(end)
        return inner

    def _binary(self, lowest: int) -> Expr:
        left = self._unary()
        while (level := _PRECEDENCE.get(self._next, -1)) >= lowest:
            left = Expr(self._take(), (left, self._binary(level + 1)))
        return left

    def _unary(self) -> Expr:
        if self._next in ("+", "-", "~", "!", "not"):
            return Expr(self._take(), (self._unary(),))
        if self._next == "(" and self._type_in_parentheses():
            self._take()
            name = self._type(")")
            return Expr("cast", (self._unary(),), name)
        node = self._primary()
        while self._accept("["):
            node = Expr("[]", (node, self._until("]")))
        if self._next == "." and self._tokens[-2][0] in ("value", "slope"):  # of a `Dual`
            self._take()
            node = Expr(".", (node,), self._take())
        return node

    def _type_in_parentheses(self) -> bool:
        end = -2
        while self._tokens[end][0] in self._types:
            end -= 1
        return end < -2 and self._tokens[end][0] == ")"

    def _type(self, end: str) -> str:
        words = []
        while self._next in self._types:
            words.append(self._take())
        if not words:
            self._fail("a type")
        self.expect(end)
        return " ".join(words)

    def _primary(self) -> Expr:
        token = self._next
        if self._accept("("):
            return Expr("()", (self._until(")"),))
        if token in self._types or self._accept("static_cast"):
            if token == "static_cast":
                self.expect("<")
                name = self._type(">")
                self.expect("(")
            else:
                name = self._type("(")
            return Expr("cast", (Expr("()", (self._until(")"),)),), name)
        digits = token.lower().replace("'", "")
        if _INTEGER.fullmatch(digits) or re.fullmatch("'.'", token):
            return Expr("integer", text=self._take())
        if _REAL.fullmatch(digits):
            return Expr("real", text=self._take())
        if not token.rpartition("::")[2].isidentifier():
            self._fail("a number, a name or '('")
        self._take()
        if not self._accept("("):
            return Expr("name", text=token)
        if token == "sizeof" and self._next in self._types:
            return Expr(
                "call", (Expr("cast", (Expr("integer", text="0"),), self._type(")")),), token
            )
        args = [] if self._next == ")" else [self.expression()]
        while self._accept(","):
            args.append(self.expression())
        self.expect(")")
        return Expr("call", tuple(args), token)
