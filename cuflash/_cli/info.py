"""`cuflash info`."""

import argparse
import ctypes
import platform
from importlib import metadata
from typing import Any

from rich.console import Console

from cuflash import __version__
from cuflash._cli.terminal import facts
from cuflash._core.plan import HOPPER_NVRTC
from cuflash._cuda import driver
from cuflash._cuda.device import UnavailableError, find_device, import_cupy, nvrtc_version

SUMMARY = "Say what was found on this machine, and what to install."

_CUPY = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
_JAX_PLUGINS = ("jax-cuda13-plugin", "jax-cuda12-plugin")
_PACKAGES = ("numpy", "ml_dtypes", *_CUPY, "jax", *_JAX_PLUGINS, "flash-attn3-jax", "matplotlib")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 with or without a GPU."


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    packages, cuda, nvrtc = installed_packages(), _driver_version(), _nvrtc_version()
    gpus, problems = _find_gpus()
    return {
        "cuflash": __version__,
        "python": platform.python_version(),
        "packages": packages,
        "driver_cuda": _dotted(cuda),
        "nvrtc": _dotted(nvrtc),
        "gpus": gpus,
        "problems": problems,
        "advice": advise(packages, cuda, nvrtc),
    }


def show(report: dict[str, Any], console: Console) -> None:
    rows = {
        "cuflash": f"{report['cuflash']} on Python {report['python']}",
        "packages": ", ".join(f"{name} {version}" for name, version in report["packages"].items()),
        "driver": f"for CUDA {report['driver_cuda']}" if report["driver_cuda"] else "not found",
        "NVRTC": report["nvrtc"] or "not found",
    }
    for gpu in report["gpus"]:
        rows[f"GPU {gpu['ordinal']}"] = (
            f"{gpu['name']}, sm_{gpu['arch']}, {gpu['multiprocessors']} SMs, "
            f"{gpu['shared_bytes'] // 1024} KiB of shared memory to a block"
        )
    if report["problems"]:
        rows["unusable" if report["gpus"] else "no GPU"] = "\n".join(report["problems"])
    rows["to do"] = "\n".join(report["advice"]) or "nothing to install"
    console.print(facts(rows))


def installed_packages() -> dict[str, str]:
    """The versions of the packages that cuflash can use, read without importing them."""
    return {
        name: distribution.version
        for name in _PACKAGES
        if (distribution := next(iter(metadata.distributions(name=name)), None))
    }


def advise(
    packages: dict[str, str], cuda: tuple[int, int] | None, nvrtc: tuple[int, int] | None
) -> list[str]:
    """What to install, given the newest CUDA version that the driver runs."""
    advice = []
    if not {"jax", "matplotlib"} <= packages.keys():
        advice.append('for cuflash.jax and cuflash bench: pip install ".[bench]" in the checkout')
    if cuda is None:
        return advice
    major = min(cuda[0], 13)
    cupys = [name for name in _CUPY if name in packages]
    install = f'pip install ".[cuda{major}]" in the checkout'
    if len(cupys) > 1 or ("cupy-cuda13x" in cupys and major < 13):
        advice.append(
            f"for a CuPy that suits the driver: pip uninstall {' '.join(cupys)}, then {install}"
        )
    elif nvrtc is None:
        advice.append(f"for the CUDA kernels: {install}")
    elif nvrtc < HOPPER_NVRTC:
        advice.append('for the Hopper kernels, which need NVRTC 12.9: pip install ".[cuda12]"')
    if "jax" in packages and not any(name in packages for name in _JAX_PLUGINS):
        advice.append(f'for JAX on the GPU: pip install "jax[cuda{major}]"')
    return advice


def _driver_version() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        driver.library().cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _nvrtc_version() -> tuple[int, int] | None:
    try:
        return nvrtc_version()
    except UnavailableError:
        return None


def _find_gpus() -> tuple[list[dict[str, Any]], list[str]]:
    """The GPUs that the kernels run on, and what is wrong with the others."""
    try:
        count = import_cupy().cuda.runtime.getDeviceCount()
    except RuntimeError:
        count = 1  # asking for the first GPU then says what is missing
    gpus, problems = [], []
    for ordinal in range(max(1, count)):
        try:
            gpus.append({"ordinal": ordinal, **find_device(ordinal)._asdict()})
        except UnavailableError as error:
            problems.append(str(error))
    return gpus, problems


def _dotted(version: tuple[int, int] | None) -> str | None:
    return f"{version[0]}.{version[1]}" if version else None
