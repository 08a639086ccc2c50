"""Finds where a score mod's line reads an array that is trained, for features/trained.cuh."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from cuflash._mods.syntax import Expr, ModError, fold, parse
from cuflash._mods.widths import SMOOTH

_MOST_READS = 64  # each has its own copy of the line in a kernel
_FLOAT = re.compile("float|double|Real")
# Functions whose result is flat between its steps.
_FLAT = re.compile(
    r"(floor|ceil|trunc|nearbyint|l{0,2}(rint|round)|i?logb|floor_divide)f?|sign(bit)?"
    r"|is(finite|inf|nan)|sizeof"
)


class Read(NamedTuple):
    """Equal texts are one read."""

    array: str
    line: str  # the mod's, in which this read alone carries a slope
    place: str
    varies: str  # a value of `enum Varies`


@functools.lru_cache(maxsize=1024)
def reads_of(line: str, variables: tuple[str, ...], array: str) -> tuple[Read, ...]:
    """Those through which the array has a gradient. `variables` names the mod's arguments."""
    try:
        if re.search(r"\.\s*slope\b", line):
            raise ModError("reads the slope of a dual number")
        tree = parse(line, ("score", *variables))
        texts = dict.fromkeys(str(node) for node, _ in _sloped(tree, array))
        if len(texts) > _MOST_READS:
            raise ModError(f"reads it in {len(texts)} places; at most {_MOST_READS} are allowed")
    except ModError as error:
        raise ValueError(f"score_mod's {array} has no gradient: the expression {error}") from None
    return tuple(_read(parse(line, ("score", *variables)), array, text) for text in texts)


def _sloped(tree: Expr, array: str) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each read whose slope reaches the result, with the casts that it passes on the way."""
    paths: list[tuple[Expr, tuple[Expr, ...], str]] = [(tree, (), "")]
    for node, casts, obstacle in paths:
        name, args = node.name.removeprefix("mods::") or node.op, node.args
        if node.op == "[]":
            if _root(node).form == array:
                if obstacle:
                    raise ModError(f"passes it to {obstacle}, whose derivative is not known")
                yield node, casts
        elif node.op == "cast":
            paths += [(args[0], (*casts, node), obstacle)] * bool(_FLOAT.search(name))
        elif SMOOTH.fullmatch(name) or name == "np::remainderf":
            paths += [(x, casts, obstacle) for x in args[node.op == "?:" :]]
        elif node.op in ("call", "member") and not _FLAT.fullmatch(name.rpartition("::")[2]):
            paths += [(x, casts, node.name or ".value") for x in args]


def _root(node: Expr) -> Expr:
    """The name of the array that a node indexes."""
    return _root(node.args[0]) if node.op in ("[]", "()") else node


def _read(tree: Expr, array: str, text: str) -> Read:
    """Spoils the tree."""
    found = [(node, casts) for node, casts in _sloped(tree, array) if str(node) == text]
    first = found[0][0]
    root, varies = _root(first), _varies(first)
    root.form = f"mods::places({array})"
    place, root.form = str(first), array
    for node, casts in found:
        node.form = f"mods::trained({node.form})"
        for cast in casts:
            cast.form = "({})"
    return Read(array, str(tree), place, varies)


def _varies(read: Expr) -> str:
    def visit(node: Expr, args: list[set[str]]) -> set[str]:
        subtracts = "-" in node.op or node.name == "np::subtract"
        if subtracts and sorted(map(str, node.args)) == ["kv_pos", "q_pos"]:
            return {"kDistance"}
        own = {"q_pos": {"kQuery"}, "kv_pos": {"kKey"}, "score": {"kPair"}}.get(node.form, set())
        return own.union(*args)

    found = fold(read, visit) or {"kNever"}
    return found.pop() if len(found) == 1 else "kPair"
