"""The command line: `demo`, `info`, and what every command does with a mistake."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cuflash
from cuflash import testing
from cuflash._cli import demo, info, main
from cuflash._cuda.device import UnavailableError
from cuflash.testing import _fuzz
from tests.support import ROOT


@pytest.fixture
def file(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"q": (2, 150, 4, 16), "k": (2, 200, 2, 16), "v": (2, 200, 2, 16)}
    arrays = {name: random.standard_normal(s).astype(np.float16) for name, s in shapes.items()}
    np.savez(tmp_path / "[red]mine.npz", **arrays)
    return str(tmp_path / "[red]mine.npz")


@pytest.fixture
def no_gpu(monkeypatch):
    def find_device(ordinal=0):
        raise UnavailableError("the GPU is unplugged")

    monkeypatch.setattr(demo, "find_device", find_device)
    monkeypatch.setattr(info, "find_device", find_device)


def report(capsys, *argv, status=0):
    assert main([*argv, "--json"]) == status
    return json.loads(capsys.readouterr().out)


def test_demo_on_the_shipped_activations_is_at_the_rounding_floor(capsys):
    result = report(capsys, "demo", "--backend", "numpy")
    assert (result["backend"], result["checked"]) == ("numpy", "every element")
    assert list(result["errors"]) == ["out", "dq", "dk", "dv"]
    assert all(1 <= error["over_floor"] < 1.1 for error in result["errors"].values())
    assert result["peak_bytes"] >= 4 * 2 * np.prod(result["shapes"]["q"])  # the four results


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_demo_runs_on_the_gpu(capsys, backend, dtype):
    result = report(capsys, "demo", "--backend", backend, "--dtype", dtype)
    assert result["backend"] in {"hopper", "portable"}
    assert all(1 <= error["over_floor"] < 3.5 for error in result["errors"].values())
    assert result["peak_bytes"] >= 4 * 2 * np.prod(result["shapes"]["q"])


def test_demo_says_why_it_is_not_on_a_gpu(capsys, no_gpu, file):
    assert main(["demo", file]) == 0
    text = capsys.readouterr().out
    for words in ("the GPU is unplugged", "numpy", "[red]mine.npz", "T=150 S=200", "floor"):
        assert words in text


def test_demo_does_not_fall_back_from_a_forced_backend(capsys, no_gpu, file):
    assert main(["demo", file, "--backend", "hopper"]) == 1
    assert capsys.readouterr() == ("", "cuflash demo: the GPU is unplugged\n")


def test_demo_checks_a_sample_of_a_long_input(capsys, monkeypatch, no_gpu, file):
    monkeypatch.setattr(demo, "_CHECKED_SCORES", 1000)
    result = report(capsys, "demo", file, "--no-causal", "--scale", "0.3", "--dtype", "bfloat16")
    assert (result["checked"], result["dtype"]) == ("48 queries of 4 head(s)", "bfloat16")
    assert all(1 <= error["over_floor"] < 1.1 for error in result["errors"].values())


@pytest.mark.parametrize(("factor", "words"), [(1.2, "by 20%"), (np.nan, "out is not finite")])
def test_demo_fails_on_a_wrong_result(capsys, monkeypatch, no_gpu, file, factor, words):
    right = cuflash.attention_vjp

    def wrong(*arrays, **options):
        out, backward = right(*arrays, **options)
        return out * factor, backward

    monkeypatch.setattr(cuflash, "attention_vjp", wrong)
    assert words in report(capsys, "demo", file, status=1)["failures"][0]


def test_demo_has_no_ratio_where_the_exact_result_is_zero(capsys, no_gpu, tmp_path):
    np.savez(tmp_path / "one.npz", **dict.fromkeys("qkv", np.ones((1, 8), np.float32)))
    errors = report(capsys, "demo", str(tmp_path / "one.npz"))["errors"]
    assert errors["dq"] == {"relative": None, "over_floor": None}


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["demo", "absent.npz"], "absent.npz: No such file"),
        (["demo", "."], "Is a directory"),
        (["demo", "--scale", "nan", "--backend", "numpy"], "scale is nan"),
        (["bench", "cores"], "no suite 'cores'; choose from quick, core"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(capsys, argv, words):
    assert main(argv) == 2
    out, err = capsys.readouterr()
    assert not out
    assert words in err
    assert err.count("\n") == 1


def test_info_reports_a_missing_gpu_and_succeeds(capsys, no_gpu):
    result = report(capsys, "info")
    assert (result["gpus"], result["problems"][0]) == ([], "the GPU is unplugged")
    assert result["packages"]["numpy"] == np.__version__
    assert main(["info"]) == 0
    assert "the GPU is unplugged" in capsys.readouterr().out


@pytest.mark.gpu
def test_info_finds_the_gpu(capsys):
    result = report(capsys, "info")
    assert result["gpus"][0]["arch"] >= 80
    assert float(result["driver_cuda"]) >= 12
    assert main(["info"]) == 0
    assert result["gpus"][0]["name"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("installed", "cuda", "nvrtc", "advice"),
    [
        ("", None, None, [".[bench]"]),
        ("jax matplotlib", None, None, []),
        ("jax matplotlib", (12, 4), None, [".[cuda12]", "jax[cuda12]"]),
        ("jax matplotlib cupy-cuda13x jax-cuda13-plugin", (13, 0), (13, 0), []),
        ("jax matplotlib cupy-cuda13x jax-cuda13-plugin", (13, 0), None, [".[cuda13]"]),
        ("jax matplotlib cupy-cuda13x jax-cuda12-plugin", (12, 8), (13, 0), ["uninstall"]),
        ("jax matplotlib cupy-cuda12x jax-cuda12-plugin", (13, 0), (12, 4), ["NVRTC 12.9"]),
    ],
)
def test_info_says_what_to_install(installed, cuda, nvrtc, advice):
    lines = info.advise(dict.fromkeys(installed.split(), "1"), cuda, nvrtc)
    assert all(words in line for words, line in zip(advice, lines, strict=True))


def in_a_new_python(code, *argv, **options):
    command = [sys.executable, "-c", code, *argv]
    return subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.slow
def test_the_commands_work_without_the_optional_packages(file):
    code = (
        "import runpy, sys; sys.modules.update(cupy=None, jax=None, matplotlib=None);"
        "from cuflash._cli import main;"
        "assert (main(['demo', sys.argv.pop()]), main(['info'])) == (0, 0);"
        "runpy.run_module('cuflash', run_name='__main__')"
    )
    done = in_a_new_python(code, "bench", file, stdout=subprocess.PIPE)
    assert done.returncode == 2, done.stderr
    for words in ("not on a GPU", "no GPU", 'jax is missing: pip install ".[bench]"'):
        assert words in done.stdout + done.stderr


FULL = "cannot write to standard output: No space left on device\n"
FAILING = ["fuzz", "--target", "tests.support.fuzz_targets:returns_nothing", "--seed", "0"]


@pytest.fixture
def on_a_full_disk(monkeypatch, tmp_path, capsys, no_gpu):
    """Runs a command, and returns its status and its errors. Closing stands for Python's exit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(_fuzz, "_SHRINK_TRIALS", 0)

    def run(*argv):
        with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
            return main(argv), capsys.readouterr().err

    return run


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_full_standard_output_gets_one_line_and_status_2(on_a_full_disk, file, form):
    finding = str(ROOT / "tests" / "support" / "findings" / "paged.json")
    fuzz = ["fuzz", "--backend", "numpy", "--variants", "1", "--examples", "1", "--seed", "0"]
    for argv in (["info"], ["demo", file], ["replay", finding], fuzz):
        assert on_a_full_disk(*argv, *form) == (2, f"cuflash {argv[0]}: {FULL}")


