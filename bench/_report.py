"""Reads records, as the JSON holds them, into rows, a summary and a table."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rich import box
from rich.table import Table

from cuflash.bench._cases import PEERS

Record: TypeAlias = dict[str, Any]  # a case's, from `measure`
Row: TypeAlias = dict[str, Any]  # a line of a suite's table

SCHEMA = 1
"""The version of the JSON's layout. Adding a key does not change it."""


def figure(record: Record, contender: str, key: str = "tflops") -> float:
    """A key of a contender's result, or its "GB/s", "ms" or "us". NaN if there is none."""
    result = record["results"].get(contender, {})
    seconds = result.get("seconds", math.nan)
    derived = {"GB/s": record.get("bytes", 0) / seconds / 1e9, "ms": seconds * 1e3}
    value = (result | derived | {"us": seconds * 1e6}).get(key)
    return math.nan if value is None else float(value)


class Group(list[Record]):
    """The records that share a label, and so a row."""

    def of(self, contender: str, key: str = "tflops", direction: str = "") -> float:
        own = (r for r in self if contender in r["results"] and direction in ("", r["pass"]))
        return next((figure(record, contender, key) for record in own), math.nan)

    def worst(self, key: str) -> float:
        values = [figure(record, name, key) for record in self for name in record["results"]]
        return math.nan if any(map(math.isnan, values)) else max(values)


def by_label(records: Sequence[Record]) -> dict[str, Group]:
    groups: dict[str, Group] = {}
    for record in records:
        groups.setdefault(record["label"], Group()).append(record)
    return groups


def speedup(record: Record) -> float:
    """cuflash's speed over the fastest peer's. They were called in the same way."""
    times = (figure(record, peer, "seconds") for peer in PEERS)
    best = min((x for x in times if not math.isnan(x)), default=math.nan)
    return best / figure(record, "cuflash", "seconds")


def summarise(records: Sequence[Record]) -> Record | None:
    """The speedups of a suite in brief. None if cuflash missed a row, which a mean would hide."""
    speedups = [ratio for ratio in map(speedup, records) if not math.isnan(ratio)]
    if not speedups or any(math.isnan(figure(r, "cuflash", "seconds")) for r in records):
        return None
    return {"geometric_mean": statistics.geometric_mean(speedups), "worst": min(speedups)}


def compare(records: Sequence[Record], key: str = "tflops") -> Iterator[Row]:
    """The usual rows: one for each record, with a column for each contender."""
    names = dict.fromkeys(name for record in records for name in record["results"])
    for record in records:
        yield {
            "case": record["label"],
            "pass": record["pass"],
            **{name: figure(record, name, key) for name in names},
            "ratio": speedup(record),
            "MiB": figure(record, "cuflash", "peak_bytes") / 2**20,
            "error": figure(record, "cuflash", "error"),
        }


def paired(records: Sequence[Record], first: str, second: str, key: str) -> Iterator[Row]:
    """A row for each label: two contenders' figures, and how many times as fast the first is."""
    for label, group in by_label(records).items():
        figures = {name: group.of(name, key) for name in (first, second)}
        ratio = group.of(second, "seconds") / group.of(first, "seconds")
        yield {"case": label, **figures, "ratio": ratio, "error": group.worst("error")}


def missing(records: Sequence[Record]) -> Iterator[tuple[str, Record, str]]:
    """Each contender that was not timed, with the record and the reason."""
    for record in records:
        for name, result in record["results"].items():
            if result["status"] != "ok":
                yield name, record, f"{result['status']}: {result['reason']}"


def tabulate(title: str, rows: Sequence[Row]) -> Table:
    """It leaves out the columns that are empty."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    for key in keys:
        is_text = isinstance(rows[0][key], str)
        table.add_column(key, justify="left" if is_text else "right", no_wrap=not is_text)
    for row in rows:
        table.add_row(*(show(row[key]) for key in keys))
    return table


def show(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)
