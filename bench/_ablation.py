"""Attention with one idea removed at a time: its speed, and its HBM traffic by Nsight Compute.

Run as a program, it makes each call once for the profiler, with a `hold` kernel ahead of each.
"""

import csv
import dataclasses
import functools
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import cuflash
from cuflash._attention import operations
from cuflash._attention.cost import count_traffic
from cuflash._attention.problem import Problem, describe
from cuflash._attention.schema import Options
from cuflash._core.arrays import Array, ArraySpec
from cuflash._core.operation import Operation
from cuflash._core.plan import Launch, PlanBuilder
from cuflash._core.view import View
from cuflash._cuda import executor
from cuflash.bench._attention import BACKWARD, FORWARD, Attention, Shape
from cuflash.bench._cases import Case, Run, normal
from cuflash.bench._report import Record, Row, by_label
from cuflash.bench._timing import hold

_SHAPE = Shape(4, 4096, 16, 16, 128, False)
_PROFILER_OPTIONS = (
    *("--csv", "--print-units", "base", "--clock-control", "none", "--profile-from-start", "off"),
    *("--metrics", "dram__bytes_read.sum,dram__bytes_write.sum"),
)

# dscores = weights * (dscores - delta), in bfloat16. A block takes a row, and a thread 8 elements.
_SOFTMAX_GRADIENT = """
struct alignas(16) Eight { unsigned short bits[8]; };

extern "C" __global__ void softmax_gradient(Eight* dscores, const Eight* weights, float* deltas) {
  const long long i = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  const float delta = deltas[blockIdx.x];
  Eight d = dscores[i], p = weights[i];
  for (int j = 0; j < 8; ++j) {
    const float value = __int_as_float(p.bits[j] << 16) * (__int_as_float(d.bits[j] << 16) - delta);
    d.bits[j] = (__float_as_uint(value) + 0x8000) >> 16;
  }
  dscores[i] = d;
}"""


# What gives the results from a dout, and the modelled bytes. A name starts with its pass.
_Variants: TypeAlias = dict[str, tuple[Callable[[Array], Mapping[str, Array]], int]]


def cases(xp: Any) -> Iterator[Case]:
    attention, variants = _variants(xp)
    measured = dict(zip(variants, _profile(), strict=False))

    def run(name: str, attention: Attention, _: str) -> Run:
        call, modelled = variants[name]
        return Run(
            functools.partial(call, attention.arrays["dout"]),
            lambda: {n: x for n, x in call(attention.exact().dout).items() if x is not None},
            {"modelled_bytes": modelled, "measured_bytes": measured.get(name)},
        )

    for direction in (FORWARD, BACKWARD):
        field = {name: functools.partial(run, name) for name in variants if direction in name}
        yield attention.case(direction, field)


def rows(records: Sequence[Record]) -> Iterator[Row]:
    (group,) = by_label(records).values()
    for name in (name for record in records for name in record["results"]):
        traffic = {f"{x} MB": group.of(name, f"{x}_bytes") / 1e6 for x in ("modelled", "measured")}
        yield {"case": name, "ms": group.of(name, "ms"), "TFLOP/s": group.of(name), **traffic}