@pytest.mark.parametrize("argv", [["--version"], ["fuzz", "--help"]])
def test_so_does_help(on_a_full_disk, argv):
    assert on_a_full_disk(*argv) == (2, f"cuflash: {FULL}")


@pytest.mark.slow
def test_python_adds_nothing_as_it_exits():
    with open("/dev/full", "w") as full:
        code = "import runpy; runpy.run_module('cuflash', run_name='__main__')"
        done = in_a_new_python(code, "--version", stdout=full)
    assert (done.returncode, done.stderr) == (2, f"cuflash: {FULL}")


def test_a_reader_that_leaves_is_no_error_to_report(no_gpu, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["info"]) == 1
    assert not capsys.readouterr().err


def test_a_finding_outlives_a_full_standard_output(on_a_full_disk):
    status, errors = on_a_full_disk(*FAILING)
    assert status == 1
    assert "`cuflash replay cuflash_finding.json`" in errors
    assert errors.endswith(FULL)
    with pytest.raises(AssertionError, match="out is a NoneType"):
        testing.replay("cuflash_finding.json")


@pytest.mark.usefixtures("on_a_full_disk")
def test_a_finding_that_cannot_be_saved_is_still_reported(capsys):
    Path("full").symlink_to("/dev/full")
    assert main([*FAILING, "--save", "full"]) == 1
    out, err = capsys.readouterr()
    assert "out is a NoneType" in out
    assert err == "cuflash fuzz: found a fault; cannot write to full: No space left on device\n"


def test_any_other_file_that_cannot_be_written_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(info, "run", lambda arguments: Path("/dev/full").write_text("report"))
    assert main(["info"]) == 2
    assert capsys.readouterr().err == "cuflash info: [Errno 28] No space left on device\n"
