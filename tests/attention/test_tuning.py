"""The table of the Hopper kernels' tiles, and the sweep that writes it."""

import numpy as np
import pytest

import cuflash
from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.pipelines import tile_table
from cuflash._attention.pipelines.hopper_backward import BackwardPass, Passes
from cuflash._attention.pipelines.hopper_forward import ForwardTiles
from cuflash._core.datasheets import named_device
from cuflash.bench import _tune
from cuflash.testing._cases import Case
from tests.support import executors
from tests.support.backends import EMULATED, HOPPER, on

H100 = named_device("H100")
LOW, TALL = ForwardTiles(128, 128, 2, 3, False), ForwardTiles(192, 128, 2, 3, True)
TRANSPOSED_DQ = Passes([BackwardPass("qkv", 128, 80, 2, 2, 2)])


def test_the_shipped_table_is_as_the_sweep_writes_it():
    text = tile_table.shipped()
    assert _tune.dump(tile_table.parse(text), "NVIDIA H100 80GB HBM3") == text


def test_a_table_of_another_version_is_refused():
    with pytest.raises(ValueError, match="version 2"):
        tile_table.parse('{"version": 2}')


def test_a_tall_tile_waits_for_long_sequences():
    problems = _tune.problems(64, 64)
    short, long = (problems[1]._replace(queries=n, keys=n) for n in (256, 16384))
    assert tile_table.ranked(short, {LOW: 1, TALL: 1.17}) == [LOW, TALL]
    assert tile_table.ranked(long, {LOW: 1, TALL: 1.17}) == [TALL, LOW]


@pytest.mark.parametrize(
    ("speed", "kept"), [(0.9, [LOW]), (1.003, [LOW]), (1.07, [LOW, TALL]), (1.5, [TALL])]
)
def test_the_sweep_keeps_the_choices_that_pay(speed, kept):
    problems = [p._replace(queries=n, keys=n) for p in _tune.problems(64, 64) for n in (640, 9984)]
    times = {
        choice: [choice.work(problem) / own for problem in problems]
        for choice, own in ((LOW, 1), (TALL, speed))
    }
    selected = _tune.select(problems, times)
    assert list(selected) == kept
    assert selected.get(TALL, speed) == pytest.approx(speed)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_each_candidate_plans_kernels_of_its_own(direction, dims):
    problem = _tune.problems(*dims)[0]
    choices = _tune.candidates(direction, problem, H100)
    planned = {frozenset(_tune.kernels(direction, choice, problem, H100)) for choice in choices}
    assert len(planned) == len(choices) > 1


@on(HOPPER, EMULATED[0])
def test_the_most_unusual_candidates_match_the_reference(backend):
    choices = {"forward": ForwardTiles(128, 176, 1, 2, True), "backward": TRANSPOSED_DQ}
    for direction, choice in choices.items():
        assert choice in _tune.candidates(direction, _tune.problems(128, 128)[0], H100)
    tuned = {
        usual: _tune.operation_with(direction, choices[direction])
        for usual, direction in ((FORWARD, "forward"), (BACKWARD, "backward"))
    }
    backend = backend.within(lambda: executors.changed(lambda usual, *rest: (tuned[usual], *rest)))
    backend.check(Case("bfloat16", (2,), 250, 400, 2, 2, 128, 128, options={"causal": True}))


@on(HOPPER, EMULATED[0])
def test_a_short_sequence_takes_one_wide_tile(backend):
    case = Case("bfloat16", (2,), 197, 197, 3, 1, 64, 64)
    plan = cuflash.explain(*(case.arrays()[name] for name in "qkv"), device="H100")._passes[0].plan
    assert dict(plan.kernels[0].constants)["kTileK"] == 208
    backend.check(case)


def test_a_length_that_takes_other_passes_compiles_nothing(monkeypatch):
    usual = (("qkv", 128, 64, 2, 2, 2),)
    table = _tune.dump({"backward 128 128": {usual: 1, _tune.launches(TRANSPOSED_DQ): 1.02}}, "")
    monkeypatch.setattr(tile_table, "shipped", lambda: table)
    short, long = (
        cuflash.explain(*[np.empty((1, n, 1, 128), np.float16)] * 3, device="H100")._passes[-1].plan
        for n in (128, 8000)
    )
    assert short.kernels != long.kernels
    assert {*short.kernels, *short.spares} == {*long.kernels, *long.spares}


@pytest.mark.gpu(arch=90)
def test_the_sweep_rewrites_only_its_own_entries(monkeypatch, tmp_path):
    monkeypatch.setattr(_tune, "_SHAPES", [(2, 500, 2, 2, True)])
    every = _tune.candidates
    monkeypatch.setattr(_tune, "candidates", lambda *given: every(*given)[:2])
    _tune.main(["--head-dim", "160", "--out", str(tmp_path / "table.json")])
    table = dict(tile_table.parse((tmp_path / "table.json").read_text()))
    assert table.pop("forward 160 160")
    assert table.pop("backward 160 160")
    assert table == tile_table.parse(tile_table.shipped())
