"""The suites, by name. A new one is one more entry of SUITES."""

import importlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

import cuflash
from cuflash.bench import (
    _ablation,
    _caches,
    _decoding,
    _eight_bits,
    _fp8_cache,
    _fp8_matmul,
    _latent,
    _matmul,
    _plot,
    _serving,
    _softmax,
    _sparse,
    _variants,
    _weights,
)
from cuflash.bench._attention import BOTH, FORWARD, Attention, Shape, direct
from cuflash.bench._cases import Case, Run
from cuflash.bench._report import Record, Row, by_label, compare

Plots: TypeAlias = Mapping[str, Callable[[Any, Record], None]]  # by what ends the file's name


class Suite(NamedTuple):
    summary: str
    cases: Callable[[Any], Iterable[Case]]  # from CuPy or NumPy
    plots: Plots
    rows: Callable[[Sequence[Record]], Iterable[Row]] = compare
    needs: Literal["gpu", "jax", "jax on a gpu"] = "gpu"
    skip: tuple[str, ...] = ()  # peers


def against_peers(xp: Any, shapes: Iterable[Shape]) -> Iterator[Case]:
    """By the host's clock: everyone under `jax.jit`, and cuflash on the arrays themselves."""
    from cuflash.bench import _jit

    for shape in shapes:
        passes = (FORWARD,) if shape.queries == 1 else (FORWARD, BOTH)
        attention = Attention(xp, shape, gradients=BOTH in passes)
        field = _jit.contenders(attention) | {"cuflash-direct": direct()}
        yield from (attention.case(each, field, "host", epsilons=4) for each in passes)


def _host(xp: Any) -> Iterator[Case]:
    """Calls so small that the host's work is all that shows, and compiling."""
    yield from against_peers(xp, [Shape(1, 128, 4, 4, 64, True)])
    many_tiles = Attention(xp, Shape(1, 128, 256, 256, 64, True), gradients=False)
    yield many_tiles.case(FORWARD, {"cuflash-direct": direct()}, "host")
    yield _matmul.product(xp, 128, 128, 128)._replace(timer="host")

    def compile_afresh() -> str:
        """`explain` compiles a call's kernels side by side, and no cache has seen this mod."""
        q, mod = np.empty((4, 4096, 16, 128), np.float16), f"score * {random.random()}f"
        return repr(cuflash.explain(q, q, q, score_mod=cuflash.ScoreMod(mod), device="H100"))

    field = {"cuflash": lambda: Run(compile_afresh, results=dict)}
    yield Case("compiling a new mod", field, samples=list, limit=0, timer="host", direction=BOTH)


def _ring_rows(records: Sequence[Record]) -> Iterator[Row]:
    for label, group in by_label(records).items():
        names = ("forward step", "backward step", "one device")
        times = {f"{name}, ms": group.of(name, "ms") for name in names}
        yield {"case": label, **times, "difference": group.of("backward step", "error")}


def _with_jax(module: str) -> Callable[[Any], Iterable[Case]]:
    return lambda xp: importlib.import_module(f"cuflash.bench.{module}").cases(xp)


def _bars(unit: str, *keys: str, log: bool = False) -> Plots:
    return {"": partial(_plot.bars, panels={unit: keys}, log=unit * log)}


def _peers(summary: str, shapes: Sequence[Shape], **more: Any) -> Suite:
    plots = {
        "-speed": partial(_plot.by_length, key="tflops", unit="TFLOP/s"),
        "-memory": partial(_plot.by_length, key="peak_bytes", unit="peak MiB", divisor=2**20),
    }
    suite = Suite(f"TFLOP/s of {summary}", partial(against_peers, shapes=shapes), plots)
    return suite._replace(**{"needs": "jax on a gpu", **more})


