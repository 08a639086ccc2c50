"""Attention in JAX with every option, on arrays by name."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import cuflash
from cuflash.jax import attention
from cuflash.testing import _mods as mods
from cuflash.testing._calls import DIFFERENTIABLE
from cuflash.testing._cases import arguments
from cuflash.testing._tolerance import Expected, expect

EVERY_OPTION = {
    "window": (20, 9),
    "softcap": 5.0,
    "dropout": 0.25,
    "block_mask": functools.partial(cuflash.BlockMask, block_size=(16, 16)),
    "score_mod": mods.SMOOTH,
    "mask_mod": mods.PREFIX,
}


def every_array(seed, batch=(2,), queries=24, keys=40, heads=4, kv_heads=2):
    """The arrays for `EVERY_OPTION`, many without their leading axes, and the cotangents."""
    random = np.random.default_rng(seed)

    def normal(*shape, dtype=np.float32):
        return random.standard_normal(shape).astype(dtype)

    def integers(low, high, *shape):
        return random.integers(low, high, shape, np.int32)

    return {
        "q": normal(*batch, queries, heads, 32, dtype=jnp.bfloat16),
        "k": normal(*batch, keys, kv_heads, 32, dtype=jnp.bfloat16),
        "v": normal(*batch, keys, kv_heads, 32, dtype=jnp.bfloat16),
        "dout": normal(*batch, queries, heads, 32, dtype=jnp.bfloat16),
        "dlse": normal(*batch, queries, heads),
        "q_offset": integers(0, 16),
        "q_lengths": integers(queries // 2, queries, *batch),
        "kv_lengths": integers(keys // 2, keys, *batch),
        "mask": normal(*batch, 1, queries, keys) > -1,
        "block_mask.blocks": normal(heads, -(-queries // 16), -(-keys // 16)) > -1,
        "bias": normal(queries, keys),
        "alibi_slopes": abs(normal(heads)) / 8,
        "sinks": normal(heads),
        "seed": random.integers(0, 2**32, 2, np.uint32),
        "score_mod.gains": normal(heads),
        "mask_mod.prefix": integers(0, keys, 16),
    }


def both_passes(arrays, options, attend=attention):
    """Every result and gradient by name, from arrays by name."""
    inputs = {name: x for name, x in arrays.items() if name not in ("dout", "dlse")}
    (out, lse), backward = jax.vjp(
        lambda varied: attend(**arguments(inputs | varied, options), return_lse=True),
        {name: inputs[name] for name in DIFFERENTIABLE if name in inputs},
    )
    (gradients,) = backward((arrays["dout"], arrays["dlse"]))
    return {"out": out, "lse": lse} | {f"d{name}": x for name, x in gradients.items()}


def expect_of(arrays, options):
    keywords = arguments(arrays, options)
    if "seed" in arrays:
        keywords["seed"] = int(arrays["seed"][0]) | int(arrays["seed"][1]) << 32
    return expect(**keywords)


def stacked(each):
    return {
        name: Expected(*map(np.stack, zip(*(one[name] for one in each), strict=True)))
        for name in each[0]
    }
