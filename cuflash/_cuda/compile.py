"""Compiles kernels: through `cupy.RawModule` to run them, and by bare NVRTC to inspect them."""

import re
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from cuflash._core.plan import Kernel
from cuflash._cuda.device import import_cupy, nvrtc_version
from cuflash._cuda.driver import beside_captures, on_gpu
from cuflash._cuda.source import assemble

# IEEE division and square root are subroutines, and a call would serialise the tensor cores.
_OPTIONS = ("-std=c++17", "--prec-div=false", "--prec-sqrt=false")

_loaded: dict[tuple[Kernel, int], Any] = {}
_locks: dict[tuple[Kernel, int], threading.Lock] = {}


class Report(NamedTuple):
    """What the assembler said about a kernel."""

    registers: int
    spilled_bytes: int  # the stack frame, where spills and run-time-indexed arrays go
    log: str
    cubin: bytes

    @property
    def problems(self) -> list[str]:
        """Anything that makes the kernel silently slow."""
        lines = [line for line in self.log.splitlines() if "Potential Performance Loss" in line]
        return lines + ([f"{self.spilled_bytes} bytes spilled"] if self.spilled_bytes else [])


def load(kernel: Kernel, ordinal: int) -> Any:
    """The kernel as a `cupy.cuda.Function` on GPU `ordinal`. It stays loaded, and is loaded once.

    Programs hold bare pointers to it, so a second copy must never take its place.
    """
    key = kernel, ordinal
    with _locks.setdefault(key, threading.Lock()):
        if key not in _loaded:
            with on_gpu(ordinal), beside_captures():
                _loaded[key] = _load(kernel)
        return _loaded[key]


def load_all(kernels: Iterable[Kernel], ordinal: int) -> None:
    """Like `load`, side by side: NVRTC releases the GIL."""
    missing = {kernel for kernel in kernels if (kernel, ordinal) not in _loaded}
    with ThreadPoolExecutor() as pool:
        try:
            results = pool.map(lambda kernel: load(kernel, ordinal), missing)
        except RuntimeError:  # a pool takes no work once the main thread has ended
            results = (load(kernel, ordinal) for kernel in missing)
        list(results)


def _load(kernel: Kernel) -> Any:
    """CuPy keeps the binary on disk, and replaces a damaged one. It raises if it cannot."""
    cupy = import_cupy()
    # CuPy appends the plain architecture. From NVRTC 12.9 on, an earlier -arch wins.
    options = (*_OPTIONS, f"-arch={kernel.arch}") if kernel.arch.endswith("a") else _OPTIONS
    source = assemble(kernel)
    try:
        function = cupy.RawModule(code=source, options=options).get_function(kernel.name).kernel
    except cupy.cuda.compiler.CompileException as error:
        raise _compile_error(kernel, error.get_message()) from None
    except OSError as error:
        warnings.warn(
            f"CuPy cannot use its kernel cache ({error.strerror}), so every process compiles "
            "again: set CUPY_CACHE_DIR to a writable folder of your own",
            RuntimeWarning,
            stacklevel=1,
        )
        module = cupy.cuda.Module()
        module.load(_compile(kernel)[1])
        function = module.get_function(kernel.name)
    driver = cupy.cuda.driver
    attribute = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.funcSetAttribute(function.ptr, attribute, kernel.shared_bytes)
    return function


def inspect(kernel: Kernel) -> Report:
    """It needs NVRTC, but no GPU or driver."""
    # Beside a driver, NVRTC keeps binaries from 12.9 on, and has no log for one that it kept.
    afresh = ["--no-cache"] if nvrtc_version() >= (12, 9) else []
    log, cubin = _compile(kernel, "--ptxas-options=-v", *afresh)
    # Long sums lie in the stack frame on purpose.
    spills = "spill stores" if dict(kernel.constants).get("kLongSums") else "stack frame"
    registers, stack = (
        max(map(int, re.findall(pattern, log)))
        for pattern in (r"Used (\d+) registers", rf"(\d+) bytes {spills}")
    )
    return Report(registers, stack, log, cubin)


def _compile(kernel: Kernel, *more: str) -> tuple[str, bytes]:
    """The log and the binary, with the options that CuPy uses."""
    nvrtc_version()
    nvrtc = import_cupy().cuda.nvrtc
    options = [*_OPTIONS, f"-arch={kernel.arch}", "-ftz=true", "-default-device", *more]
    program = nvrtc.createProgram(assemble(kernel), kernel.file, [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError:
        raise _compile_error(kernel, nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)


def _compile_error(kernel: Kernel, log: str) -> Exception:
    """The user's mistake if the compiler's messages point at a mod, and otherwise ours."""
    if mod := re.search(r"\b(score_mod|mask_mod)(\(\d+\)|\"|\n)", log):
        return ValueError(f"{mod[1]} does not compile:\n{log.strip()}")
    return RuntimeError(f"{kernel} does not compile:\n{log}")
