"""The values of the structs in sources/page_table.cuh."""

import math

from cuflash._attention.planning.call import Planning
from cuflash._core.plan import Value, ceil_div

_KEY_BITS = 31


def cache(call: Planning, name: str) -> Value:
    page = call.views[name].steps[-2] if call.problem.pool else 0
    return {"rows": call.tensor(name), "page": page}


def page_table(call: Planning) -> Value:
    if call.problem.pool is None:
        return None
    pages, page_size = call.problem.pool
    shift = _KEY_BITS + (page_size - 1).bit_length()
    return {
        "ids": call.features.array("page_table"),
        "page_size": page_size,
        "pool_pages": pages,
        "reciprocal": ceil_div(2**shift, page_size),
        "shift": shift,
    }


def gathers(call: Planning) -> bool:
    """Whether the Hopper kernels take K and V as pools (sources/page_gather.cuh)."""
    return call.problem.pool is not None or call.problem.is_fp8


def can_gather(call: Planning, name: str) -> bool:
    """Whether that source can read it. A pool's axes are (..., page size, Hkv, pool, D)."""
    rows = call.views[name].with_axes([-4, -2] if call.problem.pool else [-3])
    unit = math.gcd(*rows.steps, 2**30)
    return max(map(abs, rows.bounds)) // unit < 2**31