def _variants(xp: Any) -> tuple[Attention, _Variants]:
    batch, length, heads, dim = size = _SHAPE.batch, _SHAPE.length, _SHAPE.heads, _SHAPE.head_dim
    q = (normal(xp, size, "float32") * dim**-0.5).astype(np.dtype(_SHAPE.dtype))
    attention = Attention(xp, _SHAPE, {"q": q}, scale=1.0)
    _, k, v, _ = attention.arrays.values()
    spec = ArraySpec(q.shape, q.dtype)
    problem = describe(spec, spec, spec, Options(scale=1.0))
    _, backward = cuflash.attention_vjp(q, k, v, scale=1.0)
    kept = _unfused_forward(q, k, v)
    explanation = cuflash.explain(q, k, v, scale=1.0)
    model = {
        each.title: count_traffic(problem, each.operation, each.arrays, each.plan, device)
        for each in explanation._passes
        if each.plan and (device := explanation._device)
    }
    scores = batch * heads * length**2 * q.itemsize

    def forward(operation: Operation) -> Callable[[Array], Mapping[str, Array]]:
        return lambda _: executor.run(operation, problem, {"q": q, "k": k, "v": v}, ("out",))

    # Like `explain`, the unfused models count each array once for each kernel that touches it.
    variants: _Variants = {
        "forward": (forward(operations.FORWARD), model["forward"]),
        "forward, one stage": (
            forward(operations.FORWARD._replace(planner=_plan_one_stage)),
            model["forward"],
        ),
        "forward, no fusion": (
            lambda _: {"out": _unfused_forward(q, k, v)[0]},
            4 * q.nbytes + 4 * scores,
        ),
        "backward": (lambda dout: vars(backward(dout)), model["backward"]),
        "backward, no recomputation": (
            lambda dout: _stored_backward(xp, q, k, v, dout, *kept),
            12 * q.nbytes + 7 * scores,
        ),
    }
    if explanation.backend != "hopper":  # only those kernels have a ring
        del variants["forward, one stage"]
    return attention, variants


def _plan_one_stage(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
    """The forward pass with room for one tile of keys and one of values."""
    operations.FORWARD.planner(builder, problem, views)

    def cut(step: Launch) -> Launch:
        constants = tuple((n, 1 if n == "kKvStages" else x) for n, x in step.kernel.constants)
        return dataclasses.replace(
            step, kernel=dataclasses.replace(step.kernel, constants=constants)
        )

    builder.steps = [cut(step) if isinstance(step, Launch) else step for step in builder.steps]


def _unfused_forward(*inputs: Array) -> tuple[Array, Array]:
    """The output, and the T x S weights."""
    q, k, v = (array.swapaxes(1, 2) for array in inputs)
    weights = cuflash.softmax(cuflash.matmul(q, k.swapaxes(2, 3)))
    return cuflash.matmul(weights, v).swapaxes(1, 2), weights


def _stored_backward(xp: Any, *arrays: Array) -> dict[str, Array]:
    """The three gradients from stored weights: four products in place of five."""
    *rows, weights = arrays
    q, k, v, dout, out = (array.swapaxes(1, 2) for array in rows)
    dv = cuflash.matmul(weights.swapaxes(2, 3), dout)
    dscores = cuflash.matmul(dout, v.swapaxes(2, 3))
    deltas = xp.ascontiguousarray((dout * out).sum(axis=-1, dtype="float32"))
    _softmax_gradient(xp)((deltas.size,), (_SHAPE.length // 8,), (dscores, weights, deltas))
    dk, dq = cuflash.matmul(dscores.swapaxes(2, 3), q), cuflash.matmul(dscores, k)
    return {name: x.swapaxes(1, 2) for name, x in {"dq": dq, "dk": dk, "dv": dv}.items()}


@functools.cache
def _softmax_gradient(xp: Any) -> Any:
    return xp.RawKernel(_SOFTMAX_GRADIENT, "softmax_gradient")


def _profile() -> list[int]:
    """The bytes that each variant moves; none without Nsight Compute, or leave to read counters."""
    if not (profiler := shutil.which("ncu")):
        return []
    command = [profiler, *_PROFILER_OPTIONS, sys.executable, "-m", __name__]
    done = subprocess.run(command, capture_output=True, text=True)
    return [] if done.returncode else read_profile(done.stdout)


def read_profile(output: str) -> list[int]:
    """Sums ncu's CSV over each run of kernels that follows a `hold`."""
    totals: list[int] = []
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        if row["Kernel Name"] != "hold":
            totals[-1] += int(row["Metric Value"].replace(",", ""))
        elif row["Metric Name"] == "dram__bytes_read.sum":
            totals.append(0)
    return totals


if __name__ == "__main__":
    import cupy

    inputs, profiled = _variants(cupy)
    cupy.cuda.profiler.start()
    for call, _ in profiled.values():
        hold(0)
        call(inputs.arrays["dout"])
    cupy.cuda.Device().synchronize()
