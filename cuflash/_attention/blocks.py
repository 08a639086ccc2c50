"""A block-sparse pattern as attention reads it. `cuflash.BlockMask` adds the ways to build one."""

from typing import Any

import numpy as np

from cuflash._core.arrays import Array
from cuflash._cuda.arrays import gpu_of, is_cupy, upload


class Blocks:
    """`_blocks` is a grid of bools or, with `key_blocks`, lists of indices."""

    _key_blocks: int | None = None  # for the pickles of 0.1.0, which lack it

    def __init__(
        self, blocks: Array, block_size: tuple[int, int], key_blocks: int | None = None
    ) -> None:
        if isinstance(blocks, np.ndarray):
            blocks = np.array(blocks)
            blocks.flags.writeable = False  # or a copy on a GPU could go stale
        self._blocks, self._block_size, self._key_blocks = blocks, block_size, key_blocks
        self._uploads: dict[int | None, Array] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._blocks, np.ndarray):  # a deep copy or a pickle loses the flag
            self._blocks.flags.writeable = False

    @property
    def block_size(self) -> tuple[int, int]:
        return self._block_size

    @property
    def indices(self) -> Array | None:
        """The lists of a mask that `from_indices` made, or None."""
        return None if self._key_blocks is None else self._blocks

    @property
    def key_blocks(self) -> int | None:
        """How many blocks `indices` choose among, or None."""
        return self._key_blocks

    def _beside(self, array: Array) -> Array:
        """`_blocks`. If they are NumPy's and `array` is CuPy's, their copy on that GPU."""
        if not (isinstance(self._blocks, np.ndarray) and is_cupy(array)):
            return self._blocks
        if gpu_of(array) not in self._uploads:
            self._uploads.setdefault(gpu_of(array), upload(self._blocks, array, lasting=True))
        return self._uploads[gpu_of(array)]
