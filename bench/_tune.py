"""Times the Hopper kernels' candidate tiles, and rewrites the table that the planner reads.

    python -m cuflash.bench._tune [--head-dim D[/Dv]] ... [--out FILE]

Each candidate that compiles cleanly is checked and timed on a few shapes. The few that serve all
of them best go into the table. Entries for other head dims are kept.
"""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.pipelines import hopper, hopper_backward, hopper_forward, tile_table
from cuflash._attention.pipelines.hopper import GROUP_ROWS
from cuflash._attention.pipelines.hopper_backward import Passes, column_registers, sum_registers
from cuflash._attention.pipelines.hopper_forward import ForwardTiles
from cuflash._attention.pipelines.tile_table import Launches, Table
from cuflash._attention.planning.call import Planning
from cuflash._attention.problem import Problem, describe
from cuflash._attention.schema import Options
from cuflash._core.arrays import Array, ArraySpec
from cuflash._core.operation import Operation
from cuflash._core.plan import Device, Kernel, PlanBuilder, Policy
from cuflash._core.view import View
from cuflash._cuda import compile as compiler
from cuflash._cuda import executor
from cuflash._cuda.device import UnavailableError, find_device, import_cupy
from cuflash.bench._cases import normal
from cuflash.bench._check import Sample, WrongResultError, sum_limit, verify
from cuflash.bench._timing import race_on_device

Choice: TypeAlias = ForwardTiles | Passes
Times: TypeAlias = Mapping[Choice, Sequence[float]]  # on each problem

_HEAD_DIMS = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
# Batch, tokens, heads, key heads, causal. Lengths are powers of two, as in most training, or fit no
# tile. The last two shapes bring in the kernels that split groups and keys.
_SHAPES = (
    (128, 197, 12, 12, False),
    (16, 900, 16, 16, False),
    (16, 1100, 16, 16, True),
    (16, 1024, 16, 16, True),
    (8, 2048, 16, 16, False),
    (4, 3500, 16, 16, False),
    (4, 4096, 16, 16, True),
    (1, 12000, 8, 8, False),
    (1, 14000, 8, 8, True),
    (2, 5000, 16, 2, True),
    (1, 6000, 1, 1, False),
)
_MOST_FRAGMENT_REGISTERS = {128: 214, 192: 134}  # by a tile's rows; so many may well spill
_MOST_CHOICES = 3  # a first call compiles them all
_WORTH_A_KERNEL = 0.995  # the time that a change, or one more choice, must get under


def problems(head_dim: int, value_dim: int) -> list[Problem]:
    def problem(batch: int, tokens: int, heads: int, kv_heads: int, causal: bool) -> Problem:
        cores = ((heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim))
        q, k, v = (ArraySpec((batch, tokens, *core), np.dtype("bfloat16")) for core in cores)
        return describe(q, k, v, Options(causal=causal, backend="hopper"))

    return [problem(*shape) for shape in _SHAPES]


def candidates(direction: str, problem: Problem, device: Device) -> list[Choice]:
    """The rule's choice, then the others."""
    call = Planning(PlanBuilder(device), problem, {})
    usual = (hopper_forward if direction == "forward" else hopper_backward).by_rule(call)
    others = (
        _backward_candidates(call, usual)
        if isinstance(usual, Passes)
        else _forward_candidates(call)
    )
    return list(dict.fromkeys((usual, *others)))


def _forward_candidates(call: Planning) -> Iterator[ForwardTiles]:
    """The tiles that are worth timing for a plain call. Some may spill."""
    for rows, registers in _MOST_FRAGMENT_REGISTERS.items():
        for take_turns in (False, True):
            fitting = (
                next(hopper_forward.rings(call, rows, columns, take_turns), None)
                for columns in range(208, 48, -16)
                if call.value_dim // 2 + columns * 3 // 4 <= registers
            )
            yield from list(filter(None, fitting))[:6]


def _backward_candidates(call: Planning, usual: Passes) -> Iterator[Passes]:
    """The passes that are worth timing: the rule's, with one changed at a time."""
    for index, one in enumerate(usual):
        widths = (128, 80, 64) if one.fuses_dq else (one.columns + step for step in (16, 0, -16))
        for columns in widths:
            fits = (
                sum_registers(call, one.gradients) + column_registers(call, one.gradients) * columns
            )
            if fits > _MOST_FRAGMENT_REGISTERS[one.rows] or columns > 128:
                continue
            for other in list(hopper_backward.rings(call, one.gradients, columns))[:2]:
                if call.head_dim == 2 * GROUP_ROWS or not other.transposes_dq:
                    yield Passes((*usual[:index], other, *usual[index + 1 :]))


def launches(choice: Choice) -> Launches:
    return (choice,) if isinstance(choice, ForwardTiles) else tuple(map(astuple, choice))


def dump(table: Table, device: str) -> str:
    """The inverse of `tile_table.parse`. A line holds an entry, a speed and the launches' tiles."""
    lines = (
        json.dumps([name, round(speed, 3), *choice])
        for name, speeds in sorted(table.items())
        for choice, speed in speeds.items()
    )
    head = f'"version": {tile_table.VERSION}, "device": {json.dumps(device)}'
    return f'{{{head}, "choices": [\n  ' + ",\n  ".join(lines) + "\n]}\n"


@functools.cache
def operation_with(direction: str, choice: Choice) -> Operation:
    """A pass that is planned under a table with only this choice."""
    usual = FORWARD if direction == "forward" else BACKWARD

    def planner(builder: PlanBuilder, problem: Problem, views: Mapping[str, View]) -> None:
        table = dump({_entry(direction, problem): {launches(choice): 1}}, builder.device.name)
        builder.policy = Policy(tile_table=table)
        usual.planner(builder, problem, views)

    return usual._replace(planner=planner)


