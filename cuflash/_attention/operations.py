"""Attention's two passes, its weights and its other derivatives, as operations."""

from cuflash._attention import cpu, cpu_tangents, cpu_weights
from cuflash._attention.planner import plan_backward, plan_forward, plan_hvp, plan_jvp, plan_weights
from cuflash._core.operation import Operation

FORWARD = Operation("attention_forward", cpu.forward, plan_forward, cpu.check)
BACKWARD = Operation(
    "attention_backward", cpu.backward, plan_backward, cpu.check, ("dq", "dk", "dv")
)
WEIGHTS = Operation("attention_weights", cpu_weights.weights, plan_weights, cpu.check, ("weights",))
JVP = Operation("attention_jvp", cpu_tangents.jvp, plan_jvp, cpu.check, ("tout",))
HVP = Operation("attention_hvp", cpu_tangents.hvp, plan_hvp, cpu.check, BACKWARD.always_writes)
