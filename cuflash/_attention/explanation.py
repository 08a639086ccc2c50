"""`explain`: what a call would run and why, with its modelled work and traffic."""

import functools
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cuflash._attention import cpu, cpu_tangents, cpu_variants, cpu_weights
from cuflash._attention.cost import bytes_of, count_flops, count_traffic
from cuflash._attention.operations import BACKWARD, FORWARD, HVP, JVP, WEIGHTS
from cuflash._attention.problem import Problem, why_forward_only
from cuflash._attention.schema import DEFAULTS, MOVING, ROWS, tangent
from cuflash._core.arrays import Arrays
from cuflash._core.checks import check_automatic
from cuflash._core.datasheets import datasheet_of, named_device
from cuflash._core.operation import Operation
from cuflash._core.plan import Device, Kernel, Launch, Plan
from cuflash._core.units import format_bytes, format_flops, format_seconds
from cuflash._core.view import View
from cuflash._cuda import compile as compiler
from cuflash._cuda.arrays import gpu_of
from cuflash._cuda.device import UnavailableError, find_device, nvrtc_version
from cuflash._cuda.source import assemble
from cuflash._mods import MODS

_WIDTH = 100
_LABEL_WIDTH = 12


class _Pass(NamedTuple):
    title: str
    operation: Operation
    arrays: tuple[str, ...]  # those it reads or writes
    plan: Plan | None = None  # None on the CPU


class Explanation:
    """What `explain` returns. Print it; that compiles the kernels, to count their registers."""

    def __init__(self, problem: Problem, device: Device | None, passes: Sequence[_Pass]) -> None:
        self._problem, self._device, self._passes = problem, device, passes
        plans = [each.plan for each in passes if each.plan]
        self._kernels = list(dict.fromkeys(kernel for plan in plans for kernel in plan.kernels))

    @property
    def backend(self) -> str:
        """What runs the forward pass: "hopper", "portable" or "numpy"."""
        plan = self._passes[0].plan
        return plan.family if plan else "numpy"

    @property
    def source(self) -> str:
        """Each kernel's whole CUDA C++ as the compiler gets it, in turn; or the NumPy path's."""
        if self._device is None:
            own = cpu_weights if self._passes[0].operation is WEIGHTS else cpu
            more = [cpu_tangents] if self._passes[-1].operation is HVP else []
            return "\n".join(map(inspect.getsource, (own, cpu_variants, *more)))
        return "\n".join(
            f"// ==== {k.file} for {k.arch} ====\n{assemble(k)}" for k in self._kernels
        )

    def __repr__(self) -> str:
        lines = [_describe_problem(self._problem), _describe_device(self._device)]
        for each in self._passes:
            lines += ["", f"{each.title}: {each.plan.family if each.plan else 'numpy'}"]
            for label, text in self._rows(each):
                indent = f"  {label}".ljust(_LABEL_WIDTH)
                lines += textwrap.wrap(
                    text, _WIDTH, initial_indent=indent, subsequent_indent=" " * _LABEL_WIDTH
                )
        return "\n".join(lines)

    def _rows(self, each: _Pass) -> Iterator[tuple[str, str]]:
        problem, device, plan = self._problem, self._device, each.plan
        flops = count_flops(problem, each.operation)
        may_hide = any(row.kind in ("band", "rule") for row in problem.in_use)
        full = "every list of blocks were full, and other " * problem.has("choices")
        caveat = f"If {full}masks, lengths and offsets hid nothing (they are not read): " * may_hide
        if plan is None or device is None:
            yield "why", "The arrays are NumPy's. Add device='H100' to see the plan for a GPU."
            tile = cpu_variants.TILE
            yield "tiles", f"{tile} queries by {tile} keys, for all heads at once"
            size = format_bytes(bytes_of(problem, each.arrays))
            yield "work", f"{caveat}{format_flops(flops)} on {size} of arrays"
            return
        for index, reason in enumerate(plan.reasons):
            yield "" if index else "why", reason
        for step in plan.steps:
            if isinstance(step, Launch):
                yield from self._kernel_rows(step)
            else:
                yield "clear", f"{format_bytes(4 * step.words)} of {step.start.buffer}"
        traffic = count_traffic(problem, each.operation, each.arrays, plan, device)
        work = f"{format_flops(flops)}, {format_bytes(traffic)} of HBM traffic (modelled)"
        yield "work", f"{caveat}{work}, {format_bytes(plan.scratch_bytes)} of scratch"
        if flops:
            roofline = _describe_roofline(flops, traffic, device)
            yield "roofline", f"For that much work, {roofline}" if may_hide else roofline

    def _kernel_rows(self, launch: Launch) -> Iterator[tuple[str, str]]:
        kernel = launch.kernel
        yield "kernel", f"{kernel.file}: {launch.blocks:,} blocks of {kernel.threads} threads"
        yield (
            "",
            " ".join(name if x is True else f"{name}={x}" for name, x in kernel.constants if x),
        )
        yield "", f"{format_bytes(kernel.shared_bytes)} of shared memory, {self._registers[kernel]}"

    @functools.cached_property
    def _registers(self) -> dict[Kernel, str]:
        try:
            nvrtc_version()
        except UnavailableError as error:
            return dict.fromkeys(self._kernels, f"registers not counted ({error})")
        with ThreadPoolExecutor() as pool:  # NVRTC releases the GIL
            return dict(zip(self._kernels, pool.map(_count_registers, self._kernels), strict=True))


