"""Attention's two passes, as operations."""

from cuflash._attention import cpu
from cuflash._attention.planner import plan_backward, plan_forward
from cuflash._core.operation import Operation

FORWARD = Operation("attention_forward", cpu.forward, plan_forward, cpu.check)
BACKWARD = Operation(
    "attention_backward", cpu.backward, plan_backward, cpu.check, ("dq", "dk", "dv")
)
