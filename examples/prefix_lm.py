"""Prefix-LM: every token sees the whole prompt, and the rest is causal.

It runs on CuPy arrays if there is a GPU, else on NumPy's.
"""

import numpy as np

import cuflash

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

tokens, prompt_lengths = 384, np.array([40, 200], np.int32)
inputs = np.random.default_rng(0).standard_normal((3, 2, tokens, 4, 64)).astype(np.float16)
q, k, v = xp.asarray(inputs)


def prefix_lm(b, h, i, j, prompt):
    return (j < prompt[b]) | (j <= i)


mod = cuflash.MaskMod(prefix_lm, prompt=xp.asarray(prompt_lengths))
out = cuflash.attention(q, k, v, mask_mod=mod)

# The same mask written out, as (batch, 1, T, S).
in_prompt = np.arange(tokens) < prompt_lengths[:, None, None, None]
exact = cuflash.reference.attention(*inputs, mask=in_prompt | np.tri(tokens, dtype=bool))
error = np.linalg.norm((out if xp is np else out.get()) - exact) / np.linalg.norm(exact)
print(f"{xp.__name__}: prefix-LM is within {error:.1e} of float64 with a dense mask")
assert error < np.finfo(np.float16).eps
