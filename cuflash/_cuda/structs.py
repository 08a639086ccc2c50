"""Reads the layout of a kernel's `struct Params` from its source, for the compiler to confirm.

A struct that `Params` reaches lists its fields first, a declaration to a line, before any blank.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cuflash._core.plan import round_up

_SCALARS = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}


class Type(NamedTuple):
    size: int
    alignment: int
    code: str = ""  # of a scalar, for the struct module
    element: "Type | None" = None  # of an array
    fields: Mapping[str, tuple[int, "Type"]] = {}  # of a struct: name -> (offset, type)
    name: str = ""  # of a struct


TENSOR_MAP = Type(128, 64)


def read_type(name: str, source: str) -> Type:
    if code := _SCALARS.get(name):
        return Type(struct.calcsize(code), struct.calcsize(code), code)
    if name == "TensorMap":
        return TENSOR_MAP
    body = re.search(rf"\nstruct {name} {{\n(.*?)\n(?:\n|}};)", source, re.DOTALL)
    if body is None:
        return read_type(_value(f"using {name}", source), source)
    fields, size, alignment = {}, 0, 1
    for line in filter(None, (line.split("//")[0].strip() for line in body[1].splitlines())):
        if not (declaration := re.fullmatch(r"(?:const )?(\w+)(\*?) (.+);", line)):
            raise SyntaxError(f"struct {name}: {line!r} is not a plain field")
        base = read_type("u64" if declaration[2] else declaration[1], source)
        for field, length in re.findall(r"(\w+)(?:\[(\w+)\])?", declaration[3]):
            kind = base
            if length:
                count = int(length if length.isdigit() else _value(f"int {length}", source))
                kind = Type(count * base.size, base.alignment, element=base)
            fields[field] = (offset := round_up(size, kind.alignment), kind)
            size, alignment = offset + kind.size, max(alignment, kind.alignment)
    return Type(round_up(size, alignment), alignment, fields=fields, name=name)


def _value(declared: str, source: str) -> str:
    if found := re.search(rf"{declared} = (\w+);", source):
        return found[1]
    raise SyntaxError(f"Params needs `{declared} = ...;`, which the kernel's source lacks")


def assertions(kind: Type) -> Iterator[str]:
    """C++ that compiles only if a struct, and each that it reaches, lies as `kind` says."""
    if kind.fields:
        yield f"static_assert(sizeof({kind.name}) == {kind.size});"
    for name, (offset, field) in kind.fields.items():
        yield f"ASSERT_FIELD({kind.name}, {name}, {offset}, {field.size});"
        yield from assertions(field.element or field)
