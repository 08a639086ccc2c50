"""The values of the structs in sources/page_table.cuh."""

from cuflash._attention.planning.call import Planning
from cuflash._core.plan import Value


def cache(call: Planning, name: str) -> Value:
    page = call.views[name].strides[-2] if call.problem.pool else 0
    return {"rows": call.tensor(name), "page": page}


def page_table(call: Planning) -> Value:
    if call.problem.pool is None:
        return None
    pages, page_size = call.problem.pool
    return {"ids": call.features.array("page_table"), "page_size": page_size, "pool_pages": pages}
