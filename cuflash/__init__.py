"""Exact FlashAttention in raw CUDA C++, compiled at run time by CuPy.

Importing the package needs neither CuPy nor JAX. The JAX functions are in `cuflash.jax`.
"""

from cuflash import _attention, reference
from cuflash._attention.api import Gradients, attention, attention_vjp, explain
from cuflash._attention.jvp import attention_jvp
from cuflash._attention.merge import merge_attention
from cuflash._attention.weights import attention_weights
from cuflash._block_mask import BlockMask
from cuflash._cache.append import append_kv
from cuflash._cache.rope import rope
from cuflash._matmul.api import matmul
from cuflash._mods import MaskMod, ScoreMod
from cuflash._quantize import quantize
from cuflash._softmax.api import softmax

__version__ = "0.2.0"

vars(_attention)["Gradients"] = Gradients  # where 0.1.0's pickles look for it
Gradients.__module__ = __name__

__all__ = [
    "BlockMask",
    "Gradients",
    "MaskMod",
    "ScoreMod",
    "append_kv",
    "attention",
    "attention_jvp",
    "attention_vjp",
    "attention_weights",
    "explain",
    "matmul",
    "merge_attention",
    "quantize",
    "reference",
    "rope",
    "softmax",
]
