"""Findings that users keep: they go on failing until the fault is mended, and no longer.

The scripts in findings/ are as `cuflash fuzz` of commit 508c440 wrote them. Never edit them:
between them they make every import that such a script can. The JSON files beside them are the same
findings, saved as version 1.
"""

import json
import os
import runpy
import subprocess
import sys
import types
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuflash
from cuflash import testing
from cuflash._cli import main
from cuflash._cuda.device import UnavailableError
from cuflash.testing import _calls, _findings, _fuzz, _subjects
from cuflash.testing._fuzz import Finding
from cuflash.testing._palette import KernelVariant, kernel_variant
from tests.support import ROOT

KEPT = ROOT / "tests" / "support" / "findings"
# The CRC-32 of each script's arrays, as that commit built them.
CHECKSUMS = {
    "target": 0x3CD97DEF,
    "paged": 0x47909ADE,
    "packed": 0x07750C26,
    "segments": 0xD7D9C08C,
}


@pytest.fixture
def faults(monkeypatch):
    """While this list is not empty, cuflash and `mine:attention` end their output with a NaN."""
    faults = []

    def spoiled(out):
        if faults:
            out[(-1,) * out.ndim] = np.nan
        return out

    def call(*arguments, **options):
        results = _calls.call(*arguments, **options)
        return results | {"out": spoiled(results["out"])}

    def attention(q, k, v, scale, block_mask, score_mod):
        options = {"scale": scale, "block_mask": block_mask, "score_mod": score_mod}
        return spoiled(cuflash.attention(q, k, v, **options))

    monkeypatch.setattr(_subjects, "call", call)
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(attention=attention))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return faults


def checksum(arrays):
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))


@pytest.mark.parametrize("name", CHECKSUMS)
def test_a_released_script_builds_the_same_arrays_and_fails_only_on_a_fault(name, faults, capsys):
    script = KEPT / f"{name}.py.txt"
    arrays = runpy.run_path(str(script))["case"].arrays()
    assert capsys.readouterr().out == "The finding is gone.\n"
    assert checksum(arrays) == CHECKSUMS[name]
    faults.append(name)
    with pytest.raises(AssertionError, match=r"^out\[.* is nan") as failure:
        runpy.run_path(str(script))
    assert str(failure.value).partition(" ± ")[0] in script.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", CHECKSUMS)
def test_a_finding_of_version_1_holds_the_same_arrays_and_fails_only_on_a_fault(name, faults):
    path = KEPT / f"{name}.json"
    assert checksum(_findings.read(path).arrays()) == CHECKSUMS[name]
    assert testing.replay(path) <= 1
    faults.append(name)
    with pytest.raises(AssertionError, match=r"^out\[.* is nan") as failure:
        testing.replay(path)
    assert json.loads(path.read_bytes())["message"].startswith(str(failure.value).split(" ± ")[0])


VARIANTS = [kernel_variant("test", number, ["float16", "bfloat16"]) for number in range(16)]
VARIANTS += [KernelVariant("paged", "float16", 32, 32, features=("pages", "choices"))] * 4


@given(st.one_of([variant.cases(40) for variant in VARIANTS if variant.kind != "split"]))
def test_a_saved_finding_has_the_same_options_and_the_same_bytes_in_and_around_its_arrays(case):
    finding = Finding(_subjects.Trial(_subjects.Backend("numpy"), case), "")
    saved = _findings.read(json.loads(_findings.as_json(finding)))
    assert (repr(saved.options), saved.return_lse) == (repr(case.options), case.return_lse)
    for old, new in zip(case.arrays().values(), saved.arrays().values(), strict=True):
        assert (old.dtype, old.shape, old.strides) == (new.dtype, new.shape, new.strides)
        assert all(map(np.array_equal, _calls.memory_of(old), _calls.memory_of(new)))
        assert old.ctypes.data % 16 == new.ctypes.data % 16


