"""The emulator reports what would hang, fault or race on a GPU, and lets the right code pass."""

import numpy as np
import pytest

from cuflash._core.plan import SCRATCH, Kernel, Launch, Plan, TensorMap, Zero
from cuflash._core.view import Pointer
from tests.support import emulator
from tests.support.emulator import KernelError, probes

pytestmark = [pytest.mark.emulated, pytest.mark.quick]

KERNEL = Kernel("probes/faults.cu", (), "sm_90a", 384, 8208)
MAP = TensorMap(Pointer("words"), 2, (64, 64, 1), (128, 8192), (64, 64, 1), 128, 8192)
IN_FLIGHT = "a copy to there is still in flight"
UNORDERED = "may still have in flight: no barrier follows its wait"
FAULTS = {  # a function of probes/faults.cu -> the report when it is faulty
    "expect_bytes": r"deadlock.*\n  threads 0-127 wait for the mbarrier at shared\+8192, parity 0",
    "pair_barriers": r"threads 0-127 wait for barrier 1,.*\n.*threads 128-255 wait for barrier 2,",
    "budget_registers": "wait for registers, to grow from 168 to 248",
    "converge": "reaches a shuffle while other lanes of its warp are at __syncwarp",
    "issue_together": "threads 32-127 wait for a wgmma that part of their warpgroup has not issued",
    "spin": "still running at the time limit",
    "divide": "Floating point exception",
    "read_global": r"thread \d+: reads 4 bytes at words\+8192: out of bounds",
    "write_global": "writes 4 bytes at words-4: out of bounds",
    "align_vector": "misaligned",
    "write_shared": r"writes 1 bytes at shared\+8208: out of bounds",
    "index_array": "array index 2048 is out of bounds",
    "bound_bulk_load": r"reads 16 bytes at words\+8192: out of bounds",
    "wait_for_cp_async": IN_FLIGHT,
    "sync_after_cp_async": IN_FLIGHT,
    "wait_for_tma": IN_FLIGHT,
    "drain_tma": "ends with a TMA or bulk load that nothing waited for",
    "wait_for_wgmma": "reads an accumulator of a wgmma that is still in flight",
    "release_stage": "which thread 128 overwrote while it was in flight",
    "relay_release": rf"thread 128: overwrites shared\+\d+, .* warp 1 of block 0 {UNORDERED}",
    "store_over_operand": rf"thread 383: overwrites shared\+0, .* {UNORDERED}",
    "copy_over_operand": rf"thread 383: overwrites shared\+0, .* {UNORDERED}",
    "keep_fragment": "overwrites the registers of A of a wgmma that is still in flight",
    "drop_spoiled_product": "which thread 128 was still copying to",
    "fence_proxy": "wrote with no fence_async_proxy since",
}
PROTOCOLS = [*FAULTS, "copy_word", "read_unwritten"]


@pytest.fixture(autouse=True)
def _find_probes(monkeypatch):
    probes.install(monkeypatch)


def read(file):
    return probes.read(file).replace("PROTOCOLS", ", ".join(PROTOCOLS))


def step(protocol, faulty=False, tensor=MAP, source="words"):
    fields = {"protocol": PROTOCOLS.index(protocol), "faulty": faulty, "map": tensor}
    return Launch(KERNEL, 2, fields | {"words": Pointer("words"), "source": Pointer(source)})


def run(*steps, words=None, read=read):
    words = np.zeros(2048, np.uint32) if words is None else words
    emulator.run(Plan(steps, 16, "probe", ()), {"words": words}, read=read, cpu_seconds=1)
    return words


@pytest.mark.parametrize("protocol", FAULTS)
def test_only_the_faulty_protocol_is_reported(protocol):
    run(step(protocol))
    with pytest.raises(KernelError, match=FAULTS[protocol]):
        run(step(protocol, faulty=True))


@pytest.mark.parametrize(
    ("protocol", "statement"),
    [("read_global", "params.words[2047 + faulty]"), ("expect_bytes", "< 128) mbarrier_wait(")],
)
def test_report_names_the_source_line(protocol, statement):
    before, _ = read(KERNEL.file).split(statement)
    with pytest.raises(KernelError, match=rf"\(probes/faults.cu:{len(before.splitlines())}\b"):
        run(step(protocol, faulty=True))


def test_gaps_in_a_strided_array_are_out_of_bounds():
    storage = np.arange(5, 21, dtype=np.uint32)
    assert list(run(step("copy_word"), words=storage[::2])[:3]) == [5, 5, 9]
    assert list(storage[:4]) == [5, 6, 5, 8]
    with pytest.raises(KernelError, match=r"words\+4: out of bounds"):
        run(step("copy_word", faulty=True), words=storage[::2])


def test_read_only_array_cannot_be_written():
    words = np.zeros(4, np.uint32)
    words.flags.writeable = False
    with pytest.raises(KernelError, match=r"writes 4 bytes at words\+8: read-only"):
        run(step("copy_word"), words=words)


def test_shared_memory_starts_as_nan():
    assert run(step("read_unwritten"))[0] == 0xFFFFFFFF


def test_scratch_starts_as_nan():
    copy = step("copy_word", source=SCRATCH)
    assert run(copy)[2] == 0xFFFFFFFF
    assert run(Zero(Pointer(SCRATCH), 1), copy, words=np.ones(4, np.uint32))[2] == 0


def test_clearing_is_bounded():
    with pytest.raises(KernelError, match="out of bounds"):
        run(Zero(Pointer(SCRATCH, 4), 4))


@pytest.mark.parametrize(
    ("change", "report"),
    [
        ({"start": Pointer("words", 8)}, "address must be a multiple of 16"),
        ({"shape": (64, 0, 1)}, "sizes must be"),
        ({"strides": (136, 8192)}, "strides must be"),
        ({"strides": (-128, 8192)}, "strides must be"),
        ({"box": (64, 257, 1)}, "box sides must be"),
        ({"swizzle_bytes": 64}, "must span the swizzle"),
        ({"strides": (144, 8192)}, r"words\+8208: out of bounds"),
    ],
)
def test_bad_tensor_map_is_reported(change, report):
    with pytest.raises(KernelError, match=report):
        run(step("wait_for_tma", tensor=MAP._replace(**change)))


def test_compile_error_names_the_source_line():
    with pytest.raises(KernelError, match=r"probes/faults.cu:1:.*nonsense"):
        run(step("copy_word"), read=lambda file: "nonsense;" + read(file))