def select(problems: Sequence[Problem], times: Times) -> dict[Choice, float]:
    """The choices to keep, and their speeds over the first one's.

    A set of choices is judged by the measured times of those that the planner would take from it.
    """
    speeds = {
        choice: statistics.geometric_mean(
            choice.work(problem) / seconds for problem, seconds in zip(problems, own, strict=True)
        )
        for choice, own in times.items()
    }

    def time(kept: Sequence[Choice]) -> float:
        table = {choice: speeds[choice] for choice in kept}
        taken = (tile_table.ranked(problem, table)[0] for problem in problems)
        return statistics.geometric_mean(times[choice][i] for i, choice in enumerate(taken))

    first = next(iter(times))
    best: Sequence[Choice] = (first,)
    for count in range(1, min(len(times), _MOST_CHOICES) + 1):
        rival = min(itertools.combinations(times, count), key=time)
        best = rival if time(rival) < _WORTH_A_KERNEL * time(best) else best
    return {choice: speeds[choice] / speeds[first] for choice in best}


def _entry(direction: str, problem: Problem) -> str:
    return tile_table.entry(direction, problem.head_dim, problem.value_dim)


def _arrays(direction: str, problem: Problem) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that a pass reads, and those that it writes."""
    if direction == "forward":
        return ("q", "k", "v"), ("out", *problem.saved)
    return ("q", "k", "v", "out", *problem.saved, "dout"), problem.gradients


def kernels(direction: str, choice: Choice, problem: Problem, device: Device) -> set[Kernel]:
    arrays = itertools.chain(*_arrays(direction, problem))
    plan = operation_with(direction, choice).plan(problem, {}, device, arrays)
    return {*plan.kernels, *plan.spares}


def _compiled(direction: str, problems: Sequence[Problem], device: Device) -> list[Choice]:
    """The candidates that neither spill nor serialise, ready to run."""
    needed = {
        choice: {k for problem in problems for k in kernels(direction, choice, problem, device)}
        for choice in candidates(direction, problems[0], device)
    }
    every = list(set().union(*needed.values()))
    with ThreadPoolExecutor() as pool:
        reports = zip(every, pool.map(compiler.inspect, every), strict=True)
        clean = {kernel for kernel, report in reports if not report.problems}
    compiler.load_all(clean, 0)
    return [choice for choice, own in needed.items() if own <= clean]


def _measure(direction: str, problem: Problem, choices: Sequence[Choice]) -> list[float]:
    """Each choice's seconds. Its results must agree with the first one's."""
    inputs = {
        name: normal(import_cupy(), problem.spec(name).shape, problem.dtype.name, seed)
        for seed, name in enumerate(("q", "k", "v", "dout"))
    }

    def prepared(operation: Operation, direction: str) -> Callable[[], dict[str, Array]]:
        read, written = _arrays(direction, problem)
        given = {name: inputs[name] for name in read}
        return functools.partial(executor.run, operation, problem, given, written)

    inputs |= prepared(FORWARD, "forward")()
    calls = {str(each): prepared(operation_with(direction, each), direction) for each in choices}
    usual, at = calls[str(choices[0])](), np.s_[-1, :, -1]
    names = ("out",) if direction == "forward" else problem.gradients
    samples = [Sample(name, at, usual[name][at].get().astype(np.float64)) for name in names]
    for label, call in calls.items():
        results = call()
        try:
            verify({name: results[name] for name in names}, samples, sum_limit(problem.dtype.name))
        except WrongResultError as error:
            error.add_note(f"with {label}")
            raise
    return list(race_on_device(calls).values())


def sweep(head_dims: Sequence[tuple[int, int]], device: Device) -> Iterator[tuple[str, Any]]:
    for direction, dims in itertools.product(("forward", "backward"), head_dims):
        shapes = problems(*dims)
        choices = _compiled(direction, shapes, device)
        by_shape = [_measure(direction, problem, choices) for problem in shapes]
        times = dict(zip(choices, zip(*by_shape, strict=True), strict=True))
        name, kept = _entry(direction, shapes[0]), select(shapes, times)
        for choice, own in times.items():
            ratios = (
                usual / seconds for usual, seconds in zip(times[choices[0]], own, strict=True)
            )
            mark = "*" if choice in kept else " "
            print(name, *(f"{ratio:.3f}" for ratio in ratios), mark, choice, flush=True)
        yield name, kept


def _head_dims(text: str) -> tuple[int, int]:
    dims = [int(part) for part in text.split("/", 1)]
    if any(dim not in range(64, 257, 32) for dim in dims):
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of 32 from 64 to 256")
    return dims[0], dims[-1]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--head-dim", action="append", type=_head_dims, help="repeatable")
    shipped = Path(tile_table.__file__).with_name(tile_table.FILE)
    parser.add_argument("--out", type=Path, default=shipped, help="default: %(default)s")
    arguments = parser.parse_args(argv)
    try:
        device = find_device()
    except UnavailableError as error:
        parser.exit(1, f"{error}\n")
    if refusal := hopper.refusal(problems(64, 64)[0], device):
        parser.exit(1, f"{refusal}\n")
    earlier = arguments.out if arguments.out.exists() else shipped
    table = dict(tile_table.parse(earlier.read_text(encoding="utf-8")))
    for name, kept in sweep(arguments.head_dim or _HEAD_DIMS, device):
        table[name] = {launches(choice): speed for choice, speed in kept.items()}
        arguments.out.write_text(dump(table, device.name), encoding="utf-8")


if __name__ == "__main__":
    main()
