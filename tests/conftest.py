"""Settings shared by all tests.

CUFLASH_TEST_PROFILE chooses how hard the property tests try: "quick" (the default; the same
examples on every run), "long" or "soak" (many more, and new ones each time).
"""

import os
import shutil
import sys
from importlib import metadata

# Both are read when their library loads. Parallel workers share the GPU and the cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # for sharding and rings
if not shutil.which("nvidia-smi"):  # on a CPU, XLA's optimiser is a third of the JAX tests' time
    flags = "--xla_backend_optimization_level=0"
    # Its older code generator saves a third of the rest. A version without this flag aborts on it.
    if any(x.version in ("0.10.0", "0.10.2") for x in metadata.distributions(name="jaxlib")):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

import pytest
from hypothesis import HealthCheck, settings

from cuflash._cuda.device import UnavailableError, find_device

for name, examples in {"quick": 24, "long": 240, "soak": 2400}.items():
    settings.register_profile(
        name,
        max_examples=examples,
        derandomize=name == "quick",
        deadline=None,
        print_blob=True,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
    )
settings.load_profile(os.environ.get("CUFLASH_TEST_PROFILE", "quick"))
# Hypothesis also draws literals from the modules loaded so far, which depend on test order.
# It has no setting for that. A version without these private names is left as it is.
providers = sys.modules.get("hypothesis.internal.conjecture.providers")
if settings.default.derandomize and hasattr(providers, "_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    """Most emulated tests build kernels of their own, so each is slow unless marked `quick`."""
    for item in items:
        if item.get_closest_marker("emulated") and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    """Skips a test marked `gpu`, or `gpu(arch=90)`, where it cannot run."""
    for marker in item.iter_markers("gpu"):
        try:
            device = find_device()
        except UnavailableError as error:
            pytest.skip(str(error))
        if (arch := marker.kwargs.get("arch", device.arch)) != device.arch:
            pytest.skip(f"needs sm_{arch}, and the {device.name} is sm_{device.arch}")
