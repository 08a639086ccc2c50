"""A block-sparse pattern as attention reads it. `cuflash.BlockMask` adds the ways to build one."""

import numpy as np

from cuflash._core.arrays import Array
from cuflash._cuda.arrays import gpu_of, is_cupy, upload


class Blocks:
    def __init__(self, blocks: Array, block_size: tuple[int, int]) -> None:
        self._blocks, self._block_size = blocks, block_size
        self._uploads: dict[int | None, Array] = {}

    @property
    def blocks(self) -> Array:
        return self._blocks

    @property
    def block_size(self) -> tuple[int, int]:
        return self._block_size

    def _beside(self, array: Array) -> Array:
        """The blocks. If they are NumPy's and `array` is CuPy's, their copy on that GPU."""
        if not (isinstance(self._blocks, np.ndarray) and is_cupy(array)):
            return self._blocks
        if gpu_of(array) not in self._uploads:
            self._uploads.setdefault(gpu_of(array), upload(self._blocks, array, lasting=True))
        return self._uploads[gpu_of(array)]
