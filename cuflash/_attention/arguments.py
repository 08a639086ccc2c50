"""From the keyword arguments of an attention call to its `Problem` and its arrays by name.

Nothing here depends on the array library: of a device array, only `shape` and `dtype` are read.
"""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuflash._attention import bounds
from cuflash._attention.blocks import Blocks
from cuflash._attention.problem import Problem, check_stored_scales, describe_all
from cuflash._attention.schema import (
    DEFAULTS,
    KEYWORDS,
    MAX_HEAD_DIM,
    MAX_Q_OFFSET,
    OPTIONS,
    ROWS,
    SCALES,
    USUAL_WRT,
    Operand,
    Options,
    Reach,
    check_scale,
    label,
    trained_argument,
)
from cuflash._core.arrays import Array, Arrays, ArraySpec, DType, Shape, broadcasts_to
from cuflash._core.checks import is_integer
from cuflash._mods import MODS, as_mod, split_mod
from cuflash._mods.twins import with_twins

Take: TypeAlias = Callable[[str, Any], Array]
"""Gives the array library's own array for a named argument, or raises."""

_VALUES = {name: option.check for name, option in OPTIONS.items() if option.check}
_VALUE_DEFAULTS = [DEFAULTS[name] for name in _VALUES]
HOST_DATA = (np.ndarray, np.generic, list, tuple, range, int, float, str)
_INT32 = -(2**31), 2**31 - 1


class CheckedCall(NamedTuple):
    problem: Problem
    arrays: Arrays  # q, k, v and the operands. Index data and blocks from the host are NumPy's
    host_seed: int | None  # None too without dropout


def plain_problem(arguments: Mapping[str, Any]) -> Problem | None:
    """A short cut through `check_call` for the commonest calls: a valid one, repeated, whose only
    arrays are q, k and v. `arguments` must hold every option. Any other call gives None."""
    for value in _get_read(arguments):  # cheaper than `any`
        if value is not None:
            return None
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    specs = (("q", q.shape, q.dtype), ("k", k.shape, k.dtype), ("v", v.shape, v.dtype))
    try:
        problem = _describe_again(specs, (), *_get_values(arguments))
    except TypeError:  # `check_call` tells an option that cannot be hashed from a wrong one
        return None
    return None if problem.options.dropout else problem


def check_call(arguments: Mapping[str, Any], take: Take, twins: bool = True) -> CheckedCall:
    """`arguments` holds q, k, v and any of `attention`'s options. Other entries are ignored.

    A call that is sure to run on a GPU needs no `twins` in its mods.
    """
    get, reader = arguments.get, _Reader(arguments, take)
    for keyword, read in _READERS.items():
        if (value := get(keyword)) is not None:
            read(reader, keyword, value)
    arrays = reader.arrays
    specs = tuple([(name, array.shape, array.dtype) for name, array in arrays.items()])
    key: tuple[Any, ...] = (
        specs,
        tuple(reader.options.items()),
        *map(get, _VALUES, _VALUE_DEFAULTS),
    )
    try:
        problem = _describe_again(*key)
    except TypeError:  # perhaps only an option that cannot be hashed, such as an array's scalar
        problem = None
    problem = problem or _describe(*key)
    if twins and reader.twins:
        problem = problem._replace(options=with_twins(problem.options, reader.twins))
    if reader.known:
        bounds.check_bounds(problem, reader.known)
    if not problem.options.dropout:
        arrays.pop("seed", None)
        return CheckedCall(problem, arrays, None)
    if get("seed") is None:
        raise ValueError(f"dropout is {get('dropout')} and seed is None; dropout needs a seed")
    return CheckedCall(problem, arrays, reader.host_seed)


def _describe(
    arrays: tuple[tuple[str, Shape, DType], ...], read: tuple[tuple[str, Any], ...], *values: Any
) -> Problem:
    checked = {
        name: check(name, value)
        for (name, check), value in zip(_VALUES.items(), values, strict=True)
        if value is not DEFAULTS[name]
    }
    specs = {name: ArraySpec(shape, dtype) for name, shape, dtype in arrays}
    if "page_table" in specs and "kv_lengths" not in specs:
        raise ValueError("page_table is given and kv_lengths is None; a pool needs its lengths")
    problem = describe_all(specs, Options(**checked, **dict(read)))
    if problem.packed and problem.batch_shape:
        raise ValueError(
            f"cu_seqlens is given and q has batch axes {problem.batch_shape}; "
            "packed sequences need q, k and v without any, as (T, H, D)"
        )
    check_stored_scales(problem)
    if problem.has("choices"):
        _check_key_blocks(problem)
    for name, spec in problem.operands:
        _check_operand(problem, problem.row(name), spec)
    used = (each for each in problem.operands if problem.options.dropout or each[0] != "seed")
    return problem._replace(operands=tuple(used))


