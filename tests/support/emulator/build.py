"""Builds a kernel into a host program with g++, and keeps it on disk under a hash of its inputs."""

import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from cuflash._cuda.source import assemble
from tests.support.emulator.errors import KernelError

_HERE = Path(__file__).parent
_CACHE = _HERE.parents[2] / ".emulator_cache"
_COMMON = (
    "-march=native",
    "-fno-strict-aliasing",
    "-fno-pie",
    "-fcf-protection=none",
    "-Wno-psabi",
)
_RUNTIME = (*_COMMON, "-std=c++20", "-O3", f"-I{_HERE}")
_KERNEL = (
    *_COMMON,
    *("-std=c++17", "-O1", "-gdwarf-4", "-g1", "-fno-exceptions", "-Wno-unknown-pragmas"),
    *("-ffp-contract=fast", "-fexpensive-optimizations"),  # fuses a * b + c, as NVRTC does
    # These passes of -O1 are an eighth of a build, and make a checked kernel no faster.
    *("-fno-tree-dominator-opts", "-fno-thread-jumps"),
    *("-fno-tree-loop-optimize", "-fno-move-loop-invariants"),
    *("-fsanitize=thread,alignment,bounds", "-fno-sanitize-recover"),  # see runtime/hooks.h
    "--param=tsan-instrument-func-entry-exit=0",
)
_LINK = (
    *("-no-pie", "-ffast-math"),  # flushes subnormal floats, as CuPy's -ftz=true does
    "-fuse-ld=gold" if shutil.which("ld.gold") else "-fuse-ld=bfd",  # gold is three times as fast
)
_ENTRY = """#line 1 "ptx/entry"
const u64 emulator::params_bytes = sizeof(Params);
void emulator::enter_kernel(const void* params) {{ {name}(*static_cast<const Params*>(params)); }}
"""


def build(kernel, read):
    """The program for `kernel`. `read` gives the text of every file outside ptx/."""

    def read_for_host(file):
        return (_HERE / file).read_text() if file.startswith("ptx/") else read(file)

    source = assemble(kernel, read=read_for_host) + _ENTRY.format(name=kernel.name)
    runtime = _runtime()

    def make(program):
        compiled = program.with_suffix(".o")
        _gcc(*_KERNEL, "-c", "-xc++", "-", "-o", compiled, source=source)
        _gcc(*_LINK, compiled, runtime, "-o", program)

    return _cached(kernel.name, [source, runtime.name, *_KERNEL, *_LINK], make)


def name_source_lines(program, message):
    """Replaces each "@ address..." in a program's message with the kernel's call stack."""

    def describe(match):
        command = ["addr2line", "--inlines", "-e", program, *match[1].split()]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        places = re.findall(r"\w[\w/]*\.cuh?:\d+", output)
        places = [place for place in places if "ptx/" not in place]
        return f" ({', from '.join(places)})" if places else ""

    return re.sub(r" @((?: 0x[0-9a-f]+)*)", describe, message)


@functools.cache
def _runtime():
    texts = [path.read_text() for path in sorted([*_HERE.glob("runtime/*"), *_HERE.glob("ptx/*")])]
    compiler = _gcc("-march=native", "-###", "-E", "-xc++", "-")  # its version, and this CPU
    main = _HERE / "runtime/main.cpp"
    inputs = [*texts, compiler, *_RUNTIME]
    return _cached("runtime", inputs, lambda target: _gcc(*_RUNTIME, "-c", main, "-o", target))


def _cached(name, inputs, make):
    digest = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]
    path = _CACHE / f"{name}-{digest}"
    _CACHE.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # so that parallel test runs build it only once
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
                make(Path(folder, name))
                os.replace(Path(folder, name), path)  # whole, even if the run is interrupted
    return path


def _gcc(*arguments, source=""):
    try:
        # From the root, so that the debugging information names files just as `#line` does.
        command = ["g++", *arguments]
        done = subprocess.run(command, input=source, capture_output=True, text=True, cwd="/")
    except FileNotFoundError:
        raise RuntimeError("the emulator needs g++ 11 or later: install it") from None
    if done.returncode:
        raise KernelError(f"the kernel does not build for the host:\n{done.stderr[:6000]}")
    return done.stderr
