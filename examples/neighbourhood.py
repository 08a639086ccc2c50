"""Neighbourhood attention on an image: each pixel sees the 7 x 7 pixels nearest to it.

At a border the square slides inwards instead of shrinking. The tokens are the pixels, row by row.
It runs on CuPy arrays if there is a GPU, else on NumPy's.
"""

import numpy as np

import cuflash

try:
    import cupy as xp

    xp.cuda.runtime.getDeviceCount()
except (ImportError, RuntimeError):
    xp = np

height, width, radius = 32, 24, 3
pixels = height * width
inputs = np.random.default_rng(0).standard_normal((3, pixels, 2, 64)).astype(np.float16)
q, k, v = xp.asarray(inputs)


def near(query, key, size):
    return abs(np.clip(query, radius, size - 1 - radius) - key) <= radius


def neighbours(b, h, i, j):
    return near(i // width, j // width, height) & near(i % width, j % width, width)


out = cuflash.attention(q, k, v, mask_mod=neighbours)
print(cuflash.BlockMask.from_mask_mod(neighbours, pixels, pixels))  # the rest are skipped

dense = neighbours(0, 0, *np.ogrid[:pixels, :pixels])
assert (dense.sum(axis=1) == (2 * radius + 1) ** 2).all()
exact = cuflash.reference.attention(*inputs, mask=dense)
error = np.linalg.norm((out if xp is np else out.get()) - exact) / np.linalg.norm(exact)
print(f"{xp.__name__}: neighbourhood attention is within {error:.1e} of float64")
assert error < np.finfo(np.float16).eps
