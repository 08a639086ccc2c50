"""Packs a launch's values into the bytes of its kernel's `struct Params`.

The struct is declared once, in the CUDA source, and its layout is read from there. A struct that
`Params` reaches lists its fields first, one declaration to a line, ahead of any blank line.
"""

import functools
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cuflash._core.plan import Kernel, Launch, Pointer, TensorMap, Value, round_up
from cuflash._cuda.source import assemble

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64

_SCALARS = {"int": "i", "u32": "I", "i64": "q", "u64": "Q", "float": "f", "double": "d"}
_DECLARATION = re.compile(r"(?:const )?(\w+)(\*?) (.+);")
_DECLARATOR = re.compile(r"(\w+)(?:\[(\w+)\])?")


class _Type(NamedTuple):
    size: int
    alignment: int
    code: str = ""  # of a scalar, for the struct module
    element: "_Type | None" = None  # of an array
    fields: Mapping[str, tuple[int, "_Type"]] = {}  # of a struct: name -> (offset, type)


@dataclass
class Packed:
    """`Params` with holes, by byte offset, for what depends on the buffers' addresses."""

    data: bytearray
    pointers: list[tuple[int, Pointer]] = field(default_factory=list)
    tensor_maps: list[tuple[int, TensorMap]] = field(default_factory=list)


def pack(launch: Launch) -> Packed:
    layout = _params_type(launch.kernel)
    packed = Packed(bytearray(layout.size))
    _write(packed, 0, layout, launch.params)
    return packed


def _write(packed: Packed, offset: int, kind: _Type, value: Value) -> None:
    if isinstance(value, Pointer):
        packed.pointers.append((offset, value))
    elif isinstance(value, TensorMap):
        packed.tensor_maps.append((offset, value))
    elif isinstance(value, Mapping):
        for name, item in value.items():
            field_offset, field_type = kind.fields[name]
            _write(packed, offset + field_offset, field_type, item)
    elif isinstance(value, Sequence):
        assert kind.element is not None
        starts = range(offset, offset + kind.size, kind.element.size)
        for start, item in zip(starts, value, strict=True):
            _write(packed, start, kind.element, item)
    elif value is not None:
        struct.pack_into("=" + kind.code, packed.data, offset, value)


@functools.cache
def _params_type(kernel: Kernel) -> _Type:
    return _read_type("Params", assemble(kernel), dict(kernel.constants, Real=kernel.real))


def _read_type(name: str, source: str, constants: Mapping[str, int | str]) -> _Type:
    if code := _SCALARS.get(str(constants.get(name, name))):
        return _Type(struct.calcsize(code), struct.calcsize(code), code)
    if name == "TensorMap":
        return _Type(TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT)
    body = re.search(rf"^struct {name} {{\n(.*?)\n(?:\n|}};)", source, re.MULTILINE | re.DOTALL)
    if body is None:
        raise SyntaxError(f"the kernel source declares no struct {name}")
    fields, size, alignment = {}, 0, 1
    for line in filter(None, (line.split("//")[0].strip() for line in body[1].splitlines())):
        declaration = _DECLARATION.fullmatch(line)
        if declaration is None:
            raise SyntaxError(f"struct {name}: {line!r} is not a plain field")
        base = _read_type("u64" if declaration[2] else declaration[1], source, constants)
        for field_name, length in _DECLARATOR.findall(declaration[3]):
            kind = base
            if length:
                count = int(constants.get(length, length))
                kind = _Type(count * base.size, base.alignment, element=base)
            size = round_up(size, kind.alignment)
            fields[field_name] = (size, kind)
            size += kind.size
            alignment = max(alignment, kind.alignment)
    return _Type(round_up(size, alignment), alignment, fields=fields)
