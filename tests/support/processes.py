"""Python in a process of its own, for what only a fresh start can show."""

import os
import subprocess
import sys
import textwrap

from tests.support import ROOT


def run_python(code, *arguments, **environment):
    """What a fresh process prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
