"""What is particular to the portable kernels: float32's products, and plans for other GPUs."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import cuflash
from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.problem import describe
from cuflash._attention.schema import Options
from cuflash._core.arrays import ArraySpec
from cuflash._core.datasheets import named_device
from cuflash.testing._calls import call
from cuflash.testing._cases import Case
from tests.support import emulator
from tests.support.backends import EMULATED_PORTABLE, PORTABLE, PORTABLE_99K, Gpu, on

FLOAT32 = Case("float32", queries=70, keys=100, given=("dout",))
AMPERE = emulator.CONSUMER._replace(name="A100", arch=80, shared_bytes=166912)
BLACKWELL = emulator.CONSUMER._replace(name="RTX 5090", arch=120)


def relative_errors(backend, arrays, **options):
    exact = call(cuflash.reference, arrays, return_lse=False)
    results = backend.run(arrays, return_lse=False, **options)
    return {
        name: np.linalg.norm(result - exact[name]) / np.linalg.norm(exact[name])
        for name, result in results.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [emulator.CONSUMER, AMPERE, emulator.HOPPER, BLACKWELL], ids=lambda d: d.arch
)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("precision", ["default", "fast", "high"])
def test_every_head_dim_fits_the_shared_memory(device, dtype, precision):
    for head_dim, value_dim in itertools.product(range(32, 257, 32), repeat=2):
        q, v = (ArraySpec((500, 2, dim), np.dtype(dtype)) for dim in (head_dim, value_dim))
        problem = describe(q, q, v, Options(backend="portable", precision=precision))
        arrays = ("q", "k", "v", "out", *problem.saved, "dout", "dq", "dk", "dv")
        for operation in (FORWARD, BACKWARD):
            kernels = operation.plan(problem, {}, device, arrays).kernels
            assert 0 < max(kernel.shared_bytes for kernel in kernels) <= device.shared_bytes


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("device", "dtype", "head_dim"),
    [
        (emulator.CONSUMER, "float32", 256),
        (emulator.HOPPER, "bfloat16", 128),
        (BLACKWELL, "float32", 256),
    ],
    ids=["smallest tiles", "largest tiles and vector atomics", "most passes"],
)
def test_plans_at_both_extremes(monkeypatch, device, dtype, head_dim):
    monkeypatch.setattr(emulator, "CONSUMER", device)
    case = Case(dtype, (), 150, 140, 1, 2, head_dim, head_dim, options={"causal": True})
    EMULATED_PORTABLE.check(case)


class ScalarAtomics(Gpu):
    """Plans as for a GPU before sm_90, whatever this one is."""

    def device(self, real):
        return real._replace(arch=80)


@on(ScalarAtomics("portable-sm80", family="portable"))
def test_dq_is_summed_with_scalar_atomics(backend):
    backend.check(Case(batch=(2,), queries=300, keys=700, group=2, options={"causal": True}))


@on(PORTABLE, EMULATED_PORTABLE)
@pytest.mark.parametrize("exponent", [-100, 100])
def test_float32_keeps_its_range(backend, exponent):
    arrays = FLOAT32.arrays()
    for name, sign in {"q": 1, "k": -1, "v": 1, "dout": -1}.items():
        arrays[name] *= np.float32(2.0 ** (sign * exponent))
    errors = relative_errors(backend, arrays)
    assert all(error < 1e-5 for error in errors.values()), errors


@on(PORTABLE, PORTABLE_99K)
@pytest.mark.parametrize(
    ("queries", "keys", "summed", "result"), [(32, 2**17, "v", "out"), (2**17, 32, "dout", "dv")]
)
def test_float32_stays_float32_grade_over_long_sums(backend, queries, keys, summed, result):
    arrays = replace(FLOAT32, queries=queries, keys=keys).arrays()
    errors = relative_errors(backend, arrays)
    assert all(error < 1e-5 for error in errors.values()), errors
    # Terms of one sign are the worst for the tensor cores' truncation. Only their sum is judged:
    # a mean in v cancels in dq, which then magnifies the output's error some thirty times.
    arrays[summed] += 1
    assert relative_errors(backend, arrays)[result] < 1e-5


@on(PORTABLE, EMULATED_PORTABLE)
def test_fast_float32_rounds_to_the_nearest_tf32(backend):
    """With one key the output is v, as the tensor cores saw it."""
    arrays = replace(FLOAT32, keys=1, given=()).arrays()
    arrays["q"][...] = 0
    out = backend.run(arrays, precision="fast")["out"]
    fraction, exponent = np.frexp(arrays["v"])
    nearest = np.ldexp(np.round(fraction * 2**11), exponent - 11)
    np.testing.assert_array_equal(out, np.broadcast_to(nearest, out.shape))


@on(PORTABLE, EMULATED_PORTABLE)
@pytest.mark.parametrize("precision", ["default", "fast"])
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF], ids=hex)
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_rounding_to_tf32_keeps_a_nan(backend, precision, bits, name):
    """Rounding by adding to the bits would carry these NaNs into zeros."""
    arrays = replace(FLOAT32, given=()).arrays()
    arrays[name].view(np.uint32)[0, 0, 0] = bits
    assert np.isnan(backend.run(arrays, precision=precision)["out"][0, 0, 0])


@pytest.mark.parametrize("name", ["A100", "RTX 3090", "RTX 4090", "H100", "B200", "RTX 5090"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_past_the_limit_on_head_dims_there_is_a_plan_or_a_worded_refusal(name, dtype):
    """So that lifting the limit is safe. A forward pass saves state only if its backward fits."""
    device, spec = named_device(name), ArraySpec((500, 2, 64), np.dtype(dtype))
    dims = [(288, 288), (288, 64), (64, 320), (448, 448), (512, 512), (576, 512), (576, 576)]

    def family(operation, problem, *arrays):
        try:
            plan = operation.plan(problem, {}, device, ("q", "k", "v", "out", *arrays))
        except ValueError as error:
            return str(error).partition("fits in shared memory")[1] or pytest.fail(str(error))
        assert 0 < max(kernel.shared_bytes for kernel in plan.kernels) <= device.shared_bytes
        return plan.family

    for precision, (head_dim, value_dim) in itertools.product(["default", "fast", "high"], dims):
        problem = describe(spec, spec, spec, Options(precision=precision))
        problem = problem._replace(head_dim=head_dim, value_dim=value_dim)
        family(FORWARD, problem._replace(queries=1, keys=4096))
        backward = family(BACKWARD, problem, *problem.saved, "dout", *problem.gradients)
        assert family(FORWARD, problem, *problem.saved) == backward
