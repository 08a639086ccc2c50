"""What the subcommands share: results go to standard output, progress to standard error."""

import argparse
import contextlib
import importlib.util
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

INCONCLUSIVE = "inconclusive"
"""The "verdict" of a report that shows neither a fault nor the lack of one."""

_PIPED_WIDTH = 160


class UsageError(Exception):
    """The user's mistake. The message names it and the fix."""


def require(package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UsageError(f'{package} is missing: pip install ".[{extra}]" in the checkout')


def add_out_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("cuflash-bench"),
        metavar="FOLDER",
        help="where the JSON and the plots go (default: %(default)s)",
    )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file or folder, which the error of a full disk does not."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {path}: {error.strerror}") from error


def make_writable(folder: Path) -> None:
    """Finds out before the long work, not after it, that its results could not be saved."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def console() -> Console:
    """Text is printed as it is, since file names and messages may look like markup."""
    result = Console(markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = _PIPED_WIDTH
    return result


def progress_bar() -> Progress:
    """A bar that vanishes when it is done, and shows only on a terminal."""
    errors = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=errors,
        transient=True,
        refresh_per_second=2,  # drawing takes the GIL from the calls being timed
        redirect_stdout=False,
        disable=not errors.is_terminal,
    )


def facts(rows: Mapping[str, str]) -> Table:
    """Labels beside their values."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        table.add_row(label, value)
    return table