TEXT = (KEPT / "target.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_finding_that_windows_saved_again_is_the_same(encoding, faults, tmp_path):
    (tmp_path / "f.json").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert testing.replay(tmp_path / "f.json") == testing.replay(KEPT / "target.json")
    assert testing.load_finding(str(tmp_path / "f.json")).arguments()["q"].shape == (1, 15, 1, 8)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "", "is not JSON"),
        (TEXT[900:], "", "may be cut short"),
        (TEXT, "[1]", "is not a finding"),
        ("cuflash finding", "other", "is not a finding"),
        ('"version": 1', '"version": 2', "has version 2, and cuflash .* upgrade cuflash"),
        ('"version": 1,', "", "has version None"),
        ('"return_lse"', '"x"', "is damaged: it lacks 'return_lse'"),
        ('"q"', '"x"', "is damaged"),
        ('"causal"', '"casual"', "is damaged: .*'casual'"),
        ('"float32"', '"object"', "'object' is none of"),
        ('"offset": 256', '"offset": 99999', "is damaged"),
        (json.loads(TEXT)["arrays"]["q"]["memory"][100:104], "AAAA", "is damaged"),
        ("score + gain", "score - gain", "does not know"),
        ('"arrays": "numpy"', '"arrays": "other"', "'other' is none of"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_or_newer_file_gets_one_line_and_status_2(old, new, message, tmp_path, capsys):
    (path := tmp_path / "f.json").write_text(TEXT.replace(old, new, 1))
    with pytest.raises(ValueError, match=message) as failure:
        testing.replay(path)
    assert main(["replay", str(path)]) == 2
    assert capsys.readouterr() == ("", f"cuflash replay: {failure.value}\n")
    assert str(failure.value).startswith(str(path))


def test_the_command_tells_a_fault_from_its_absence_and_from_no_answer(faults, capsys):
    def verdict(status):
        assert main(["replay", str(KEPT / "target.json"), "--json"]) == status
        return json.loads(capsys.readouterr().out)["verdict"]

    def declines(q, k, v):
        raise testing.Declined

    assert verdict(0) == "clean"
    faults.append("one")
    assert verdict(1) == "failed"
    sys.modules["mine"].attention = declines
    assert verdict(3) == "inconclusive"
    del sys.modules["mine"].attention
    assert main(["replay", str(KEPT / "target.json")]) == 2
    assert "cannot load mine:attention" in capsys.readouterr().err


def test_a_missing_gpu_is_not_the_fault(monkeypatch, tmp_path, capsys):
    absent = mock.Mock(side_effect=UnavailableError("no driver"))
    monkeypatch.setattr(_findings, "find_device", absent)
    monkeypatch.setattr(_subjects, "find_device", absent)
    (path := tmp_path / "f.json").write_text(
        (KEPT / "paged.json").read_text().replace("numpy", "hopper")
    )
    assert main(["replay", str(path)]) == 2
    assert "no driver" in capsys.readouterr().err


def test_from_a_shell_a_new_script_fails_until_the_fault_is_mended(monkeypatch, tmp_path, capsys):
    def python(*argv):
        paths = {"PYTHONPATH": str(ROOT), "PYTHONSAFEPATH": "1"}
        command = [sys.executable, "-B", *argv]
        return subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("doubled.py").write_text(
        "import cuflash\nf = lambda q, k, v: 2 * cuflash.attention(q, k, v)"
    )
    monkeypatch.setattr(_fuzz, "_SHRINK_TRIALS", 0)
    assert main(["fuzz", "--target", "doubled:f", "--script", "again.py", "--seed", "0"]) == 1
    assert not [*Path().glob("*.json")]
    assert "._" not in Path("again.py").read_text()  # it names nothing private
    message = python("again.py").stderr.partition("AssertionError: ")[2].strip()
    assert message.startswith("out[")
    assert message in capsys.readouterr().out
    sys.modules["doubled"].f = cuflash.attention
    runpy.run_path("again.py")
    assert capsys.readouterr().out == "The finding is gone.\n"
    del sys.modules["doubled"]
