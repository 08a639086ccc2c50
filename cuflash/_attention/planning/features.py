"""The variants as the kernels take them: compile-time flags, and the values of `struct Problem`."""

import math
import re
from collections.abc import Mapping, Sequence

from cuflash._attention.planning import mods
from cuflash._attention.problem import HOST_SEED, PER_SEQUENCE, Problem
from cuflash._core.formats import FORMATS
from cuflash._core.plan import Pointer, Value, View
from cuflash._core.staging import padded_columns

_RULES = ("blocks", "q_segments", "kv_segments", "mask")
_BIAS_SUMS = ("dbias_sums", "dbias_peaks")
_FIELDS = {"q_offset": "q_offsets", "scale": "scales"}  # the operands that `struct Problem` renames
_OPEN = 2**31 - 1  # a side of the window that nothing reaches
_SMALLEST_SCALE = 2.0**-126  # the GPU flushes anything smaller to zero


def broadcast_operands(problem: Problem, views: Mapping[str, View]) -> dict[str, View]:
    """`views`, with every batch axis and core axis of each operand spelled out."""
    ranks = {name: problem.core_axes[name] for name, _ in problem.operands} | dict.fromkeys(
        _BIAS_SUMS, 3
    )
    ready = dict(views)
    if problem.pool:
        ready |= {name: _pool_by_example(problem, views[name]) for name in ("k", "v")}
    for name in ranks.keys() & views.keys():
        shape, strides = views[name].shape, views[name].strides
        missing = len(problem.batch_shape) + ranks[name] - len(shape)
        shape = (1,) * missing + shape
        strides = (0,) * missing + strides
        ready[name] = views[name]._replace(
            shape=(*problem.batch_shape, *shape[len(problem.batch_shape) :]),
            strides=tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True)),
        )
    return ready


def _pool_by_example(problem: Problem, pool: View) -> View:
    """A pool of pages as (..., page size, Hkv, pool, D), repeated over the batch."""
    *mapped, page, row, head, column = pool.strides
    pages, page_size, heads, columns = pool.shape[-4:]
    repeats = [0] * (len(problem.batch_shape) - len(mapped))
    return pool._replace(
        shape=(*problem.batch_shape, page_size, heads, pages, columns),
        strides=(*mapped, *repeats, row, head, page, column),
    )


class Features:
    """What a problem uses. `views` come from `broadcast_operands`, `batch_axes` from `Call`."""

    def __init__(
        self, problem: Problem, views: Mapping[str, View], batch_axes: Sequence[int]
    ) -> None:
        self._problem = problem
        self._views = views
        self._batch_axes = batch_axes
        self.bodies, self._mod_arguments = mods.bind(problem)
        self._mod_rank = max([1, *(argument.rank for argument in self._mod_arguments)])
        options = problem.options
        self.ragged = problem.packed or any(map(problem.has, (*PER_SEQUENCE, "window")))
        self.sparse = any(map(problem.has, _RULES)) or options.mask_mod is not None
        self.changes_scores = any(
            (
                options.softcap,
                options.score_mod,
                *map(problem.has, ("scale", "bias", "alibi_slopes")),
            )
        )
        self.scales_vary = "scale" in views and any(views["scale"].strides[-2:])  # within a head
        self.packed_sequences = views["q_starts"].shape[-1] - 1 if problem.packed else 0

    @property
    def needs_registers(self) -> bool:
        """Whether the work between products is much more than a plain softmax's."""
        return self.changes_scores or self._problem.options.dropout > 0

    @property
    def is_plain(self) -> bool:
        """Whether no feature takes registers from the tiles."""
        return not (self.needs_registers or self.sparse or self.ragged)

    def constants(self) -> dict[str, int | str]:
        problem, options = self._problem, self._problem.options
        bias = self._views.get("bias")
        return {
            "kRagged": self.ragged,
            "kPackedPages": problem.packed and problem.pool is not None,
            "kDeviceWindow": problem.has("window"),
            "kSparse": self.sparse,
            "kScales": problem.has("scale"),
            "kScalesVary": self.scales_vary,
            "kSoftcap": options.softcap is not None,
            "kBias": bias is not None,
            "BiasElement": self._element("bias"),
            "kBiasIsContiguous": bias is not None and bias.strides[-1] == bias.itemsize,
            "kAlibi": problem.has("alibi_slopes"),
            "kSinks": problem.has("sinks"),
            "SinkElement": self._element("sinks"),
            "kDropout": options.dropout > 0,
            "kScoreMod": options.score_mod is not None,
            "kMaskMod": options.mask_mod is not None,
            "kModArguments": max(len(self._mod_arguments), 1),
            "kModRank": self._mod_rank,
            "kOrigin": problem.has("origin"),
        }

    def _element(self, name: str) -> str:
        return FORMATS[self._problem.spec(name).dtype].cuda if self._problem.has(name) else "float"

    def rules_vary(self) -> tuple[bool, bool]:
        """Whether the visible tiles can differ from example to example, and from head to head."""
        views, rank = self._views, len(self._problem.batch_shape)
        mod = self._problem.options.mask_mod
        words = set(re.findall(r"\w+", mod.expression)) if mod else set()
        rules = [
            view
            for name, view in views.items()
            if name in (*_RULES, "origin") or name.startswith("mask_mod.")
        ]
        by_example = (
            self.ragged or "example" in words or any(any(view.strides[:rank]) for view in rules)
        )
        by_head = "head" in words or any(
            views[name].strides[rank] for name in ("mask", "blocks") if name in views
        )
        return by_example, by_head

    def values(self) -> dict[str, Value]:
        problem, options = self._problem, self._problem.options
        left, right = (_OPEN if side is None else min(side, _OPEN) for side in problem.reach)
        arguments = [self._mod_argument(argument) for argument in self._mod_arguments]
        own = (name for name, _ in problem.operands if "mod." not in name and name != "page_table")
        arrays = (*own, *_BIAS_SUMS)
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
            "packed_sequences": self.packed_sequences,
            "block_size": options.block_size and [min(size, _OPEN) for size in options.block_size],
            "host_seed": Pointer(HOST_SEED)
            if options.dropout and not problem.has("seed")
            else None,
            "drop_below": min(round(options.dropout * 2**16), 2**16 - 1) << 16,
            "keep_scale": 1 / (1 - options.dropout),
            "mod_arguments": arguments or None,
            **self._scales(),
            **{_FIELDS.get(name, name): self.array(name) for name in arrays if name in self._views},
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

    def array(self, name: str, rank: int = 3) -> dict[str, Value]:
        view = self._views[name]
        core = view.strides[len(self._problem.batch_shape) :]
        return {
            "data": view.start,
            "batch": [view.strides[axis] for axis in self._batch_axes] or [0],
            "strides": [*core, *[0] * (rank - len(core))],
        }

    def _mod_argument(self, argument: mods.Argument) -> Value:
        if argument.operand is None:
            return {"real" if isinstance(argument.scalar, float) else "integer": argument.scalar}
        sizes = self._views[argument.operand].shape[-argument.rank :]
        if 0 in sizes:
            raise ValueError(f"{argument.operand} has shape {sizes}; it must not be empty")
        padded = [*sizes, *[1] * (self._mod_rank - argument.rank)]
        return {**self.array(argument.operand, self._mod_rank), "sizes": padded}
