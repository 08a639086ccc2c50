"""cuflash for JAX: the CUDA kernels on GPU devices, and the NumPy algorithm on CPU devices.

Importing this module registers its custom call with XLA, which an exported program needs too. It
also makes `BlockMask` and the mods pytrees.
"""

from cuflash.jax import _pytrees
from cuflash.jax._attention import attention
from cuflash.jax._drop_in import dot_product_attention, flax_attention
from cuflash.jax._matmul import matmul
from cuflash.jax._merge import merge_attention
from cuflash.jax._quantize import quantize
from cuflash.jax._ring import ring_attention
from cuflash.jax._weights import attention_weights

__all__ = [
    "attention",
    "attention_weights",
    "dot_product_attention",
    "flax_attention",
    "matmul",
    "merge_attention",
    "quantize",
    "ring_attention",
]

_pytrees.register()
