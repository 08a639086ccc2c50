"""The user's mods as the kernels take them: source text, and values for `struct ModArgument`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuflash._attention.problem import Problem
from cuflash._attention.schema import MAX_Q_OFFSET
from cuflash._core.arrays import DType
from cuflash._core.formats import FORMATS
from cuflash._mods import ModSpec
from cuflash._mods.syntax import ModError
from cuflash._mods.widths import INT, Range, Values, widen

_ARRAY_TYPES = {
    **{dtype.name: each.cuda for dtype, each in FORMATS.items()},
    "bool": "bool",
    "int8": "signed char",
    "uint8": "u8",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
}
_NEUTRAL = {"score_mod": "score", "mask_mod": "true"}


class Argument(NamedTuple):
    """An array, named as an operand and with its own rank, or else a scalar."""

    operand: str | None
    rank: int = 0
    scalar: int | float = 0


def _mods_of(problem: Problem) -> Iterator[tuple[str, ModSpec]]:
    for kind in _NEUTRAL:
        if (mod := getattr(problem.options, kind)) is not None:
            yield kind, mod


def bind(problem: Problem) -> tuple[dict[str, str], list[Argument]]:
    """The bodies that features/mods.cuh includes, and the arguments that they read, in order."""
    bodies = {f"plan/{kind}": f"return {neutral};" for kind, neutral in _NEUTRAL.items()}
    arguments: list[Argument] = []
    for kind, mod in _mods_of(problem):
        lines = []
        for name, rank in mod.arrays:
            operand = f"{kind}.{name}"
            element = _ARRAY_TYPES[problem.spec(operand).dtype.name]
            lines.append(f"const auto {name} = array_<{element}, {rank}>({len(arguments)});")
            arguments.append(Argument(operand, rank))
        for name, value in mod.scalars:
            declared, field = ("auto", "real") if name in mod.floats else ("int", "integer")
            lines.append(
                f"const {declared} {name} = problem_.mod_arguments[{len(arguments)}].{field};"
            )
            arguments.append(Argument(None, scalar=value))
        # On a line of its own, under the option's name, so that compiler messages point at it.
        mark, widened = f'#line 1 "{kind}"', _widened(kind, mod, problem)
        if widened != mod.expression:  # the first message is then still about the user's own text
            lines += ["(void)sizeof(", mark, mod.expression, mark, ");"]
        lines += ["return (", mark, widened, mark, ");"]
        bodies[f"plan/{kind}"] = "\n".join(lines)
    return bodies, arguments


def _widened(kind: str, mod: ModSpec, problem: Problem) -> str:
    variables: dict[str, Values] = {"score": None, **_positions(problem)}
    variables |= {name: None if name in mod.floats else (int(x), int(x)) for name, x in mod.scalars}
    variables |= {name: _elements(problem.spec(f"{kind}.{name}").dtype) for name, _ in mod.arrays}
    try:
        return widen(mod.expression, variables)
    except ModError:  # C++ that only the compiler reads
        return mod.expression


def _positions(problem: Problem) -> dict[str, Range]:
    examples = math.prod(problem.batch_shape)
    if problem.packed:
        examples = problem.spec("q_starts").shape[-1]
    heads, keys = problem.heads, problem.keys
    if problem.q_offset is not None:
        first = last = problem.q_offset
    elif problem.has("q_offset"):
        first, last = -MAX_Q_OFFSET, MAX_Q_OFFSET
    else:
        first, last = -problem.queries, keys
    if problem.has("origin"):  # a part of a larger call, which is held to the limits of any call
        examples = heads = keys = MAX_Q_OFFSET
        last = min(last + keys, MAX_Q_OFFSET)
    return {
        "example": (0, examples),
        "head": (0, heads - 1),
        "q_pos": (first, min(last + problem.queries, INT[1])),
        "kv_pos": (0, keys),
    }


def _elements(dtype: DType) -> Values:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "iu" and dtype.itemsize <= 4:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return None
