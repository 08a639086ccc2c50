"""Runs plans without a GPU: the kernels' own source, built by g++ against the host's ptx/.

Each launch is a process, and each thread a fibre in it (see runtime/). Clusters run one
after another. The schedule is as unkind as the hardware's may be: a warp runs far ahead,
and cp.async, TMA and wgmma finish as late as they can. Scratch and shared memory start as NaN.

`KernelError` reports, with the thread and the source line:

- a deadlock, an endless loop, or setmaxnreg asking for more than the block has;
- an access out of bounds or misaligned, or a write to a read-only array;
- touching shared memory that a copy is still filling, or the registers of an unfinished wgmma;
- using a product whose operands were not yet loaded, or not fenced;
- refilling a stage that a warp released before it had waited for the products that read it.

It does not model timing, races between blocks, `wgmma_fence`, or the last bits of the approximate
functions and of the tensor cores' sums. A race between ordinary accesses shows only in the result.
"""

import contextlib
import struct
import subprocess

import numpy as np

from cuflash._core.plan import SCRATCH, Device, Zero
from cuflash._cuda.params import pack
from cuflash._cuda.source import read_source
from tests.support.emulator import tensor_map
from tests.support.emulator.build import build, name_source_lines
from tests.support.emulator.errors import KernelError
from tests.support.emulator.memory import GlobalMemory, views

__all__ = ["CONSUMER", "HOPPER", "KernelError", "run", "views"]

# So few multiprocessors that a persistent block takes several tiles of a small problem.
HOPPER = Device("emulated H100", 90, multiprocessors=3, shared_bytes=232448, l2_bytes=50 << 20)
CONSUMER = Device(
    "emulated RTX 4090", 89, multiprocessors=2, shared_bytes=101376, l2_bytes=72 << 20
)


def run(plan, arrays, *, words=None, read=read_source, cpu_seconds=60):
    """Runs `plan` in place on `arrays`, which maps buffer names to NumPy arrays of any strides.

    `words` are 64-bit values that the plan reads as the addresses of buffers with those names.
    `read` gives the text of a file in kernels_cu/, and `cpu_seconds` limits each launch.
    """
    scratch = np.full(plan.scratch_bytes, 0xFF, np.uint8)
    with contextlib.closing(GlobalMemory({**arrays, SCRATCH: scratch})) as memory:
        for step in plan.steps:
            if isinstance(step, Zero):
                memory.zero(step.start, step.words)
            else:
                _launch(step, memory, words or {}, read, cpu_seconds)


def _launch(launch, memory, words, read, cpu_seconds):
    kernel = launch.kernel
    shape = (launch.blocks, kernel.threads, kernel.shared_bytes)
    if not (
        0 < launch.blocks < 2**31
        and kernel.cluster <= 8
        and launch.blocks % kernel.cluster == 0
        and kernel.threads in range(32, 1025, 32)
        and kernel.shared_bytes <= HOPPER.shared_bytes
    ):
        raise KernelError(f"{kernel.name}: cannot launch (blocks, threads, shared bytes) = {shape}")
    program = build(kernel, read)
    command = [*map(str, (program, cpu_seconds, *shape, kernel.cluster, *memory.arguments))]
    params = _fill_params(launch, memory, words)
    done = subprocess.run(command, input=params, capture_output=True, pass_fds=[memory.file])
    if done.returncode:
        message = name_source_lines(program, done.stderr.decode(errors="replace").strip())
        raise KernelError(f"{kernel.name}, {message or f'exit status {done.returncode}'}")


def _fill_params(launch, memory, words):
    packed = pack(launch)
    for offset, pointer in packed.pointers:
        address = words[pointer.buffer] if pointer.buffer in words else memory.address(pointer)
        struct.pack_into("=Q", packed.data, offset, address)
    for offset, tensor in packed.tensor_maps:
        encoded = tensor_map.encode(tensor, memory.address(tensor.start))
        packed.data[offset : offset + len(encoded)] = encoded
    return bytes(packed.data)
