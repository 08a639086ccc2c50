"""Follows docs/change-a-kernel.md: its own diff, on a copy of the kernels, passes its own check."""

import functools
import re
import shutil
import subprocess

import pytest

from tests.support import ROOT, emulator

PAGE = (ROOT / "docs/change-a-kernel.md").read_text(encoding="utf-8")
BLOCKS = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))

pytestmark = [pytest.mark.emulated, pytest.mark.quick]


@pytest.mark.parametrize("test", ["test_portable", "test_hopper"])
def test_the_diff_passes_the_check(test, monkeypatch, tmp_path):
    kernels = shutil.copytree(ROOT / "kernels_cu", tmp_path / "kernels_cu")
    subprocess.run(["git", "apply"], input=BLOCKS["diff"], text=True, cwd=tmp_path, check=True)

    def read(file):
        return (kernels / file).read_text(encoding="utf-8")

    monkeypatch.setattr(emulator, "run", functools.partial(emulator.run, read=read))
    names = {}
    exec(BLOCKS["python"], names)
    names[test]()
