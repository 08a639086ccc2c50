"""`BlockMask`: block-sparse attention, and the usual patterns."""

import math
from typing import Any, Self

import ml_dtypes
import numpy as np

from cuflash._attention.api import attention
from cuflash._attention.blocks import Blocks
from cuflash._attention.schema import NARROW_HEAD_DIM
from cuflash._core.arrays import Array, Shape
from cuflash._core.checks import check_count, is_integer
from cuflash._core.nnx import mark_as_data
from cuflash._cuda.arrays import as_array, is_cupy, on_gpu_of, to_host
from cuflash._cuda.device import find_device, import_cupy
from cuflash._cuda.driver import on_gpu
from cuflash._mods import Function, MaskMod, as_mod, split_mod, with_arrays
from cuflash._mods.twins import bind_twin
from cuflash._picture import draw_grid

_BlockSize = int | tuple[int, int]


class BlockMask(Blocks):
    """Which blocks of queries attend to which blocks of keys. Empty blocks cost nothing.

    Within a live block every pair attends, unless another option, such as `causal`, hides it.
    `a & b` and `a | b` combine masks, and a notebook shows one as a picture.

    Args:
        blocks: bool, broadcastable to (..., H, T blocks, S blocks); the last block of an axis may
            be partial. A NumPy array is copied, and goes to a GPU once, when first used there.
            A CuPy or JAX array is held by reference.
        block_size: The queries and keys in a block, or one number for both.
    """

    def __init__(self, blocks: Array, block_size: _BlockSize = (128, 128)) -> None:
        mark_as_data(BlockMask)
        blocks = _check_bool("blocks", blocks)
        if isinstance(blocks, np.ndarray):
            blocks = np.array(blocks)
            blocks.flags.writeable = False  # or a copy on a GPU could go stale
        super().__init__(blocks, _check_block_size(block_size))

    @property
    def density(self) -> float:
        """The share of the blocks that are live. For blocks on a GPU, this waits for them."""
        with on_gpu_of(self._blocks):
            return int(self._blocks.sum()) / max(int(self._blocks.size), 1)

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
        np.broadcast_shapes(self.blocks.shape, other.blocks.shape)
        first, second = (other, self) if isinstance(self.blocks, np.ndarray) else (self, other)
        with on_gpu_of(first.blocks):
            blocks = getattr(first.blocks, method)(second._beside(first.blocks))
        return type(self)(blocks, self.block_size)

    def __repr__(self) -> str:
        if not hasattr(self.blocks, "sum"):  # a pytree's leaf may be anything
            return f"<BlockMask of {self.blocks!r}, each {self.block_size}>"
        try:
            live = f", {self.density:.1%} live"
        except TypeError:  # a JAX tracer has no values
            live = ""
        return f"<BlockMask of {self.blocks.shape} blocks, each {self.block_size}{live}>"

    def _repr_png_(self) -> bytes | None:
        """Queries run down, keys across. Darker blocks are live in more heads and examples."""
        blocks = np.atleast_2d(to_host(self.blocks))
        return draw_grid(blocks.mean(axis=tuple(range(blocks.ndim - 2)))) if blocks.size else None


def _check_bool(name: str, value: Any) -> Array:
    if isinstance(value, list | tuple | bool | np.bool_):
        value = np.asarray(value)
    elif not isinstance(getattr(value, "dtype", None), np.dtype):
        value = as_array(name, value)
    if value.dtype != np.bool_:
        raise TypeError(f"{name} has dtype {value.dtype}; it must be bool")
    return value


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
    library = import_cupy() if is_cupy(mask) else mask.__array_namespace__()
    return library.concatenate(runs, axis=-1)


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
