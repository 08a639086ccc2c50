"""Packs a launch's values into the bytes of its kernel's `struct Params`."""

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cuflash._core.plan import Kernel, Launch, TensorMap, Value
from cuflash._core.view import Pointer
from cuflash._cuda.source import assemble
from cuflash._cuda.structs import TENSOR_MAP, Type, read_type

TENSOR_MAP_ALIGNMENT = TENSOR_MAP.alignment


class Packed(NamedTuple):
    """`Params` with holes, by byte offset, for what depends on the buffers' addresses."""

    data: bytearray
    pointers: list[tuple[int, Pointer]]
    tensor_maps: list[tuple[int, TensorMap]]


def pack(launch: Launch) -> Packed:
    layout = _params_type(launch.kernel)
    packed = Packed(bytearray(layout.size), [], [])
    _write(packed, 0, layout, launch.params)
    return packed


def _write(packed: Packed, offset: int, kind: Type, value: Value) -> None:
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
def _params_type(kernel: Kernel) -> Type:
    return read_type("Params", assemble(kernel))
