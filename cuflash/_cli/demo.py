"""`cuflash demo`."""

import argparse
import functools
import math
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import cuflash
from cuflash._attention.schema import Backend
from cuflash._cli import npz
from cuflash._cli.terminal import UsageError, facts, progress_bar
from cuflash._core.arrays import Array
from cuflash._core.formats import Precision
from cuflash._core.units import format_bytes, format_seconds
from cuflash._cuda.device import UnavailableError, find_device, import_cupy
from cuflash.bench._check import RESULTS, Exact
from cuflash.bench._timing import race

SUMMARY = "Run attention forward and backward on real activations, and check it against float64."

_SHIPPED = "activations of OpenAI's GPT-2 (MIT licence), one head from each of three layers"
_CHECKED_SCORES = 1 << 26  # a few seconds of float64
# Far beyond any rounding. Gradients get no such limit: they can cancel to nothing.
_WRONG_OUTPUT = 0.05


class _Cpu:
    name = "CPU"
    put = get = staticmethod(np.asarray)

    def wait(self, result: object) -> None:
        """NumPy has finished by the time it returns."""

    def peak_bytes(self, call: Callable[[], object]) -> int:
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


class _Gpu:
    def __init__(self) -> None:
        self.name = find_device().name
        self._cupy = import_cupy()
        self.put, self.get = self._cupy.asarray, self._cupy.asnumpy

    def wait(self, result: object) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def peak_bytes(self, call: Callable[[], object]) -> int:
        pool = self._cupy.cuda.MemoryPool()  # a pool never shrinks, so its size is the peak
        with self._cupy.cuda.using_allocator(pool.malloc):
            self.wait(call())
        return int(pool.total_bytes())


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE.npz",
        help="q, k, v and optionally dout; default: a slice of GPT-2",
    )
    add("--causal", action=argparse.BooleanOptionalAction, default=True, help="default: causal")
    add("--scale", type=float, help="default: 1 / sqrt(D)")
    add("--dtype", choices=npz.DTYPES, help="default: the file's")
    add(
        "--layout",
        choices=npz.LAYOUTS,
        help="the order of the axes; default: found from the shapes",
    )
    add("--precision", choices=get_args(Precision), default="default")
    add(
        "--backend",
        choices=(*get_args(Backend), "numpy"),
        default="auto",
        help="default: a GPU if there is one",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    with npz.shipped() as shipped:
        inputs, notes = npz.read(arguments.file or shipped, arguments.layout, arguments.dtype)
    machine = _choose_machine(arguments.backend, notes)
    options = {name: getattr(arguments, name) for name in ("causal", "scale", "precision")}
    options["backend"] = "auto" if arguments.backend == "numpy" else arguments.backend
    q, k, v, dout = (machine.put(inputs[name]) for name in ("q", "k", "v", "dout"))
    try:
        backend = cuflash.explain(q, k, v, **options).backend
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from error

    def forward() -> Array:
        return cuflash.attention(q, k, v, **options)

    def both(dout: Array = dout) -> tuple[Array, ...]:
        out, backward = cuflash.attention_vjp(q, k, v, **options)
        grads = backward(dout)
        return out, grads.dq, grads.dk, grads.dv

    with progress_bar() as progress:
        track = functools.partial(progress.track, description="computing in float64")
        exact = Exact(
            inputs, _CHECKED_SCORES, causal=arguments.causal, scale=arguments.scale, track=track
        )
        task = progress.add_task("compiling and running", total=3)
        errors, failures = _judge(exact, [machine.get(x) for x in both(machine.put(exact.dout))])
        machine.wait(forward())
        progress.update(task, advance=1, description="measuring memory")
        peak = machine.peak_bytes(both)
        progress.update(task, advance=1, description="timing")
        seconds = race({"forward": forward, "forward+backward": both}, machine.wait)
    return {
        "data": str(arguments.file or _SHIPPED),
        "shapes": {name: inputs[name].shape for name in "qkv"},
        "dtype": q.dtype.name,
        "causal": arguments.causal,
        "backend": backend,
        "device": machine.name,
        "seconds": seconds,
        "peak_bytes": peak,
        "score_matrix_bytes": math.prod(q.shape[:3]) * k.shape[1] * q.itemsize,
        "checked": exact.coverage,
        "errors": errors,
        "notes": notes,
        "failures": failures,
    }


def show(report: dict[str, Any], console: Console) -> None:
    batch, queries, heads, head_dim = report["shapes"]["q"]
    _, keys, kv_heads, value_dim = report["shapes"]["v"]
    rows = {
        "data": report["data"],
        "problem": f"B={batch} T={queries} S={keys} H={heads} Hkv={kv_heads} D={head_dim} "
        f"Dv={value_dim}, {report['dtype']}, {'causal' if report['causal'] else 'no mask'}",
        "backend": f"{report['backend']}, on the {report['device']}",
        "time": ", ".join(f"{name} {format_seconds(s)}" for name, s in report["seconds"].items()),
        "memory": f"{format_bytes(report['peak_bytes'])} at the peak, results included; "
        f"storing the T x S scores would add {format_bytes(report['score_matrix_bytes'])}",
        "checked": f"{report['checked']}, against float64",
    }
    if report["notes"]:
        rows["notes"] = "\n".join(report["notes"])
    table = Table("error", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in report["errors"]:
        table.add_column(name, justify="right")
    for label, key, form in (
        ("relative", "relative", ".1e"),
        ("over the rounding floor (1 is the best)", "over_floor", ".2f"),
    ):
        values = (error[key] for error in report["errors"].values())
        table.add_row(label, *("-" if value is None else format(value, form) for value in values))
    console.print(facts(rows), "", table)


def _choose_machine(backend: str, notes: list[str]) -> _Cpu | _Gpu:
    if backend == "numpy":
        return _Cpu()
    try:
        return _Gpu()
    except UnavailableError as error:
        if backend != "auto":
            raise
        notes.append(f"not on a GPU, because {error}")
        return _Cpu()


def _judge(exact: Exact, results: list[Array]) -> tuple[dict[str, Any], list[str]]:
    """Each result's error, with None for what is not finite, and whatever is plainly wrong."""
    errors, failures = {}, []
    for name, result in zip(RESULTS, results, strict=True):
        if not np.isfinite(result).all():
            failures.append(f"{name} is not finite in {result.dtype}")
        with np.errstate(invalid="ignore"):
            figures = exact.error(name, result)._asdict().items()
        errors[name] = {
            key: x if x is not None and math.isfinite(x) else None for key, x in figures
        }
    if (relative := errors["out"]["relative"] or 0) > _WRONG_OUTPUT:
        failures.append(f"out differs from float64 by {relative:.0%}")
    return errors, failures
