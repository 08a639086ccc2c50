"""Encodes tensor maps for ptx/sm90.cuh, refusing those that cuTensorMapEncodeTiled would."""

import struct

from tests.support.emulator.errors import KernelError

_MAX_RANK = 5


def encode(tensor, address):
    """The bytes of the host's `struct TensorMap`."""
    rank, row_bytes = len(tensor.shape), tensor.box[0] * tensor.itemsize
    rules = {
        "the rank must be from 1 to 5": 1 <= rank <= _MAX_RANK,
        "shape, box and strides must agree in rank": rank
        == len(tensor.box)
        == len(tensor.strides) + 1,
        "items must be of 1, 2 or 4 bytes": tensor.itemsize in (1, 2, 4),
        "the address must be a multiple of 16": address % 16 == 0,
        "sizes must be from 1 to 2^32": all(1 <= size <= 2**32 for size in tensor.shape),
        "strides must be multiples of 16 in [0, 2^40)": all(
            0 <= stride < 2**40 and stride % 16 == 0 for stride in tensor.strides
        ),
        "box sides must be from 1 to 256": all(1 <= side <= 256 for side in tensor.box),
        "a row of the box must be a multiple of 16 bytes": row_bytes % 16 == 0,
        "the swizzle must be of 0, 32, 64 or 128 bytes": tensor.swizzle_bytes in (0, 32, 64, 128),
        # The driver also takes a narrower row, which is not emulated.
        "a row of the box must span the swizzle": tensor.swizzle_bytes in (0, row_bytes),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise KernelError(f"{tensor}: {'; '.join(broken)}")
    padding = (0,) * (_MAX_RANK - rank)
    axes = (
        *tensor.shape,
        *padding,
        tensor.itemsize,
        *tensor.strides,
        *padding,
        *tensor.box,
        *padding,
    )
    return struct.pack("=11Q7I", address, *axes, rank, tensor.swizzle_bytes)
