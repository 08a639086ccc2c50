"""What users stored with an earlier release still runs, and is right. See tests/support/stored/."""
# ruff: noqa: E402

import json

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from cuflash._core.plan import Device
from cuflash.jax._call import CustomCall
from cuflash.testing import assert_attention_close, assert_matmul_close
from cuflash.testing._cases import poisoned
from tests.support import ROOT, emulator
from tests.support.jax_calls import H100
from tests.support.stored import ATTENTION, MATMUL, normal

FOLDER = ROOT / "tests" / "support" / "stored" / "format1"
TEXTS = json.loads((FOLDER / "h100.json").read_text())
H100_PCIE = Device("H100 PCIe", 90, 114, 232448, 50 << 20)


def check(program, results):
    arrays = program.arrays
    if program.unmapped is not None:
        shared = {name: arrays[name] for name in program.unmapped}
        arrays = arrays | {n: np.stack([x] * len(arrays["q"])) for n, x in shared.items()}
    gradients = ["dq", "dk", "dv"] * ("dout" in arrays)
    gradients += [f"d{name}" for name in ("bias", "sinks") if name in arrays]
    options = program.options(arrays)
    if "seed" in options:
        options["seed"] = int(arrays["seed"][0]) | int(arrays["seed"][1]) << 32
    assert_attention_close(
        {name: results[name] for name in ("out", "lse", *gradients)},
        *(arrays[name] for name in "qkv"),
        dout=arrays.get("dout"),
        dlse=arrays.get("dlse"),
        **options,
    )


def run_exported(name, arrays):
    pytest.importorskip("flatbuffers")
    exported = jax.export.deserialize(bytearray((FOLDER / f"{name}.cpu").read_bytes()))
    return jax.device_get(exported.call(jax.device_put(arrays, jax.devices("cpu")[0])))


@pytest.mark.parametrize("name", [name for name in ATTENTION if name != "mods"])
def test_exported_attention(name):
    check(ATTENTION[name], run_exported(name, ATTENTION[name].arrays))


def test_exported_matmul():
    (a, b, dout), (out, da, db) = MATMUL.values(), run_exported("matmul", MATMUL)
    assert_matmul_close(out, a, b)
    assert_matmul_close(da, dout, b.T)
    assert_matmul_close(db, a.T, dout)


@pytest.mark.parametrize("device", [H100, H100_PCIE], ids=lambda device: device.name)
@pytest.mark.parametrize("name", TEXTS)
def test_a_gpu_call_plans_within_its_scratch(name, device):
    assert TEXTS[name]
    for text in TEXTS[name]:
        plan = CustomCall.decode(text).fitting_plan(device)
        assert plan.steps
        assert plan.scratch_bytes <= json.loads(text)["scratch_bytes"]


def in_the_emulator(text, operands):
    rows = json.loads(text)["results"]
    results = {name: poisoned(tuple(shape), np.dtype(dtype)) for name, dtype, shape in rows}
    emulator.run(CustomCall.decode(text).fitting_plan(H100), operands | results)
    return results


def on_the_gpu(text, operands):
    """Through XLA, with the buffers that the stored program has."""
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    call = json.loads(text)
    rows = [*call["results"], ("scratch", "uint8", [max(call["scratch_bytes"], 1)])]
    specs = [jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for _, dtype, shape in rows]
    results = jax.ffi.ffi_call("cuflash", specs)(*operands.values(), specification=text)
    return {name: np.asarray(x) for (name, _, _), x in zip(rows, results, strict=True)}


def runs(names, emulated):
    """Each on a GPU, and some in the emulator, whose every new kernel takes seconds to build."""
    for name in names:
        yield pytest.param(name, on_the_gpu, marks=pytest.mark.gpu(arch=90), id=f"{name}-gpu")
        if name in emulated:
            yield pytest.param(name, in_the_emulator, marks=pytest.mark.emulated, id=name)


@pytest.mark.parametrize(("name", "run"), list(runs(ATTENTION, ("mods", "pages"))))
def test_gpu_attention(name, run):
    program = ATTENTION[name]
    arrays = dict(program.arrays)
    for text in TEXTS[name]:
        rows = json.loads(text)["operands"]
        arrays |= run(text, {name: arrays[name].reshape(shape) for name, _, shape in rows})
    if "sinks" in arrays:
        arrays["dsinks"] = arrays["dsinks"].reshape(arrays["sinks"].shape)
    check(program, arrays)


@pytest.mark.parametrize(("name", "run"), list(runs(["matmul"], ["matmul"])))
def test_gpu_matmul(name, run):
    for text in TEXTS[name]:
        rows = enumerate(json.loads(text)["operands"])
        operands = {n: normal(seed, *shape, dtype=dtype) for seed, (n, dtype, shape) in rows}
        a, b = (x.T if name.endswith("^T") else x for name, x in operands.items())
        assert_matmul_close(run(text, operands)["out"], a, b)
