"""The user's mods as the kernels take them: source text, and values for `struct ModArgument`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuflash._core.arrays import ArraySpec, DType
from cuflash._core.formats import FORMATS
from cuflash._mods import ModSpec, intervals
from cuflash._mods.reads import Read
from cuflash._mods.widths import Range, Values, widen

_ARRAY_TYPES = {
    **{dtype.name: each.cuda for dtype, each in FORMATS.items()},
    "bool": "bool",
    "int8": "signed char",
    "uint8": "u8",
    "int16": "short",
    "uint16": "u16",
    "int32": "int",
    "uint32": "u32",
    "int64": "i64",
    "uint64": "u64",
}
_NEUTRAL = {"score_mod": "score", "mask_mod": "true"}


class Argument(NamedTuple):
    """An array, named as an operand and with its own rank, or else a scalar."""

    operand: str | None
    rank: int = 0
    scalar: int | float = 0


def bind(
    options: Any, arrays: Mapping[str, ArraySpec], positions: Mapping[str, Range]
) -> tuple[dict[str, str], list[Argument]]:
    """The bodies that features/mods.cuh includes, and the arguments that they read, in order."""
    bodies = {f"plan/{kind}": f"return {neutral};" for kind, neutral in _NEUTRAL.items()}
    arguments: list[Argument] = []
    for kind in (kind for kind in _NEUTRAL if getattr(options, kind)):
        mod: ModSpec = getattr(options, kind)
        lines, variables = _declare(kind, mod, arrays, positions, arguments)
        # On a line of its own, under the option's name, so that compiler messages point at it.
        mark, widened = f'#line 1 "{kind}"', widen(mod.expression, variables)
        if kind == "mask_mod":  # for features/bounds.cuh
            bounds = intervals.bound(widened, variables, dict(mod.arrays))
            bodies[intervals.BODY] = "\n".join([*lines, bounds])
        if widened != mod.expression:  # the first message is then still about the user's own text
            lines += ["(void)sizeof(", mark, mod.expression, mark, ");"]
        lines += ["return (", mark, widened, mark, ");"]
        bodies[f"plan/{kind}"] = "\n".join(lines)
    return bodies, arguments


def reads_body(
    mod: ModSpec | None,
    arrays: Mapping[str, ArraySpec],
    positions: Mapping[str, Range],
    reads: Sequence[Read | None],
) -> str:
    """What features/trained.cuh includes. None stands for the read of a head's own parameter."""
    lines, variables = (
        _declare("score_mod", mod, arrays, positions, []) if mod and reads else ([], {})
    )
    for number, read in enumerate(reads):
        value = "of_head_()"
        if read:
            line, place = widen(read.line, variables), widen(read.place, variables)
            value = f"mods::Read<mods::{read.varies}>{{{line}, {place}}}"
        lines.append(f"if constexpr (kRead_ == {number}) return {value};")
    return "\n".join(lines)


def _declare(
    kind: str,
    mod: ModSpec,
    arrays: Mapping[str, ArraySpec],
    positions: Mapping[str, Range],
    arguments: list[Argument],
) -> tuple[list[str], dict[str, Values]]:
    """A line for each of the mod's arguments, which join `arguments`, and all its variables."""
    lines = []
    variables: dict[str, Values] = {**positions}
    if kind == "score_mod":
        variables["score"] = None
    for name, rank in mod.arrays:
        operand = f"{kind}.{name}"
        element = _ARRAY_TYPES[arrays[operand].dtype.name]
        lines.append(f"const auto {name} = array_<{element}, {rank}>({len(arguments)});")
        arguments.append(Argument(operand, rank))
        variables[name] = _elements(arrays[operand].dtype)
    for name, value in mod.scalars:
        declared, field = ("auto", "real") if name in mod.floats else ("int", "integer")
        lines.append(f"const {declared} {name} = problem_.mod_arguments[{len(arguments)}].{field};")
        arguments.append(Argument(None, scalar=value))
        variables[name] = None if name in mod.floats else (int(value), int(value))
    return lines, variables


def _elements(dtype: DType) -> Values:
    if dtype.kind == "b":
        return 0, 1
    if dtype.kind in "iu" and dtype.itemsize <= 4:
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return None


def array_type(dtype: DType) -> str:
    return _ARRAY_TYPES[dtype.name]
