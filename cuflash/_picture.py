"""Draws a grid of shares as a small PNG, for notebooks."""

import struct
import zlib

import numpy as np

from cuflash._core.arrays import Array

PIXELS = 384  # along the longer side, at most
_EMPTY, _FULL = np.array([238, 240, 243]), np.array([24, 88, 168])
_SMALLEST_RULED_CELL = 6


def draw_grid(shares: Array) -> bytes:
    """A cell for each number from 0 to 1, or a pixel for the mean of several if they are many."""
    step = -(-max(shares.shape) // PIXELS)
    for _ in range(2):
        starts = np.arange(0, shares.shape[1], step)
        sizes = np.diff(starts, append=shares.shape[1])
        shares = (np.add.reduceat(shares, starts, axis=1) / sizes).T
    cell = PIXELS // max(shares.shape)
    colours = np.rint(_EMPTY + shares[..., None] * (_FULL - _EMPTY)).astype(np.uint8)
    pixels = colours.repeat(cell, axis=0).repeat(cell, axis=1)
    if cell >= _SMALLEST_RULED_CELL:
        pixels[::cell] = pixels[:, ::cell] = 255
    return _encode_png(pixels)


def _encode_png(pixels: Array) -> bytes:
    height, width, _ = pixels.shape
    unfiltered_rows = b"".join(b"\0" + row.tobytes() for row in pixels)
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),  # 8-bit RGB
        b"IDAT" + zlib.compress(unfiltered_rows),
        b"IEND",
    )
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
