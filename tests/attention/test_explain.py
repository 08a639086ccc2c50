"""`cuflash.explain`."""

import re

import numpy as np
import pytest

import cuflash
from cuflash._attention import explanation as _explain
from cuflash._core.datasheets import DATASHEETS, named_device
from cuflash._cuda import compile as compiler
from cuflash._cuda.device import UnavailableError, import_cupy, nvrtc_version


def arrays(queries=4096, keys=4096, heads=16, dtype=np.float16):
    return [np.empty((1, length, heads, 128), dtype) for length in (queries, keys, keys)]


def text_of(*inputs, **options):
    """On one line, however it was wrapped."""
    return " ".join(str(cuflash.explain(*inputs, **options)).split())


@pytest.fixture
def no_nvrtc(monkeypatch):
    def missing():
        raise UnavailableError("no NVRTC")

    monkeypatch.setattr(_explain, "nvrtc_version", missing)


def test_numpy_arrays_get_the_cpu_path():
    explanation = cuflash.explain(*arrays())
    assert explanation.backend == "numpy"
    assert "def forward" in explanation.source
    assert "137 GFLOP on 64 MiB of arrays" in str(explanation)  # 4 H T S D, and four arrays


def test_a_named_gpu_gets_kernels_tiles_and_the_roofline(no_nvrtc):
    explanation = cuflash.explain(*arrays(), device="H100")
    text = " ".join(str(explanation).split())
    assert explanation.backend == "hopper"
    for pattern in (
        "forward: hopper why The hopper family is used because",
        "backward: hopper",
        r"kTileQ=\d+",
        r"Stages=\d+",
        r"\d+ KiB of shared memory, registers not counted \(no NVRTC\)",
        "137 GFLOP, 64 MiB of HBM traffic",
        "2,048.0 FLOP a byte: bound by compute, and no faster than 139 us at the datasheet's 989",
        "344 GFLOP",
    ):
        assert re.search(pattern, text), pattern
    assert "wgmma.mma_async" in explanation.source
    assert '#include "' not in explanation.source


@pytest.mark.parametrize("name", DATASHEETS)
def test_every_named_gpu_has_a_plan_that_fits_it(no_nvrtc, name):
    sheet = DATASHEETS[name]
    explanation = cuflash.explain(*arrays(), device=name)
    assert explanation.backend == ("hopper" if sheet.arch == 90 else "portable")
    assert sheet.driver_name in str(explanation)
    sizes = re.findall(r"kSharedBytes = (\d+)", explanation.source)
    assert 0 < max(map(int, sizes)) <= sheet.device.shared_bytes


@pytest.mark.slow
def test_registers_come_from_the_compiler():
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(str(error))
    text = text_of(*arrays(), device="H100")
    counts = [int(count) for count in re.findall(r"(\d+) registers a thread", text)]
    assert len(counts) == text.count(" blocks of ")
    assert 0 < min(counts) <= max(counts) <= 255


def test_nothing_is_compiled_until_it_is_printed(monkeypatch):
    monkeypatch.delattr(compiler, "inspect")
    assert "__global__" in cuflash.explain(*arrays(), device="H100").source


def test_the_work_follows_the_mask_and_the_shape(no_nvrtc):
    assert "68.7 GFLOP" in text_of(*arrays(), causal=True, device="H100")
    assert "bound by memory" in text_of(*arrays(queries=1), device="H100")
    assert "0 FLOP" in text_of(*arrays(keys=0), device="H100")


def test_only_the_constants_in_use_are_printed(no_nvrtc):
    plain = text_of(*arrays(), device="H100")
    assert not re.search("False|True|kSoftcap|kBias|kMod|SinkElement|kBatchAxes", plain)
    assert " kSoftcap " in text_of(*arrays(), softcap=30.0, device="H100")


@pytest.mark.parametrize("device", [None, "H100"])
@pytest.mark.parametrize(
    "options",
    [
        {"kv_lengths": [5]},
        {"q_offset": [0], "causal": True},
        {"segment_ids": np.zeros((1, 4096), np.int32)},
        {"mask": np.ones(4096, bool)},
        {"block_mask": cuflash.BlockMask.butterfly(4096)},
        {"mask_mod": cuflash.MaskMod("q_pos > kv_pos", numpy=lambda q_pos, kv_pos: q_pos > kv_pos)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_work_that_depends_on_values_says_so(no_nvrtc, options, device):
    assert "hid nothing (they are not read): 137 GFLOP" in text_of(
        *arrays(), **options, device=device
    )
    assert "hid nothing" not in text_of(*arrays(), window=(9, 0), device=device)


def test_work_follows_the_length_of_the_lists_of_blocks(no_nvrtc):
    mask = cuflash.BlockMask.from_indices([[0, 1, 2, 3]], 4096, block_size=(1, 64))
    for device in (None, "H100"):
        text = text_of(*arrays(), block_mask=mask, device=device)
        assert "block_size=(1, 64), key_blocks=64, choices[1, 4]" in text
        assert re.search(r"every list of blocks were full.*?: 8\.59 GFLOP", text)  # a sixteenth
    step = text_of(*arrays(queries=1), block_mask=mask, device="H100")
    assert 2 <= float(re.search(r"([\d.]+) MiB of HBM", step)[1]) < 4  # k and v are 32 MiB


def test_keys_that_outgrow_l2_are_counted_more_than_once(no_nvrtc):
    text = text_of(*arrays(2**20, 2**20, heads=1), device="H100")
    assert float(re.search(r"([\d.]+) GiB of HBM", text)[1]) > 10  # the arrays are 1 GiB


def test_a_view_that_must_be_copied_is_named(no_nvrtc):
    q, k, v = arrays()
    assert "Copied" not in text_of(q, k, v, device="H100")
    assert re.search(r"Copied[^.]*: k\.", text_of(q, k[..., ::-1], v, device="H100"))


def test_an_unlisted_gpu_gets_no_ceilings(no_nvrtc, monkeypatch):
    unlisted = named_device("H100")._replace(name="NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    monkeypatch.setattr(_explain, "named_device", lambda name: unlisted)
    text = text_of(*arrays(), device="H100")
    assert "ceilings are not known" in text
    assert "datasheet" not in text


def test_names_are_taken_in_any_case_and_spacing():
    assert named_device("rtx4090") == named_device("NVIDIA GeForce RTX 4090")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"device": "V100"}, ValueError, "device is 'V100'.*'A100'"),
        ({"device": 0}, TypeError, "device is 0"),
        ({"backend": "hopper"}, ValueError, "on the CPU"),
        ({"backend": "hopper", "device": "A100"}, ValueError, "backend is 'hopper'"),
        ({"causal": "yes"}, TypeError, "causal"),
    ],
)
def test_refuses_what_cannot_run(options, error, words):
    with pytest.raises(error, match=words):
        cuflash.explain(*arrays(), **options)


@pytest.mark.gpu
def test_gpu_arrays_are_explained_for_their_own_gpu(no_nvrtc):
    cupy = import_cupy()
    inputs = [cupy.asarray(array) for array in arrays(256, 256)]
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    assert name in text_of(*inputs, return_lse=True)
    assert cuflash.explain(*inputs, backend="portable").backend == "portable"
