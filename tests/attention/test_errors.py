"""Bad input is refused by name, on the CPU and the GPU alike, and changes nothing."""

import subprocess
import sys

import numpy as np
import pytest

import cuflash
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._calls import to_gpu
from cuflash.testing._cases import Case, Layout
from tests.support import ROOT

GOOD = Case("float16", (2,), queries=5, keys=7, kv_heads=2, group=2)
Q, K = (2, 5, 4, 64), (2, 7, 2, 64)


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


BAD_ARGUMENTS = [
    ({"q": ones(5, 64)}, ValueError, r"q has shape \(5, 64\).*T, H, D"),
    ({"v": ones(7)}, ValueError, r"v has shape \(7,\).*S, Hkv, Dv"),
    ({"k": ones(3, 7, 2, 64)}, ValueError, r"k has batch axes \(3,\).*\(2,\)"),
    ({"v": ones(7, 2, 64)}, ValueError, r"v has batch axes \(\).*\(2,\)"),
    ({"k": ones(2, 7, 2, 32)}, ValueError, "k has head dim 32.*64"),
    ({"v": ones(2, 8, 2, 64)}, ValueError, r"v has .*\(8, 2\).*\(7, 2\)"),
    ({"v": ones(2, 7, 1, 64)}, ValueError, r"v has .*\(7, 1\).*\(7, 2\)"),
    ({"q": ones(2, 5, 3, 64)}, ValueError, "q has 3 heads and k has 2"),
    ({"q": ones(2, 5, 0, 64)}, ValueError, "q has 0 heads"),
    ({"q": ones(2, 5, 4, 577), "k": ones(2, 7, 2, 577)}, ValueError, "q has head dim 577.*576"),
    ({"v": ones(2, 7, 2, 513)}, ValueError, "v has head dim 513.*512"),
    ({"v": ones(2, 7, 2, 0)}, ValueError, "v has head dim 0.*from 1"),
    ({"q": ones(*Q, dtype="int32")}, TypeError, "q has dtype int32.*float16"),
    ({"q": ones(*Q, dtype="complex64")}, TypeError, "q has dtype complex64"),
    ({"k": ones(*K, dtype="bfloat16")}, TypeError, "k has dtype bfloat16.*float16"),
    ({"q": [[[1.0]]]}, TypeError, "q is of type list.*NumPy"),
    ({"v": None}, TypeError, "v and value_dim are both None"),
    ({"scale": float("nan")}, ValueError, "scale is nan.*finite"),
    ({"scale": float("inf")}, ValueError, "scale is inf.*finite"),
    ({"scale": 1e39}, ValueError, r"scale is 1e\+39"),
    ({"scale": "0.1"}, TypeError, "scale is '0.1'.*real number"),
    ({"scale": True}, TypeError, "scale is True"),
    ({"scale": 1j}, TypeError, "scale is 1j"),
    ({"causal": "no"}, TypeError, "causal is 'no'.*True or False"),
    ({"return_lse": None}, TypeError, "return_lse is None.*True or False"),
    ({"precision": "best"}, ValueError, "precision is 'best'.*'default', 'fast'"),
    ({"backend": "cudnn"}, ValueError, "backend is 'cudnn'.*'auto', 'hopper', 'portable'"),
    ({"is_causal": True}, TypeError, "is_causal"),
]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    """Puts NumPy arrays where the test runs, and leaves other values alone."""
    on_gpu = request.param == "gpu"
    return lambda value: to_gpu(value) if on_gpu and isinstance(value, np.ndarray) else value


@pytest.fixture
def inputs(place):
    """Good q, k and v. After the test they must be unchanged, and must still give the answer."""
    arrays = GOOD.arrays()
    placed = {name: place(arrays[name].copy()) for name in "qkv"}
    yield placed
    for name, array in placed.items():
        assert array.tobytes() == arrays[name].tobytes(), name
    out = np.frombuffer(cuflash.attention(**placed).tobytes(), np.float16).reshape(Q)
    tolerance.assert_close({"out": out}, tolerance.expect(**arrays))