def explanation_of(
    problem: Problem,
    inputs: Arrays,
    results: tuple[str, ...],
    gradients: tuple[str, ...],
    device: str | None,
    weights: bool,
    derivatives: bool,
) -> Explanation:
    gradients += tuple(filter(None, (ROWS[name].gradient for name in results)))
    forward = (*(x for x in inputs if x != "v" or not problem.options.value_dim), *results)
    passes = [
        _Pass("forward", FORWARD, forward),
        _Pass("forward, saving for backward", FORWARD, (*forward, *problem.saved)),
        _Pass("backward", BACKWARD, (*inputs, "out", *problem.saved, *gradients)),
    ][: 1 if why_forward_only(problem) else None]
    if derivatives:
        if weights:
            raise ValueError("derivatives is True and v is None; the weights come alone")
        read = (*inputs, *(tangent(name) for name in MOVING if name in inputs))
        passes += [
            _Pass("forward mode", JVP, (*read, "out", "tout")),
            _Pass(
                "second derivatives",
                HVP,
                (*read, "dout", *dict.fromkeys(("dv", *problem.gradients))),
            ),
        ]
    if weights:
        if results[1:]:
            raise ValueError(f"return_{results[1]} is True and v is None; the weights come alone")
        passes = [_Pass("weights", WEIGHTS, (*(x for x in inputs if x != "v"), "weights"))]
    if device is not None:
        gpu = named_device(device)
    elif (ordinal := gpu_of(inputs["q"])) is not None:
        gpu = find_device(ordinal)
    else:
        check_automatic("backend", problem.options.backend)
        return Explanation(problem, None, passes[:1] + passes[2:])
    views = {name: View.of(name, array) for name, array in inputs.items()}
    passes = [
        x._replace(
            plan=x.operation.plan(problem, views, gpu, [n for n in x.arrays if n not in views])
        )
        for x in passes
    ]
    return Explanation(problem, gpu, passes)


def _count_registers(kernel: Kernel) -> str:
    try:
        report = compiler.inspect(kernel)
    except RuntimeError:  # an NVRTC older than the GPU that was named
        return f"registers not counted (this NVRTC does not compile it for {kernel.arch})"
    return "; ".join([f"{report.registers} registers a thread at launch", *report.problems])


def _describe_problem(problem: Problem) -> str:
    return (
        f"attention: batch={problem.batch_shape} T={problem.queries} S={problem.keys} "
        f"H={problem.heads} Hkv={problem.kv_heads} D={problem.head_dim} Dv={problem.value_dim}, "
        f"{problem.dtype}{' on FP8 keys and values' * problem.is_fp8}, "
        f"{', '.join(_options_in_use(problem)) or 'no mask'}"
    )


def _options_in_use(problem: Problem) -> Iterator[str]:
    for name, value in problem.options._asdict().items():
        if value != DEFAULTS[name]:
            yield name if value is True or name in MODS else f"{name}={value}"
    yield from (f"{name}{list(spec.shape)}" for name, spec in problem.operands)


def _describe_device(device: Device | None) -> str:
    if device is None:
        return "device: the CPU"
    return (
        f"device: {device.name}, sm_{device.arch}, {device.multiprocessors} SMs, "
        f"{format_bytes(device.shared_bytes)} of shared memory a block, "
        f"{format_bytes(device.l2_bytes)} of L2"
    )


def _describe_roofline(flops: int, traffic: int, device: Device) -> str:
    intensity = f"{flops / traffic:,.1f} FLOP a byte"
    sheet = datasheet_of(device)
    if sheet is None:
        return f"{intensity}; this GPU's ceilings are not known"
    computing, moving = flops / (sheet.tflops * 1e12), traffic / (sheet.gigabytes_per_second * 1e9)
    return (
        f"{intensity}: bound by {'compute' if computing >= moving else 'memory'}, and no faster "
        f"than {format_seconds(max(computing, moving))} at the datasheet's {sheet.tflops:,} "
        f"TFLOP/s (16-bit tensor cores) and {sheet.gigabytes_per_second:,} GB/s"
    )
