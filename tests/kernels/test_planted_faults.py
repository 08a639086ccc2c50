"""A wrong kernel fails without a GPU: faults planted in the source make the usual check fail."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

from cuflash._cuda.source import read_source
from cuflash._matmul import hopper as matmul_hopper
from cuflash.testing._cases import Case
from tests.support import emulator
from tests.support.backends import EMULATED, EMULATED_MATMUL
from tests.support.emulator import KernelError

pytestmark = pytest.mark.emulated

BACKENDS = {backend.family: backend for backend in EMULATED}
# Several tiles each way, ragged at the ends, so that maxima move and rings wrap around.
CASE = Case(queries=200, keys=530, options={"causal": True})


class Fault(NamedTuple):
    """`wrong` takes the place of the first `right` in `file`. `report` must then be raised."""

    file: str
    right: str
    wrong: str
    error: type[Exception]
    report: str

    def read(self, file):
        text = read_source(file)
        return text.replace(self.right, self.wrong, 1) if file == self.file else text

    def plant(self, monkeypatch):
        assert self.right in read_source(self.file), "the source has changed: plant the fault anew"
        monkeypatch.setattr(emulator, "run", functools.partial(emulator.run, read=self.read))


FORWARD, BACKWARD = (
    "attention/pipelines/hopper_forward.cu",
    "attention/pipelines/hopper_backward.cu",
)
MASK_BOUND = Fault(
    "attention/common/scores.cuh",
    "(seen.end - ",
    "(seen.end + 1 - ",
    AssertionError,
    r"out\[.* it must be",
)
FAULTS = {
    ("hopper", "wrong mask bound"): MASK_BOUND,
    ("hopper", "missing rescale"): Fault(
        FORWARD,
        "if (restart) rescale = kLongSums ? Rescale{1, 1} : normalise;",
        "rescale = restart ? normalise : Rescale{1, 1};",
        AssertionError,
        r"out\[.* it must be",
    ),
    ("hopper", "missing wait for V"): Fault(
        FORWARD,
        "shared.v_ring.acquire(v_at);",
        ";",
        KernelError,
        "still copying|still in flight",
    ),
    ("hopper", "missing wait for a product"): Fault(
        FORWARD,
        "finish_products<1>(s);",
        "finish_products<2>(s);",
        KernelError,
        "accumulator of a wgmma that is still in flight",
    ),
    ("hopper", "missing wait for a free stage"): Fault(
        "hopper/ring.cuh",
        "mbarrier_wait(empty[cursor.stage()], cursor.parity() ^ 1);",
        "",
        KernelError,
        "one arrival too many|still in flight",
    ),
    ("hopper", "missing fence in the backward pass"): Fault(
        BACKWARD,
        "fence_async_proxy();",
        "",
        KernelError,
        "no fence_async_proxy",
    ),
    ("hopper", "V released early"): Fault(
        FORWARD,
        "finish_products<0>(o, p);\n    shared.v_ring.release(v_at);",
        "shared.v_ring.release(v_at); finish_products<0>(o, p);",
        KernelError,
        "overwrote while it was in flight|an operand of a wgmma",
    ),
    ("hopper", "P packed early"): Fault(
        FORWARD,
        "finish_products<0>(o, p);",
        "pack_fragment<Element>(p, s); finish_products<0>(o, p);",
        KernelError,
        "overwrites the registers of A",
    ),
    ("hopper", "dS released early"): Fault(
        BACKWARD,
        "ds, k);\n    }\n  }\n\n  DEVICE void add(const Product& dq) {\n"
        "    const Destination destination = shared.ds_destinations[reading.stage()];\n"
        "    shared.ds_ring.release(reading);",
        "ds, k); } destination = shared.ds_destinations[reading.stage()];"
        "shared.ds_ring.release(reading); }"
        "Destination destination; DEVICE void add(const Product& dq) {",
        KernelError,
        "an operand of a wgmma",
    ),
    ("portable", "wrong mask bound"): MASK_BOUND,
    ("portable", "missing rescale"): Fault(
        "attention/pipelines/portable_forward.cu",
        ".apply(o[slab]);",
        ";",
        AssertionError,
        r"out\[.* it must be",
    ),
    ("portable", "missing wait for a tile"): Fault(
        "attention/sources/plane.cuh", "copy_async_wait<0>();", "", KernelError, "in flight"
    ),
    ("portable", "missing barrier in the backward pass"): Fault(
        "attention/pipelines/portable_backward.cu",
        "finish_loads();\n      const Visit",
        "const Visit",
        AssertionError,
        r"dk\[.* it must be",
    ),
}


@pytest.mark.parametrize("family", sorted({family for family, _ in FAULTS}))
def test_sound_kernels_pass(family):
    BACKENDS[family].check(CASE)


@pytest.mark.parametrize(("family", "name"), FAULTS)
def test_planted_fault_fails(monkeypatch, family, name):
    fault = FAULTS[family, name]
    fault.plant(monkeypatch)
    with pytest.raises(fault.error, match=fault.report):
        BACKENDS[family].check(CASE)


def release_early(monkeypatch, file, wait, release, refill, producer=None):
    """Moves `release` ahead of the `wait` before it, and expects a report at the line `refill`.

    That is in the same file, or in `producer`.
    """
    text = read_source(file)
    start = text.index(wait)
    between = text[start : text.index(release, start)]
    producer = producer or file
    line = read_source(producer).count("\n", 0, read_source(producer).index(refill)) + 1
    report = rf"thread \d+: overwrites shared\+\d+, an operand of a wgmma.*{producer}:{line}\b"
    Fault(file, between + release, release + between, KernelError, report).plant(monkeypatch)
    return pytest.raises(KernelError, match=report)


RELEASES = {  # ring -> the file, the wait, the release and the refill
    "k": (FORWARD, "finish_products<1>(s);", "shared.k_ring.release(k_at);", "source.load("),
    "q": (
        FORWARD,
        "finish_products<1>(s);",
        "if (ends_work) shared.q_ring.release(q_at);",
        "queries.load(",
        "attention/pipelines/forward_producer.cuh",
    ),
    "score columns": (
        BACKWARD,
        "if constexpr (kNeedsDs) finish_products<0>(score_gradient, ds);",
        "shared.score_column_ring.release(at.score_column);",
        ".load(scores,",
    ),
}


@pytest.mark.parametrize("ring", RELEASES)
@pytest.mark.quick
def test_stage_released_early_fails(monkeypatch, ring):
    """Even where the producer's wait for another ring keeps the result right, as V's does for K."""
    keys = 100 if ring == "q" else 530  # Q's ring runs ahead only of short works
    many_works = Case(queries=200, keys=keys, kv_heads=8)
    with release_early(monkeypatch, *RELEASES[ring]):
        BACKENDS["hopper"].check(many_works)


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
def test_stage_released_early_in_matmul_fails(monkeypatch, cluster):
    tiles = matmul_hopper.Tiles(64, cluster, 1)
    monkeypatch.setattr(matmul_hopper, "choose_tiles", lambda *_: tiles)
    places = "matmul/hopper.cu", "wgmma_wait<1>();", "release();", "stage.a.load("
    with release_early(monkeypatch, *places):
        EMULATED_MATMUL.matmul(np.ones((256, 1024), "float16"), np.ones((1024, 128), "float16"))
