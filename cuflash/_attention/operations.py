"""Attention's two passes and its weights, as operations."""

from cuflash._attention import cpu, cpu_weights
from cuflash._attention.planner import plan_backward, plan_forward, plan_weights
from cuflash._core.operation import Operation

FORWARD = Operation("attention_forward", cpu.forward, plan_forward, cpu.check)
BACKWARD = Operation(
    "attention_backward", cpu.backward, plan_backward, cpu.check, ("dq", "dk", "dv")
)
WEIGHTS = Operation("attention_weights", cpu_weights.weights, plan_weights, cpu.check, ("weights",))
