"""Cases under a block mask's indices."""

from dataclasses import replace
from functools import partial

from cuflash.testing._block_lists import Lists, listed


def choosing(case, size, length=3, heads=None, style="any", wild=False):
    """The case with lists for each key head, or for `heads`."""
    shape = (*case.batch, heads or case.kv_heads, -(-case.queries // size[0]), length)
    lists = Lists(shape, -(-case.keys // size[1]), style, wild=wild)
    mask = partial(listed, keys=case.keys, block_size=size)
    return replace(
        case,
        options={**case.options, "block_mask": mask},
        operands={**case.operands, "block_mask.indices": lists},
    )
