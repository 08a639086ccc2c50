"""The accuracy report: each contender's error over the rounding floor, through JAX."""

import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from cuflash._core.arrays import Array
from cuflash.bench._attention import Shape
from cuflash.bench._cases import NotRunError
from cuflash.bench._check import RESULTS, Exact
from cuflash.bench._jit import FUNCTIONS, both_passes, on_gpu
from cuflash.bench._report import Record

# The contender and its options, by the name in the report.
_FIELD: dict[str, tuple[str, dict[str, str]]] = {
    "cuflash": ("cuflash", {}),
    "cuflash fast": ("cuflash", {"precision": "fast"}),
    "cuflash high": ("cuflash", {"precision": "high"}),
    "cudnn": ("cudnn", {}),
    "xla": ("xla", {}),
}
_GPU_LENGTHS = (256, 1024, 4096)
_CPU_LENGTHS = (64, 256)
_LOGIT_SCALES = (0.25, 4, 16)  # at the second length; powers of two, so that q keeps its digits
_HEADS, _HEAD_DIM = 2, 64
_INPUTS = ("q", "k", "v", "dout")


class Sample(NamedTuple):
    """Causal self-attention. For normal data, `logit_scale` is the logits' standard deviation."""

    data: str
    logit_scale: float
    inputs: Mapping[str, Array]

    @property
    def shape(self) -> Shape:
        q = self.inputs["q"]
        batch, length, heads, head_dim = q.shape
        return Shape(batch, length, heads, heads, head_dim, True, q.dtype.name)


def samples(dtypes: Sequence[str], gpt2: Mapping[str, Array]) -> list[Sample]:
    lengths = _GPU_LENGTHS if on_gpu() else _CPU_LENGTHS
    points = [(length, 1.0) for length in lengths] + [(lengths[1], x) for x in _LOGIT_SCALES]
    found = [Sample("GPT-2", 1, gpt2)]
    for length, scale in points:
        noise = np.random.default_rng(0).standard_normal((4, 1, length, _HEADS, _HEAD_DIM))
        noise[0] *= scale
        found.append(Sample("normal", scale, dict(zip(_INPUTS, noise, strict=True))))
    return [
        sample._replace(inputs={name: x.astype(dtype) for name, x in sample.inputs.items()})
        for dtype in dict.fromkeys(dtypes)
        for sample in found
    ]


def measure(samples: Sequence[Sample]) -> Iterator[Record]:
    """A row for each sample. cuflash's compiling and float64 take the time, so they run side by
    side. The peers compile alone: cuDNN captures a stream, which other threads' calls can spoil."""
    compiled, shapes = functools.cache(_compile), {sample.shape for sample in samples}
    ours = [name for name, (contender, _) in _FIELD.items() if contender == "cuflash"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        early = [pool.submit(compiled, name, shape) for name in ours for shape in shapes]
        exacts = pool.map(lambda x: Exact(x.inputs, budget=2**40, causal=True), samples)
        wait(early)  # one that failed fails again below, and is reported
        for sample, exact in zip(samples, exacts, strict=True):
            errors, missing = dict.fromkeys(_FIELD), {}
            for name in _FIELD:
                try:
                    errors[name] = _errors(compiled(name, sample.shape), sample, exact)
                except (NotRunError, RuntimeError, ValueError) as error:
                    missing[name] = str(error).partition("\n")[0]
            yield {
                "dtype": sample.shape.dtype,
                "data": sample.data,
                "length": sample.shape.length,
                "logit_scale": float(sample.logit_scale),
                "errors": errors,
                "missing": missing,
            }


def _compile(name: str, shape: Shape) -> Any:
    contender, options = _FIELD[name]
    attention = functools.partial(FUNCTIONS[contender](shape), **options)
    array = np.empty((shape.batch, shape.length, shape.heads, shape.head_dim), shape.dtype)
    return jax.jit(functools.partial(both_passes, attention)).lower(*[array] * 4).compile()


def _errors(program: Any, sample: Sample, exact: Exact) -> Record:
    results = program(*(sample.inputs[name] for name in _INPUTS))
    errors = {
        name: exact.error(name, np.asarray(result)).over_floor
        for name, result in zip(RESULTS, results, strict=True)
    }
    if not all(error is not None and math.isfinite(error) for error in errors.values()):
        raise ValueError("a result is not finite")
    return errors


def plot(device: str, rows: Sequence[Record], folder: Path) -> list[Path]:
    """Writes a PNG against length and one against logit scale, each by dtype and result."""
    from matplotlib.figure import Figure

    normal = [row for row in rows if row["data"] == "normal"]
    dtypes = list(dict.fromkeys(row["dtype"] for row in normal))
    curves = {
        "length": [row for row in normal if row["logit_scale"] == 1],
        "logit_scale": [row for row in normal if row["length"] == normal[-1]["length"]],
    }
    paths = []
    for key, curve in curves.items():
        figure = Figure(figsize=(12, 2.5 * len(dtypes) + 0.8), layout="constrained")
        figure.suptitle(f"Error over the rounding floor on {device}")
        grid = figure.subplots(len(dtypes), len(RESULTS), sharey="row", squeeze=False)
        for dtype, panels in zip(dtypes, grid, strict=True):
            own = sorted((row for row in curve if row["dtype"] == dtype), key=lambda row: row[key])
            for result, axes in zip(RESULTS, panels, strict=True):
                axes.set(title=f"{result}, {dtype}", xlabel=key.replace("_", " "))
                _draw(axes, own, key, result)
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        paths.append(folder / f"accuracy-{key.replace('_', '-')}.png")
        figure.savefig(paths[-1], dpi=80)
    return paths


def _draw(axes: Any, rows: Sequence[Record], key: str, result: str) -> None:
    places = [row[key] for row in rows]
    for name, marker in zip(_FIELD, "osD^v", strict=True):
        errors = [(row["errors"][name] or {}).get(result, np.nan) for row in rows]
        axes.plot(places, errors, marker=marker, fillstyle="none", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(places, [f"{place:g}" for place in places])
    if rows[0]["dtype"] == "float32":  # TF32 is a thousand times coarser than the rest
        axes.set_yscale("log")
    axes.grid(alpha=0.3)
