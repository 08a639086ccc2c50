"""`cuflash accuracy`."""

import argparse
import json
import os
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from cuflash import __version__
from cuflash._cli import npz
from cuflash._cli.info import installed_packages
from cuflash._cli.terminal import add_out_option, make_writable, progress_bar, require, writing

SUMMARY = "Measure error over the rounding floor beside cuDNN and XLA, by dtype, length and scale."

_SCHEMA = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", action="append", choices=npz.DTYPES, help="repeatable; default: all"
    )
    add_out_option(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    require("jax", "bench")
    require("matplotlib", "bench")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from cuflash.bench import _accuracy, _eight_bits

    path = arguments.out / "accuracy.json"
    make_writable(arguments.out)
    with npz.shipped() as shipped:
        gpt2 = npz.read(shipped).arrays
    samples = _accuracy.samples(arguments.dtype or npz.DTYPES, gpt2)
    with progress_bar() as progress:
        rows = list(progress.track(_accuracy.measure(samples), len(samples), description="errors"))
    device = jax.devices()[0].device_kind
    versions = {"cuflash": __version__, **installed_packages()}
    report = {"schema": _SCHEMA, "device": device, "versions": versions, "rows": rows}
    report["eight_bits"] = _eight_bits.trade(gpt2)
    with writing(arguments.out):
        path.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
        files = [path, *_accuracy.plot(device, rows, arguments.out)]
    failures = [line for line in _missing(rows) if line.startswith("cuflash")]
    return {**report, "files": list(map(str, files)), "failures": failures}


def show(report: dict[str, Any], console: Console) -> None:
    rows = report["rows"]
    names = [name for name in rows[0]["errors"] if any(row["errors"][name] for row in rows)]
    title = f"Error over the rounding floor on {report['device']}: out, dq, dk, dv"
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    keys = ("dtype", "data", "length", "logit_scale")
    for heading in (*keys, *names):
        table.add_column(heading.replace("_", " "))
    for row in rows:
        cells = (
            " ".join(f"{x:4.{2 if x < 10 else 0}f}" for x in (row["errors"][name] or {}).values())
            for name in names
        )
        table.add_row(*(str(row[key]) for key in keys), *(cell or "-" for cell in cells))
    console.print(table, _trade(report["eight_bits"]))
    console.print(*_missing(rows), f"wrote {', '.join(report['files'])}", sep="\n", soft_wrap=True)


def _trade(found: dict[str, Any]) -> Table:
    title = "What eight bits cost and gain, in bfloat16"
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("precision", "relative error in layers of GPT-2", f"TFLOP/s, {found['timed']}"):
        table.add_column(heading)
    for name, row in found["precisions"].items():
        errors = " ".join(f"{error:.2%}" for error in row["errors"])
        table.add_row(name, errors, f"{row['tflops']:.0f}" if row["tflops"] else "-")
    return table


def _missing(rows: list[dict[str, Any]]) -> list[str]:
    lines = (f"{name}: {why}" for row in rows for name, why in row["missing"].items())
    return list(dict.fromkeys(lines))
