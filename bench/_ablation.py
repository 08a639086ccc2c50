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
from typing import Any, NamedTuple

import cuflash
from cuflash._arrays import Array
from cuflash._cost import count_flops
from cuflash._cuda import arrays as gpu
from cuflash._cuda.attention import plan_forward
from cuflash._cuda.device import import_cupy
from cuflash._cuda.plan import Device, Launch, Plan, View
from cuflash._explain import modelled_traffic
from cuflash._problem import ArraySpec, Options, Problem, describe
from cuflash.bench._device import Row, hold, normal, race_on_device, relative_error

_SHAPE = _BATCH, _LENGTH, _HEADS, _DIM = 4, 4096, 16, 128
_CHECKED_ROWS = 16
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


class _Variant(NamedTuple):
    direction: str
    call: Callable[[], Array]  # gives the output, or dq
    modelled_bytes: int


def ablation() -> Iterator[Row]:
    problem, (q, k, v, dout), variants = _variants()
    rows, keys = (-1, slice(_CHECKED_ROWS), slice(1)), (-1, slice(None), slice(1))
    out, backward = cuflash.reference.attention_vjp(
        q[rows].get(), k[keys].get(), v[keys].get(), scale=1.0
    )
    exact = {"forward": out, "backward": backward(dout[rows].get()).dq}
    for name, variant in variants.items():
        relative_error(name, variant.call()[rows].get(), exact[variant.direction], epsilons=2)
    seconds = race_on_device({name: variant.call for name, variant in variants.items()})
    measured: Sequence[int | None] = _profile() or [None] * len(variants)
    for (name, variant), traffic in zip(variants.items(), measured, strict=True):
        yield {
            "case": name,
            "ms": 1e3 * seconds[name],
            "TFLOP/s": 1e-12 * count_flops(problem, variant.direction) / seconds[name],
            "modelled MB": variant.modelled_bytes / 1e6,
            "measured MB": traffic and traffic / 1e6,
        }


def _variants() -> tuple[Problem, list[Array], dict[str, _Variant]]:
    q, k, v, dout = inputs = [normal(_SHAPE, "bfloat16", seed) for seed in range(4)]
    q[...] = q.astype("float32") * _DIM**-0.5
    spec = ArraySpec(q.shape, q.dtype)
    problem = describe(spec, spec, spec, Options(scale=1.0))
    _, backward = cuflash.attention_vjp(q, k, v, scale=1.0)
    kept = _unfused_forward(q, k, v)
    explanation = cuflash.explain(q, k, v, scale=1.0)
    model = modelled_traffic(explanation)
    scores = _BATCH * _HEADS * _LENGTH**2 * q.itemsize

    def forward(planner: gpu.Planner) -> Callable[[], Array]:
        return lambda: gpu.run(planner, problem, {"q": q, "k": k, "v": v}, {"out": spec})["out"]

    # Like `explain`, the unfused models count each array once for each kernel that touches it.
    variants = {
        "forward": _Variant("forward", forward(plan_forward), model["forward"]),
        "forward, one stage": _Variant("forward", forward(_plan_one_stage), model["forward"]),
        "forward, no fusion": _Variant(
            "forward", lambda: _unfused_forward(q, k, v)[0], 4 * q.nbytes + 4 * scores
        ),
        "backward": _Variant("backward", lambda: backward(dout).dq, model["backward"]),
        "backward, no recomputation": _Variant(
            "backward", lambda: _stored_backward(q, k, v, dout, *kept), 12 * q.nbytes + 7 * scores
        ),
    }
    if explanation.backend != "hopper":  # only those kernels have a ring
        del variants["forward, one stage"]
    return problem, inputs, variants


def _plan_one_stage(problem: Problem, views: Mapping[str, View], device: Device) -> Plan:
    """The forward pass with room for one tile of keys and one of values."""
    plan = plan_forward(problem, views, device)

    def cut(step: Launch) -> Launch:
        constants = tuple((n, 1 if n == "kKvStages" else x) for n, x in step.kernel.constants)
        return dataclasses.replace(
            step, kernel=dataclasses.replace(step.kernel, constants=constants)
        )

    steps = tuple(cut(step) if isinstance(step, Launch) else step for step in plan.steps)
    return dataclasses.replace(plan, steps=steps)


def _unfused_forward(*inputs: Array) -> tuple[Array, Array]:
    """The output, and the T x S weights."""
    q, k, v = (array.swapaxes(1, 2) for array in inputs)
    weights = cuflash.softmax(cuflash.matmul(q, k.swapaxes(2, 3)))
    return cuflash.matmul(weights, v).swapaxes(1, 2), weights


def _stored_backward(*arrays: Array) -> Array:
    """The three gradients from stored weights: four products in place of five. Returns dq."""
    *rows, weights = arrays
    q, k, v, dout, out = (array.swapaxes(1, 2) for array in rows)
    cuflash.matmul(weights.swapaxes(2, 3), dout)
    dscores = cuflash.matmul(dout, v.swapaxes(2, 3))
    deltas = import_cupy().ascontiguousarray((dout * out).sum(axis=-1, dtype="float32"))
    _softmax_gradient()((deltas.size,), (_LENGTH // 8,), (dscores, weights, deltas))
    cuflash.matmul(dscores.swapaxes(2, 3), q)
    return cuflash.matmul(dscores, k).swapaxes(1, 2)


@functools.cache
def _softmax_gradient() -> Any:
    return import_cupy().RawKernel(_SOFTMAX_GRADIENT, "softmax_gradient")


def _profile() -> list[int] | None:
    """The bytes that each variant moves; None without Nsight Compute, or leave to read counters."""
    if not (profiler := shutil.which("ncu")):
        return None
    command = [profiler, *_PROFILER_OPTIONS, sys.executable, "-m", __name__]
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else read_profile(done.stdout) or None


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
    calls = [variant.call for variant in _variants()[2].values()]
    import_cupy().cuda.profiler.start()
    for call in calls:
        hold(0)
        call()
    import_cupy().cuda.Device().synchronize()
