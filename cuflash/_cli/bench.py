"""`cuflash bench`."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from cuflash import __version__
from cuflash._cli.info import installed_packages
from cuflash._cli.terminal import (
    UsageError,
    add_out_option,
    make_writable,
    progress_bar,
    require,
    writing,
)
from cuflash._cuda.device import find_device, import_cupy
from cuflash.bench._attention import Shape
from cuflash.bench._cases import PEERS
from cuflash.bench._measure import measure
from cuflash.bench._report import SCHEMA, Record, missing, summarise, tabulate
from cuflash.bench._suites import README, SUITES

SUMMARY = "Check and time cuflash beside cuDNN, FlashAttention-3, unfused attention and cuBLAS."


def configure(parser: argparse.ArgumentParser) -> None:
    default = f"default: {', '.join(README)} on a GPU; small without one"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=default)
    parser.add_argument(
        "--skip", action="append", default=[], choices=PEERS, help="leave a peer out; repeatable"
    )
    parser.add_argument(
        "--redraw", action="store_true", help="measure nothing: read the JSON in --out again"
    )
    add_out_option(parser)
    parser.epilog = "suites:\n" + "\n".join(f"  {n:13}{s.summary}" for n, s in SUITES.items())


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    names, folder = list(dict.fromkeys(arguments.suites)), arguments.out
    for name in names:
        if name not in SUITES:
            raise UsageError(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    if arguments.redraw:
        require("matplotlib", "bench")
        names = names or [name for name in SUITES if (folder / f"{name}.json").exists()]
        saved = [_load(folder / f"{name}.json") for name in names or README]
    else:
        names, xp, device = _choose(names)
    make_writable(folder)
    suites, failures = [], []
    for index, name in enumerate(names):
        try:
            suite = saved[index] if arguments.redraw else _measure(name, xp, device, arguments)
            failures += [
                f"{record['label']}, {record['pass']}: {reason} ({contender})"
                for contender, record, reason in missing(suite["records"])
                if contender not in PEERS
            ]
            suites.append(_report(suite, folder))
        except UsageError:
            raise
        except Exception as error:  # the other suites must still run
            failures.append(f"{name}: {error!r}")
    return {"schema": SCHEMA, "suites": suites, "failures": failures}


def show(report: dict[str, Any], console: Console) -> None:
    for suite in report["suites"]:
        console.print(tabulate(suite["title"], suite["rows"]))
        lines = [*dict.fromkeys(f"{name}, {why}" for name, _, why in missing(suite["records"]))]
        by_dim = {f"head dim {dim}": each for dim, each in suite["by_head_dim"].items()}
        lines += [
            f"{part}: cuflash over the fastest peer, geometric mean {each['geometric_mean']:.3f}, "
            f"worst {each['worst']:.3f}"
            for part, each in {**by_dim, suite["suite"]: suite["over_fastest_peer"]}.items()
            if each
        ]
        console.print(*lines, f"wrote {', '.join(suite['files'])}", sep="\n", soft_wrap=True)


def _choose(names: list[str]) -> tuple[list[str], Any, str]:
    """The suites to run, the library of their arrays, and the name of the device."""
    needs_jax = not names or any("jax" in SUITES[name].needs for name in names)
    for package in ("jax", "matplotlib") if needs_jax else ("matplotlib",):
        require(package, "bench")
    if needs_jax:
        # CuPy's arrays, cuflash's kernels and FlashAttention-3's lie outside XLA's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax

        if jax.default_backend() != "gpu":
            for name in (name for name in names if "gpu" in SUITES[name].needs):
                raise UsageError(
                    f"the suite {name} needs a GPU, and JAX finds none: `cuflash info` says what "
                    "to install, and the suite small runs anywhere"
                )
            return names or ["small"], np, jax.devices()[0].device_kind
    device = find_device().name
    return names or list(README), import_cupy(), device


def _measure(name: str, xp: Any, device: str, arguments: argparse.Namespace) -> Record:
    """The file is rewritten after each case, so that a run that is cut short leaves them."""
    versions, started = {"cuflash": __version__, **installed_packages()}, time.perf_counter()
    suite: Record = {"schema": SCHEMA, "suite": name, "device": device, "versions": versions}
    if xp is not np:
        xp.get_default_memory_pool().free_all_blocks()  # XLA may need what the last suite held
    with progress_bar() as progress:
        cases, suite["records"] = list(SUITES[name].cases(xp)), []
        records = measure(xp, cases, [*arguments.skip, *SUITES[name].skip])
        for record in progress.track(records, len(cases), description=name):
            suite["records"].append(record)
            suite["complete"] = len(suite["records"]) == len(cases)
            suite["elapsed_seconds"] = time.perf_counter() - started
            _save(suite, arguments.out)
    return suite


def _report(suite: Record, folder: Path) -> Record:
    """Adds what follows from the records, and writes the JSON and the plots."""
    from matplotlib.figure import Figure

    name, records = suite["suite"], suite["records"]
    dims = sorted({record["case"].get("head_dim", 0) for record in records} - {0})
    suite |= {
        "title": f"{name}: {SUITES[name].summary}, on {suite['device']}",
        "rows": [
            {key: None if value != value else value for key, value in row.items()}  # NaN is null
            for row in SUITES[name].rows(records)
        ],
        "over_fastest_peer": summarise(records) if suite["complete"] else None,
        "by_head_dim": {
            str(dim): summarise([r for r in records if r["case"].get("head_dim") == dim])
            for dim in (dims if suite["complete"] and len(dims) > 1 else ())
        },
    }
    files = [_save(suite, folder)]
    for ending, draw in SUITES[name].plots.items():
        canvas = Figure(figsize=(9, 4.2), layout="constrained")
        canvas.suptitle(suite["title"], size="medium")
        draw(canvas, suite)
        files.append(folder / f"{name}{ending}.png")
        with writing(folder):
            canvas.savefig(files[-1], dpi=150)
    return {**suite, "files": list(map(str, files))}


def _save(suite: Record, folder: Path) -> Path:
    path = folder / f"{suite['suite']}.json"
    with writing(folder):
        path.write_text(json.dumps(suite, indent=2, allow_nan=False) + "\n")
    return path


def _load(path: Path) -> Record:
    try:
        suite: Record = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error
    is_ours = isinstance(suite, dict) and suite.get("schema") == SCHEMA
    if not (is_ours and {"suite", "device", "records"} <= suite.keys()):
        raise UsageError(f"{path} lacks what --redraw needs: run `cuflash bench {path.stem}` again")
    if suite["suite"] != path.stem:
        raise UsageError(f"{path} holds the suite {suite['suite']!r}; give it that name again")
    if "complete" not in suite:  # 0.1.0 wrote only whole suites, and records only of attention
        suite["complete"] = True
        suite["records"] = [{"label": Shape(**x["case"]).label, **x} for x in suite["records"]]
    return suite
