"""Attention as a user might write it: correct, and with one planted fault of each kind."""

import os
import threading

import numpy as np

import cuflash
from cuflash.testing import Declined

_TILE = 64


def _tiled(q, k, v, scale, causal, kv_lengths, fault=None):
    dtype, (queries, heads), (keys, kv_heads) = q.dtype, q.shape[1:3], k.shape[1:3]
    lengths = np.reshape(keys if kv_lengths is None else kv_lengths, (-1, 1, 1, 1))
    head = np.arange(heads) % kv_heads if fault == "heads" else np.arange(heads) * kv_heads // heads
    q, k, v = (x.astype(np.float32).swapaxes(1, 2) for x in (q, k[:, :, head], v[:, :, head]))
    i, j = np.arange(queries)[:, None], np.arange(keys)
    if fault != "padding":
        v = np.where(j[:, None] < lengths, v, 0)
    if fault == "subnormals":
        v = np.where(abs(v) < np.finfo(np.float16).tiny, 0, v)
    position = i + (0 if queries == keys or fault == "alignment" else lengths - queries)
    visible = (j < lengths) & ((j <= position + (fault == "off_by_one")) | (not causal))
    logits = (abs(scale) if fault == "scale" else scale) * (q @ k.mT)
    if fault == "rounded_logits":
        logits = logits.astype(dtype).astype(np.float32)
    masked = np.where(visible.any(-1, keepdims=True), -1e4, -np.inf)
    logits = np.where(visible, logits, masked if fault == "finite_mask" else -np.inf)

    peak, total = np.full_like(q[..., :1], -1e38), np.zeros_like(q[..., :1])
    out = np.zeros((*q.shape[:-1], v.shape[-1]), np.float32)
    for first in range(0, keys - (fault == "tile_edge" and keys > _TILE), _TILE):
        tile = logits[..., first : first + _TILE]
        previous, peak = peak, np.maximum(peak, tile.max(-1, keepdims=True))
        if fault == "overflow":
            previous = peak = np.minimum(peak, 50)
        shrink, weights = np.exp(previous - peak), np.exp(tile - peak)
        total = shrink * total + weights.sum(-1, keepdims=True)
        out = (1 if fault == "rescale" else shrink) * out + weights @ v[:, :, first : first + _TILE]
    out /= total if fault == "empty_rows" else np.maximum(total, 1)
    return out.swapaxes(1, 2).astype(dtype)


def _planted(fault):
    def attention(q, k, v, scale, causal=True, kv_lengths=None):
        return _tiled(q, k, v, scale, causal, kv_lengths, fault)

    return attention


correct = _planted(None)
FAULTS = (
    "off_by_one",
    "alignment",
    "heads",
    "scale",
    "rescale",
    "tile_edge",
    "overflow",
    "finite_mask",
    "empty_rows",
    "padding",
    "rounded_logits",
    "subnormals",
)
globals().update({fault: _planted(fault) for fault in FAULTS})


def research(q, k, v):
    """Causal self-attention on whole tiles."""
    assert q.shape == k.shape == v.shape
    assert q.shape[1] % 32 == 0
    return correct(q, k, v, q.shape[-1] ** -0.5)


def declines_few(q, k, v):
    if k.shape[1] % 5 == 0:
        raise Declined("not for five keys")
    return cuflash.attention(q, k, v)


def declines_most(q, k, v):
    if q.shape != k.shape:
        raise Declined
    return cuflash.attention(q, k, v)


def wrong_beyond_what_it_declines(q, k, v):
    if k.shape[1] < 5:
        raise Declined
    return cuflash.attention(q, k, v) + 1


def overwrites_its_inputs(q, k, v):
    out = cuflash.attention(q, k, v)
    q[...] = k[...] = v[...] = 0
    return out


def raises(q, k, v):
    if k.shape[1] > 40:
        raise IndexError("too many keys")
    return cuflash.attention(q, k, v)


def exits(q, k, v):
    raise SystemExit(0)


def dies(q, k, v):
    os._exit(7)


def hangs(q, k, v):
    threading.Event().wait()


def wrong_shape(q, k, v):
    print("what a target prints stays out of the report")
    return cuflash.attention(q, k, v)[0]


def returns_nothing(q, k, v):
    pass


def breaks_for_good(q, k, v):
    """As after a CUDA fault, every later call fails too."""
    if k.shape[1] > 40 or "BROKEN" in os.environ:
        os.environ["BROKEN"] = "1"
        raise RuntimeError("illegal address")
    return cuflash.attention(q, k, v)


def names_nothing(q, k, v, block=64, **options):
    assert (block, options) == (64, {})
    return cuflash.attention(q, k, v)


def needs_more(q, k, v, block):
    pass


def needs_less(q, k):
    pass


def jax_correct(q, k, v, scale, wrong_gradient=False):
    import jax

    dtype, group = q.dtype, q.shape[2] // k.shape[2]
    q, k, v = (x.astype("float32") for x in (q, k.repeat(group, 2), v.repeat(group, 2)))
    k = jax.lax.stop_gradient(k) if wrong_gradient else k
    weights = jax.nn.softmax(scale * jax.numpy.einsum("bthd,bshd->bhts", q, k, precision="highest"))
    return jax.numpy.einsum("bhts,bshd->bthd", weights, v, precision="highest").astype(dtype)


def jax_wrong_gradient(q, k, v, scale):
    return jax_correct(q, k, v, scale, wrong_gradient=True)
