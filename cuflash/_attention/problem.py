"""What an attention call asks for, checked once and apart from any array library."""

import math
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from cuflash._attention.schema import (
    DEFAULTS,
    DIRECTIONS,
    GRADIENT,
    MAX_FORWARD_HEAD_DIM,
    MAX_HEAD_DIM,
    NARROW_HEAD_DIM,
    OPTIONS,
    ROWS,
    SCALES,
    TENSORS,
    USUAL_WRT,
    Operand,
    Option,
    Options,
    Reach,
    check_scale,
    mod_array,
    tangent,
    trained_argument,
)
from cuflash._core.arrays import Array, ArraySpec, DType, Shape
from cuflash._core.formats import E4M3, FORMATS, HALVES, Arithmetic, Format, format_of
from cuflash._core.plan import ceil_div, round_up
from cuflash._mods import MODS
from cuflash._mods.reads import Read, reads_of

HOST_SEED = "host_seed"
"""Not a buffer: its "address" is the dropout seed itself, so that a new seed needs no new plan."""


class Problem(NamedTuple):
    """A valid attention call. `operands` lists its arrays beside q, k and v (schema.py)."""

    batch_shape: Shape
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: DType
    options: Options
    operands: tuple[tuple[str, ArraySpec], ...] = ()
    mapped_axes: int = 0  # leading batch axes that jax.vmap added; they do not number examples
    pool: tuple[int, int] | None = None  # with a page table: how many pages k has, and their size
    share: Literal["all", "long", "short"] = "all"  # the sequences that one kernel takes of those
    is_fp8: bool = False  # whether k and v are, unlike q

    @property
    def scale(self) -> float:
        """All that multiplies q k^T and is known on the host."""
        own = self.head_dim**-0.5 if self.options.scale is None else self.options.scale
        return own * self.stored_scale("k")

    def stored_scale(self, tensor: str) -> float:
        """All that multiplies the stored numbers of k or v and is known on the host."""
        number: float | None = getattr(self.options, SCALES[tensor])
        return 1.0 if number is None else number

    @property
    def stored(self) -> Format:
        """That of k and v."""
        return E4M3 if self.is_fp8 else FORMATS[self.dtype]

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.heads // self.kv_heads

    @property
    def block_size(self) -> tuple[int, int]:
        """The queries and keys in a block of the block mask."""
        return self.options.block_size or (1, 1)

    @property
    def block_group(self) -> int:
        """How many query heads share an entry of the block mask's head axis, if it has several."""
        shapes = (spec.shape for name, spec in self.operands if self.row(name).grouped)
        return self.group if 1 < (1, 1, 1, *next(shapes, ()))[-3] < self.heads else 1

    @property
    def is_wide(self) -> bool:
        return max(self.head_dim, self.value_dim) > NARROW_HEAD_DIM

    @property
    def column_unit(self) -> int:
        """What the kernels pad rows to. Wide heads are cut into parts, each of whole panels."""
        return 64 if self.is_wide and FORMATS[self.dtype] in HALVES else 32

    def has(self, operand: str) -> bool:
        return operand in dict(self.operands)

    @property
    def packed(self) -> bool:
        return self.has("q_starts")

    @property
    def sequences(self) -> int:
        """How many are packed, or 0."""
        return max(((1, *self.spec("q_starts").shape)[-1] - 1), 0) if self.packed else 0

    def row(self, name: str) -> Operand:
        """What the schema says of one of the call's arrays, or of a derivative of it."""
        option, dot, argument = name.partition(".")
        if dot:
            option = option if option in MODS else "score_mod"  # which alone has derivatives
            return mod_array(option, argument, dict(getattr(self.options, option).arrays)[argument])
        if name not in ROWS:
            raise KeyError(f"attention has no array named {name!r}")
        row = ROWS[name]
        is_whole = ", n" not in row.axes or self.packed
        return row if is_whole else row._replace(axes=row.axes.replace(", n", ""))

    def role(self, name: str) -> str:
        """Of an array: GRADIENT, or a tangent's direction, or "" if it is no derivative."""
        row = self.row(name)
        roles = {row.gradient: GRADIENT} | {tangent(row.name, x): x for x in DIRECTIONS}
        return roles.get(name, "")

    @property
    def in_use(self) -> list[Operand | Option]:
        chosen = (
            OPTIONS[name] for name, x in self.options._asdict().items() if x != DEFAULTS[name]
        )
        return [*(self.row(name) for name, _ in self.operands), *chosen]

    def size(self, axis: str) -> int:
        """Of an axis that the schema names."""
        rows, columns = self.block_size
        sizes = {
            "T": self.queries,
            "S": self.keys,
            "H": self.heads,
            "Hkv": self.kv_heads,
            "D": self.head_dim,
            "Dv": self.value_dim,
            "padded Dv": round_up(self.value_dim, self.column_unit),
            "T blocks": ceil_div(self.queries, rows),
            "S blocks": ceil_div(self.keys, columns),
            "choices": (1, *self.spec("choices").shape)[-1] if self.has("choices") else 0,
            "n": self.sequences,
            "n + 1": self.sequences + 1,
            "pages": self.keys // self.pool[1] if self.pool else 0,
        }
        return int(axis) if axis.isdigit() else sizes[axis]

    @property
    def pads_alike(self) -> bool:
        """Whether a sequence with as many query rows as key rows has a default offset of 0.

        That is padded self-attention: only one of the two length arrays is given.
        """
        return self.has("q_lengths") != self.has("kv_lengths")

    @property
    def q_offset(self) -> int | None:
        """The position of the first query, if that is one number known on the host.

        If not, it is the "q_offset" operand or, without one, kv length - q length. Packed
        sequences apply `pads_alike` first, each to its own numbers of rows.
        """
        if self.options.q_offset is not None or self.packed or self.has("q_offset"):
            return self.options.q_offset
        if self.pads_alike and self.queries == self.keys:
            return 0
        if self.has("q_lengths") or self.has("kv_lengths"):
            return None
        return self.keys - self.queries

    @property
    def reach(self) -> Reach:
        """Position p sees keys p - reach[0] to p + reach[1]: `window` and `causal` together."""
        left, right = self.options.window
        return left, 0 if self.options.causal else right

    @property
    def band(self) -> tuple[int, int]:
        """Query i sees no key j outside band[0] <= j - i <= band[1]. Both lie in [-T, S]."""
        offset, (left, right) = self.q_offset, self.reach
        lower = -self.queries if offset is None or left is None else offset - left
        upper = self.keys if offset is None or right is None else offset + right
        return min(max(lower, -self.queries), self.keys), min(max(upper, -self.queries), self.keys)

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic.of(self.dtype, self.options.precision)

    @property
    def saved(self) -> tuple[str, ...]:
        """The arrays that a forward pass writes, beside "out", for the backward pass."""
        return ("stats", "residual") if self.arithmetic.saves_residual else ("stats",)

    @property
    def gradients(self) -> tuple[str, ...]:
        """The arrays that a backward pass writes, unless it is asked for others."""
        usual = [name for name, _ in self.operands if name in USUAL_WRT]
        tensors = "qkv" if self.options.value_dim is None else "qk"  # whose dk then holds dv too
        return tuple([str(ROWS[name].gradient) for name in (*tensors, *usual)])

    @property
    def operand_gradients(self) -> tuple[str, ...]:
        """All that it can write beside dq, dk and dv."""
        rows = (self.row(name) for name, spec in self.operands if spec.dtype in FORMATS)
        return tuple([row.gradient for row in rows if row.gradient])

    def reads(self, gradient: str) -> tuple[Read | None, ...]:
        """Of the array that has this gradient. Raises if the mod's derivative is not known."""
        if (mod := self.options.score_mod) is None or not trained_argument(gradient):
            return (None,)  # an option's own, at the head
        names = tuple([name for name, _ in (*mod.arrays, *mod.scalars)])
        return reads_of(mod.expression, names, trained_argument(gradient))

    def spec(self, name: str) -> ArraySpec:
        """The shape and dtype of one of the call's arrays, or of its gradient."""
        operands = dict(self.operands)
        if (primal := name if name in operands else self.row(name).name) in operands:
            return operands[primal]
        row = ROWS[primal]
        batch, core = self.batch_shape, [self.size(axis) for axis in row.core]
        dtype = np.dtype(row.dtypes[0]) if row.dtypes else self.dtype
        if "Hkv" in row.core:
            dtype = self.stored.dtype
        if self.pool and "Hkv" in row.core:
            batch, core = batch[: self.mapped_axes], [*self.pool, *core[1:]]
        if primal == "stats":
            dtype = self.arithmetic.real.dtype
            if self.arithmetic.widens:  # the bits of float64, a type that JAX may lack
                core[-1], dtype = 4, np.dtype(np.uint32)
        return ArraySpec((*batch, *core), dtype)


