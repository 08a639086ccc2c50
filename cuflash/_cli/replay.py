"""`cuflash replay`."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from cuflash._cli.fuzz import load_target, summarise
from cuflash._cli.terminal import INCONCLUSIVE, UsageError, facts, require
from cuflash._cuda.device import UnavailableError

SUMMARY = "Repeat the check of a finding that `cuflash fuzz` saved."

_SCHEMA = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.json")
    parser.epilog = "It imports and runs the target that the file names."


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    require("hypothesis", "testing")
    from cuflash.testing._findings import read
    from cuflash.testing._subjects import Declined, Target, check, outcome_of

    try:
        saved = read(arguments.file)
        saved.require_gpu()
    except OSError as error:
        raise UsageError(f"{arguments.file}: {error.strerror}") from error
    except (ValueError, UnavailableError) as error:  # status 1 would mean that the fault remains
        raise UsageError(str(error)) from error
    with contextlib.redirect_stdout(sys.stderr):  # what a target prints
        if isinstance(saved.subject, Target):
            load_target(saved.subject)
        outcome = outcome_of(lambda: check(saved.subject, saved))
    if isinstance(outcome, Declined):
        verdict, message = INCONCLUSIVE, f"the target declines this input: {outcome}"
    elif isinstance(outcome, str):
        verdict, message = "failed", outcome
    else:
        verdict, message = "clean", f"the largest error is {outcome:.3f} of its tolerance"
    failures = {"failed": ["the fault remains"], INCONCLUSIVE: [message]}
    return {
        "schema": _SCHEMA,
        "verdict": verdict,
        "in": saved.subject.name,
        "message": message,
        "arguments": summarise(saved.arguments()),
        "failures": failures.get(verdict, []),
    }


def show(report: dict[str, Any], console: Console) -> None:
    arguments = "\n".join(f"{name}: {x}" for name, x in report["arguments"].items())
    rows = {"replayed": report["in"], report["verdict"]: report["message"], "arguments": arguments}
    console.print(facts(rows))
