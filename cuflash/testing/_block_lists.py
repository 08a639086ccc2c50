"""Lists of blocks for `BlockMask.from_indices`, as recipes for a `Case`."""

from typing import NamedTuple

import numpy as np

import cuflash
from cuflash._core.arrays import Array

HEIGHTS = (1, 1, 1, 64, 128, 16, 3, 100)
WIDTHS = (64, 64, 128, 128, 16, 1, 7, 100, 256)
STYLES = ("any", "any", "earlier", "earlier", "same", "one")


class Lists(NamedTuple):
    """Indices among `key_blocks` blocks, in any order and with repeats. `style` is one of:

    any      each entry is drawn alone
    earlier  likewise, up to the diagonal, where a causal mask leaves them
    same     every list has the same blocks
    one      every list has one and the same block, many times
    """

    shape: tuple[int, ...]
    key_blocks: int
    style: str = "any"
    gaps: float = 0.2  # the share of the entries that are no block
    wild: bool = False  # whether those lie anywhere out of range, as only a device's may

    def __call__(self, random: np.random.Generator) -> Array:
        rows, length = (1, *self.shape)[-2:]
        reach = np.arange(1, rows + 1)[:, None] / rows if self.style == "earlier" else 1
        drawn = {"same": (length,), "one": ()}.get(self.style, self.shape)
        blocks = (random.random(drawn) * reach * self.key_blocks).astype(np.int32)
        lists = random.permuted(np.broadcast_to(blocks, (1, *self.shape))[0], axis=-1)
        # Times a block's size, some of these wrap round to a real key.
        beyond = [self.key_blocks, self.key_blocks + 1, -2, 2**25, 2**26, -(2**31), 2**31 - 1]
        nothing = random.choice([-1, *beyond] if self.wild else [-1], self.shape)
        is_gap = random.random(self.shape) < (self.gaps if self.key_blocks else 1)
        return np.where(is_gap, nothing, lists).astype(np.int32)


def listed(indices: Array, keys: int, block_size: tuple[int, int]) -> cuflash.BlockMask:
    """`from_indices`, where NumPy's array stands for a device's: it is not checked or copied."""
    if not isinstance(indices, np.ndarray):
        return cuflash.BlockMask.from_indices(indices, keys, block_size=block_size)
    mask = cuflash.BlockMask.from_indices([], keys, block_size=block_size)
    mask._blocks = indices
    return mask
