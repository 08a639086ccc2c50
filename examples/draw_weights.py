"""Draws where three of GPT-2's heads look: a row for each query, and a column for each key.

The activations are those that `cuflash demo` uses. It runs on CuPy arrays if there is a GPU, else
on NumPy's.
"""

from importlib import resources

import numpy as np

import cuflash

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

with (resources.files("cuflash") / "_cli/data/gpt2.npz").open("rb") as file, np.load(file) as data:
    q, k, v = (xp.asarray(data[name]) for name in "qkv")  # (layer, token, head, channel)

weights = cuflash.attention_weights(q, k, causal=True)[:, 0]  # (layer, query, key)
out = cuflash.attention(q, k, v, causal=True)[:, :, 0]
weights, out, v = (x if xp is np else x.get() for x in (weights, out, v))
assert np.allclose(weights @ v[:, :, 0], out, rtol=0.01, atol=0.01)

tokens, shades = 24, " .:-=+*#%@"
print("".join(f"layer {layer}".ljust(tokens + 3) for layer in (0, 4, 11)))
for query in range(tokens):
    levels = np.rint(np.sqrt(weights[:, query, :tokens]) * (len(shades) - 1)).astype(int)
    print(" | ".join("".join(shades[level] for level in row) for row in levels))
