"""What an attention call asks for, checked once and apart from any array library."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from cuflash._core.arrays import Array, ArraySpec, DType, Shape
from cuflash._core.checks import check_choice, check_flag, check_real, is_integer
from cuflash._core.formats import Arithmetic, Precision, format_of
from cuflash._mods import ModSpec

Backend: TypeAlias = Literal["auto", "hopper", "portable"]

Reach: TypeAlias = tuple[int | None, int | None]

MAX_HEAD_DIM = 256
MAX_Q_OFFSET = 2**30 - 1


HOST_SEED = "host_seed"
"""Not a buffer: its "address" is the dropout seed itself, so that a new seed needs no new plan."""

PER_SEQUENCE = ("q_offset", "q_lengths", "kv_lengths")

_CORE_AXES = {
    **dict.fromkeys(("mask", "blocks", "scale", "bias", "dbias"), 3),
    **dict.fromkeys(("q_starts", "kv_starts", "q_segments", "kv_segments"), 1),
    **dict.fromkeys(("alibi_slopes", "sinks", "dsinks", "seed", "origin", "window"), 1),
}
_BACKENDS = get_args(Backend)
_PRECISIONS = get_args(Precision)
_LARGEST = float(np.finfo(np.float32).max) / 2  # the kernels multiply by log2(e)
_FINITE = f"finite and within ±{_LARGEST:.2g}"
_BELOW_ONE = math.nextafter(1, 0)


class Options(NamedTuple):
    """The keyword arguments that shape the computation. `check_options` makes them."""

    scale: float | None = None
    causal: bool = False
    precision: Precision = "default"
    backend: Backend = "auto"
    window: Reach = (None, None)
    q_offset: int | None = None  # only when it was given as one integer on the host
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    block_size: tuple[int, int] | None = None
    score_mod: ModSpec | None = None
    mask_mod: ModSpec | None = None


class Problem(NamedTuple):
    """A valid attention call. `describe` makes it.

    `operands` lists the arrays that travel by name beside q, k and v, in both passes. They are
    never broadcast: each ends in the core axes below, which may be 1 or missing where marked *,
    and whatever precedes those broadcasts against `batch_shape`.

        q_offset, q_lengths, kv_lengths   int32    () or, packed, (n,)
        q_starts, kv_starts               int32    (n + 1,); both or neither, but only q with pages
        q_segments, kv_segments           int32    (T,) and (S,); both or neither
        page_table                        int32    (pages,) or, packed, (n, pages)
        mask                              bool     (H, T, S)*
        blocks                            bool     (H, T blocks, S blocks)*
        bias                              float    (H, T, S)*
        alibi_slopes, sinks               float    (H,)
        seed                              uint32   (2,): the low and the high word
        score_mod.NAME, mask_mod.NAME              the rank in its `ModSpec`
        origin                            int32    (4,): the first example, head, query and key
        window                            int32    (2,): left and right, of any sign
        scale                             float32  (H, T, S)*; float64 beside float64 arrays

    A seed on the host is no operand, so that a new one is not a new problem. "origin" places a call
    within a larger one that is split over devices. Dropout adds it to (example, head, i, j). Mods
    add its key to both q_pos and kv_pos, for `q_offset` is counted from the call's own first key.
    "window" and "scale" hold what JAX traces. They apply on top of the options of the same names,
    so `reach`, `band` and `scale` know nothing of them.
    """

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

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5 if self.options.scale is None else self.options.scale

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.heads // self.kv_heads

    def has(self, operand: str) -> bool:
        return any(name == operand for name, _ in self.operands)

    @property
    def packed(self) -> bool:
        return self.has("q_starts")

    @property
    def core_axes(self) -> dict[str, int]:
        """How many core axes each operand, or its gradient, has if it is there."""
        axes = _CORE_AXES | dict.fromkeys(PER_SEQUENCE, int(self.packed))
        axes["page_table"] = 1 + self.packed
        for option in ("score_mod", "mask_mod"):
            if spec := getattr(self.options, option):
                axes |= {f"{option}.{name}": rank for name, rank in spec.arrays}
        return axes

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
        """The arrays that a forward pass writes, beside "out", for the backward pass.

        "stats" is two numbers for each softmax row. "residual" is a byte for each element of the
        output: what rounding to 16 bits took from it. Both are private to the backend.
        """
        return ("stats", "residual") if self.arithmetic.saves_residual else ("stats",)

    @property
    def gradients(self) -> tuple[str, ...]:
        """The arrays that a backward pass can write."""
        return ("dq", "dk", "dv", *(f"d{name}" for name in ("bias", "sinks") if self.has(name)))

    def spec(self, name: str) -> ArraySpec:
        """The shape and dtype of one of the call's arrays, or of its gradient ("dq", "dout")."""
        name = name.removeprefix("d")
        if self.has(name):
            return dict(self.operands)[name]
        if name == "residual":
            width = -(-self.value_dim // 32) * 32
            return ArraySpec(
                (*self.batch_shape, self.heads, self.queries, width), np.dtype(np.int8)
            )
        if name == "lse":
            return ArraySpec((*self.batch_shape, self.queries, self.heads), np.dtype(np.float32))
        if name == "stats":
            rows = (*self.batch_shape, self.heads, self.queries)
            if self.arithmetic.widens:  # the bits of two float64, a type that JAX may lack
                return ArraySpec((*rows, 4), np.dtype(np.uint32))
            return ArraySpec((*rows, 2), self.arithmetic.real.dtype)
        if self.pool and name in ("k", "v"):
            width = self.head_dim if name == "k" else self.value_dim
            mapped = self.batch_shape[: self.mapped_axes]
            return ArraySpec((*mapped, *self.pool, self.kv_heads, width), self.dtype)
        core = {
            "q": (self.queries, self.heads, self.head_dim),
            "k": (self.keys, self.kv_heads, self.head_dim),
            "v": (self.keys, self.kv_heads, self.value_dim),
            "out": (self.queries, self.heads, self.value_dim),
        }[name]
        return ArraySpec((*self.batch_shape, *core), self.dtype)


def check_options(
    scale: Any = None,
    causal: Any = False,
    precision: Any = "default",
    backend: Any = "auto",
    window: Any = None,
    softcap: Any = None,
    dropout: Any = 0.0,
    deterministic: Any = False,
    **checked: Any,
) -> Options:
    """Checks the options that never hold an array. `checked` has the other fields of `Options`."""
    if scale is not None:
        scale = check_real("scale", scale, -_LARGEST, _LARGEST, _FINITE)
    if softcap is not None:
        softcap = check_real("softcap", softcap, 1 / _LARGEST, _LARGEST, f"positive, {_FINITE}")
    check_choice("precision", precision, _PRECISIONS)
    check_choice("backend", backend, _BACKENDS)
    return Options(
        scale,
        check_flag("causal", causal),
        precision,
        backend,
        (None, None) if window is None else check_window(window),
        softcap=softcap,
        dropout=check_real("dropout", dropout, 0.0, _BELOW_ONE, "at least 0 and less than 1"),
        deterministic=check_flag("deterministic", deterministic),
        **checked,
    )


def check_window(window: Any) -> Reach:
    if not (
        isinstance(window, (tuple, list))
        and len(window) == 2
        and all(side is None or is_integer(side) for side in window)
    ):
        raise TypeError(f"window is {window!r}; it must be (left, right), each an integer or None")
    left, right = (None if side is None else int(side) for side in window)
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"window is {window!r}; a side must be at least 0, or None to be open")
    return left, right


