"""Cases under a block mask's indices."""

from dataclasses import replace
from functools import partial

import numpy as np

import cuflash


def choosing(case, block_size, count, heads=None):
    """`case`, where each block of queries has a random list, with repeats and gaps."""
    shape = (*case.batch, heads or case.logits[-3], -(-case.queries // block_size[0]), count)
    blocks = -(-case.keys // block_size[1])
    mask = partial(cuflash.BlockMask.from_indices, keys=case.keys, block_size=block_size)
    indices = {"block_mask.indices": lambda random: random.integers(-1, blocks, shape, np.int32)}
    return replace(
        case, options={**case.options, "block_mask": mask}, operands={**case.operands, **indices}
    )
