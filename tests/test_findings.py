"""Findings that users keep: they go on failing until the fault is mended, and no longer.

The scripts in findings/ are as `cuflash fuzz` of commit 508c440 wrote them. Never edit them:
between them they make every import that such a script can.
"""

import runpy
import sys
import types
import zlib
from pathlib import Path

import numpy as np
import pytest

import cuflash
from cuflash.testing import _calls, _subjects

KEPT = Path(__file__).with_name("findings")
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


@pytest.mark.parametrize("name", CHECKSUMS)
def test_a_released_script_builds_the_same_arrays_and_fails_only_on_a_fault(name, faults, capsys):
    script = KEPT / f"{name}.py.txt"
    arrays = runpy.run_path(str(script))["case"].arrays()
    assert capsys.readouterr().out == "The finding is gone.\n"
    assert zlib.crc32(b"".join(arrays[key].tobytes() for key in sorted(arrays))) == CHECKSUMS[name]
    faults.append(name)
    with pytest.raises(AssertionError, match=r"^out\[.* is nan") as failure:
        runpy.run_path(str(script))
    assert str(failure.value).partition(" ± ")[0] in script.read_text(encoding="utf-8")
