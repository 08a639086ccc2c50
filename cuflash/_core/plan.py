"""A plan: everything one call does on the GPU, as plain data.

Plans name their arrays ("q", "out", "scratch") and hold no addresses, so that one plan runs on
CuPy's memory, on XLA's and in the emulator.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from cuflash._core.view import Pointer

SCRATCH = "scratch"
"""The buffer of `Plan.scratch_bytes` uninitialised bytes, 256-byte aligned, that a plan may use."""


WARP_THREADS = 32

HOPPER_SHARED_BYTES = 227 * 1024
HOPPER_NVRTC = (12, 9)
"""What the Hopper kernels need: a block's shared memory, and the oldest compiler."""

Constants: TypeAlias = dict[str, int | str]
Refusal: TypeAlias = str
"""Why some kernels cannot run a call, as a clause."""


class Device(NamedTuple):
    """What planning needs to know about a GPU."""

    name: str
    arch: int  # compute capability, as in sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may use
    l2_bytes: int
    nvrtc: tuple[int, int] = (13, 0)

    @property
    def hopper_refusal(self) -> Refusal | None:
        if self.arch != 90:
            return f"the Hopper kernels need sm_90, and the {self.name} is sm_{self.arch}"
        if self.shared_bytes < HOPPER_SHARED_BYTES:
            return f"the Hopper kernels need {HOPPER_SHARED_BYTES} bytes of shared memory a block"
        if self.nvrtc < HOPPER_NVRTC:
            return "the Hopper kernels need NVRTC {}.{} or later, not {}.{}".format(
                *HOPPER_NVRTC, *self.nvrtc
            )
        return None


class Policy(NamedTuple):
    """How to choose among the plans that a GPU can run."""

    frugal: bool = False  # whether to do without scratch that only buys speed
    upkeep: bool = True  # whether to take the little that attention's upkeep.cuh needs
    tile_table: str | None = None  # the text of one to use in place of tile_table.json


DEFAULT_POLICY = Policy()


class TensorMap(NamedTuple):
    """A TMA descriptor. Axes run innermost first, and `strides` leaves out the innermost."""

    start: Pointer
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    # Bytes from `start` to the end of the array; the axes may overlap and reach further.
    extent: int


@dataclass(frozen=True)
class Kernel:
    """One compiled variant of a file in kernels_cu/. Its entry point is `name(Params)`."""

    file: str
    # Values for the file's PLANNED declarations (kernels_cu/plan.cuh). A str names a type.
    constants: tuple[tuple[str, int | str], ...]
    arch: str  # as in "sm_90a"
    threads: int
    shared_bytes: int = 0
    wgmma_shapes: tuple[tuple[str, int], ...] = ()  # (operand type, N) of each wgmma it issues
    cluster: int = 1  # how many neighbouring blocks run together
    starts_early: bool = False  # whether it calls follow_previous_kernel (ptx/grid.cuh)
    # (name, text) of included files that the plan writes
    generated: tuple[tuple[str, str], ...] = ()
    real: str = "float"  # the type that it computes in (tile/numbers.cuh)

    @property
    def name(self) -> str:
        room, *rest = self.file.removesuffix(".cu").split("/")
        return "_".join([room, *rest[-1:]])


Value: TypeAlias = "float | Pointer | TensorMap | Sequence[Value] | Mapping[str, Value] | None"
"""A field of a kernel's `struct Params`. None, or no entry at all, leaves the field zero."""


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    params: Mapping[str, Value]


@dataclass(frozen=True)
class Zero:
    """Clears `words` 32-bit words."""

    start: Pointer
    words: int


Step: TypeAlias = Launch | Zero


@dataclass(frozen=True)
class Plan:
    """Steps to run in order on one stream."""

    steps: tuple[Step, ...]
    scratch_bytes: int
    family: str
    reasons: tuple[str, ...]  # the planner's decisions, a sentence each
    spares: tuple[Kernel, ...] = ()  # what other lengths would run: compiled now, not in mid-job

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(step.kernel for step in self.steps if isinstance(step, Launch))


class PlanBuilder:
    """Collects the steps of a plan and hands out its scratch memory."""

    def __init__(self, device: Device, policy: Policy = DEFAULT_POLICY) -> None:
        self.device, self.policy = device, policy
        self.family = ""
        self.steps: list[Step] = []
        self.reasons: list[str] = []
        self.spares: list[Kernel] = []
        self._scratch_bytes = 0

    def scratch(self, size: int) -> Pointer:
        start = Pointer(SCRATCH, self._scratch_bytes)
        self._scratch_bytes += round_up(size, 256)
        return start

    def zeros(self, size: int) -> Pointer:
        """Scratch that a step of its own clears."""
        start = self.scratch(size)
        if size:
            self.steps.append(Zero(start, ceil_div(size, 4)))
        return start

    def kernel(self, file: str, constants: Constants, threads: int, **fields: Any) -> Kernel:
        """For this device. `fields` are the other ones of `Kernel`."""
        arch = f"sm_{self.device.arch}{'a' if fields.get('wgmma_shapes') else ''}"
        return Kernel(file, tuple(constants.items()), arch, threads, **fields)

    def launch(self, kernel: Kernel, blocks: int, **params: Value) -> None:
        check_count(blocks, f"blocks of {kernel.name}")
        if blocks:
            self.steps.append(Launch(kernel, blocks, params))

    def finish(self) -> Plan:
        reasons, spares = tuple(dict.fromkeys(self.reasons)), tuple(self.spares)
        return Plan(tuple(self.steps), self._scratch_bytes, self.family, reasons, spares)


def check_count(count: int, what: str) -> None:
    """Refuses more of something than the kernels' 32-bit indices can number."""
    if count >= 2**31:
        raise ValueError(
            f"this call needs {count:,} {what}; a GPU takes fewer than 2^31, so split the call"
        )


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
