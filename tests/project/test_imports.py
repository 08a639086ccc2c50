"""The direction of imports, as the contracts in pyproject.toml state it."""

import subprocess
import sys
from pathlib import Path

import pytest

import cuflash


def test_imports_point_downwards():
    pytest.importorskip("importlinter")
    code = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    root = Path(cuflash.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 0 broken" in done.stdout
