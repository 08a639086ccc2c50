"""Checks that a refactoring changes no plan and no machine code. It needs NVRTC, but no GPU.

    python -m tests.tools.same [--plans] [--all] [REVISION]

Each tree, the working one and REVISION's (HEAD by default), describes itself with its own copy of
this file: the plans of the calls in compile_variants.py and support/every_kernel.py on six
architectures, frugal or not, and the instructions of the kernels that `make variants` compiles.
"""

import argparse
import difflib
import hashlib
import io
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from elftools.elf.elffile import ELFFile

from cuflash._core.plan import Launch, Policy
from cuflash._cuda import compile as compiler
from cuflash._cuda.device import nvrtc_version
from cuflash._cuda.params import pack
from cuflash._cuda.source import assemble
from tests.support import ROOT
from tests.support.every_kernel import CALLS
from tests.support.executors import plans_of
from tests.tools import compile_variants as variants

CACHE = Path(os.environ.get("CUFLASH_SAME_CACHE", ROOT / ".same_cache"))


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def kernel_text(kernel):
    constants = sorted(f"{name}={value}" for name, value in kernel.constants if value)
    launch = (kernel.arch, kernel.threads, kernel.shared_bytes, kernel.cluster, kernel.starts_early)
    return f"{Path(kernel.file).stem} {launch} {' '.join(constants)}"


def step_text(step):
    if not isinstance(step, Launch):
        return repr(step)
    packed = pack(step)
    params = digest((packed.data, sorted(packed.pointers), sorted(packed.tensor_maps)))
    return f"{step.blocks} blocks, parameters {params}, {kernel_text(step.kernel)}"


def plan_lines(call, device, policy):
    try:
        plans = plans_of(call, device, policy)
    except ValueError:
        return ["refused"]
    return [
        line
        for plan in plans
        for line in (
            f"{plan.family}, {plan.scratch_bytes} bytes of scratch: {' '.join(plan.reasons)}",
            *map(step_text, plan.steps),
            *sorted(f"spare {kernel_text(spare)}" for spare in {*plan.spares} - {*plan.kernels}),
        )
    ]


def instructions(kernel):
    """A digest of the binary's code, kept under one of the source without its comments."""
    words = re.sub(r"//.*|#line.*", "", assemble(kernel)).split()
    kept = CACHE / digest((words, kernel.arch, nvrtc_version()))
    if not kept.exists():
        sections = ELFFile(io.BytesIO(compiler.inspect(kernel).cubin)).iter_sections()
        CACHE.mkdir(exist_ok=True)
        kept.write_text(digest([each.data() for each in sections if each.name.startswith(".text")]))
    return kept.read_text()


def describe(arguments):
    calls = [*variants.hopper_calls(), *variants.portable_calls()]
    calls += [(label, partial(each.run, each.inputs(0))) for label, each in CALLS.items()]
    for label, call in calls:
        for device in variants.DEVICES.values():
            for frugal in (False, True):
                for line in plan_lines(call, device, Policy(frugal)):
                    yield f"{label}, sm_{device.arch}{', frugal' * frugal}: {line}"
    if not arguments.plans:
        labels = {
            k: label for label, each in variants.labelled_kernels(arguments.all) for k in each
        }
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:  # NVRTC releases the GIL
            codes = zip(labels.items(), pool.map(instructions, labels), strict=True)
            yield from sorted(
                {f"{label}: {Path(k.file).stem} {code}" for (k, label), code in codes}
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("revision", nargs="?", default="HEAD")
    parser.add_argument("--plans", action="store_true", help="compile nothing")
    parser.add_argument("--all", action="store_true", help="compile for every architecture")
    parser.add_argument("--describe", action="store_true", help="print this tree's description")
    arguments = parser.parse_args()
    if arguments.describe:
        return print(*describe(arguments), sep="\n")
    with tempfile.TemporaryDirectory() as other:
        run = partial(subprocess.run, check=True, stdout=subprocess.PIPE)
        run(
            ["tar", "-xC", other],
            input=run(["git", "archive", arguments.revision], cwd=ROOT).stdout,
        )
        (its_copy,) = Path(other).glob("tests/**/same.py")
        module = ".".join(its_copy.relative_to(other).with_suffix("").parts)
        command = [sys.executable, "-m", module, "--describe", *sys.argv[1:]]
        before = run(command, cwd=other, env=os.environ | {"CUFLASH_SAME_CACHE": str(CACHE)})
    after = list(describe(arguments))
    changes = list(
        difflib.unified_diff(before.stdout.decode().splitlines(), after, n=0, lineterm="")
    )
    print(*changes or [f"the same in all {len(after)} lines"], sep="\n")
    return bool(changes)


if __name__ == "__main__":
    sys.exit(main())
