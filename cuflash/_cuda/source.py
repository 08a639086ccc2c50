"""Turns a `Kernel` into one self-contained CUDA C++ text."""

import functools
import re
from collections.abc import Callable
from importlib import resources

from cuflash._core.plan import Kernel
from cuflash._cuda.structs import assertions, read_type

_INCLUDE = re.compile(r'#include "(.+)"')
_WGMMA_HEADER = "ptx/wgmma.cuh"


@functools.cache
def read_source(file: str) -> str:
    """The text of a file in kernels_cu/."""
    return resources.files("cuflash.kernels_cu").joinpath(file).read_text(encoding="utf-8")


def assemble(kernel: Kernel, read: Callable[[str], str] = read_source) -> str:
    """The kernel's constants, then its file with every header written out in place.

    CuPy's disk cache does not look inside included files, so none may remain. `#line` marks keep
    compiler messages and profiles pointing at the real files.
    """
    included: set[str] = set()
    generated = {_WGMMA_HEADER: _wgmma_header(kernel), **dict(kernel.generated)}

    def expand(file: str) -> list[str]:
        if file in included:
            return []
        included.add(file)
        text = generated[file] if file in generated else read(file)
        lines = [f'#line 1 "{file}"']
        for number, line in enumerate(text.splitlines(), start=1):
            if include := _INCLUDE.match(line):
                lines += [*expand(include[1]), f'#line {number + 1} "{file}"']
            else:
                lines.append("" if line == "#pragma once" else line)
        return lines

    constants = (
        *kernel.constants,
        ("Real", kernel.real),
        ("kThreads", kernel.threads),
        ("kSharedBytes", kernel.shared_bytes),
    )
    declarations = ['#line 1 "plan"', *(_declare(name, value) for name, value in constants)]
    text = "\n".join([*expand("ptx/base.cuh"), *declarations, *expand(kernel.file)])
    checks = dict.fromkeys(assertions(read_type("Params", text)))
    return "\n".join([text, '#line 1 "layout"', *checks, ""])


def _declare(name: str, value: int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _wgmma_header(kernel: Kernel) -> str:
    return "\n".join(_wgmma(operand, n) for operand, n in sorted(set(kernel.wgmma_shapes)))


def _wgmma(operand: str, n: int) -> str:
    """The specialisation of `Wgmma` (see ptx/sm90.cuh) for one operand type and width."""
    count = n // 2
    accumulators = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{operand}.{operand} {{{accumulators}}}"
    )
    flag, b, transposed_b, *a = (f"%{count + i}" for i in range(7))
    start = f'asm volatile("{{.reg .pred p; setp.ne.b32 p, {flag}, 0; {instruction}, "'
    inputs = '"r"(int(accumulate)), "l"(b), "n"(int(kTransposedB))'
    return f"""template <>
struct Wgmma<{operand}, {n}> {{
  template <bool kTransposedA, bool kTransposedB>
  static DEVICE void from_shared(float (&d)[{count}], u64 a, u64 b, bool accumulate) {{
    {start}
        "{a[0]}, {b}, p, 1, 1, {a[1]}, {transposed_b};}}"
        : {outputs}
        : {inputs}, "l"(a), "n"(int(kTransposedA)));
  }}
  template <bool kTransposedB>
  static DEVICE void from_registers(float (&d)[{count}], const u32* a, u64 b, bool accumulate) {{
    {start}
        "{{{", ".join(a)}}}, {b}, p, 1, 1, {transposed_b};}}"
        : {outputs}
        : {inputs}, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }}
}};"""
