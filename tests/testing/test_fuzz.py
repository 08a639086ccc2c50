"""`cuflash fuzz`: what it finds, what it passes, its script and its exit status."""

import itertools
import json
import os
import runpy
import sys
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings

from cuflash import testing
from cuflash._attention import cpu as _cpu
from cuflash._attention import cpu_tangents, cpu_weights
from cuflash._cli import main
from cuflash._core.datasheets import named_device
from cuflash._core.operation import Operation
from cuflash._core.plan import Policy
from cuflash._cuda.device import UnavailableError
from cuflash.bench import _tune
from cuflash.testing import _fuzz, _jobs, _subjects
from cuflash.testing._palette import KernelVariant
from cuflash.testing._subjects import Backend, Trial, backend_trials
from tests.support import ROOT
from tests.support.fuzz_targets import FAULTS

TINY = ("--max-length", "20", "--head-dim", "8")
RESEARCH_SHAPES = (
    *("--equal-lengths", "--equal-heads", "--equal-dims"),
    *("--length-multiple", "32", "--always", "causal"),
)


@pytest.fixture
def fuzz(monkeypatch, tmp_path, capsys):
    """Runs the command in an empty folder, and returns its report."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(_subjects, "_LONGEST", 140)

    def fuzz(target, *argv, status, shrinks=0):
        monkeypatch.setattr(_fuzz, "_SHRINK_TRIALS", shrinks)
        chosen = ["--target", f"tests.support.fuzz_targets:{target}"] if target else []
        chosen += ["--max-length", "140"] if target else []  # unless `argv` has another
        code = main(["fuzz", "--json", "--seed", "0", *chosen, *argv])
        printed = capsys.readouterr()
        assert code == status, printed
        assert len([*Path().glob("cuflash_finding.*")]) == 2 * (status == 1)
        return json.loads(printed.out)

    return fuzz


@pytest.mark.parametrize("fault", FAULTS)
def test_finds_a_planted_fault_within_200_examples(fuzz, fault):
    report = fuzz(fault, "--examples", "200", status=1)
    assert report["finding"]["message"].startswith("out[")
    with pytest.raises(AssertionError, match=r"^out\["):
        testing.replay(report["finding"]["save"])


@pytest.mark.slow
def test_passes_a_correct_function(fuzz):
    report = fuzz("correct", status=0)
    assert (report["examples"], report["options"]) == (200, ["scale", "causal", "kv_lengths"])
    assert 0.1 < report["worst"] <= 1


def test_a_research_kernel_gets_only_the_shapes_that_it_takes(fuzz):
    assert (
        fuzz("research", *RESEARCH_SHAPES, "--max-length", "70", "--examples", "30", status=0)[
            "verdict"
        ]
        == "clean"
    )


def test_a_seed_repeats_a_run(fuzz):
    first, second = (fuzz("correct", *TINY, "--examples", "10", status=0) for _ in range(2))
    assert first["worst"] == second["worst"]


def test_a_target_gets_only_the_options_that_it_names(fuzz):
    assert fuzz("names_nothing", *TINY, "--examples", "5", status=0)["options"] == []


def test_can_draw_every_option_for_a_target(fuzz):
    report = fuzz(None, "--target", "cuflash:attention", *TINY, "--examples", "30", status=0)
    assert {"cu_seqlens", "block_mask", "seed", "score_mod"} < set(report["options"])


def test_a_run_that_its_time_cuts_short_is_not_clean(fuzz):
    report = fuzz("correct", "--seconds", "1e-9", status=3)
    assert (report["examples"], report["verdict"]) == (0, "inconclusive")
    assert report["failures"] == [f"inconclusive: {report['doubt']}"]


def test_a_few_examples_in_the_time_given_succeed_but_are_not_called_clean(fuzz, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__)  # a second for each look at it
    monkeypatch.setattr("cuflash.testing._fuzz.time", clock)
    report = fuzz("correct", *TINY, "--seconds", "5", status=0)
    assert 0 < report["examples"] < 30
    assert (report["verdict"], report["failures"]) == ("inconclusive", [])


@pytest.mark.usefixtures("fuzz")
def test_a_handful_that_was_asked_for_succeeds_but_is_not_called_clean(capsys):
    assert main(["fuzz", "--target", "tests.support.fuzz_targets:correct", "--examples", "1"]) == 0
    text = capsys.readouterr().out
    assert "only 1 example(s) ran" in text
    assert "clean" not in text


def test_declined_inputs_are_counted_apart_from_the_examples(fuzz):
    report = fuzz("declines_few", *TINY, "--examples", "30", status=0)
    assert (report["verdict"], report["examples"]) == ("clean", 30)
    assert report["declined_because"] == {"not for five keys": report["declined"]}


def test_a_run_that_is_mostly_declined_is_not_clean(fuzz):
    report = fuzz("declines_most", *TINY, "--examples", "40", status=3)
    assert (report["verdict"], report["declined"]) == ("inconclusive", 40)
    assert f"declined 40 of {40 + report['examples']}" in report["doubt"]


def test_a_finding_does_not_shrink_to_a_declined_input(fuzz):
    report = fuzz("wrong_beyond_what_it_declines", *TINY, status=1, shrinks=100)
    assert report["verdict"] == "failed"
    assert "(1, 5, 1, 8)" in report["finding"]["arguments"]["k"]


def test_a_target_may_overwrite_its_inputs(fuzz):
    assert fuzz("overwrites_its_inputs", *TINY, "--examples", "3", status=0)["worst"] <= 1


def test_shrinks_a_failure(fuzz):
    finding = fuzz("raises", status=1, shrinks=300)["finding"]
    assert finding["message"] == "raised IndexError: too many keys"
    assert "(1, 41, 1, 8)" in finding["arguments"]["k"]


def test_does_not_shrink_once_every_call_fails(fuzz, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    fuzz("breaks_for_good", status=1, shrinks=300)
    del os.environ["BROKEN"]
    with pytest.raises(RuntimeError, match="illegal address"):
        runpy.run_path("cuflash_finding.py")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("wrong_shape", "out has shape"),
        ("returns_nothing", "out is a NoneType"),
        ("exits", "raised SystemExit"),
        ("research", "raised AssertionError: assert q.shape"),
    ],
)
def test_a_misbehaving_target_is_a_finding(fuzz, target, message):
    assert fuzz(target, status=1)["finding"]["message"].startswith(message)


@pytest.mark.slow
def test_checks_the_gradients_of_a_jax_target(fuzz):
    pytest.importorskip("jax")
    fuzz("jax_correct", "--arrays", "jax", *TINY, "--examples", "3", status=0)
    report = fuzz("jax_wrong_gradient", "--arrays", "jax", *TINY, status=1)
    assert report["finding"]["message"].startswith("dk[")


@pytest.mark.gpu
def test_gives_a_target_cupy_arrays(fuzz):
    narrow = ("--dtype", "bfloat16", "--head-dim", "64", "--examples", "10")
    fuzz("names_nothing", "--arrays", "cupy", *narrow, status=0)


def test_fuzzes_cuflash_with_its_gradients(fuzz, monkeypatch):
    monkeypatch.setattr(_subjects, "backends", lambda: [Backend("numpy")])
    assert fuzz(None, "--examples", "15", status=0)["fuzzed"] == ["numpy"]
    monkeypatch.setattr(_cpu, "_residual_step", lambda problem, rounded: 0.01)
    monkeypatch.setattr(_cpu, "_add_to", lambda total, terms: None)
    assert fuzz(None, status=1)["finding"]["message"].startswith("d")


def test_fuzzes_the_weights_and_replays_their_finding(fuzz, monkeypatch):
    monkeypatch.setattr(_subjects, "backends", lambda: [Backend("numpy")])
    with mock.patch.object(cpu_weights, "_divisor", lambda total: 1.001 * np.maximum(total, 1)):
        finding = fuzz(None, status=1)["finding"]
        assert finding["message"].startswith("weights[")
        with pytest.raises(AssertionError, match=r"^weights\["):
            testing.replay(finding["save"])
    assert testing.replay(finding["save"]) <= 1


def test_fuzzes_the_derivatives(fuzz, monkeypatch):
    monkeypatch.setattr(_subjects, "backends", lambda: [Backend("numpy")])
    monkeypatch.setattr(_fuzz, "_SHRINK_TRIALS", 0)
    monkeypatch.setattr(cpu_tangents, "_divisor", lambda total: 1.01 * np.maximum(total, 1))
    assert fuzz(None, status=1)["finding"]["message"].startswith("t")


@pytest.mark.gpu
def test_fuzzes_the_kernels_in_two_jobs(fuzz):
    narrow = ("--backend", "portable", "--variants", "1", "--examples", "20")
    assert fuzz(None, "--jobs", "2", *narrow, status=0)["examples_of"] == {"portable": 20}


@pytest.mark.slow
def test_jobs_share_the_examples_and_cover_different_variants(fuzz):
    report = fuzz(None, "--backend", "numpy", "--jobs", "2", "--examples", "7", status=0)
    assert (report["jobs"], report["examples"], report["examples_of"]) == (2, 7, {"numpy": 7})
    assert len(set(report["variants"])) == 8


@pytest.mark.slow
def test_each_job_shrinks_its_own_finding(fuzz):
    report = fuzz(
        "raises",
        "--jobs",
        "2",
        "--head-dim",
        "8",
        "--equal-heads",
        "--max-length",
        "1",
        "60",
        status=1,
    )
    assert report["finding"] == report["findings"][0]
    assert len(report["failures"]) == 2
    for finding in report["findings"]:
        assert ", 41, " in finding["arguments"]["k"]
        with pytest.raises(IndexError, match="too many keys"):
            runpy.run_path(finding["script"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "message"),
    [("dies", "ended its process with status 7"), ("hangs", "gave no result")],
)
def test_a_job_that_dies_or_hangs_has_a_finding(fuzz, monkeypatch, target, message):
    if target == "hangs":
        monkeypatch.setattr(_jobs, "_SILENT_SECONDS", 0)
    report = fuzz(target, "--jobs", "2", "--examples", "1", status=1)
    assert report["finding"]["message"].startswith(message)


@pytest.mark.parametrize(
    ("family", "variant", "most"),
    [
        ("hopper", ("tiles", "bfloat16", 128, 128, "default", ("alibi", "matching_sinks")), 7),
        # A bias goes by tiles or by elements, and dbias in one of three ways.
        ("hopper", ("tiles", "bfloat16", 128, 128, "default", ("bias",)), 18),
        ("portable", ("tiles", "float16", 32, 96, "fast", ("positions", "deterministic")), 4),
        ("portable", ("axes", "float32", 64, 64, "default", ("positions",)), 6),
        ("hopper", ("split", "float16", 128, 128), 6),
        # balance.cu, combine.cu, and decode.cu with the stages for equal and for balanced pieces
        ("hopper", ("decode", "float16", 128, 128, "default", ("positions",), range(17, 33)), 4),
        ("portable", ("paged", "float32", 64, 64, "default", ("pages",), range(33, 81)), 3),
        ("portable", ("decode", "float16", 64, 64, "default", ("latent", "fp8"), range(1, 17)), 3),
    ],
)
def test_a_variants_cases_share_their_kernels(family, variant, most):
    backend, variant = Backend(family), KernelVariant(*variant)
    trials = _fuzz.samples(backend_trials(backend, variant), 40)

    def compiled(device):
        found = set().union(*(backend.kernels(trial.case, device) for trial in trials))
        weights = {kernel for kernel in found if kernel.name == "attention_weights"}
        assert len(weights) == 1
        moved = {kernel for kernel in found if kernel.name.endswith(("jvp", "hvp"))}
        assert len(moved) <= (12 if "bias" in variant.features else 5)
        return {
            x for x in found - weights - moved if x.file != "copy.cu"
        }  # all variants share a few

    tuned = named_device("H100")
    one_tile = Policy(tile_table=_tune.dump({}, tuned.name))
    with mock.patch.object(Operation, "plan", partialmethod(Operation.plan, policy=one_tile)):
        assert len(compiled(tuned)) <= most
    kernels = compiled(tuned)
    # A second tile adds a whole forward kernel, a split one, a backward one and its finish.
    assert len(kernels) <= most + (4 if family == "hopper" and variant.kind == "split" else 0)
    names = {kernel.name.removeprefix("attention_") for kernel in kernels}
    telling = {"split": "combine", "decode": "decode", "paged": "decode"}
    assert telling.get(variant.kind, f"{family}_backward") in names
    assert {dict(kernel.constants).get("kBatchAxes", 1) for kernel in kernels} == {
        1 + (variant.kind == "axes")
    }


@settings(max_examples=5)
@given(KernelVariant("paged", "float16", 32, 32, features=("pages",)).cases(100))
def test_a_pool_is_nan_wherever_no_real_key_lies(case):
    given = case.arguments()
    used = np.zeros(case.pool, bool)
    for example in np.ndindex(case.batch):
        pages, rows = np.divmod(np.arange(np.asarray(given["kv_lengths"])[example]), case.pool[1])
        ids = np.asarray(given["page_table"], int)[example][pages]
        used[ids[ids >= 0], rows[ids >= 0]] = True
    for name in ("k", "v"):
        assert (np.isnan(given[name]) == ~used[..., None, None]).all()


@pytest.mark.parametrize("feature", ["pages", "packed_pages"])
def test_some_drawn_tables_have_a_freed_page_before_a_live_one(feature):
    def has_one(case):
        table = np.asarray((case.options | case.operands)["page_table"])
        return ((table[..., :-1] < 0) & (table[..., 1:] >= 0)).any()

    drawn = KernelVariant("paged", "float16", 32, 32, features=(feature,)).cases(300)
    case = find(drawn, has_one, settings=settings(max_examples=1000, phases=[Phase.generate]))
    assert ("cu_seqlens" in case.arguments()) == (feature == "packed_pages")
    assert Trial(Backend("numpy"), case).check() <= 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--target mine", "it must be MODULE:FUNCTION"),
        ("--target no_such_module:f", "No module named 'no_such_module'"),
        ("--target cuflash:no_such", "has no attribute 'no_such'"),
        ("--target cuflash:__version__", "it must take q, k and v"),
        ("--target tests.support.fuzz_targets:needs_less", "it must take q, k and v"),
        ("--target tests.support.fuzz_targets:needs_more", "requires 'block'"),
        ("--examples 0", "--examples is 0"),
        ("--seconds nan", "--seconds is nan"),
        ("--jobs 0", "--jobs is 0"),
        ("--variants -1", "--variants is -1"),
        ("--target cuflash:attention --backend numpy", "--backend is for cuflash's own"),
        ("--arrays jax", "--arrays needs --target"),
        ("--equal-heads", "--equal-heads needs --target"),
        ("--target cuflash:attention --head-dim 0", "--head-dim is [0]"),
        ("--target cuflash:attention --length-multiple 64 --max-length 9", "--max-length is 9"),
        (
            "--target tests.support.fuzz_targets:correct --always bias",
            "needs a parameter of that name",
        ),
        ("--script no/such.py", "cannot write to no/such.py"),
        ("--save .", "it must be a file"),
        ("--save one --script ./one", "they must differ"),
    ],
)
@pytest.mark.usefixtures("fuzz")
def test_a_wrong_call_exits_with_2(argv, message, capsys):
    assert main(["fuzz", *argv.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("fuzz")
@pytest.mark.parametrize("argv", ["--backend hopper", "--target cuflash:attention --arrays cupy"])
def test_a_missing_gpu_is_no_finding(argv, monkeypatch, capsys):
    absent = mock.Mock(side_effect=UnavailableError("no driver"))
    monkeypatch.setattr("cuflash._cli.fuzz.find_device", absent)
    monkeypatch.setattr(_subjects, "find_device", absent)
    assert main(["fuzz", *argv.split()]) == 2
    assert "needs a GPU: no driver" in capsys.readouterr().err


@pytest.mark.usefixtures("fuzz")
def test_hopper_is_left_out_where_the_planner_refuses_it(monkeypatch, capsys):
    found = mock.Mock(return_value=named_device("H100")._replace(nvrtc=(12, 4)))
    monkeypatch.setattr("cuflash._cli.fuzz.find_device", found)
    monkeypatch.setattr(_subjects, "find_device", found)
    assert [backend.name for backend in _subjects.backends()] == ["numpy", "portable"]
    assert main(["fuzz", "--backend", "hopper"]) == 2
    assert "or later, not 12.4" in capsys.readouterr().err


def test_without_hypothesis_the_fix_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    assert main(["fuzz"]) == 2
    assert "pip install" in capsys.readouterr().err
    with pytest.raises(ModuleNotFoundError, match="pip install hypothesis"):
        runpy.run_path(ROOT / "cuflash" / "testing" / "__init__.py")
