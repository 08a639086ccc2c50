"""Which views the kernels read in place. Plans are plain data, so this needs no GPU."""

import pytest

from cuflash._attention.api import check_arguments
from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.schema import Options
from cuflash.testing._cases import Case, Layout
from tests.support import emulator

IN_PLACE = {
    "heads_first": Layout(swap=(-3, -2)),
    "sequence_first": Layout(swap=(-4, -3)),
    "fused_projection": Layout(padding=((-2, 4),), offset=128),
    "prefix_of_a_cache": Layout(padding=((-3, 100),)),
    "part_of_each_head": Layout(padding=((-1, 8),), offset=8),
    "every_other_token": Layout(steps=((-3, 2),)),
    "shared_by_the_batch": Layout(steps=((-4, 0),)),
}

pytestmark = [
    pytest.mark.parametrize("family", ["hopper", "portable"]),
    pytest.mark.parametrize("operation", [FORWARD, BACKWARD], ids=lambda each: each.name),
]


def cost(operation, family, layout):
    """The scratch bytes and steps of a plan whose q, k, v and dout have this layout."""
    layouts = dict.fromkeys(("q", "k", "v", "dout"), layout)
    given = ("dout",) if operation is BACKWARD else ()
    case = Case(batch=(2,), queries=70, keys=90, kv_heads=2, given=given, layouts=layouts)
    arrays = case.arrays()
    problem = check_arguments(arrays).problem
    for name in ("out", *problem.saved, *(("dq", "dk", "dv") if given else ())):
        arrays[name] = Layout().empty(*problem.spec(name))
    problem = problem._replace(options=Options(backend=family))
    plan = operation.plan(problem, emulator.views(arrays), emulator.HOPPER)
    return plan.scratch_bytes, len(plan.steps)


@pytest.mark.parametrize("view", IN_PLACE)
def test_aligned_rows_are_not_copied(operation, family, view):
    assert cost(operation, family, IN_PLACE[view]) == cost(operation, family, Layout())


def test_a_copy_would_show(operation, family):
    assert cost(operation, family, Layout(offset=1)) > cost(operation, family, Layout())
