"""Every array and option of attention, declared once.

Checking, broadcasting, sharding, the kernels' flags and the gradients' names all follow from these
rows. Rules that join several of them are in problem.py and arguments.py.
"""

import math
from collections.abc import Callable, Container
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args, get_type_hints

import numpy as np

from cuflash._core.checks import check_choice, check_flag, check_real
from cuflash._core.formats import FORMATS, AttentionPrecision
from cuflash._mods import ModSpec

Backend: TypeAlias = Literal["auto", "hopper", "portable"]
Reach: TypeAlias = tuple[int | None, int | None]

Kind: TypeAlias = Literal["band", "rule", "logit", "weight", ""]
"""How a row acts: on where a sequence and its band lie, by hiding scores within the band, on each
logit, or on each weight after the softmax. See "One definition" in docs/architecture.md."""

MAX_HEAD_DIM = 512
MAX_FORWARD_HEAD_DIM = 576  # of q and k, in a call that has no derivatives
NARROW_HEAD_DIM = 256  # the widest product of wgmma, and the most columns that a warp can sum
MAX_Q_OFFSET = 2**30 - 1

_FLOATS = tuple(dtype.name for dtype in FORMATS)
_INDEX = ("int32",)
_LARGEST = float(np.finfo(np.float32).max) / 2  # the kernels multiply by log2(e)
_FINITE = f"finite and within ±{_LARGEST:.2g}"


class Operand(NamedTuple):
    """An array, which travels by its name.

    It is never broadcast in memory. It ends in its core axes, and whatever precedes those
    broadcasts against the batch. `Problem.size` gives each axis its size.
    """

    name: str
    axes: str  # "..." if each example may have its own, then the core. Only packed calls have "n"
    dtypes: tuple[str, ...] = ()  # none for q's own
    kind: Kind = ""
    keyword: str | None = ""  # that brings it, if not its name; None if only cuflash.jax passes it
    stretches: bool = False  # whether a core axis may be 1, or missing
    grouped: bool = False  # whether "H" may also have an entry for each key head
    scales: str = ""  # the FP8 tensor that it multiplies. A number on the host is then an option
    gradient: str | None = None
    flag: str | None = None  # the constant in problem.cuh that says that it is there
    element: str | None = None  # the alias there for its type, if that may vary
    field: str = ""  # of `struct Problem`, if not its name

    @property
    def core(self) -> list[str]:
        return [axis for axis in self.axes.split(", ") if axis != "..."]

    @property
    def by_example(self) -> bool:
        return self.axes.startswith("...")

    @property
    def is_index(self) -> bool:
        """Whether it may lie on the host in a GPU call."""
        return self.dtypes == _INDEX

    def axis(self, *names: str) -> int | None:
        """Where any of these lies, counted from the end."""
        return next((i - len(self.core) for i, x in enumerate(self.core) if x in names), None)


TENSORS = (
    Operand("q", "..., T, H, D", gradient="dq"),
    Operand("k", "..., S, Hkv, D", gradient="dk"),
    Operand("v", "..., S, Hkv, Dv", gradient="dv"),
    Operand("out", "..., T, H, Dv", gradient="dout"),
    Operand("lse", "..., T, H", ("float32",), gradient="dlse"),
    Operand("max", "..., T, H", ("float32",)),
    Operand("weights", "..., H, T, S", ("float32",)),
    # Saved for the backward pass, in a form that is private to the backend: two numbers for each
    # softmax row, and a byte of what rounding to 16 bits took from each element of the output.
    Operand("stats", "..., H, T, 2"),
    Operand("residual", "..., H, T, padded Dv", ("int8",)),
)
"""Those that the kernels read or write by tiles."""