def describe(q: ArraySpec, k: ArraySpec, v: ArraySpec, options: Options) -> Problem:
    """Checks that q, k and v fit together."""
    layouts = {name: f"({ROWS[name].axes})" for name in "qkv"}
    _check_dtypes(q.dtype, k.dtype, v.dtype)
    for (name, layout), array in zip(layouts.items(), (q, k, v), strict=True):
        if len(array.shape) < 3:
            raise ValueError(f"{name} has shape {array.shape}; it must be {layout}")
        if array.shape[:-3] != q.shape[:-3]:
            raise ValueError(
                f"{name} has batch axes {array.shape[:-3]}; they must match q's {q.shape[:-3]}"
            )
        widest = MAX_HEAD_DIM if name == "v" else MAX_FORWARD_HEAD_DIM
        if not 1 <= array.shape[-1] <= widest:
            raise ValueError(
                f"{name} has head dim {array.shape[-1]}; it must be from 1 to {widest}, "
                f"with the axes as {layout}"
            )
    queries, heads, head_dim = q.shape[-3:]
    keys, kv_heads, key_dim = k.shape[-3:]
    if key_dim != head_dim:
        raise ValueError(f"k has head dim {key_dim}; it must match q's {head_dim}")
    if v.shape[-3:-1] != (keys, kv_heads):
        raise ValueError(f"v has (S, Hkv) = {v.shape[-3:-1]}; it must match k's {(keys, kv_heads)}")
    if min(heads, kv_heads) == 0 or heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}; H must be a positive multiple of Hkv, "
            f"with q as {layouts['q']} and k as {layouts['k']}"
        )
    sizes = q.shape[:-3], queries, keys, heads, kv_heads, head_dim, v.shape[-1]
    return Problem(*sizes, q.dtype, options, is_fp8=k.dtype == E4M3.dtype)


