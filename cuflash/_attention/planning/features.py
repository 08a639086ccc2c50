"""The variants as the kernels take them: compile-time flags, and the values of `struct Problem`."""

import math
import re
from collections.abc import Mapping, Sequence

from cuflash._attention.problem import HOST_SEED, Problem
from cuflash._attention.schema import MAX_Q_OFFSET, ROWS, SCALES, TENSORS, Operand
from cuflash._core.formats import FORMATS
from cuflash._core.plan import Constants, Value
from cuflash._core.staging import padded_columns
from cuflash._core.view import Pointer, View
from cuflash._mods import cuda as mods
from cuflash._mods.widths import INT, Range

_LONGEST_PLAIN_SUM = 16384  # as in common/long_sums.cuh
_OPEN = 2**31 - 1  # a side of the window that nothing reaches
_SMALLEST_SCALE = 2.0**-126  # the GPU flushes anything smaller to zero


def broadcast_operands(problem: Problem, views: Mapping[str, View]) -> dict[str, View]:
    """`views`, with every batch axis and core axis of each operand spelled out."""
    ready, batch = dict(views), problem.batch_shape
    for name, row in _operands(problem, views).items():
        core = ((1,) * len(row.core) + views[name].shape)[len(views[name].shape) :]
        view = views[name].broadcast((*batch, *core))
        ready[name] = view._replace(strides=tuple(view.steps))
    for name in "kv" if problem.pool else ():  # as (..., page size, Hkv, pool, D)
        pool = views[name].with_axes([*range(problem.mapped_axes), -3, -2, -4, -1])
        for _ in batch[problem.mapped_axes :]:
            pool = pool.with_new_axis(problem.mapped_axes)
        ready[name] = pool.broadcast((*batch, *pool.shape[-4:]))
    return ready


def _operands(problem: Problem, views: Mapping[str, View]) -> dict[str, Operand]:
    """Those that kernels reach through `struct Problem`, and the page table."""
    rows = {name: problem.row(name) for name in views}
    return {name: row for name, row in rows.items() if row.name == name and row not in TENSORS}