_SCORES, _BLOCKS = "..., H, T, S", "..., H, T blocks, S blocks"
_LISTS = "..., H, T blocks, choices"  # of any length
OPERANDS = (
    Operand("q_starts", "n + 1", _INDEX, "band", "cu_seqlens"),
    Operand("kv_starts", "n + 1", _INDEX, "band", "cu_seqlens"),
    Operand("q_offset", "..., n", _INDEX, "band", stretches=True, field="q_offsets"),
    Operand("q_lengths", "..., n", _INDEX, "band", stretches=True),
    Operand("kv_lengths", "..., n", _INDEX, "band", stretches=True),
    Operand("page_table", "..., n, pages", _INDEX, "band"),
    Operand("q_segments", "..., T", _INDEX, "rule", "segment_ids"),
    Operand("kv_segments", "..., S", _INDEX, "rule", "segment_ids"),
    Operand("mask", _SCORES, ("bool",), "rule", stretches=True),
    Operand("blocks", _BLOCKS, ("bool",), "rule", "block_mask", stretches=True, grouped=True),
    Operand("choices", _LISTS, _INDEX, "rule", "block_mask", stretches=True, grouped=True),
    Operand(
        "bias",
        _SCORES,
        _FLOATS,
        "logit",
        stretches=True,
        gradient="dbias",
        flag="kBias",
        element="BiasElement",
    ),
    Operand("alibi_slopes", "H", ("float32",), "logit", gradient="dalibi_slopes", flag="kAlibi"),
    Operand("sinks", "H", _FLOATS, gradient="dsinks", flag="kSinks", element="SinkElement"),
    Operand(
        "k_scale",
        "Hkv",
        ("float32",),
        stretches=True,
        scales="k",
        flag="kKeyScales",
        field="k_scales",
    ),
    Operand(
        "v_scale",
        "Hkv",
        ("float32",),
        stretches=True,
        scales="v",
        flag="kValueScales",
        field="v_scales",
    ),
    # The low and the high word. A seed on the host is no operand: see HOST_SEED.
    Operand("seed", "2", ("uint32",)),
    # What JAX traces. They apply on top of the options of the same names. A side may be negative.
    Operand("window", "2", _INDEX, "band", None, flag="kDeviceWindow"),
    Operand("scale", _SCORES, _FLOATS, "logit", None, flag="kScales", field="scales"),
    Operand("softcap", "1", _FLOATS, keyword=None, flag="kDeviceCap", field="cap"),
    # The first example, head, query and key, in a larger call that is split over devices. Dropout
    # counts from them. Mods add the key to both positions, for `q_offset` counts from that key.
    Operand("origin", "4", _INDEX, keyword=None, flag="kOrigin"),
)
"""Those that options bring. Both passes read them."""

SCALES = {row.scales: row.name for row in OPERANDS if row.scales}
"""The name of each FP8 tensor's scale."""

USUAL_WRT = ("bias", "sinks")
"""The operands that have a field of `Gradients`, and get a gradient unless `wrt` says otherwise."""

BIAS_SUMS = (Operand("dbias_sums", _SCORES), Operand("dbias_peaks", _SCORES))
"""Scratch in which the backward pass sums dbias."""

GRADIENT, DIRECTIONS = "gradient", "tu"
"""The roles of derivatives. A tangent's name is its direction and then its array's. Only a second
derivative in forward mode has both directions, and its results are "tout" and "tlse" too."""

MOVING = ("q", "k", "v", *USUAL_WRT)
"""The inputs that have forward mode and second derivatives."""


def tangent(name: str, direction: str = "t") -> str:
    return direction + name


def directions_in(names: Container[str]) -> str:
    """Those of a call that has arrays of these names."""
    return DIRECTIONS if any(tangent(x, DIRECTIONS[1]) in names for x in MOVING) else DIRECTIONS[0]


ROWS = {
    name: row
    for row in (*TENSORS, *OPERANDS, *BIAS_SUMS)
    for name in filter(None, (row.name, row.gradient))
}
"""By name. A gradient or a tangent has the row of its array."""
ROWS |= {tangent(row.name, x): row for row in ROWS.values() if row.gradient for x in DIRECTIONS}


