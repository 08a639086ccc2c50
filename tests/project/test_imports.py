"""The direction of imports, as the contracts in pyproject.toml state it."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT


def test_imports_point_downwards():
    pytest.importorskip("importlinter")
    code = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 0 broken" in done.stdout


def test_tests_import_only_from_support():
    """Also in the code that they give to other processes. A tool may use another."""
    imports = re.compile(r"\b(?:from|import) tests(?:\.| import )(\w+)")
    found = {
        (path.relative_to(ROOT / "tests").parts[0], folder)
        for path in ROOT.glob("tests/**/*.py")
        for folder in imports.findall(path.read_text())
    }
    assert {pair for pair in found if pair[1] != "support"} == {("tools", "tools")}