class Features:
    """What a problem uses. `views` come from `broadcast_operands`, `batch_axes` from `Planning`."""

    def __init__(
        self, problem: Problem, views: Mapping[str, View], batch_axes: Sequence[int]
    ) -> None:
        self._problem, self._views, self._batch_axes = problem, views, batch_axes
        self._rows = _operands(problem, views)
        self.bodies, self._mod_arguments = mods.bind(
            problem.options, dict(problem.operands), _positions(problem)
        )
        # The gradients that features/trained.cuh sums, and each read of their arrays.
        others = (x for x in problem.operand_gradients if x not in problem.gradients)
        self.trained = [name for name in others if name in views]
        self.reads = [(x, read) for x in self.trained for read in problem.reads(x)]
        self.bodies["plan/reads"] = mods.reads_body(
            problem.options.score_mod,
            dict(problem.operands),
            _positions(problem),
            [read for _, read in self.reads],
        )
        self._mod_rank = max([1, *(argument.rank for argument in self._mod_arguments)])
        self._in_use = problem.in_use
        kinds = {row.kind for row in self._in_use}
        self.ragged, self.sparse, self.changes_scores = (
            x in kinds for x in ("band", "rule", "logit")
        )
        self.listed = problem.has("choices")  # whether walks follow lists, and not a map
        # Whether the work between products is much more than a plain softmax's.
        self.needs_registers = self.changes_scores or "weight" in kinds
        self.only_band = not (self.needs_registers or self.sparse)
        self.is_plain = self.only_band and not self.ragged
        self.scales_vary = "scale" in views and any(views["scale"].strides[-2:])  # within a head

    def constants(self) -> Constants:
        """Those of problem.cuh."""
        problem, bias = self._problem, self._views.get("bias")
        typed = ((row.element, name) for name, row in self._rows.items() if row.element)
        found: Constants = {
            **{row.flag: True for row in self._in_use if row.flag},
            **{alias: FORMATS[problem.spec(name).dtype].cuda for alias, name in typed},
            **({"kReturnsMax": True} if "max" in self._views else {}),
            **({"kFp8": True} if problem.is_fp8 else {}),
            "kMapped": problem.mapped_axes > 0 and not self.only_band,
            "kRagged": self.ragged,
            "kSparse": self.sparse,
            **({"kListed": True} if self.listed else {}),
            "kPackedPages": problem.packed and problem.pool is not None,
            "kScalesVary": self.scales_vary,
            "kBiasIsContiguous": bias is not None and bias.strides[-1] == bias.itemsize,
        }
        if self._mod_arguments:
            found |= {"kModArguments": len(self._mod_arguments), "kModRank": self._mod_rank}
            read = (self._views[x.operand] for x in self._mod_arguments if x.operand)
            if any(abs(n) > INT[1] for view in read for n in (*view.shape, *view.bounds)):
                found["ModIndex"] = "i64"
        return found

    def long_sums(self, *, key_rows: bool, pieces: int = 1) -> Constants:
        """For a kernel that sums along the keys or, with `key_rows`, the queries, in `pieces`."""
        problem, (left, right) = self._problem, self._problem.reach
        width = math.inf if left is None or right is None else left + right
        heads = problem.group if key_rows and problem.arithmetic.refines else 1
        terms = heads * min(width, problem.queries if key_rows else problem.keys)
        is_long = terms > pieces * _LONGEST_PLAIN_SUM
        return {"kLongSums": True} if is_long and not problem.arithmetic.widens else {}

    def rules_vary(self) -> tuple[bool, bool]:
        """Whether the visible tiles can differ from example to example, and from head to head."""
        views, rank = self._views, len(self._problem.batch_shape)
        mod = self._problem.options.mask_mod
        words = set(re.findall(r"\w+", mod.expression)) if mod else set()
        rules = {name: row for name, row in self._rows.items() if row.kind == "rule"}
        placing = (name for name in (*rules, "origin") if name in views)
        by_example = self.ragged or "example" in words or any(map(self.varies_by_example, placing))
        headed = (views[name] for name, row in rules.items() if "H" in row.core)
        by_head = "head" in words or any(view.strides[rank] for view in headed)
        return by_example, by_head

    @property
    def rules(self) -> int:
        """How many there are."""
        return sum(row.kind == "rule" for row in self._in_use)

    @property
    def mod_operands(self) -> list[str | None]:
        """The operand behind each of `mod_arguments`, or None for a scalar."""
        return [argument.operand for argument in self._mod_arguments]

    def varies_by_example(self, name: str) -> bool:
        return any(self._views[name].strides[: len(self._problem.batch_shape)])

    def values(self) -> dict[str, Value]:
        problem, options = self._problem, self._problem.options
        left, right = (_OPEN if side is None else min(side, _OPEN) for side in problem.reach)
        arguments = [self._mod_argument(argument) for argument in self._mod_arguments]
        arrays = (x for x in self._rows.values() if x.name in ROWS and x.name != "page_table")
        return {
            "examples_per_call": math.prod(problem.batch_shape[problem.mapped_axes :]),
            "queries": problem.queries,
            "keys": problem.keys,
            "heads": problem.heads,
            "group": problem.group,
            "head_dim": padded_columns(problem.head_dim, problem.dtype.itemsize),
            "value_dim": padded_columns(problem.value_dim, problem.dtype.itemsize),
            "left": left,
            "right": right,
            "q_offset": problem.q_offset,
            "aligns_ends": problem.q_offset is None,
            "pads_alike": problem.pads_alike,
            "packed_sequences": problem.sequences,
            "block_size": options.block_size and [min(size, _OPEN) for size in options.block_size],
            "block_group": problem.block_group,
            "key_blocks": options.key_blocks,
            "choice_count": problem.size("choices"),
            "host_seed": Pointer(HOST_SEED)
            if options.dropout and not problem.has("seed")
            else None,
            "drop_below": min(round(options.dropout * 2**16), 2**16 - 1) << 16,
            "keep_scale": 1 / (1 - options.dropout),
            SCALES["v"]: problem.stored_scale("v"),
            "mod_arguments": arguments or None,
            **self._scales(),
            **{row.field or row.name: self.array(row.name) for row in arrays},
        }

    def _scales(self) -> dict[str, Value]:
        softcap = self._problem.options.softcap
        scale = self._problem.scale if abs(self._problem.scale) >= _SMALLEST_SCALE else 0.0
        unapplied = 1.0 if self.changes_scores else scale
        return {
            "scale": scale,
            "sign": math.copysign(1, unapplied) if unapplied else 0,
            "logit_scale": abs(unapplied or 1),
            "exponent_scale": abs(unapplied or 1) * math.log2(math.e),
            "softcap": softcap,
            "scale_over_softcap": softcap and max(-3e38, min(scale / softcap, 3e38)),
        }

    def array(self, name: str, rank: int = 3, stand_in: View | None = None) -> dict[str, Value]:
        view = stand_in or self._views[name]
        core = view.strides[len(self._problem.batch_shape) :]
        return {
            "data": view.start,
            "batch": [view.strides[axis] for axis in self._batch_axes] or [0],
            "strides": [*core, *[0] * (rank - len(core))],
        }

    def _mod_argument(self, argument: mods.Argument) -> Value:
        if argument.operand is None:
            return {"real" if isinstance(argument.scalar, float) else "integer": argument.scalar}
        view = self._views[argument.operand]
        sizes = view.shape[-argument.rank :]
        if 0 in sizes:
            raise ValueError(f"{argument.operand} has shape {sizes}; it must not be empty")
        strides, spare = view.strides[-argument.rank :], self._mod_rank - argument.rank
        return self.array(argument.operand) | {
            "strides": [stride // view.itemsize for stride in strides] + [0] * spare,
            "sizes": [*sizes, *[1] * spare],
        }


def _positions(problem: Problem) -> dict[str, Range]:
    """The values that a mod's built-in variables can take."""
    examples = problem.sequences + 1 if problem.packed else math.prod(problem.batch_shape)
    heads, keys = problem.heads, problem.keys
    if problem.q_offset is not None:
        first = last = problem.q_offset
    elif problem.has("q_offset"):
        first, last = -MAX_Q_OFFSET, MAX_Q_OFFSET
    else:
        first, last = -problem.queries, keys
    if problem.has("origin"):  # a part of a larger call, which is held to the limits of any call
        examples = heads = keys = MAX_Q_OFFSET
        last = min(last + keys, MAX_Q_OFFSET)
    return {
        "example": (0, examples),
        "head": (0, heads - 1),
        "q_pos": (first, min(last + problem.queries, INT[1])),
        "kv_pos": (0, keys),
    }
