"""The `cuflash` command. A subcommand is a module with SUMMARY, `configure`, `run` and `show`."""

import argparse
import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Sequence

from cuflash import __version__
from cuflash._cli import accuracy, bench, demo, fuzz, info, replay
from cuflash._cli.terminal import INCONCLUSIVE, UsageError, console
from cuflash._cuda.device import UnavailableError

_COMMANDS = {
    "demo": demo,
    "info": info,
    "bench": bench,
    "accuracy": accuracy,
    "fuzz": fuzz,
    "replay": replay,
}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0 if all is well, 1 for a failure, 2 for a wrong call, 3 if in doubt."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as usage:  # argparse hides a failed write
            arguments = _parser().parse_args(argv)
    except SystemExit:
        if usage.getvalue() and (lost := _print(usage.getvalue)):
            print(f"cuflash: {lost}", file=sys.stderr)
            return 2
        raise
    problems, status = _run(arguments)
    for problem in problems:
        print(f"cuflash {arguments.command}: {problem}", file=sys.stderr)
    return status


def _run(arguments: argparse.Namespace) -> tuple[list[str], int]:
    """What went wrong, and the exit status."""
    command = _COMMANDS[arguments.command]

    def text() -> str:
        if arguments.json:
            return json.dumps(report, indent=2, allow_nan=False) + "\n"
        with (terminal := console()).capture() as shown:
            command.show(report, terminal)
        return shown.get()

    try:
        report = command.run(arguments)
        lost = _print(text)
    except (UsageError, OSError) as error:
        return [str(error)], 2
    except UnavailableError as error:
        return [str(error)], 1
    except MemoryError as error:
        return [f"out of memory: {error}"], 1
    except KeyboardInterrupt:
        return ["interrupted"], 130
    failures = report.get("failures", [])
    status = 0 if not failures else 3 if report.get("verdict") == INCONCLUSIVE else 1
    if lost is None:
        return failures, status
    return ([*failures, lost], status or 2) if lost else (failures, status or 1)


def _print(text: Callable[[], str]) -> str | None:
    """None if standard output takes the text. Otherwise why not, or "" if its reader has left."""
    if sys.stdout is None:
        return "standard output is closed"
    try:
        print(text(), end="", flush=True)
    except OSError as error:
        with open(os.devnull, "wb") as nowhere:  # Python flushes again at exit
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as in `cuflash info | head -1`
            return ""
        return f"cannot write to standard output: {error.strerror}"
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cuflash", description="Exact FlashAttention in raw CUDA."
    )
    parser.add_argument("--version", action="version", version=f"cuflash {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.SUMMARY,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser
