"""What holds of the kernels' text: confirmed layouts, declared constants, and layered includes."""

import functools
import re
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pytest

from cuflash._core.plan import Kernel
from cuflash._cuda import compile as compiler
from cuflash._cuda.source import assemble, read_source
from cuflash._cuda.structs import read_type
from tests.support.emulator import KernelError
from tests.support.emulator.build import build

COPY = Kernel("copy.cu", (("Word", "u16"), ("kOuterAxes", 1), ("Index", "u32")), "sm_80", 128)


def compile_for_host(read, monkeypatch):
    build(COPY, read)


def compile_for_gpu(read, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.setattr(compiler, "assemble", functools.partial(assemble, read=read))
    compiler.inspect(COPY)


@pytest.mark.parametrize(
    "compile_with", [pytest.param(compile_for_host, marks=pytest.mark.emulated), compile_for_gpu]
)
@pytest.mark.parametrize(
    ("file", "right", "misread"),
    [
        ("copy.cu", "  u32 fill;", "  u32 fill;\n\n  u32 after_a_blank_line[16];"),
        ("copy.cu", "  u32 fill;", "  u32* pointer, fill;"),  # Params is as large as it was read
    ],
)
def test_a_misread_layout_does_not_compile(monkeypatch, compile_with, file, right, misread):
    assert right in read_source(file)

    def read(name):
        return read_source(name).replace(right, misread) if name == file else read_source(name)

    with pytest.raises((KernelError, RuntimeError), match="static assertion failed"):
        compile_with(read, monkeypatch)


def test_a_constant_must_be_declared_and_have_a_value():
    with pytest.raises(TypeError, match=r"copy\.cu does not declare kTileQ"):
        assemble(replace(COPY, constants=(*COPY.constants, ("kTileQ", 64))))
    with pytest.raises(TypeError, match=r"copy\.cu needs a value for Word"):
        assemble(replace(COPY, constants=COPY.constants[1:]))


def test_defaults_fill_the_text_and_the_layout():
    needed = {"Element": "f16", "kHeadDim": 64, "kValueDim": 64}

    def source(**more):
        constants = tuple((needed | more).items())
        return assemble(Kernel("attention/passes/sinks_finish.cu", constants, "sm_80", 128))

    assert source() == source(kBatchAxes=1, kModRank=1, kAlibi=False, SinkElement="float")
    assert "constexpr bool kAlibi = true;" in source(kAlibi=True)
    assert read_type("Array", source()).size == 40
    assert read_type("Array", source(kBatchAxes=2)).size == 48


TILE = {".", "ptx", "tile"}  # the first is the folder of plan.cuh
FAMILIES = TILE | {"portable", "hopper"}
COMMON = TILE | {"attention/common", "attention/features"}
LAYERS = {  # a folder -> those that its files may include from
    ".": TILE,
    "ptx": {"ptx"},
    "tile": TILE,
    "portable": TILE | {"portable"},
    "hopper": TILE | {"hopper"},
    "attention/common": COMMON,
    "attention/features": COMMON | {"plan"},  # the mods' bodies
    "attention/passes": COMMON,
    "attention/lists": COMMON | {"attention/lists"},
    "attention/sources": COMMON | FAMILIES | {"attention/sources"},
    "attention/eight_bits": COMMON | {"hopper", "attention/eight_bits"},
    "attention/pipelines": COMMON
    | FAMILIES
    | {"attention/sources", "attention/eight_bits", "attention/lists", "attention/pipelines"},
    "cache": COMMON,
    "matmul": FAMILIES | {"matmul"},
    "matmul/ladder": TILE | {"matmul", "matmul/ladder"},
    "softmax": TILE | {"softmax"},
}


def test_includes_point_down_the_layers():
    root = Path(resources.files("cuflash.kernels_cu"))
    includes = [
        (path.relative_to(root), Path(header))
        for path in root.rglob("*.cu*")
        for header in re.findall(r'#include "(.+)"', path.read_text())
    ]
    assert {file.parent.as_posix() for file, _ in includes} == LAYERS.keys()
    for file, header in includes:
        assert header.parent.as_posix() in LAYERS[file.parent.as_posix()], f"{file}: {header}"
