"""An operation: one computation, with its NumPy path and its planner."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cuflash._core.arrays import Array
from cuflash._core.plan import DEFAULT_POLICY, Device, Plan, PlanBuilder, Policy
from cuflash._core.view import Pointer, View


class Operation(NamedTuple):
    """Its *problem* is hashable, holds no array, and gives each result's `spec(name)`.

    Arrays go by name. The results are among them, already allocated, and are written in place.
    """

    name: str  # exported JAX programs hold it
    on_cpu: Callable[[Any, Mapping[str, Array]], None]
    planner: Callable[[PlanBuilder, Any, Mapping[str, View]], None]
    check_cpu: Callable[[Any], None] = lambda problem: None  # refuses what only a GPU can run
    always_writes: tuple[str, ...] = ("out",)  # JAX leaves out the other results if unused
    # For JAX: the problem, from the operands' specs, the options by name and the mapped axes
    describe: Callable[..., Any] | None = None

    def plan(
        self,
        problem: Any,
        given: Mapping[str, View],
        device: Device,
        wanted: Iterable[str] = (),
        policy: Policy = DEFAULT_POLICY,
    ) -> Plan:
        """`wanted` names the arrays that are yet to be allocated, and so will be contiguous."""
        builder, views = PlanBuilder(device, policy), dict(given)
        for name in wanted:
            shape, dtype = problem.spec(name)
            views[name] = View.contiguous(Pointer(name), shape, dtype.itemsize)
        self.planner(builder, problem, views)
        return builder.finish()
