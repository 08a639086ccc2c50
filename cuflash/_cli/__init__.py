"""The `cuflash` command. A subcommand is a module with SUMMARY, `configure`, `run` and `show`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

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
    arguments = _parser().parse_args(argv)
    command = _COMMANDS[arguments.command]
    try:
        report = command.run(arguments)
        if arguments.json:
            print(json.dumps(report, indent=2, allow_nan=False), flush=True)
        else:
            command.show(report, console())
    except UsageError as error:
        problems, status = [str(error)], 2
    except UnavailableError as error:
        problems, status = [str(error)], 1
    except MemoryError as error:
        problems, status = [f"out of memory: {error}"], 1
    except KeyboardInterrupt:
        problems, status = ["interrupted"], 130
    except BrokenPipeError:  # as in `cuflash info --json | head -1`; Python flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        problems, status = [], 1
    else:
        problems = report.get("failures", [])
        status = 0 if not problems else 3 if report.get("verdict") == INCONCLUSIVE else 1
    for problem in problems:
        print(f"cuflash {arguments.command}: {problem}", file=sys.stderr)
    return status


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
