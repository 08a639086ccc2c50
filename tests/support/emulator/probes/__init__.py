"""Small kernels that try the emulator itself. A `Kernel` names one as "probes/NAME.cu"."""

import functools
from pathlib import Path

from cuflash._cuda import compile as compiler
from cuflash._cuda import params
from cuflash._cuda.source import assemble, read_source


def read(file):
    if file.startswith("probes/"):
        return Path(__file__).parents[1].joinpath(file).read_text()
    return read_source(file)


def install(monkeypatch):
    """Lets cuflash pack parameters for the probes, and compile them for the GPU."""
    for module in (params, compiler):
        monkeypatch.setattr(module, "assemble", functools.partial(assemble, read=read))
