"""From the keyword arguments of an attention call to its `Problem` and its arrays by name.

Nothing here depends on the array library: of a device array, only `shape` and `dtype` are read.
So another front end, such as `cuflash.jax` with its tracers, does this:

    problem, arrays, host_seed = check_call(locals(), take)

- The mapping holds q, k, v and any of `attention`'s options. Other entries are ignored.
- `take(name, value)` gives the library's own array for an argument, or raises.
- Index data on the host (a list, an int, a NumPy array) and a host `BlockMask` do not go through
  `take`. They come back checked, as NumPy arrays, for the caller to put on the device.
- `seed` is an int, which comes back as `host_seed`, or a uint32 array (2,), which becomes the
  "seed" operand. `seed_words` makes the second from the first.
- Plan for a GPU with `without_twins(problem)`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuflash._attention.problem import (
    MAX_Q_OFFSET,
    Options,
    Problem,
    check_options,
    check_window,
    describe,
    describe_paged,
)
from cuflash._block_mask import BlockMask
from cuflash._core.arrays import Array, ArraySpec, DType, Shape
from cuflash._core.checks import is_integer
from cuflash._core.formats import FORMATS
from cuflash._mods import MaskMod, ScoreMod, split_mod

Take: TypeAlias = Callable[[str, Any], Array]

BOUNDED = ("q_offset", "q_lengths", "kv_lengths", "q_starts", "kv_starts", "page_table")
"""The operands that say where the sequences lie, and whose values `check_bounds` checks."""

_SCALARS = ("scale", "causal", "precision", "backend", "softcap", "dropout", "deterministic")
_DEFAULTS = tuple(Options._field_defaults[name] for name in _SCALARS)
_PAIRS = {"cu_seqlens": ("q_starts", "kv_starts"), "segment_ids": ("q_segments", "kv_segments")}
_MODS = {"score_mod": ScoreMod, "mask_mod": MaskMod}
_LABELS = {
    "q_starts": "cu_seqlens for q",
    "kv_starts": "cu_seqlens for k",
    "q_segments": "segment_ids for q",
    "kv_segments": "segment_ids for k",
    "blocks": "block_mask",
}
_HOST_DATA = (np.ndarray, np.generic, list, tuple, range, int, float, str)
_INT32 = np.iinfo(np.int32)
_FLOATS = tuple(dtype.name for dtype in FORMATS)
_MOD_DTYPES = (*_FLOATS, "bool", "int8", "uint8", "int16", "int32", "int64")


class CheckedCall(NamedTuple):
    problem: Problem
    arrays: dict[str, Array]  # q, k, v and `problem.operands`
    host_seed: int | None  # None too without dropout


def plain_problem(arguments: Mapping[str, Any]) -> Problem | None:
    """A short cut through `check_call` for the commonest calls: a valid one, repeated, whose only
    arrays are q, k and v. `arguments` must hold every option. Any other call gives None."""
    for value in _read_options(arguments):  # cheaper than `any`
        if value is not None:
            return None
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    specs = (("q", q.shape, q.dtype), ("k", k.shape, k.dtype), ("v", v.shape, v.dtype))
    try:
        problem = _describe_again(specs, (), *_scalar_options(arguments))
    except TypeError:  # `check_call` tells an option that cannot be hashed from a wrong one
        return None
    return None if problem.options.dropout else problem


def check_call(arguments: Mapping[str, Any], take: Take) -> CheckedCall:
    q, k, v = take("q", arguments["q"]), take("k", arguments["k"]), take("v", arguments["v"])
    get = arguments.get
    reader = _Reader(take, {"q": q, "k": k, "v": v})
    for option in _READERS:
        if get(option) is not None:
            _READERS[option](reader, option, arguments[option])
    arrays = reader.arrays
    specs = tuple([(name, array.shape, array.dtype) for name, array in arrays.items()])
    key: tuple[Any, ...] = (specs, tuple(reader.options.items()), *map(get, _SCALARS, _DEFAULTS))
    try:
        problem = _describe_again(*key)
    except TypeError:  # perhaps only an option that cannot be hashed, such as an array's scalar
        problem = None
    problem = problem or _describe(*key)
    if reader.twinned:
        problem = problem._replace(options=problem.options._replace(**reader.twinned))
    if reader.known:
        check_bounds(problem, reader.known)
    if not problem.options.dropout:
        arrays.pop("seed", None)
        return CheckedCall(problem, arrays, None)
    if get("seed") is None:
        raise ValueError(f"dropout is {get('dropout')} and seed is None; dropout needs a seed")
    return CheckedCall(problem, arrays, reader.host_seed)


def _describe(
    arrays: tuple[tuple[str, Shape, DType], ...], read: tuple[tuple[str, Any], ...], *scalars: Any
) -> Problem:
    options = check_options(**dict(zip(_SCALARS, scalars, strict=True)), **dict(read))
    specs = {name: ArraySpec(shape, dtype) for name, shape, dtype in arrays}
    if "page_table" not in specs:
        problem = describe(specs["q"], specs["k"], specs["v"], options)
    elif "kv_lengths" not in specs:
        raise ValueError("page_table is given and kv_lengths is None; a pool needs its lengths")
    else:
        problem = describe_paged(specs, options)
    problem = _with_operands(problem, specs)
    used = (each for each in problem.operands if options.dropout or each[0] != "seed")
    return problem._replace(operands=tuple(used))


_describe_again = functools.lru_cache(maxsize=1024, typed=True)(_describe)  # True is not 1


def without_twins(problem: Problem) -> Problem:
    """The problem as a cache key: a twin there would keep all that it has captured alive."""
    for option in _MODS:
        if (spec := getattr(problem.options, option)) and spec.twin is not None:
            bare = {option: spec._replace(twin=None)}
            problem = problem._replace(options=problem.options._replace(**bare))
    return problem


class _Reader:
    """Sorts the options that are more than one value into operands and fields of `Options`."""

    def __init__(self, take: Take, arrays: dict[str, Array]) -> None:
        self._take, self.arrays = take, arrays
        self.known: dict[str, Array] = {}  # the index data that was given on the host
        self.options: dict[str, Any] = {}
        self.twinned: dict[str, Any] = {}  # the mods that `options`, a cache key, holds bare
        self.host_seed: int | None = None

    def array(self, option: str, value: Any) -> None:
        self.arrays[option] = self._take(option, value)

    def window(self, option: str, value: Any) -> None:
        self.options[option] = check_window(value)

    def indices(self, option: str, value: Any) -> None:
        self._add_indices(option, self._indices(option, value))

    def offset(self, option: str, value: Any) -> None:
        if is_integer(value) and -MAX_Q_OFFSET <= value <= MAX_Q_OFFSET:
            self.options[option] = int(value)
        else:
            self.indices(option, value)

    def pair(self, option: str, value: Any) -> None:
        is_pair = isinstance(value, tuple) and len(value) == 2 and not np.isscalar(value[0])
        if option == "cu_seqlens" and "page_table" in self.arrays:
            if is_pair:
                raise ValueError(
                    "cu_seqlens is a (q, kv) pair; with a page_table it must be the offsets of q "
                    "alone, because the table says where the keys lie"
                )
            self._add_indices("q_starts", self._indices(option, value))
            return
        if is_pair:
            sides = [self._indices(option, side) for side in value]
        else:
            sides = [self._indices(option, value)] * 2
        for name, side in zip(_PAIRS[option], sides, strict=True):
            self._add_indices(name, side)

    def block_mask(self, option: str, value: Any) -> None:
        _check_type(option, value, BlockMask)
        on_host = isinstance(value.blocks, np.ndarray)
        self.arrays["blocks"] = value.blocks if on_host else self._take(option, value.blocks)
        self.options["block_size"] = value.block_size

    def mod(self, option: str, value: Any) -> None:
        _check_type(option, value, _MODS[option])
        spec, arrays = split_mod(value)
        self.options[option] = spec._replace(twin=None)
        if spec.twin is not None:
            self.twinned[option] = spec
        for name, array in arrays.items():
            self.array(f"{option}.{name}", array)

    def seed(self, option: str, value: Any) -> None:
        if is_integer(value):
            self.host_seed = int(value)
            if not 0 <= self.host_seed < 2**64:
                raise ValueError(f"seed is {value}; it must be from 0 to 2**64 - 1")
        elif getattr(value, "ndim", 0):
            self.array(option, value)
        else:
            raise TypeError(f"seed is {value!r}; it must be an integer, or a uint32 array (2,)")

    def _add_indices(self, name: str, array: Array) -> None:
        self.arrays[name] = array
        if isinstance(array, np.ndarray):
            self.known[name] = array

    def _indices(self, option: str, value: Any) -> Array:
        if not isinstance(value, _HOST_DATA):
            return self._take(option, value)
        try:
            array = np.asarray(value)
        except (TypeError, ValueError) as error:
            hint = ", or a tuple of two" if option in _PAIRS else ""
            raise TypeError(f"{option} must be an array of integers{hint}: {error}") from None
        if array.size and array.dtype.kind not in "iu" and not is_integer(value):
            raise TypeError(f"{option} has dtype {array.dtype}; it must hold 32-bit integers")
        if option == "q_offset":
            _check_range(option, array, -MAX_Q_OFFSET, MAX_Q_OFFSET)
        _check_range(option, array, _INT32.min, _INT32.max)
        return array.astype(np.int32)  # a copy, so what was checked is what `backward` reads


_READERS = {
    "window": _Reader.window,
    "q_offset": _Reader.offset,
    "q_lengths": _Reader.indices,
    "kv_lengths": _Reader.indices,
    "page_table": _Reader.indices,
    "cu_seqlens": _Reader.pair,
    "segment_ids": _Reader.pair,
    "mask": _Reader.array,
    "block_mask": _Reader.block_mask,
    "bias": _Reader.array,
    "alibi_slopes": _Reader.array,
    "sinks": _Reader.array,
    "seed": _Reader.seed,
    "score_mod": _Reader.mod,
    "mask_mod": _Reader.mod,
}
_read_options, _scalar_options = operator.itemgetter(*_READERS), operator.itemgetter(*_SCALARS)


def _check_type(option: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(
            f"{option} is of type {type(value).__name__}; it must be a cuflash.{kind.__name__}"
        )


class _Rule(NamedTuple):
    """What one operand must look like."""

    dtypes: tuple[str, ...]
    layout: str
    core: Shape
    stretches: bool = False  # whether a core axis may be 1, or missing
    by_example: bool = True  # whether it may have batch axes


def _with_operands(problem: Problem, specs: Mapping[str, ArraySpec]) -> Problem:
    """The problem with those of `specs` that are operands, once they are known to fit it."""
    if "q_starts" in specs and problem.batch_shape:
        raise ValueError(
            f"cu_seqlens is given and q has batch axes {problem.batch_shape}; "
            "packed sequences need q, k and v without any, as (T, H, D)"
        )
    operands = []
    for name, rule in _rules(problem, specs):
        if name in specs:
            _check_operand(problem, _LABELS.get(name, name), specs[name], rule)
            operands.append((name, specs[name]))
    return problem._replace(operands=tuple(operands))


def _rules(problem: Problem, specs: Mapping[str, ArraySpec]) -> Iterator[tuple[str, _Rule]]:
    heads, queries, keys, options = problem.heads, problem.queries, problem.keys, problem.options
    each = _Rule(("int32",), "the batch shape", ())
    if "q_starts" in specs:
        count = max((1, *specs["q_starts"].shape)[-1], 1)
        offsets = _Rule(("int32",), "(n + 1,)", (count,), by_example=False)
        yield from dict.fromkeys(_PAIRS["cu_seqlens"], offsets).items()
        each = _Rule(("int32",), "(n,)", (count - 1,), stretches=True)
    yield from dict.fromkeys(("q_offset", "q_lengths", "kv_lengths"), each).items()
    if problem.pool:
        layout = "(n, pages)" if each.core else "(..., pages)"
        yield "page_table", _Rule(("int32",), layout, (*each.core, keys // problem.pool[1]))
    yield "q_segments", _Rule(("int32",), "(..., T)", (queries,))
    yield "kv_segments", _Rule(("int32",), "(..., S)", (keys,))
    yield "mask", _Rule(("bool",), "(..., H, T, S)", (heads, queries, keys), stretches=True)
    if options.block_size:
        grid = (heads, -(-queries // options.block_size[0]), -(-keys // options.block_size[1]))
        yield "blocks", _Rule(("bool",), "(..., H, T blocks, S blocks)", grid, stretches=True)
    yield "bias", _Rule(_FLOATS, "(..., H, T, S)", (heads, queries, keys), stretches=True)
    yield "alibi_slopes", _Rule(("float32",), "(H,)", (heads,), by_example=False)
    yield "sinks", _Rule(_FLOATS, "(H,)", (heads,), by_example=False)
    yield "seed", _Rule(("uint32",), "(low and high word,)", (2,), by_example=False)
    for option in _MODS:
        for name, rank in getattr(options, option).arrays if getattr(options, option) else ():
            operand = f"{option}.{name}"
            core = specs[operand].shape[-rank:]
            if 0 in core and math.prod(problem.batch_shape) * queries * keys:
                raise ValueError(f"{operand} has shape {core}; it must have an element to read")
            yield operand, _Rule(_MOD_DTYPES, "its own shape", core, by_example=False)


def _check_operand(problem: Problem, label: str, spec: ArraySpec, rule: _Rule) -> None:
    shape, dtype = spec
    if dtype.name not in rule.dtypes or not dtype.isnative:
        raise TypeError(f"{label} has dtype {dtype}; it must be {' or '.join(rule.dtypes)}")
    full = (*problem.batch_shape, *rule.core) if rule.by_example else rule.core
    fits = len(shape) <= len(full) and all(
        size in (1, needed) for size, needed in zip(shape[::-1], full[::-1], strict=False)
    )
    if not fits or not (rule.stretches or shape[len(shape) - len(rule.core) :] == rule.core):
        verb = "broadcast to" if rule.stretches or not rule.core else "be"
        raise ValueError(f"{label} has shape {shape}; it must {verb} {rule.layout} = {full}")


def check_bounds(problem: Problem, known: Mapping[str, Array]) -> None:
    """Checks the values of those `BOUNDED` operands that are `known`, as NumPy arrays."""
    if "q_offset" in known:
        _check_range("q_offset", known["q_offset"], -MAX_Q_OFFSET, MAX_Q_OFFSET)
    rows = {"q": problem.queries, "kv": problem.keys}
    rooms: dict[str, Any] = dict(rows)
    in_use = np.True_  # nothing reads the lengths or the pages of an unused sequence
    for side in rows:
        if (starts := known.get(f"{side}_starts")) is not None:
            rooms[side] = _check_offsets(_LABELS[f"{side}_starts"], starts, rows[side])
            in_use = in_use & (starts[1:] >= 0)
    lengths = {}
    for side, room in rooms.items():
        if (name := f"{side}_lengths") in known:
            lengths[side] = known[name] * in_use
            _check_range(name, lengths[side], 0, room)
    if problem.pool and (table := known.get("page_table")) is not None:
        pages, page_size = problem.pool
        if "kv" not in lengths:  # so any entry may be one not yet in use
            _check_range("page_table", table, -1, pages - 1)
        else:
            used = np.arange(table.shape[-1]) * page_size < lengths["kv"][..., None]
            _check_range("page_table", np.where(used, table, 0), 0, pages - 1)


def _check_offsets(label: str, starts: Array, rows: int) -> Array:
    """Gives each sequence's number of rows. Negative offsets at the end mark unused sequences."""
    if starts[-1] < 0:
        trailing = np.logical_and.accumulate(starts[::-1] < 0)[::-1]
        starts = np.where(trailing, starts.max(initial=0), starts)
    _check_range(label, starts, 0, rows)
    rooms = np.diff(starts)
    if (falls := np.flatnonzero(rooms < 0)).size:
        before, after = starts[falls[0] :][:2]
        raise ValueError(f"{label} falls from {before} to {after}; it must never decrease")
    return rooms


def _check_range(label: str, values: Array, lowest: int, highest: int | Array) -> None:
    wrong = np.asarray((values < lowest) | (values > highest))
    if wrong.any():
        value, limit = (np.broadcast_to(x, wrong.shape)[wrong][0] for x in (values, highest))
        raise ValueError(f"{label} holds {value}; it must be from {lowest} to {limit}")
