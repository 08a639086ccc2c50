"""The planners of attention's main kernels. Each is a module with the functions of `Planner`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from cuflash._attention.pipelines import (
    decode,
    eight_bit_forward,
    gathered_backward,
    gathered_forward,
    hopper,
    hopper_backward,
    hopper_forward,
    hvp,
    jvp,
    portable,
    portable_backward,
    portable_forward,
    weights,
    wide_backward,
    wide_forward,
)
from cuflash._attention.planning.call import Planning
from cuflash._core.plan import Refusal
from cuflash._core.view import View


class Planner(Protocol):
    def configs(self, call: Planning) -> Sequence[Any] | Refusal:
        """The tiles that this call takes, then those that it would take at other lengths."""

    def plan(self, call: Planning, config: Any, /) -> None:
        """Adds the kernel, and the passes around it, to `call.builder`."""


class Pipeline(NamedTuple):
    planner: Planner
    direction: Literal["forward", "backward", "weights", "jvp", "hvp"]
    families: tuple[str, ...]
    can_load: Callable[[View], bool] = lambda view: True  # of views with vector rows
    # Whether it deals with an output that is too wide for one warp. If not, planning/spans.py does.
    takes_wide_rows: Callable[[Planning], bool] = lambda call: False
    eight_bits: bool = False  # whether it takes the calls with precision="8bit", and only those


FAMILIES = {"hopper": hopper.refusal, "portable": portable.refusal}
"""What `backend=` chooses from, fastest first. A family's two passes compute the same scores."""

PIPELINES = (
    Pipeline(eight_bit_forward, "forward", ("hopper",), hopper.can_load, eight_bits=True),
    Pipeline(
        gathered_forward, "forward", ("hopper", "portable"), takes_wide_rows=lambda call: True
    ),
    Pipeline(gathered_backward, "backward", ("hopper", "portable")),
    Pipeline(wide_forward, "forward", ("hopper",), hopper.can_load, lambda call: True),
    Pipeline(wide_backward, "backward", ("hopper",), hopper.can_load),
    Pipeline(decode, "forward", ("hopper", "portable"), takes_wide_rows=decode.shares_rows),
    Pipeline(hopper_forward, "forward", ("hopper",), hopper.can_load),
    Pipeline(hopper_backward, "backward", ("hopper",), hopper.can_load),
    Pipeline(portable_forward, "forward", ("portable",)),
    Pipeline(portable_backward, "backward", ("portable",)),
    Pipeline(weights, "weights", ("hopper", "portable")),
    Pipeline(jvp, "jvp", ("hopper", "portable")),
    Pipeline(hvp, "hvp", ("hopper", "portable")),
)
"""Fastest first. A call takes the first of its family that has a config for it."""