def describe(q: ArraySpec, k: ArraySpec, v: ArraySpec, options: Options) -> Problem:
    """Checks that q, k and v fit together."""
    layouts = {"q": "(..., T, H, D)", "k": "(..., S, Hkv, D)", "v": "(..., S, Hkv, Dv)"}
    format_of("q", q.dtype)
    for (name, layout), array in zip(layouts.items(), (q, k, v), strict=True):
        if len(array.shape) < 3:
            raise ValueError(f"{name} has shape {array.shape}; it must be {layout}")
        if array.dtype != q.dtype:
            raise TypeError(f"{name} has dtype {array.dtype}; it must match q's {q.dtype}")
        if array.shape[:-3] != q.shape[:-3]:
            raise ValueError(
                f"{name} has batch axes {array.shape[:-3]}; they must match q's {q.shape[:-3]}"
            )
        if not 1 <= array.shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has head dim {array.shape[-1]}; it must be from 1 to {MAX_HEAD_DIM}, "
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
    return Problem(
        q.shape[:-3], queries, keys, heads, kv_heads, head_dim, v.shape[-1], q.dtype, options
    )


def describe_paged(
    specs: Mapping[str, ArraySpec], options: Options, mapped_axes: int = 0
) -> Problem:
    """`describe` for q, k, v and a page table. Its keys are all that the table has room for."""
    q, k, v, table = (specs[name] for name in ("q", "k", "v", "page_table"))
    pool = k.shape[-4:-2]
    for name, array in (("k", k), ("v", v)):
        if len(array.shape) != mapped_axes + 4 or 0 in pool or array.shape[-4:-1] != k.shape[-4:-1]:
            raise ValueError(
                f"{name} has shape {array.shape}; with a page_table, k and v must both be "
                "(pool, page size, Hkv, D), with the same pages and heads, and at least one row"
            )
    keys = (0, *table.shape)[-1] * pool[1]
    k, v = (x._replace(shape=(*q.shape[:-3], keys, *x.shape[-2:])) for x in (k, v))
    return describe(q, k, v, options)._replace(pool=(pool[0], pool[1]))


def refuse_paged_gradients(problem: Problem) -> None:
    if problem.pool:
        raise ValueError(
            "page_table is given, and a paged call has no gradients; "
            "gather the pages into k and v of shape (..., S, Hkv, D) to differentiate"
        )


def visible_pairs(problem: Problem) -> int:
    """How many (example, head, query, key) lie in the band. Operands may hide some of them."""
    lower, upper = problem.band
    rows = np.arange(problem.queries)
    seen = np.clip(rows + upper + 1, 0, problem.keys) - np.clip(rows + lower, 0, problem.keys)
    return math.prod(problem.batch_shape) * problem.heads * int(seen.sum())


def seed_words(seed: int) -> Array:
    return np.array([seed & 0xFFFFFFFF, seed >> 32], np.uint32)
