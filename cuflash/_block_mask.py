"""`BlockMask`: block-sparse attention, and the usual patterns."""

import math
from typing import Any, Self

import ml_dtypes
import numpy as np

from cuflash import _block_lists as lists
from cuflash._attention.api import attention
from cuflash._attention.arguments import HOST_DATA, host_integers
from cuflash._attention.blocks import Blocks
from cuflash._attention.bounds import check_range
from cuflash._attention.schema import NARROW_HEAD_DIM
from cuflash._core.arrays import Array, Indices, Shape
from cuflash._core.checks import check_count, is_integer
from cuflash._cuda.arrays import as_array, is_cupy, on_gpu_of, to_host
from cuflash._cuda.device import find_device, import_cupy
from cuflash._cuda.driver import on_gpu
from cuflash._mods import Function, MaskMod, as_mod, split_mod, with_arrays
from cuflash._mods.twins import bind_twin
from cuflash._picture import PIXELS, draw_grid

_BlockSize = int | tuple[int, int]


class BlockMask(Blocks):
    """Which blocks of queries attend to which blocks of keys. Empty blocks cost nothing.

    Within a live block every pair attends, unless another option, such as `causal`, hides it.
    `a & b` and `a | b` combine masks, and a notebook shows one as a picture. `from_indices` makes
    one from lists of blocks in place of a grid.

    Args:
        blocks: bool, broadcastable to (..., H, T blocks, S blocks); the last block of an axis may
            be partial. The head axis may also have Hkv entries. A NumPy array is copied, and goes
            to a GPU once, when first used there. A CuPy or JAX array is held by reference.
        block_size: The queries and keys in a block, or one number for both.
    """

    def __init__(self, blocks: Array, block_size: _BlockSize = (128, 128)) -> None:
        super().__init__(_check_bool("blocks", blocks), _check_block_size(block_size))

    @classmethod
    def _unchecked(cls, array: Any, size: tuple[int, int], key_blocks: int | None = None) -> Self:
        mask = object.__new__(cls)
        Blocks.__init__(mask, array, size, key_blocks)
        return mask

    @classmethod
    def from_indices(
        cls, indices: Indices, keys: int, *, block_size: _BlockSize = (128, 128)
    ) -> Self:
        """Each block of queries sees the blocks of keys on its list. No grid is ever made.

        Args:
            indices: int32, broadcastable to (..., H, T blocks, n), with H or Hkv heads. Order and
                repeats do not matter, and -1 is no block. Any other index out of range is refused
                on the host, and is no block on a device. They are held as `blocks` are.
            keys: S, in tokens. With a page table it may be fewer than the table has room for.
            block_size: The queries and keys in a block. With (1, n), each query has its own list.
        """
        size = _check_block_size(block_size)
        count = -(-check_count("keys", keys) // size[1])
        return cls._unchecked(_check_indices(indices, count), size, count)

    @property
    def blocks(self) -> Array:
        """The grid of bools. A mask that has `indices` builds it anew each time, where they lie."""
        if self._key_blocks is None:
            return self._blocks
        with on_gpu_of(self._blocks):
            return lists.to_grid(self._blocks, self._key_blocks)

    @property
    def density(self) -> float:
        """The share of the blocks that are live. For blocks on a GPU, this waits for them."""
        live, count = self._blocks, self._key_blocks
        with on_gpu_of(live):
            live = live if count is None else lists.distinct(live, count) >= 0
            return int(live.sum()) / max(math.prod(self._grid_shape), 1)

    @property
    def _grid_shape(self) -> Shape:
        shape = tuple(self._blocks.shape)
        return shape if self._key_blocks is None else (*shape[:-1], self._key_blocks)

    @classmethod
    def local_global(
        cls, length: int, *, radius: int = 1, global_blocks: int = 1, block_size: int = 128
    ) -> Self:
        """Each block sees `radius` blocks on either side, as in Longformer.

        The first `global_blocks` see, and are seen by, every block.
        """
        i, j = _square_grid(length, block_size)
        local = abs(i - j) <= check_count("radius", radius)
        everywhere = np.minimum(i, j) < check_count("global_blocks", global_blocks)
        return cls(local | everywhere, block_size)

    @classmethod
    def strided(cls, length: int, *, stride: int, radius: int = 1, block_size: int = 128) -> Self:
        """Each block sees `radius` blocks on either side, and every `stride`-th one from itself."""
        i, j = _square_grid(length, block_size)
        local = abs(i - j) <= check_count("radius", radius)
        return cls(local | ((i - j) % check_count("stride", stride, 1) == 0), block_size)

    @classmethod
    def butterfly(cls, length: int, *, block_size: int = 128) -> Self:
        """Each block sees itself, and the blocks whose number differs from its own in one bit."""
        i, j = _square_grid(length, block_size)
        return cls(np.bitwise_count(i ^ j) <= 1, block_size)

    @classmethod
    def from_dense(cls, mask: Array, *, block_size: _BlockSize = (128, 128)) -> Self:
        """The blocks in which a bool array (..., T, S) has any True, on that array's device."""
        mask, (height, width) = _check_bool("mask", mask), _check_block_size(block_size)
        if mask.ndim < 2:
            raise ValueError(f"mask has shape {mask.shape}; it must be (..., T, S)")
        with on_gpu_of(mask):
            return cls(_any_by_row_block(_any_by_block(mask, width), height), block_size)

    @classmethod
    def from_mask_mod(
        cls,
        mask_mod: MaskMod | Function,
        queries: int,
        keys: int,
        *,
        batch_shape: Shape = (),
        heads: int = 1,
        q_offset: int | None = None,
        block_size: _BlockSize = (128, 128),
    ) -> Self:
        """The blocks in which `mask_mod` lets any pair attend, as (*batch_shape, heads, ..., ...).

        NumPy does the work. For a mod with CuPy arrays, or in C with no twin, a GPU does it and
        keeps the blocks. `q_offset` is the first query's position, by default `keys - queries`.
        """
        mod = as_mod("mask_mod", mask_mod)
        if not isinstance(batch_shape, tuple | list):
            raise TypeError(f"batch_shape is {batch_shape!r}; it must be a tuple of integers")
        shape = (
            *(check_count("an axis of batch_shape", size) for size in batch_shape),
            check_count("heads", heads, 1),
            check_count("queries", queries, 1),
            check_count("keys", keys, 1),
        )
        if q_offset is not None and not is_integer(q_offset):
            raise TypeError(f"q_offset is {q_offset!r}; it must be an integer or None")
        offset = shape[-1] - shape[-2] if q_offset is None else int(q_offset)
        spec, arrays = split_mod(mod)
        on_host = spec.twin and not any(map(is_cupy, arrays.values()))
        find = _blocks_by_twin if on_host else _blocks_on_gpu
        return cls(find(mod, shape, offset, _check_block_size(block_size)), block_size)

    def __and__(self, other: "BlockMask") -> Self:
        return self._combine(other, "__and__")

    def __or__(self, other: "BlockMask") -> Self:
        return self._combine(other, "__or__")

    def _combine(self, other: object, method: str) -> Self:
        if not isinstance(other, BlockMask):
            raise TypeError(f"a BlockMask combines with another, not with {type(other).__name__}")
        if other.block_size != self.block_size:
            raise ValueError(
                f"the block sizes are {self.block_size} and {other.block_size}; they must be equal"
            )
        first, second = (other, self) if self.key_blocks is None else (self, other)
        count, columns = first.key_blocks, (1, *second._grid_shape)[-1]
        if count is not None and columns != count and (columns, second.key_blocks) != (1, None):
            raise ValueError(f"the masks have {count} and {columns} key blocks; they must be equal")
        place = other._blocks if isinstance(self._blocks, np.ndarray) else self._blocks
        with on_gpu_of(place):
            library = lists.library_of(place)
            a, b = _with_equal_heads(*(library.asarray(x._beside(place)) for x in (first, second)))
            try:
                np.broadcast_shapes(*(x.shape[: None if count is None else -1] for x in (a, b)))
            except ValueError:
                shapes = f"{self._grid_shape} and {other._grid_shape}"
                raise ValueError(f"the masks have {shapes} blocks; those must broadcast") from None
            if count is None:
                return type(self)(getattr(a, method)(b), self.block_size)
            combine = lists.union if method == "__or__" else lists.intersection
            return self._unchecked(combine(a, b, count), self.block_size, count)

    def __repr__(self) -> str:
        is_array = hasattr(self._blocks, "sum")  # a pytree's leaf may be anything
        if not is_array or (self.indices is not None and not self.indices.shape):
            return f"<BlockMask of {self._blocks!r}, each {self.block_size}>"
        try:
            live = f", {self.density:.1%} live"
        except TypeError:  # a JAX tracer has no values
            live = ""
        listed = "" if self.indices is None else f", in lists of {self.indices.shape[-1]}"
        return f"<BlockMask of {self._grid_shape} blocks, each {self.block_size}{listed}{live}>"

    def _repr_png_(self) -> bytes | None:
        """Queries run down, keys across. Darker blocks are live in more heads and examples."""
        if 0 in self._grid_shape:
            return None
        array, count = np.atleast_2d(to_host(self._blocks)), self._key_blocks
        if count is None:
            return draw_grid(array.mean(axis=tuple(range(array.ndim - 2))))
        height, width = self.block_size  # a cell is about as many queries as keys
        side = max(height, width, max(array.shape[-2] * height, count * width) / PIXELS)
        return draw_grid(
            lists.shares(array, count, *(math.ceil(side / x) for x in (height, width)))
        )


def _check_bool(name: str, value: Any) -> Array:
    if isinstance(value, list | tuple | bool | np.bool_):
        value = np.asarray(value)
    elif not isinstance(getattr(value, "dtype", None), np.dtype):
        value = as_array(name, value)
    if value.dtype != np.bool_:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be bool")
    return value


def _check_indices(value: Any, count: int) -> Array:
    if isinstance(value, HOST_DATA):
        value = host_integers("indices", value)
        check_range("indices", value, -1, count - 1)
        value = value.astype(np.int32, copy=False)
    elif not isinstance(getattr(value, "dtype", None), np.dtype):
        value = as_array("indices", value)
    if value.dtype != np.int32:
        raise TypeError(f"indices has dtype {value.dtype}; on a device it must be int32")
    if not value.shape:
        raise ValueError("indices has shape (); it must be (..., H, T blocks, n)")
    return value


def _with_equal_heads(*arrays: Array) -> list[Array]:
    """One that has an entry for each key head gets one for each query head, if another has."""
    heads = [(1, 1, 1, *x.shape)[-3] for x in arrays]
    return [
        _repeat_heads(x, max(heads) // n) if 1 < n < max(heads) and max(heads) % n == 0 else x
        for x, n in zip(arrays, heads, strict=True)
    ]


def _repeat_heads(array: Array, times: int) -> Array:
    """JAX's `repeat` refuses a sharded axis."""
    *batch, heads, rows, columns = array.shape
    stacked = lists.library_of(array).stack([array] * times, axis=-3)
    return stacked.reshape(*batch, heads * times, rows, columns)


def _check_block_size(size: Any) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"block_size is {size!r}; it must be (queries, keys) or one integer")
    return check_count("block_size", sides[0], 1), check_count("block_size", sides[1], 1)


def _square_grid(length: int, block_size: int) -> tuple[Array, Array]:
    count = -(-check_count("length", length) // check_count("block_size", block_size, 1))
    return np.arange(count)[:, None], np.arange(count)


def _any_by_block(mask: Array, size: int) -> Array:
    """Whether each run of `size` along the last axis has a True."""
    whole, rest = divmod(mask.shape[-1], size)
    runs = [mask[..., : whole * size].reshape(*mask.shape[:-1], whole, size).any(axis=-1)]
    if rest:
        runs.append(mask[..., -rest:].any(axis=-1, keepdims=True))
    return lists.library_of(mask).concatenate(runs, axis=-1)


def _any_by_row_block(mask: Array, size: int) -> Array:
    return _any_by_block(mask.swapaxes(-1, -2), size).swapaxes(-1, -2)


def _blocks_by_twin(mod: MaskMod, shape: Shape, offset: int, size: tuple[int, int]) -> Array:
    *batch, heads, queries, keys = shape
    spec, arrays = split_mod(mod)
    twin = bind_twin(spec, {name: np.asarray(array) for name, array in arrays.items()})
    fixed = {
        "example": np.arange(math.prod(batch)).reshape(*batch, 1, 1, 1),
        "head": np.arange(heads)[:, None, None],
        "kv_pos": np.arange(keys)[None],
    }
    strips = []
    for first in range(0, queries, size[0]):
        q_pos = offset + np.arange(first, min(first + size[0], queries))[:, None]
        seen = np.atleast_2d(np.asarray(twin(q_pos=q_pos, **fixed), bool)).any(axis=-2)
        strips.append(_any_by_block(np.broadcast_to(seen, (*batch, heads, keys)), size[1]))
    return np.stack(strips, axis=-2)


def _blocks_on_gpu(mod: MaskMod, shape: Shape, offset: int, size: tuple[int, int]) -> Array:
    _, arrays = split_mod(mod)
    cupy = import_cupy()
    ordinals = [array.data.device_id for array in arrays.values() if is_cupy(array)]
    if not ordinals:
        find_device()  # names the fix, if there is no GPU to use
    with on_gpu(ordinals[0] if ordinals else cupy.cuda.runtime.getDevice()):
        uploaded = {name: cupy.asarray(array) for name, array in arrays.items()}
        return _blocks_by_attention(cupy, with_arrays(mod, uploaded), shape, offset, size)


def _blocks_by_attention(
    library: Any, mod: MaskMod, shape: Shape, offset: int, size: tuple[int, int]
) -> Array:
    """Attends evenly to values that are 1 in their own block's column, and sees which arrive."""
    *batch, heads, queries, keys = shape
    dtype = np.dtype(ml_dtypes.bfloat16)  # it holds 1 / keys, which float16 may round to 0
    q, k = (library.zeros((*batch, *core, 8), dtype) for core in ((queries, heads), (keys, 1)))
    count, found = -(-keys // size[1]), []
    for first in range(0, count, NARROW_HEAD_DIM):
        columns = library.arange(first, min(first + NARROW_HEAD_DIM, count))
        ones = library.arange(keys)[:, None, None] // size[1] == columns
        # As bits, because not every CuPy computes in bfloat16.
        v = (ones * np.ones((), dtype).view(np.uint16)[()]).astype(np.uint16).view(dtype)
        v = library.broadcast_to(v, (*batch, *v.shape))
        seen = attention(q, k, v, mask_mod=mod, q_offset=offset).view(np.int16) > 0
        found.append(_any_by_row_block(seen.swapaxes(-3, -2), size[0]))
    return library.concatenate(found, axis=-1)