def _grid(
    head_dims: Sequence[int],
    lengths: Sequence[int] = (1024, 4096, 16384),
    masks: Sequence[bool] = (False, True),
    backend: str = "auto",
) -> list[Shape]:
    """FlashAttention's grid: 16,384 tokens to a batch, and 2,048 channels."""
    return [
        Shape(16384 // length, length, 2048 // dim, 2048 // dim, dim, causal, backend=backend)
        for dim in head_dims
        for causal in masks
        for length in lengths
    ]


_MODELS = (
    Shape(16, 1023, 12, 12, 64, True, "float16", model="GPT-2"),
    Shape(2, 7000, 32, 8, 128, True, model="Llama-3-8B"),
    Shape(1, 15_000, 32, 8, 128, True, model="Mistral-7B", left=4095),
    Shape(4, 3000, 28, 4, 128, True, model="Qwen2-7B"),
    Shape(4, 3500, 32, 32, 96, True, model="Phi-3-mini"),
    Shape(2, 5000, 8, 1, 256, True, model="Gemma-2B"),
    Shape(16, 1500, 20, 20, 64, False, "float16", model="Whisper-large"),
    Shape(32, 729, 16, 16, 72, False, model="SigLIP-400M"),
    Shape(64, 257, 16, 16, 80, False, "float16", model="ViT-H/14"),
    Shape(1, 100_000, 1, 1, 128, True),
)
_STEPS = [
    Shape(batch, length, 32, 8, 128, False, queries=1)
    for batch, length in ((1, 131072), (16, 8192), (128, 2048))
]
_TRAFFIC = {"ms": ["ms"], "HBM traffic, MB": ["modelled MB", "measured MB"]}

README = ("headline", "decode", "sparse")
"""The suites behind the README's figures."""

SUITES = {
    "quick": _peers("head dim 128, causal, 1k to 16k tokens", _grid([128], masks=[True])),
    "core": _peers("head dims 64 and 128, 1k to 16k tokens", _grid([64, 128])),
    "wide": _peers("head dim 256, 1k to 16k tokens", _grid([256])),
    "widest": _peers("head dim 512", [Shape(2, 4096, 8, 8, 512, True)], skip=("cudnn", "fa3")),
    "headline": _peers("core and wide, without XLA", _grid([64, 128, 256]), skip=("xla",)),
    "portable": _peers(
        "the portable kernels", _grid([64, 128], [4096], backend="portable"), skip=("xla", "fa3")
    ),
    "fp32": _peers(
        "float32, where XLA uses TF32",
        [Shape(4, 2048, 16, 16, dim, True, "float32") for dim in (64, 128)],
    ),
    "models": _peers("real models' heads, at lengths off the tile sizes", _MODELS),
    "memory": _peers(
        "one head, 4k to 1M tokens", [Shape(1, 4**n, 1, 1, 128, True) for n in range(6, 11)]
    ),
    "small": _peers(
        "shapes that a CPU runs in seconds",
        [Shape(1, length, 2, 1, 64, True, "float32") for length in (256, 1024)],
        needs="jax",
    ),
    "step": _peers("a decoding step", _STEPS),
    "variants": Suite(
        "useful TFLOP/s, and as a share of causal's",
        _variants.cases,
        _bars("useful TFLOP/s", "forward", "both"),
        _variants.rows,
    ),
    "sparse": Suite(
        "ms with blocks chosen for each query, beside dense", _sparse.cases, {}, _sparse.rows
    ),
    "precision": Suite("TFLOP/s at each precision", _variants.precision, {}),
    "8bit": Suite(
        "TFLOP/s of precision='8bit', rounding included", _eight_bits.cases, {}, _eight_bits.rows
    ),
    "decode": Suite(
        "GB/s of the cache that a decoding step reads",
        _decoding.cases,
        _bars("GB/s", "contiguous", "pages of 16"),
        _decoding.rows,
    ),
    "prefill": Suite("TFLOP/s of one head, with its keys split and not", _decoding.prefill, {}),
    "serving": Suite("TFLOP/s of paged prefill and of mixed steps", _serving.cases, {}),
    "latent": Suite("TFLOP/s and GB/s of latent decoding", _latent.cases, {}, _latent.rows),
    "fp8-cache": Suite(
        "microseconds with an FP8 cache, and with 16 bits", _fp8_cache.cases, {}, _fp8_cache.rows
    ),
    "caches": Suite(
        "GB/s of rope and append_kv, beside a copy",
        _caches.cases,
        _bars("GB/s", "cuflash", "copy"),
        _softmax.rows,
    ),
    "fp8-matmul": Suite(
        "TFLOP/s of matmul on FP8, and on bfloat16", _fp8_matmul.cases, {}, _fp8_matmul.rows
    ),
    "weights": Suite(
        "GB/s of the weights that attention_weights writes, beside a fill",
        _weights.cases,
        _bars("GB/s", "cuflash", "fill"),
        _weights.rows,
    ),
    "train": Suite(
        "ms for the loss and gradients of GPT-2 small",
        _with_jax("_training"),
        {},
        rows=partial(compare, key="ms"),
        needs="jax on a gpu",
    ),
    "busy": Suite(
        "ms for a 12-layer step, alone and beside a busy Python thread",
        _with_jax("_busy"),
        {},
        rows=partial(compare, key="ms"),
        needs="jax on a gpu",
    ),
    "derivatives": Suite(
        "forward mode and a gradient penalty, in TFLOP/s of the forward pass",
        _with_jax("_derivatives"),
        {},
        needs="jax on a gpu",
    ),
    "ring": Suite(
        "the steps of ring attention, all on one GPU",
        _with_jax("_ring"),
        _bars("ms", "forward step, ms", "backward step, ms"),
        _ring_rows,
        needs="jax on a gpu",
    ),
    "host": Suite(
        "microseconds on the host", _host, {}, partial(compare, key="us"), "jax on a gpu"
    ),
    "ablation": Suite(
        "attention with one idea removed at a time",
        _ablation.cases,
        {"": partial(_plot.bars, panels=_TRAFFIC, log="HBM traffic, MB")},
        _ablation.rows,
    ),
    "matmul": Suite(
        "TFLOP/s beside cuBLAS, aligned and not",
        _matmul.shapes,
        _bars("TFLOP/s", "cuflash", "cuBLAS"),
        _matmul.shape_rows,
    ),
    "ladder": Suite(
        "matmul, one idea at a time, at 4096 in bfloat16",
        _matmul.ladder,
        _bars("TFLOP/s", "TFLOP/s", log=True),
        _matmul.ladder_rows,
    ),
    "sweep": Suite(
        "TFLOP/s of square bfloat16 products, by size",
        _matmul.sweep,
        {"": _plot.sweep},
        _matmul.sweep_rows,
    ),
    "roofline": Suite(
        "bfloat16 matmul under the measured ceilings",
        _matmul.roofline,
        {"": _plot.roofline},
        _matmul.roofline_rows,
    ),
    "softmax": Suite(
        "GB/s beside a copy", _softmax.cases, _bars("GB/s", "cuflash", "copy"), _softmax.rows
    ),
}