def _check_dtypes(q: DType, k: DType, v: DType) -> None:
    if E4M3.dtype not in (q, k, v):
        format_of("q", q)
        for name, dtype in (("k", k), ("v", v)):
            if dtype != q:
                raise TypeError(f"{name} has dtype {dtype}; it must match q's {q}")
    elif FORMATS.get(q) not in HALVES:
        raise TypeError(
            f"q has dtype {q}; only k and v may be FP8, and q must then be float16 or bfloat16"
        )
    elif k != v:
        raise TypeError(f"k has dtype {k} and v has {v}; both must be FP8, or neither")


def check_stored_scales(problem: Problem) -> None:
    for name in SCALES.values():
        if not problem.is_fp8 and (problem.has(name) or getattr(problem.options, name) is not None):
            raise TypeError(
                f"{name} is given for a cache of {problem.dtype}; only {E4M3.dtype} has scales"
            )
    check_scale(f"scale times {SCALES['k']}", problem.scale)


def describe_all(specs: Mapping[str, ArraySpec], options: Options, mapped_axes: int = 0) -> Problem:
    """`describe` with the operands, whose shapes it does not check.

    With a page table, the keys are all that the table has room for.
    """
    q, k, pool, shared = specs["q"], specs["k"], None, options.value_dim
    v = specs["v"] if shared is None else k._replace(shape=(*k.shape[:-1], shared))
    if "page_table" in specs:
        for name, (shape, _) in (("k", k), ("v", v)):
            if len(shape) != mapped_axes + 4 or 0 in shape[-4:-2] or shape[-4:-1] != k.shape[-4:-1]:
                raise ValueError(
                    f"{name} has shape {shape}; with a page_table, k and v must both be "
                    "(pool, page size, Hkv, D), with the same pages and heads, and at least one row"
                )
        pool = k.shape[-4], k.shape[-3]
        keys = (0, *specs["page_table"].shape)[-1] * pool[1]
        k, v = (x._replace(shape=(*q.shape[:-3], keys, *x.shape[-2:])) for x in (k, v))
    problem = describe(q, k, v, options)
    rows = {name: row for name in specs if (row := problem.row(name)) not in TENSORS}
    operands = tuple((name, specs[name]) for name, row in rows.items() if row.name == name)
    problem = problem._replace(operands=operands, mapped_axes=mapped_axes, pool=pool)
    if options.precision == "8bit":
        _check_eight_bits(problem)
    return problem