KEYWORDS: dict[str, list[Operand]] = {}
"""The operands that each argument brings: a (q, kv) pair, or one of a block mask's two forms."""
for _row in OPERANDS:
    if _row.keyword is not None:
        KEYWORDS.setdefault(_row.keyword or _row.name, []).append(_row)


def label(name: str) -> str:
    """What the caller knows an operand as."""
    keyword = (ROWS[name].keyword if name in ROWS else None) or name
    is_of_pair = keyword != name and name.startswith(("q_", "kv_"))
    return f"{keyword} for {name[0]}" if is_of_pair else keyword


def mod_array(option: str, argument: str, rank: int) -> Operand:
    """An argument of a mod, named as in "score_mod.table". That one's gradient is "dmod.table"."""
    dtypes = (*_FLOATS, "bool", *(f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u")))
    axes, kind = ", ".join(["any"] * rank), OPTIONS[option].kind
    gradient = dmod(argument) if kind == "logit" else None
    return Operand(f"{option}.{argument}", axes, dtypes, kind, gradient=gradient)


def dmod(argument: str) -> str:
    return f"dmod.{argument}"


def trained_argument(gradient: str) -> str:
    """The inverse of `dmod`, or "" for the gradient of anything else."""
    return gradient.partition(".")[2]


class Option(NamedTuple):
    """A value on the host. It is in use unless it has its default."""

    check: Callable[[str, Any], Any] | None = None  # None if arguments.py has a reader for it
    kind: Kind = ""
    flag: str | None = None


def _real(lowest: float, highest: float, needed: str) -> Callable[[str, Any], float]:
    return lambda name, value: check_real(name, value, lowest, highest, needed)


def _one_of(literal: Any) -> Callable[[str, Any], Any]:
    return lambda name, value: check_choice(name, value, get_args(literal))


check_scale = _real(-_LARGEST, _LARGEST, _FINITE)
_POSITIVE = _real(1 / _LARGEST, _LARGEST, f"positive, {_FINITE}")
_SHARE = _real(0.0, math.nextafter(1, 0), "at least 0 and less than 1")


class Options(NamedTuple):
    """Exported JAX programs hold these by name, so none may be renamed or change its meaning."""

    scale: Annotated[float | None, Option(check_scale)] = None
    causal: Annotated[bool, Option(check_flag)] = False
    precision: Annotated[AttentionPrecision, Option(_one_of(AttentionPrecision))] = "default"
    backend: Annotated[Backend, Option(_one_of(Backend))] = "auto"
    window: Annotated[Reach, Option()] = (None, None)
    q_offset: Annotated[int | None, Option()] = None  # if it was given as one integer on the host
    softcap: Annotated[float | None, Option(_POSITIVE, "logit", "kSoftcap")] = None
    dropout: Annotated[float, Option(_SHARE, "weight", "kDropout")] = 0.0
    deterministic: Annotated[bool, Option(check_flag)] = False
    block_size: Annotated[tuple[int, int] | None, Option()] = None
    score_mod: Annotated[ModSpec | None, Option(None, "logit", "kScoreMod")] = None
    mask_mod: Annotated[ModSpec | None, Option(None, "rule", "kMaskMod")] = None
    # If given, v is the first so many channels of k, and a forward pass need not read it.
    value_dim: Annotated[int | None, Option()] = None
    # Of FP8 keys and values, if given as numbers on the host. Arrays are operands.
    k_scale: Annotated[float | None, Option()] = None
    v_scale: Annotated[float | None, Option()] = None
    # With "choices": how many blocks they choose among. Any other index is no block.
    key_blocks: Annotated[int | None, Option()] = None


OPTIONS: dict[str, Option] = {
    name: get_args(hint)[1] for name, hint in get_type_hints(Options, include_extras=True).items()
}
DEFAULTS = Options._field_defaults