_describe_again = functools.lru_cache(maxsize=1024, typed=True)(_describe)  # True is not 1


def _check_operand(problem: Problem, row: Operand, spec: ArraySpec) -> None:
    what, (shape, dtype) = label(row.name), spec
    if dtype.name not in row.dtypes or not dtype.isnative:
        raise TypeError(f"{what} has dtype {dtype}; it must be {' or '.join(row.dtypes)}")
    if "any" in row.core:
        if 0 in shape and math.prod(problem.batch_shape) * problem.queries * problem.keys:
            raise ValueError(f"{what} has shape {shape}; it must have an element to read")
        return
    core = tuple(map(problem.size, row.core))
    full = (*problem.batch_shape, *core) if row.by_example else core
    hint = ""
    if row.grouped and 1 < problem.kv_heads < problem.heads:
        hint = f", or to that with Hkv = {problem.kv_heads} for H"
        if shape[-3:-2] == (problem.kv_heads,):
            shape = (*shape[:-3], problem.heads, *shape[-2:])
    if "T blocks" in row.core:
        hint += f", for a block_size of {problem.block_size}"
    fits = broadcasts_to(shape, full)
    if not fits or not (row.stretches or shape[len(shape) - len(core) :] == core):
        axes = row.core if problem.packed else row.axes.split(", ")
        layout = "the batch shape" if axes == ["..."] else str(tuple(axes)).replace("'", "")
        verb = "broadcast to" if row.stretches else "be"
        raise ValueError(f"{what} has shape {spec.shape}; it must {verb} {layout} = {full}{hint}")


def _check_key_blocks(problem: Problem) -> None:
    """A page table may have room for more keys than the mask knows of."""
    given, needed = problem.options.key_blocks or 0, problem.size("S blocks")
    if given > needed or (given < needed and not problem.pool):
        width = (problem.options.block_size or (1, 1))[1]
        holder = "the page_table has room for" if problem.pool else "k has"
        raise ValueError(
            f"block_mask chooses among {given} blocks of {width} keys, and {holder} {problem.keys} "
            f"keys; give from_indices {'at most ' * bool(problem.pool)}keys={problem.keys}"
        )
    if not problem.spec("choices").shape:
        raise ValueError("block_mask has indices of shape (); they must be (..., H, T blocks, n)")