def _check_eight_bits(problem: Problem) -> None:
    if problem.arithmetic.element not in HALVES:
        raise TypeError(
            f"q has dtype {problem.dtype}; with precision='8bit' it must be float16 or bfloat16"
        )
    if problem.is_fp8:
        raise TypeError(
            f"k and v have dtype {E4M3.dtype}; with precision='8bit' they must match q's "
            f"{problem.dtype}"
        )
    for name, head_dim in (("q", problem.head_dim), ("v", problem.value_dim)):
        if head_dim > NARROW_HEAD_DIM:
            raise ValueError(
                f"{name} has head dim {head_dim}; with precision='8bit' it must be at most "
                f"{NARROW_HEAD_DIM}"
            )
    if problem.pool:
        raise ValueError(
            "page_table is given, and precision='8bit' takes no pages; gather them into k and v of "
            "shape (..., S, Hkv, D), or choose another precision"
        )


def why_forward_only(problem: Problem) -> str:
    """Why a call has no derivatives, or "" if it has."""
    if problem.is_fp8:
        return (
            f"k and v have dtype {E4M3.dtype}, and an FP8 call has no gradients; "
            f"widen them to {problem.dtype} and multiply by their scales to differentiate"
        )
    if problem.pool:
        return (
            "page_table is given, and a paged call has no gradients; "
            "gather the pages into k and v of shape (..., S, Hkv, D) to differentiate"
        )
    if problem.arithmetic.eight_bits:
        return "precision is '8bit', which has no derivatives; choose another to differentiate"
    if problem.head_dim > MAX_HEAD_DIM:
        return (
            f"q has head dim {problem.head_dim}; derivatives need at most {MAX_HEAD_DIM}, and only "
            f"the forward pass takes up to {MAX_FORWARD_HEAD_DIM}"
        )
    return ""


def refuse_forward_only(problem: Problem) -> None:
    if reason := why_forward_only(problem):
        raise ValueError(reason)


def refuse_unknown_curve(problem: Problem) -> None:
    """A line of C that takes dual numbers apart says nothing of its second derivative."""
    if (mod := problem.options.score_mod) and re.search(r"\bDual\b|\.\s*slope\b", mod.expression):
        raise NotImplementedError(
            f"score_mod {mod.expression!r} sets its own slope, so it has no second derivative"
        )


def visible_pairs(problem: Problem) -> int:
    """How many (example, head, query, key) lie in the band. Operands may hide some of them."""
    lower, upper = problem.band
    rows = np.arange(problem.queries)
    seen = np.clip(rows + upper + 1, 0, problem.keys) - np.clip(rows + lower, 0, problem.keys)
    return math.prod(problem.batch_shape) * problem.heads * int(seen.sum())


def seed_words(seed: int) -> Array:
    return np.array([seed & 0xFFFFFFFF, seed >> 32], np.uint32)
