"""JAX programs as a release of cuflash stored them, and the calls that they were made from.

`python -m tests.support.stored FOLDER` writes them with the cuflash that is imported. A committed
folder stands for what users keep, so never write it again: a new format gets a new folder.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from ml_dtypes import bfloat16

import cuflash
import cuflash.jax


class Program(NamedTuple):
    arrays: dict  # by the names that the custom calls give them
    options: Callable  # from those to the keywords of `attention`
    unmapped: tuple | None = None  # under `vmap` over the first axis: the arrays that lack it

    def alone(self, arrays):
        """Every result and, with a `dout`, every gradient."""

        def attend(varied):
            own = arrays | varied
            return cuflash.jax.attention(
                *(own[name] for name in "qkv"), **self.options(own), return_lse=True
            )

        if "dout" not in arrays:
            return dict(zip(("out", "lse"), attend({}), strict=True))
        varied = {name: arrays[name] for name in ("q", "k", "v", "bias", "sinks") if name in arrays}
        (out, lse), backward = jax.vjp(attend, varied)
        (gradients,) = backward((arrays["dout"], arrays["dlse"]))
        return {"out": out, "lse": lse} | {f"d{name}": x for name, x in gradients.items()}

    def run(self, arrays):
        if self.unmapped is None:
            return self.alone(arrays)
        axes = {name: None if name in self.unmapped else 0 for name in arrays}
        return jax.vmap(self.alone, (axes,))(arrays)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(*values):
    return np.array(values, np.int32)


def dense(dtype, *batch, queries=24, keys=40):
    return {
        "q": normal(0, *batch, queries, 4, 64, dtype=dtype),
        "k": normal(1, *batch, keys, 2, 64, dtype=dtype),
        "v": normal(2, *batch, keys, 2, 64, dtype=dtype),
        "dout": normal(3, *batch, queries, 4, 64, dtype=dtype),
        "dlse": normal(4, *batch, queries, 4),
    }


def pick(arrays, *names):
    return {name: arrays[name] for name in names}


def _variants(arrays):
    scalars = {"scale": 0.2, "window": (20, 9), "softcap": 5.0, "dropout": 0.25}
    return scalars | pick(arrays, *_VARIANTS)


def _packed(arrays):
    return {
        "cu_seqlens": (arrays["q_starts"], arrays["kv_starts"]),
        "segment_ids": (arrays["q_segments"], arrays["kv_segments"]),
        "deterministic": True,
    }


def _mods(arrays):
    return {
        "score_mod": cuflash.ScoreMod(
            "gain * score + table[head][q_pos] * (kv_pos % 3)",
            numpy=lambda score, gain, table, head, q_pos, kv_pos: (
                gain * score + table[head, q_pos] * (kv_pos % 3)
            ),
            table=arrays["score_mod.table"],
            gain=0.5,
        ),
        "mask_mod": cuflash.MaskMod(
            "kv_pos < prefix || kv_pos <= q_pos",
            numpy=lambda q_pos, kv_pos, prefix: (kv_pos < prefix) | (kv_pos <= q_pos),
            prefix=20,
        ),
    }


_VARIANTS = {
    "q_offset": integers(3, 16),
    "q_lengths": integers(24, 17),
    "kv_lengths": integers(29, 40),
    "mask": normal(5, 2, 1, 24, 40) > -1,
    "bias": normal(6, 1, 4, 24, 40),
    "alibi_slopes": abs(normal(7, 4)) / 8,
    "sinks": normal(8, 4),
    "seed": np.array([7, 9], np.uint32),
}
_PACKED = {
    "q_starts": integers(0, 10, 24),
    "kv_starts": integers(0, 25, 40),
    "q_segments": np.arange(24, dtype=np.int32) % 2,
    "kv_segments": np.arange(40, dtype=np.int32) % 2,
}
_PAGES = {
    "q": normal(0, 2, 1, 4, 64, dtype=bfloat16),
    "k": normal(1, 70, 16, 2, 64, dtype=bfloat16),
    "v": normal(2, 70, 16, 2, 64, dtype=bfloat16),
    "page_table": np.random.default_rng(3).integers(0, 70, (2, 64), np.int32),
    "kv_lengths": integers(1000, 9),
}
ATTENTION = {
    "backward": Program(dense(bfloat16, 2, queries=150, keys=200), lambda _: {"causal": True}),
    "variants": Program(dense(np.float16, 2) | _VARIANTS, _variants),
    "packed": Program(dense(bfloat16) | _PACKED, _packed),
    "high": Program(
        dense(np.float32, 2) | {"blocks": normal(5, 4, 2, 3) > -1},
        lambda x: {"precision": "high", "block_mask": cuflash.BlockMask(x["blocks"], (16, 16))},
    ),
    "mods": Program(dense(bfloat16, 2) | {"score_mod.table": normal(5, 4, 40)}, _mods),
    "pages": Program(_PAGES, lambda x: {"causal": True} | pick(x, "page_table", "kv_lengths")),
    "vmap": Program(
        dense(bfloat16, 3, 2) | pick(dense(bfloat16, 2), "k", "v"),
        lambda _: {"causal": True},
        unmapped=("k", "v"),
    ),
}

MATMUL = {
    "a": normal(0, 24, 1024, dtype=np.float16),
    "b": normal(1, 1024, 40, dtype=np.float16),
    "dout": normal(2, 24, 40, dtype=np.float16),
}


def product_and_gradients(arrays):
    out, backward = jax.vjp(cuflash.jax.matmul, arrays["a"], arrays["b"])
    return out, *backward(arrays["dout"])
