"""The suites that study one question each, on a GPU. A new one is one more entry here."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rich import box
from rich.table import Table

from cuflash.bench import _ablation, _decoding, _matmul, _softmax, _variants
from cuflash.bench._device import Row


class Study(NamedTuple):
    summary: str
    measure: Callable[[], Iterator[Row]]  # every row has the same keys


def _ring() -> Iterator[Row]:
    from cuflash.bench._ring import ring  # the only study that needs JAX

    return ring()


STUDIES = {
    "matmul": Study("TFLOP/s beside cuBLAS, aligned and not", _matmul.shapes),
    "ladder": Study("matmul, one idea at a time, at 4096 in bfloat16", _matmul.ladder),
    "sweep": Study("TFLOP/s of square bfloat16 products, by size", _matmul.sweep),
    "roofline": Study("bfloat16 matmul under the measured ceilings", _matmul.roofline),
    "softmax": Study("GB/s beside a copy", _softmax.softmax),
    "ablation": Study("attention with one idea removed at a time", _ablation.ablation),
    "variants": Study("useful TFLOP/s, and as a share of causal's", _variants.variants),
    "decode": Study("GB/s of the cache that a decoding step reads", _decoding.decoding),
    "ring": Study("the steps of ring attention, all on one GPU", _ring),
}


def tabulate_study(title: str, rows: Sequence[Row]) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading, value in rows[0].items():
        table.add_column(heading, justify="left" if isinstance(value, str) else "right")
    for row in rows:
        table.add_row(*map(_format, row.values()))
    return table


def _format(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)
