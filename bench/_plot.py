"""Draws a suite from what its JSON holds. Each function fills one figure."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cuflash.bench._attention import Shape
from cuflash.bench._report import Record, figure, show

_CURVES: dict[str, dict[str, Any]] = {  # each contender's name in a legend, and its look
    "cuflash": {"label": "cuflash", "color": "#0b6bcb", "marker": "o", "lw": 2.4, "zorder": 3},
    "cuflash-direct": {"label": "cuflash, called directly", "color": "#0b6bcb", "ls": ":"},
    "cudnn": {"label": "cuDNN through JAX", "color": "#e8820c", "marker": "s"},
    "fa3": {"label": "FlashAttention-3", "color": "#2e9e5b", "marker": "^"},
    "xla": {"label": "XLA, unfused", "color": "#8a8a8a", "marker": "v"},
}
_COLUMNS = 5


def by_length(canvas: Any, suite: Record, key: str, unit: str, divisor: int = 1) -> None:
    """A panel for each pass and kind of head, with a set of curves for each mask."""
    panels: dict[str, dict[str, list[Record]]] = {}
    for record in sorted(suite["records"], key=lambda record: record["pass"]):
        shape = Shape(**record["case"])
        title = f"{shape.model}\n{record['pass'].replace('+', ' + ')}, head dim {shape.head_dim}"
        panels.setdefault(title.strip(), {}).setdefault(shape.mask, []).append(record)
    columns = min(_COLUMNS, max(2, -(-len(panels) // 2)), len(panels))
    rows = -(-len(panels) // columns)
    canvas.set_size_inches(max(8, 3 * columns), 2.3 * rows + 1.1)
    canvas.supxlabel("sequence length", size="medium")
    canvas.supylabel(unit, size="medium")
    grid = canvas.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=False):
        axes.set_title(title, size="medium")
        _curves(axes, curves, key, divisor)
    axes.set(**{"ylim": (0, 1.1 * axes.get_ylim()[1])} if divisor == 1 else {"yscale": "log"})
    drawn = {line.get_label(): line for axes in canvas.axes for line in axes.lines}
    lines = [drawn[look["label"]] for look in _CURVES.values() if look["label"] in drawn]
    dtypes = " and ".join(sorted({record["case"]["dtype"] for record in suite["records"]}))
    title = f"Attention in {dtypes} on {suite['device']}; solid lines are under jax.jit"
    canvas.suptitle("")
    canvas.legend(handles=lines, title=title, loc="outside upper center", ncols=5, frameon=False)


def _curves(axes: Any, curves: Mapping[str, Sequence[Record]], key: str, divisor: int) -> None:
    """Side by side, each under its name. Lengths are evenly spaced."""
    lengths: list[int] = []
    for mask, curve in curves.items():
        places = len(lengths) + np.arange(len(curve))
        lengths += [record["case"]["length"] for record in curve]
        for name, look in _CURVES.items():
            values = [figure(record, name, key) / divisor for record in curve]
            if not np.isnan(values).all():
                axes.plot(places, values, **{"marker": ".", "markersize": 4.5} | look)
        axes.axvline(places[0] - 0.5, color="0.8", lw=0.8)
        axes.text(places.mean(), 0.92, mask, transform=axes.get_xaxis_transform(), ha="center")
    axes.set_xticks(range(len(lengths)), [n if n % 1024 else f"{n // 1024}k" for n in lengths])
    axes.set_xlim(-0.5, len(lengths) - 0.5)
    axes.grid(axis="y", alpha=0.3)


def bars(canvas: Any, suite: Record, panels: Mapping[str, Sequence[str]], log: str = "") -> None:
    """A group of bars for each row. `panels` has each one's unit and keys; `log` is a unit."""
    rows = suite["rows"]
    grid = canvas.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (unit, keys) in zip(grid, panels.items(), strict=True):
        height = 0.8 / len(keys)
        for index, key in enumerate(keys):
            places = np.arange(len(rows)) + (index - (len(keys) - 1) / 2) * height
            values = [row.get(key) or np.nan for row in rows]
            drawn = axes.barh(places, values, height, label=key, log=unit == log)
            axes.bar_label(drawn, fmt=show, padding=2, size=8)
        names = (itertools.takewhile(lambda x: isinstance(x, str), row.values()) for row in rows)
        axes.set_yticks(range(len(rows)), [", ".join(name) for name in names])
        axes.yaxis.set_inverted(True)
        axes.margins(x=0.2)
        axes.set_xlabel(unit)
    if len(keys) > 1:
        canvas.legend(handles=axes.containers, loc="outside lower right", ncols=len(keys))


def sweep(canvas: Any, suite: Record) -> None:
    rows = suite["rows"]
    for axes, name in zip(canvas.subplots(1, 2, sharey=True), ("cuBLAS", "cuflash"), strict=True):
        for divisor in sorted({row["divisible by"] for row in rows}, reverse=True):
            points = [(row["size"], row[name]) for row in rows if row["divisible by"] == divisor]
            label = f"divisible by {divisor}" if divisor > 1 else "odd"
            axes.plot(
                *zip(*points, strict=True), marker="o", markersize=3, linewidth=1, label=label
            )
        axes.set(title=name, xlabel="M = N = K")
        axes.grid(alpha=0.3)
    canvas.axes[0].set(ylabel="TFLOP/s", ylim=(0, None))
    canvas.axes[1].legend(fontsize="small", loc="lower right")


def roofline(canvas: Any, suite: Record) -> None:
    roof, *points = (row for row in suite["rows"] if row["FLOP/byte"])
    axes = canvas.add_subplot(xscale="log", yscale="log", xlabel="FLOP/byte", ylabel="TFLOP/s")
    intensities, rates = ([row[key] for row in points] for key in ("FLOP/byte", "TFLOP/s"))
    corners = np.array([min(intensities), roof["FLOP/byte"], max(intensities)])
    label = f"a copy's {roof['GB/s']:,.0f} GB/s, and cuBLAS's {roof['TFLOP/s']:,.0f} TFLOP/s"
    axes.plot(corners, np.minimum(corners * roof["GB/s"] / 1e3, roof["TFLOP/s"]), "k", label=label)
    axes.plot(intensities, rates, "o", label="cuflash, marked with M")
    for row, *point in zip(points, intensities, rates, strict=True):
        rows_of_a = row["case"].split()[0]
        axes.annotate(
            rows_of_a, (point[0], point[1]), (-8, -13), textcoords="offset points", size=7
        )
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
