"""Dense float64 NumPy versions of what cuflash computes, sharing no code with the rest of it."""

from cuflash.reference._attention import attention, attention_vjp
from cuflash.reference._cache import append_kv, rope
from cuflash.reference._matmul import matmul
from cuflash.reference._quantize import quantize
from cuflash.reference._tangents import attention_jvp
from cuflash.reference._weights import attention_weights

__all__ = [
    "append_kv",
    "attention",
    "attention_jvp",
    "attention_vjp",
    "attention_weights",
    "matmul",
    "quantize",
    "rope",
]