def host_integers(name: str, value: Any, hint: str = "") -> Array:
    """Index data from the host, as an array of whatever width it needs."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of integers{hint}: {error}") from None
    if array.size and array.dtype.kind not in "iu" and not is_integer(value):
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold 32-bit integers")
    return array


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


def check_wrt(problem: Problem, wrt: Any) -> tuple[str, ...]:
    """The gradients that `backward` is to write. A name may be an option's and a mod's at once."""
    if wrt is None:
        return problem.gradients
    if not isinstance(wrt, list | tuple | set) or not all(isinstance(x, str) for x in wrt):
        raise TypeError(f'wrt is {wrt!r}; it must be a list of names, such as ["bias"]')
    offered = {x: name for x in problem.operand_gradients if (name := trained_argument(x))}
    offered |= {str(ROWS[name].gradient): name for name in USUAL_WRT if problem.has(name)}
    if unknown := [name for name in wrt if name not in offered.values()]:
        mod = problem.options.score_mod
        is_number = mod is not None and unknown[0] in dict(mod.scalars)
        hint = ". To train a number, pass it as an array of shape (1,)" * is_number
        raise ValueError(
            f"wrt has {unknown[0]!r}; it may name bias, sinks and the score mod's float arrays, "
            f"of which this call has {sorted({*offered.values()})}{hint}"
        )
    wanted = [gradient for gradient, name in offered.items() if name in wrt]
    for gradient in wanted:
        problem.reads(gradient)
    return *(x for x in problem.gradients if x not in problem.operand_gradients), *wanted


class _Reader:
    """Sorts the arguments that are more than one value into operands and fields of `Options`."""

    def __init__(self, arguments: Mapping[str, Any], take: Take) -> None:
        self._take, self._paged = take, arguments.get("page_table") is not None
        given = "qk" if arguments["v"] is None else "qkv"
        self.arrays = {name: take(name, arguments[name]) for name in given}
        if (arguments["v"] is None) == (arguments.get("value_dim") is None):
            raise TypeError(
                f"v and value_dim are both {'None' if arguments['v'] is None else 'given'}; pass "
                "either v, or value_dim=n to take the values from the first n channels of k"
            )
        of_k, of_v = SCALES["k"], SCALES["v"]
        if given == "qk" and arguments.get(of_k) is not None and arguments.get(of_v) is None:
            raise ValueError(
                f"{of_k} and value_dim are given, and {of_v} is None; the values are k's stored "
                f"numbers times {of_v}, so pass {of_k} as that too, or 1 to leave them unscaled"
            )
        self.known: Arrays = {}  # the index data that was given on the host
        self.options: dict[str, Any] = {}  # a cache key, and so without the mods' twins
        self.twins: dict[str, Any] = {}
        self.host_seed: int | None = None

    def array(self, keyword: str, value: Any) -> None:
        self.arrays[keyword] = self._take(keyword, value)

    def indices(self, keyword: str, value: Any) -> None:
        names = [row.name for row in KEYWORDS[keyword]]
        is_pair = isinstance(value, tuple) and len(value) == 2 and not np.isscalar(value[0])
        if keyword == "cu_seqlens" and self._paged:
            if is_pair:
                raise ValueError(
                    "cu_seqlens is a (q, kv) pair; with a page_table it must be the offsets of q "
                    "alone, because the table says where the keys lie"
                )
            del names[1]
        sides = [self._indices(keyword, x) for x in (value if is_pair and names[1:] else [value])]
        for name, side in zip(names, itertools.cycle(sides)):
            self.arrays[name] = side
            if isinstance(side, np.ndarray):
                self.known[name] = side

    def window(self, keyword: str, value: Any) -> None:
        self.options[keyword] = check_window(value)

    def value_dim(self, keyword: str, value: Any) -> None:
        k = self.arrays["k"]
        if not is_integer(value):
            raise TypeError(f"{keyword} is {value!r}; it must be an integer")
        if not 1 <= value <= min((0, *k.shape)[-1], MAX_HEAD_DIM):
            raise ValueError(
                f"{keyword} is {value} and k has shape {k.shape}; "
                f"it must be from 1 to k's head dim, and at most {MAX_HEAD_DIM}"
            )
        self.options[keyword] = int(value)
        self.arrays["v"] = k[..., : int(value)]

    def offset(self, keyword: str, value: Any) -> None:
        if is_integer(value) and -MAX_Q_OFFSET <= value <= MAX_Q_OFFSET:
            self.options[keyword] = int(value)
        else:
            self.indices(keyword, value)

    def stored_scale(self, keyword: str, value: Any) -> None:
        is_number = isinstance(value, numbers.Number | np.generic)
        if is_number or (isinstance(value, np.ndarray) and value.ndim == 0):
            self.options[keyword] = check_scale(keyword, value)
        else:
            self.array(keyword, value)

    def blocks(self, keyword: str, value: Any) -> None:
        if not isinstance(value, Blocks):
            kind = type(value).__name__
            raise TypeError(f"{keyword} is of type {kind}; it must be a cuflash.BlockMask")
        name, array = "blocks" if value.key_blocks is None else "choices", value._blocks
        is_host = isinstance(array, np.ndarray)
        self.arrays[name] = array if is_host else self._take(f"{keyword}'s array", array)
        self.options |= {"block_size": value.block_size, "key_blocks": value.key_blocks}

    def mod(self, keyword: str, value: Any) -> None:
        spec, arrays = split_mod(as_mod(keyword, value))
        self.options[keyword] = spec._replace(twin=None)
        if spec.twin is not None:
            self.twins[keyword] = spec.twin
        for name, array in arrays.items():
            self.array(f"{keyword}.{name}", array)

    def seed(self, keyword: str, value: Any) -> None:
        if is_integer(value):
            self.host_seed = int(value)
            if not 0 <= self.host_seed < 2**64:
                raise ValueError(f"seed is {value}; it must be from 0 to 2**64 - 1")
        elif getattr(value, "ndim", 0):
            self.array(keyword, value)
        else:
            raise TypeError(f"seed is {value!r}; it must be an integer, or a uint32 array (2,)")

    def _indices(self, keyword: str, value: Any) -> Array:
        if not isinstance(value, HOST_DATA):
            return self._take(keyword, value)
        array = host_integers(keyword, value, ", or a tuple of two" * bool(KEYWORDS[keyword][1:]))
        if array.dtype != np.int32:
            limits = (-MAX_Q_OFFSET, MAX_Q_OFFSET) if keyword == "q_offset" else _INT32
            bounds.check_range(keyword, array, *limits)
        return array.astype(np.int32)  # a copy, so what was checked is what `backward` reads


_READERS = {
    "value_dim": _Reader.value_dim,
    **{name: _Reader.indices if x[0].is_index else _Reader.array for name, x in KEYWORDS.items()},
    **dict.fromkeys(MODS, _Reader.mod),
    "window": _Reader.window,
    "q_offset": _Reader.offset,
    **dict.fromkeys(SCALES.values(), _Reader.stored_scale),
    "block_mask": _Reader.blocks,
    "seed": _Reader.seed,
}
_get_read, _get_values = operator.itemgetter(*_READERS), operator.itemgetter(*_VALUES)
