"""Finds CuPy, the driver, NVRTC and the GPU, or says which is missing and how to get it."""

import functools
import importlib
import threading
from typing import Any

from cuflash._core.plan import Device
from cuflash._cuda import driver

_OLDEST_ARCH = 80
_INSTALL = "install cuflash with its cuda13 extra, or with cuda12 if the driver is older than 580"

_loading_nvrtc = threading.Lock()


class UnavailableError(RuntimeError):
    """The CUDA kernels cannot run on this machine. The message names the fix."""


@functools.cache
def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise UnavailableError(f"the CUDA kernels need CuPy: {_INSTALL}") from error
    except OSError as error:  # importing it makes the folder of its kernel cache
        raise UnavailableError(
            f"CuPy cannot start ({error}): set CUPY_CACHE_DIR to a writable folder"
        ) from error


def nvrtc_version() -> tuple[int, int]:
    """This loads NVRTC. A thread that compiled meanwhile would not find its built-ins."""
    cupy = import_cupy()
    try:
        with _loading_nvrtc:
            major, minor = cupy.cuda.nvrtc.getVersion()
    except (OSError, RuntimeError, ImportError) as error:
        raise UnavailableError(
            f"NVRTC, CUDA's run-time compiler, was not found: {_INSTALL}"
        ) from error
    return major, minor


@functools.cache
def find_device(ordinal: int = 0) -> Device:
    """The facts of one GPU, once everything needed to run on it is known to be there."""
    try:
        driver.library()
    except (OSError, AttributeError) as error:
        raise UnavailableError(
            "no NVIDIA driver for CUDA 12 or later was found: install one, "
            "or pass NumPy arrays to run on the CPU"
        ) from error
    runtime = import_cupy().cuda.runtime
    try:
        facts = runtime.getDeviceProperties(ordinal)
    except runtime.CUDARuntimeError as error:
        raise UnavailableError(
            f"CUDA cannot open GPU {ordinal} ({error}): check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            f"then {_INSTALL}"
        ) from error
    name, arch = facts["name"].decode(), 10 * facts["major"] + facts["minor"]
    if arch < _OLDEST_ARCH:
        raise UnavailableError(
            f"the {name} is sm_{arch}, and the kernels need Ampere (sm_{_OLDEST_ARCH}) or later: "
            "use a newer GPU, or pass NumPy arrays to run on the CPU"
        )
    return Device(
        name=name,
        arch=arch,
        multiprocessors=facts["multiProcessorCount"],
        shared_bytes=facts["sharedMemPerBlockOptin"],
        l2_bytes=facts["l2CacheSize"],
        nvrtc=nvrtc_version(),
    )
