"""Turns a `Kernel` into one self-contained CUDA C++ text."""

import functools
import re
from collections.abc import Callable
from importlib import resources

from cuflash._core.plan import Kernel
from cuflash._cuda.structs import assertions, read_type

_INCLUDE = re.compile(r'#include "(.+)"')
_PLANNED = re.compile(r"(\n(?:constexpr \w+|using) (\w+)) = PLANNED(?:_OR\((\w+)\))?;")


@functools.cache
def read_source(file: str) -> str:
    """The text of a file in kernels_cu/."""
    return resources.files("cuflash.kernels_cu").joinpath(file).read_text(encoding="utf-8")


def assemble(kernel: Kernel, read: Callable[[str], str] = read_source) -> str:
    """The kernel's file with its headers written out, its constants filled in, and Params checked.

    CuPy's disk cache does not look inside included files, so none may remain. `#line` marks keep
    compiler messages and profiles pointing at the real files.
    """
    included: set[str] = set()
    wgmma = "\n".join(_wgmma(operand, n) for operand, n in sorted(set(kernel.wgmma_shapes)))
    generated = {"ptx/wgmma.cuh": wgmma, **dict(kernel.generated)}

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

    text = _fill_in("\n".join(expand(kernel.file)), kernel)
    checks = dict.fromkeys(assertions(read_type("Params", text)))
    return "\n".join([text, '#line 1 "layout"', *checks, ""])


def _fill_in(text: str, kernel: Kernel) -> str:
    """Gives a value to each constant that the text leaves to the plan (see kernels_cu/plan.cuh)."""
    values = {name: default for _, name, default in _PLANNED.findall(text)}
    if unknown := dict(kernel.constants).keys() - values:
        raise TypeError(f"{kernel.file} does not declare {', '.join(sorted(unknown))}")
    launch = {"Real": kernel.real, "kThreads": kernel.threads, "kSharedBytes": kernel.shared_bytes}
    for name, value in (*kernel.constants, *launch.items()):
        values[name] = value if isinstance(value, str) else str(value).lower()
    if missing := [name for name, value in values.items() if not value]:
        raise TypeError(f"{kernel.file} needs a value for {', '.join(missing)}")
    return _PLANNED.sub(lambda found: f"{found[1]} = {values[found[2]]};", text)


def _wgmma(operand: str, n: int) -> str:
    """The specialisation of `Wgmma` (see ptx/sm90.cuh) for one operand type and width."""
    count, is_integer, is_byte = n // 2, operand == "s8", operand in ("s8", "e4m3")
    total, letter, suffix = ("int", "r", "s32") if is_integer else ("float", "f", "f32")
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{letter}"(d[{i}])' for i in range(count))
    flag, b, transposed_b, *a = (f"%{count + i}" for i in range(7))
    # Integers cannot be negated on the way in, and bytes cannot be transposed.
    rest = f"{b}, p" if is_integer else f"{b}, p, 1, 1"
    shared, held = ("", "") if is_byte else (f", {a[1]}, {transposed_b}", f", {transposed_b}")
    shape = f"m64n{n}k{32 if is_byte else 16}"
    name = f"wgmma.mma_async.sync.aligned.{shape}.{suffix}.{operand}.{operand}"
    start = f'asm volatile("{{.reg .pred p; setp.ne.b32 p, {flag}, 0; {name} {{{sums}}}, '
    end = f';}}"\n      : {outputs}\n      : "r"(int(accumulate)), "l"(b), "n"(int(kTransposedB))'
    return f"""template <>
struct Wgmma<{operand}, {n}> {{
  template <bool kTransposedA, bool kTransposedB>
  static DEVICE void from_shared({total} (&d)[{count}], u64 a, u64 b, bool accumulate) {{
    {start}{a[0]}, {rest}{shared}{end}, "l"(a), "n"(int(kTransposedA)));
  }}
  template <bool kTransposedB>
  static DEVICE void from_registers({total} (&d)[{count}], const u32* a, u64 b, bool accumulate) {{
    {start}{{{", ".join(a)}}}, {rest}{held}{end},
          "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }}
}};"""
