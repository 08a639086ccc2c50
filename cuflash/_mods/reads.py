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

    line: str  # the mod's, in which this read alone carries a slope
    place: str
    varies: str  # a value of `enum Varies`


class _Path(NamedTuple):
    """From the result down to a node."""

    node: Expr
    casts: tuple[Expr, ...] = ()  # to floats, on the way
    obstacle: str = ""  # a function on the way whose derivative is not known


@functools.lru_cache(maxsize=1024)
def reads_of(line: str, variables: tuple[str, ...], array: str) -> tuple[Read, ...]:
    """Those through which the array has a gradient. `variables` names the mod's arguments."""
    try:
        if re.search(r"\.\s*slope\b", line):
            raise ModError("reads the slope of a dual number")
        tree = parse(line, ("score", *variables))
        uses: dict[str, list[_Path]] = {}
        for path in _paths(tree, array):
            uses.setdefault(str(path.node), []).append(path)
        if len(uses) > _MOST_READS:
            raise ModError(f"reads it in {len(uses)} places; at most {_MOST_READS} are allowed")
    except ModError as error:
        raise ValueError(f"score_mod's {array} has no gradient: the expression {error}") from None
    return tuple(_read(tree, array, paths) for paths in uses.values())


def _paths(tree: Expr, array: str) -> Iterator[_Path]:
    """To each read of the array whose slope reaches the result."""
    paths = [_Path(tree)]
    for path in paths:
        node = path.node
        name = node.name.removeprefix("mods::") or node.op
        if node.op == "[]" and _root(node).form == array:
            if path.obstacle:
                raise ModError(f"passes it to {path.obstacle}, whose derivative is not known")
            yield path
        elif node.op == "cast" and _FLOAT.search(name):
            paths.append(_Path(node.args[0], (*path.casts, node), path.obstacle))
        elif node.op == "?:":
            paths += [path._replace(node=branch) for branch in node.args[1:]]
        elif SMOOTH.fullmatch(name) or name == "np::remainderf":
            paths += [path._replace(node=each) for each in node.args]
        elif node.op in ("call", "member") and not _FLAT.fullmatch(name.rpartition("::")[2]):
            paths += [_Path(each, path.casts, node.name or ".value") for each in node.args]


def _root(node: Expr) -> Expr:
    """The name of the array that a node indexes."""
    return _root(node.args[0]) if node.op in ("[]", "()") else node


def _read(tree: Expr, array: str, paths: list[_Path]) -> Read:
    first = paths[0].node
    marked = {path.node: f"mods::trained({path.node.form})" for path in paths}
    marked |= {cast: "({})" for path in paths for cast in path.casts}  # it would drop the slope
    place = _spelled(first, {_root(first): f"mods::places({array})"})
    return Read(_spelled(tree, marked), place, _varies(first))


def _spelled(tree: Expr, forms: dict[Expr, str]) -> str:
    """The text, with these forms in place of their nodes' own."""
    return fold(tree, lambda node, args: forms.get(node, node.form).format(*args))


def _varies(read: Expr) -> str:
    def visit(node: Expr, args: list[set[str]]) -> set[str]:
        subtracts = "-" in node.op or node.name == "np::subtract"
        if subtracts and sorted(map(str, node.args)) == ["kv_pos", "q_pos"]:
            return {"kDistance"}
        own = {"q_pos": {"kQuery"}, "kv_pos": {"kKey"}, "score": {"kPair"}}.get(node.form, set())
        return own.union(*args)

    found = fold(read, visit) or {"kNever"}
    return found.pop() if len(found) == 1 else "kPair"
