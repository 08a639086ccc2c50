"""Checks of results that `cuflash.testing` does not make."""

import ml_dtypes
import numpy as np

import cuflash


def assert_product(result, a, b, precision="default"):
    """Each element may be off by its own rounding, and by that of its float32 terms."""
    exact = cuflash.reference.matmul(a, b)
    assert result.shape == exact.shape
    splits = precision == "fast" and a.dtype == "float32"
    summing = 2.0**-15 if splits else 2.0**-24 * (8 + a.shape[-1] ** 0.5)
    info = ml_dtypes.finfo(result.dtype)
    allowed = summing * cuflash.reference.matmul(abs(a), abs(b)) + float(info.smallest_subnormal)
    allowed += float(info.eps) / 2 * (abs(exact) + allowed)
    assert np.all(abs(result.astype(np.float64) - exact) <= allowed)


def assert_softmax(result, x, axis):
    """An element may be off by its own rounding, and by that of its exponent in float32."""
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    exponent = x.astype(np.float64)
    exponent -= exponent.max(axis, keepdims=True, initial=-1e300)
    exact = np.exp(exponent)
    exact /= np.maximum(exact.sum(axis, keepdims=True), 1)
    info = ml_dtypes.finfo(x.dtype)
    relative = float(info.eps) / 2 + 2.0**-22 * (4 + np.minimum(-exponent, 100))
    allowed = relative * exact + max(float(info.smallest_subnormal), 2.0**-126) * (exact > 0)
    assert np.all(abs(result.astype(np.float64) - exact) <= allowed)


def assert_merged(out, lse, outs, lses):
    """One rounding to the dtype, after float32 sums with approximate exponentials."""
    assert (out.dtype, out.shape) == (outs[0].dtype, outs[0].shape)
    assert (lse.dtype, lse.shape) == (np.float32, lses[0].shape)
    logits = np.array(lses, np.float64)
    shifted = logits - logits.max(axis=0)
    total = np.exp(shifted).sum(axis=0)
    terms = (np.exp(shifted) / total)[..., None] * np.array(outs).astype(np.float64)
    exact, working = terms.sum(axis=0), (16 + 4 * len(outs)) * 2.0**-24
    info = ml_dtypes.finfo(out.dtype)
    allowed = float(info.eps) / 2 * (abs(exact) + float(info.tiny)) + working * abs(terms).sum(0)
    assert (abs(out.astype(np.float64) - exact) <= allowed).all()
    exact_lse = logits.max(axis=0) + np.log(total)
    assert (abs(lse - exact_lse) <= working + 2.0**-24 * abs(exact_lse)).all()


def assert_same_bits(results, others):
    for name, result in results.items():
        assert result.tobytes() == others[name].tobytes(), name


def assert_quantized(x8, scale, x, axis=None):
    for found, right in zip((x8, scale), cuflash.reference.quantize(x, axis), strict=True):
        assert (found.shape, found.dtype) == (right.shape, right.dtype)
        np.testing.assert_array_equal(found.astype(np.float32), right.astype(np.float32))
