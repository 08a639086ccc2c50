"""The package as users install it. No network is used: the dependencies are this Python's."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.support import ROOT

FOLDERS = {
    "cuflash": "cuflash",
    "bench": "cuflash/bench",
    "kernels_cu": "cuflash/kernels_cu",
    "reference": "cuflash/reference",
}


def run(*command, cwd, **environment):
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def require(**major_versions):
    """Skips without these tools. They are not imported, since pip and setuptools clash."""
    for name, major in major_versions.items():
        if not any(
            int(d.version.split(".")[0]) >= major for d in metadata.distributions(name=name)
        ):
            pytest.skip(f"needs {name} {major} or later")


@pytest.fixture(scope="module")
def tracked():
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git and a clone")
    names = run("git", "ls-files", "-z", cwd=ROOT).split("\0")
    return [Path(name) for name in names if name and (ROOT / name).exists()]


@pytest.fixture(scope="module")
def clone(tracked, tmp_path_factory):
    """A repository of the tracked files as they are now, committed or not."""
    require(pip=21, setuptools=71)
    folder = tmp_path_factory.mktemp("clone")
    for path in tracked:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, folder / path, follow_symlinks=False)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    """Built through the source distribution, so that is tested too."""
    require(build=1)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=clone)
    return next(clone.glob("dist/*.whl"))


def test_the_wheel_holds_every_tracked_file_under_one_name(tracked, wheel):
    expected = {
        Path(FOLDERS[path.parts[0]], *path.parts[1:]).as_posix()
        for path in tracked
        if path.parts[0] in FOLDERS and not (ROOT / path).is_symlink()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_shipped_data_is_small_and_credited():
    folder = ROOT / "cuflash" / "_cli" / "data"
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1_000_000
    assert "GPT-2" in (folder / "NOTICE").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "clone"])
def test_the_demo_runs_outside_the_checkout(origin, request, tmp_path):
    source, site = request.getfixturevalue(origin), tmp_path / "site"
    requirement = f"git+{source.as_uri()}" if origin == "clone" else source
    install = (
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
    )
    run(sys.executable, "-m", *install, requirement, cwd=tmp_path)
    outside = {"cwd": tmp_path, "PYTHONPATH": str(site)}

    script = (
        "import cuflash, numpy; q = numpy.empty((8, 1, 64), 'float16');"
        "print(cuflash.__file__, cuflash.explain(q, q, q, device='H100').source)"
    )
    printed = run(sys.executable, "-c", script, **outside)
    assert printed.startswith(str(site))
    assert "__global__" in printed
    report = json.loads(run(site / "bin" / "cuflash", "demo", "--json", **outside))
    assert report["errors"]["out"]["over_floor"] < 1.5


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("nvidia_smi", "demo", "test"),
    [
        ("echo 580.65.06; echo 580.65.06", ".[cuda13]", ".[dev,cuda13] jax[cuda13]"),
        ("echo 550.54.15", ".[cuda12]", ".[dev,cuda12] jax[cuda12]"),
        ("echo 470.256.02", ".", ".[dev]"),
        ("echo NVIDIA-SMI has failed.; exit 9", ".", ".[dev]"),
    ],
)
def test_make_chooses_the_extras_from_the_driver(tmp_path, nvidia_smi, demo, test):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    # A bare environment, since this may itself run under `make test CUDA=13`.
    make = ("env", "-i", f"PATH={tmp_path}:{os.environ['PATH']}", "make", "--dry-run")
    for target, requirements in (("demo", demo), ("test", test)):
        commands = run(*make, target, f"VENV={tmp_path / 'venv'}", cwd=ROOT)
        assert commands.split('"')[-2 * len(requirements.split()) :: 2] == requirements.split()
