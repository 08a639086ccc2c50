"""`cuflash bench`: measuring, the report and the files. No test depends on how long things take."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from cuflash._cli import main
from cuflash.bench import _attention, _timing
from cuflash.bench._attention import Shape
from cuflash.bench._cases import Case, NotRunError, Run, giving
from cuflash.bench._check import Sample
from cuflash.bench._measure import measure
from cuflash.bench._report import summarise
from cuflash.bench._suites import SUITES, Suite, _peers, against_peers
from tests.support import ROOT

jax = pytest.importorskip("jax")
pytest.importorskip("matplotlib")

from cuflash.bench import _jit  # noqa: E402

TINY = Shape(1, 80, 2, 1, 64, True, left=9)
XP = pytest.importorskip("cupy") if _jit.on_gpu() else np


@pytest.fixture(autouse=True)
def one_short_round(monkeypatch):
    monkeypatch.setattr(_timing, "_ROUNDS", 1)
    monkeypatch.setattr(_timing, "_REST_SECONDS", 0)
    monkeypatch.setattr(_timing, "_MOST_CALLS", 1)


@pytest.fixture
def bench(tmp_path):
    return lambda *argv: main(["bench", "--out", str(tmp_path), *argv])


def ones(label="ones", **contenders):
    """A case whose exact result is [1, 1]."""
    return Case(label, contenders, lambda: [Sample("out", ..., np.ones(2))], 0.01, timer="host")


def raising(error):
    def call():
        raise error

    return call


STORED = ROOT / "tests/support/stored/small.json"  # by `cuflash bench small` of 0.1.0
RIGHT, WRONG = giving(np.ones, 2), giving(np.full, 2, -1.0)


def test_a_suite_writes_a_table_json_and_plots(bench, capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(SUITES, "small", _peers("", [TINY], needs="jax"))
    assert bench("small", "--skip", "cudnn") == 0
    text = capsys.readouterr().out
    for words in ("forward+backward", "cuflash-direct", "1x80", "fa3, not run", "geometric mean"):
        assert words in text
    saved = json.loads((tmp_path / "small.json").read_text())
    assert {"suite", "device", "versions"} < set(saved)
    assert (saved["schema"], set(saved["over_fastest_peer"])) == (1, {"geometric_mean", "worst"})
    for record, products in zip(saved["records"], (2, 7), strict=True):
        results = record["results"]
        assert Shape(**record["case"]) == TINY
        assert record["flops"] == 2 * products * 64 * 2 * (45 + 71 * 10)
        assert list(results) == ["cuflash", "fa3", "xla", "cuflash-direct"]
        for result in (results[name] for name in ("cuflash", "xla", "cuflash-direct")):
            assert result["tflops"] * result["seconds"] == pytest.approx(record["flops"] / 1e12)
            assert 0 < result["error"] < 0.01
        assert results["cuflash"]["peak_bytes"] >= 2 * 80 * 6 * 64

    plots = [tmp_path / f"small-{quantity}.png" for quantity in ("speed", "memory")]
    drawn = [plot.read_bytes() for plot in plots]
    assert all(plot.startswith(b"\x89PNG") for plot in drawn)
    plots[0].unlink()
    monkeypatch.setitem(SUITES, "small", SUITES["small"]._replace(cases=None))
    assert bench("--redraw") == 0
    assert [plot.read_bytes() for plot in plots] == drawn
    assert json.loads((tmp_path / "small.json").read_text()) == saved


def test_a_suite_that_the_first_release_saved_is_redrawn(bench, tmp_path):
    shutil.copy(STORED, tmp_path)
    assert bench("--redraw") == 0
    old, new = (json.loads(x.read_text()) for x in (STORED, tmp_path / "small.json"))
    assert new["over_fastest_peer"] == pytest.approx(old["over_fastest_peer"])
    assert [x["results"] for x in new["records"]] == [x["results"] for x in old["records"]]
    assert (tmp_path / "small-speed.png").exists()


@pytest.mark.gpu
def test_cudnn_is_checked_and_timed_on_a_gpu():
    if not _jit.on_gpu():
        pytest.skip("JAX has no CUDA plugin")
    cases = list(against_peers(XP, [Shape(2, 512, 4, 2, 128, True)]))
    for record in measure(XP, cases, skip=["fa3", "xla"]):
        assert [r["status"] for r in record["results"].values()] == ["ok"] * 3, record


def test_a_contender_that_is_wrong_or_fails_is_reported_and_not_timed():
    field = {
        "wrong": giving(np.full, 2, 1.02),
        "not run": raising(NotRunError("no")),
        "out of memory": giving(raising(RuntimeError("RESOURCE_EXHAUSTED: 9 TB"))),
        "failed": lambda: Run(print, results=dict),
        "ok": RIGHT,
    }
    (record,) = measure(np, [ones(**field)])
    for status, result in record["results"].items():
        assert (result["status"], "seconds" in result) == (status, status == "ok")


def test_a_peer_is_wrong_outside_the_sample_or_in_its_gradients_alone(monkeypatch):
    changes = {"NaN": lambda o: o.at[0, 20].set(np.nan), "no gradient": jax.lax.stop_gradient}
    functions = {
        name: lambda shape, change=change: lambda *qkv: change(_jit._unfused(shape)(*qkv))
        for name, change in changes.items()
    }
    monkeypatch.setattr(_jit, "FUNCTIONS", functions)
    monkeypatch.setattr(_attention, "_CHECKED_SCORES", 1)
    records = measure(XP, list(against_peers(XP, [TINY])), skip=["cuflash-direct"])
    statuses = [[result["status"] for result in r["results"].values()] for r in records]
    assert statuses == [["wrong", "ok"], ["wrong", "wrong"]]


def test_only_our_own_failure_fails_the_command_and_it_loses_no_other(bench, capsys, monkeypatch):
    untimable = ones("untimable", cuflash=lambda: Run(raising(OSError()), RIGHT().results))
    suites = {
        "peer": lambda xp: [ones(cuflash=RIGHT, xla=WRONG)],
        "unmade": lambda xp: 1 / 0,
        "ours": lambda xp: [ones("first", cuflash=WRONG), untimable, ones(cuflash=RIGHT)],
    }
    for name, cases in suites.items():
        monkeypatch.setitem(SUITES, name, Suite("", cases, {}, needs="jax"))
    assert bench("peer") == 0
    capsys.readouterr()
    assert bench(*suites, "--json") == 1
    out, err = capsys.readouterr()
    assert "unmade: ZeroDivisionError" in err
    assert "first, forward: wrong: relative error 2" in err
    records = json.loads(out)["suites"][-1]["records"]
    assert [r["results"]["cuflash"]["status"] for r in records] == ["wrong", "failed", "ok"]


def test_an_interrupted_suite_leaves_the_cases_that_it_finished(bench, monkeypatch, tmp_path):
    cases = [ones(cuflash=RIGHT, xla=RIGHT), ones("last", xla=raising(KeyboardInterrupt()))]
    monkeypatch.setitem(SUITES, "cut", Suite("", lambda xp: cases, {}, needs="jax"))
    assert (bench("cut"), bench("cut", "--redraw")) == (130, 0)
    saved = json.loads((tmp_path / "cut.json").read_text())
    assert [row["case"] for row in saved["rows"]] == ["ones"]
    assert (saved["complete"], saved["over_fastest_peer"]) == (False, None)


def test_unfused_attention_is_not_run_where_it_cannot_fit(monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 60 * 2**30})
    monkeypatch.setattr(jax, "devices", lambda: [device])
    with pytest.raises(NotRunError, match="would not fit in XLA's 60 GiB"):
        _jit.FUNCTIONS["xla"](Shape(1, 2**20, 1, 1, 128, True))


def test_only_xla_compiles_under_the_lock():
    held = {}
    for name in _jit.FUNCTIONS:
        _jit.compile_for(name, lambda name=name: held.update({name: _jit._AUTOTUNING.locked()}))
    assert [name for name in held if held[name]] == ["xla"]


@pytest.mark.parametrize(
    ("length", "causal", "status"), [(128, False, "not run"), (128, True, "ok"), (80, False, "ok")]
)
def test_fa3_is_not_run_where_it_would_write_out_of_bounds(monkeypatch, length, causal, status):
    monkeypatch.setattr(_jit, "FUNCTIONS", {"fa3": _jit._unfused})
    cases = list(against_peers(XP, [Shape(1, length, 1, 1, 16, causal)]))
    records = measure(XP, cases, skip=["cuflash-direct"])
    assert [record["results"]["fa3"]["status"] for record in records] == ["ok", status]


@pytest.mark.parametrize("file", ["one.json", "one.png"])
def test_a_file_that_cannot_be_written_ends_the_command(bench, capsys, monkeypatch, tmp_path, file):
    suite = Suite("", lambda xp: [ones(cuflash=RIGHT)], {"": lambda *_: None}, needs="jax")
    monkeypatch.setitem(SUITES, "one", suite)
    (tmp_path / file).mkdir()
    assert bench("one") == 2
    assert f"cannot write to {tmp_path}" in capsys.readouterr().err


def test_mistakes_are_refused_before_any_work(bench, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    (tmp_path / "wide.json").write_text('{"schema": 2}')
    (tmp_path / "fp32.json").write_text('{"schema": 1, "complete": true}')
    shutil.copy(STORED, tmp_path / "quick.json")
    for argv, words in (
        (["small", "--out", str(tmp_path / "wide.json")], "cannot write to"),
        (["small", "core"], "core needs a GPU"),
        (["core", "--redraw"], "cannot read"),
        (["wide", "--redraw"], "run `cuflash bench wide` again"),
        (["fp32", "--redraw"], "run `cuflash bench fp32` again"),
        (["quick", "--redraw"], "holds the suite 'small'"),
    ):
        assert bench(*argv) == 2
        assert words in capsys.readouterr().err
    assert not (tmp_path / "small.json").exists()


def test_the_summary_is_against_the_fastest_peer_and_hides_no_failure():
    def record(**times):
        return {"results": {name: {"seconds": x} if x else {} for name, x in times.items()}}

    records = [record(cuflash=1, cudnn=8, xla=4, direct=2), record(cuflash=3, cudnn=3, xla=None)]
    assert summarise(records) == {"geometric_mean": pytest.approx(2), "worst": 1}
    assert summarise([*records, record(cuflash=None, cudnn=1)]) is None


def test_contenders_take_turns_and_report_the_time_of_one_call(monkeypatch):
    log = []
    costs = {"fast": 0.001, "slower": 0.004, "very slow": 2.0}
    clock = SimpleNamespace(perf_counter=lambda: sum(map(costs.get, log)), sleep=lambda _: None)
    monkeypatch.setattr(_timing, "time", clock)
    monkeypatch.setattr(_timing, "_ROUNDS", 2)
    monkeypatch.setattr(_timing, "_MOST_CALLS", 100)
    calls = {name: lambda name=name: log.append(name) for name in costs}
    assert _timing.race(calls, lambda _: None) == pytest.approx(costs)
    turns = [name for name, before in zip(log, [None, *log], strict=False) if name != before]
    assert turns == [*costs, "fast", "slower", "fast", "slower"]