@pytest.mark.parametrize(
    ("bad", "error", "message"), BAD_ARGUMENTS, ids=[row[2] for row in BAD_ARGUMENTS]
)
def test_bad_argument(place, inputs, bad, error, message):
    arguments = inputs | {name: place(value) for name, value in bad.items()}
    for function in (cuflash.attention, cuflash.attention_vjp):
        with pytest.raises(error, match=message):
            function(**arguments)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (ones(2, 5, 4, 32), ValueError, r"out has shape \(2, 5, 4, 32\).*\(2, 5, 4, 64\)"),
        (ones(*Q, dtype="float32"), TypeError, "out has dtype float32.*float16"),
        (Layout(steps=((-3, 0),)).empty(Q, "float16"), ValueError, "out has strides.*overlap"),
        ([], TypeError, "out is of type list"),
    ],
)
def test_bad_out(place, inputs, out, error, message):
    with pytest.raises(error, match=message):
        cuflash.attention(**inputs, out=place(out))


def test_out_must_not_overlap_an_input(place, inputs):
    for out in (inputs["q"], inputs["q"][::-1]):
        with pytest.raises(ValueError, match="out overlaps q"):
            cuflash.attention(**inputs, out=out)
    memory = place(ones(2, 11, 4, 64))
    with pytest.raises(ValueError, match="out overlaps v"):
        cuflash.attention(inputs["q"], inputs["k"], memory[:, :7, :2], out=memory[:, 6:])


def test_out_may_interleave_with_an_input(place, inputs):
    memory = place(ones(2, 5, 8, 64))
    cuflash.attention(memory[:, :, :4], inputs["k"], place(2 * ones(*K)), out=memory[:, :, 4:])
    assert (memory[:, :, :4] == 1).all()
    assert (abs(memory[:, :, 4:] - 2) <= 2**-9).all()  # one rounding of P and one of the result


def test_out_must_be_writable():
    out = ones(*Q)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        cuflash.attention(ones(*Q), ones(*K), ones(*K), out=out)


@pytest.mark.parametrize(
    ("cotangents", "error", "message"),
    [
        ([ones(*K)], ValueError, r"dout has shape \(2, 7, 2, 64\).*\(2, 5, 4, 64\)"),
        ([ones(*Q, dtype="float32")], TypeError, "dout has dtype float32.*float16"),
        ([1.0], TypeError, "dout is of type float"),
        ([ones(*Q), ones(2, 4, 5, dtype="float32")], ValueError, r"dlse has shape.*\(2, 5, 4\)"),
        ([ones(*Q), ones(2, 5, 4)], TypeError, "dlse has dtype float16.*float32"),
    ],
)
def test_bad_cotangent(place, inputs, cotangents, error, message):
    _, backward = cuflash.attention_vjp(**inputs, return_lse=True)
    with pytest.raises(error, match=message):
        backward(*map(place, cotangents))


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_kernel_family_refuses_numpy_arrays(backend):
    with pytest.raises(ValueError, match=f"backend is '{backend}', but the arrays are on the CPU"):
        cuflash.attention(ones(*Q), ones(*K), ones(*K), backend=backend)


def test_jax_arrays_on_the_cpu_are_pointed_to_the_jax_functions():
    jax = pytest.importorskip("jax")
    q = jax.device_put(ones(*Q), jax.devices("cpu")[0])
    with pytest.raises(TypeError, match=r"use cuflash\.jax"):
        cuflash.attention(q, q, q)


@pytest.mark.gpu
def test_arrays_must_lie_together():
    q = ones(*Q)
    with pytest.raises(ValueError, match=r"k is on the CPU.*GPU 0"):
        cuflash.attention(to_gpu(q), q, to_gpu(q))
    with pytest.raises(ValueError, match=r"out is on GPU 0.*the CPU"):
        cuflash.attention(q, q, q, out=to_gpu(q))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "backend"), [("float64", "auto"), ("float32", "hopper")])
def test_the_gpu_refuses_a_dtype_it_has_no_kernel_for(dtype, backend):
    q = to_gpu(ones(*Q, dtype=dtype))
    with pytest.raises((TypeError, ValueError), match=f"{dtype}|sm_90"):
        cuflash.attention(q, q, q, backend=backend)


def test_works_without_cupy_or_jax():
    script = """
import sys
sys.modules.update(cupy=None, jax=None)  # importing either now fails
import numpy as np
import cuflash
from cuflash._cuda.device import UnavailableError, import_cupy
x = np.ones((2, 1, 4), np.float32)
print(cuflash.attention(x, x, x).sum())
try:
    import_cupy()
except UnavailableError as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.startswith("8.0\nthe CUDA kernels need CuPy: install")


def test_a_subclass_of_numpys_array_is_one(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 4, 4)).astype(np.float32)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert np.array_equal(cuflash.attention(mapped, mapped, mapped), cuflash.attention(x, x, x))
    assert np.array_equal(cuflash.matmul(mapped, mapped), cuflash.matmul(x, x))
