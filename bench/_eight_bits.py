"""precision="8bit" beside the default: its speed, rounding included, and its error."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._core.arrays import Array
from cuflash._core.formats import AttentionPrecision
from cuflash._cuda.arrays import to_host
from cuflash._cuda.device import UnavailableError, find_device, import_cupy
from cuflash.bench._attention import FORWARD, Attention, Shape, direct
from cuflash.bench._cases import Case
from cuflash.bench._measure import measure
from cuflash.bench._report import Record, Row, figure

_PRECISIONS: tuple[AttentionPrecision, ...] = ("default", "8bit")
_EPSILONS = 7  # of bfloat16, or 5.5%: on noise, FP8 values and weights take 4%
_LONG = Shape(1, 16384, 16, 16, 128, True)
_SHAPES = (
    Shape(16, 1024, 16, 16, 128, True),
    Shape(4, 4096, 16, 16, 128, True),
    Shape(4, 4096, 32, 8, 128, True),
    _LONG,
    *(Shape(1, 16384, 2048 // dim, 2048 // dim, dim, False) for dim in (64, 128, 256)),
)


def cases(xp: Any, shapes: Sequence[Shape] = _SHAPES) -> Iterator[Case]:
    field = {str(name): direct(precision=name) for name in _PRECISIONS}
    for shape in shapes:
        yield Attention(xp, shape, gradients=False).case(FORWARD, field, epsilons=_EPSILONS)


def rows(records: Sequence[Record]) -> Iterator[Row]:
    for record in records:
        rates = {str(name): figure(record, name, "tflops") for name in _PRECISIONS}
        more = {"ratio": rates["8bit"] / rates["default"], "error": figure(record, "8bit", "error")}
        yield {"case": record["label"], **rates, **more}


def trade(layers: Mapping[str, Array]) -> Record:
    """Each precision's relative error in each layer of causal attention, and its TFLOP/s.

    Without a GPU that has 8 bits, the errors are the NumPy path's and there is no speed.
    """
    try:
        xp = np if find_device().hopper_refusal else import_cupy()
    except UnavailableError:
        xp = np
    inputs = [layers[name].astype("bfloat16") for name in "qkv"]
    exact = cuflash.reference.attention(*inputs, causal=True)
    timed = {} if xp is np else next(measure(xp, list(cases(xp, [_LONG]))))["results"]
    found = {}
    for name in _PRECISIONS:
        out = cuflash.attention(*map(xp.asarray, inputs), causal=True, precision=name)
        layers_found = zip(to_host(out).astype(np.float64), exact, strict=True)
        errors = [float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in layers_found]
        found[name] = {"errors": errors, "tflops": timed.get(name, {}).get("tflops")}
    return {"timed": _LONG.label, "precisions": found}
