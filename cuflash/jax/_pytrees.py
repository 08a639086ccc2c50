"""Makes `BlockMask`, `ScoreMod` and `MaskMod` pytrees, whose leaves are their arrays.

JAX rebuilds a tree around any leaves at all, so nothing is checked until it is used.
"""

import contextlib
import functools
import importlib
from dataclasses import dataclass, field
from typing import Any

from jax.tree_util import DictKey, GetAttrKey, register_pytree_with_keys

from cuflash._block_mask import BlockMask
from cuflash._mods import MODS, Forms, Function, ModSpec, forms_of


@dataclass(frozen=True)
class _Static:
    """All of a mod but its arrays. Equal functions give equal specs, and so trace nothing anew."""

    spec: ModSpec
    forms: Forms
    function: Function | None = field(compare=False)


def _flatten_mod(mod: Any) -> tuple[Any, _Static]:
    # A function would go on reading the arrays that it closes over, and not these leaves.
    function = None if mod._closes_over else mod._function
    leaves = [(DictKey(name), array) for name, array in mod._arrays.items()]
    return leaves, _Static(mod._spec, mod._forms or forms_of(mod._arrays), function)


def _unflatten_mod(kind: type, static: _Static, leaves: Any) -> Any:
    mod: Any = object.__new__(kind)
    mod._spec, mod._forms, mod._function = static.spec, static.forms, static.function
    mod._arrays = {name: x for (name, _), x in zip(static.spec.arrays, leaves, strict=True)}
    return mod


def _flatten_blocks(mask: BlockMask) -> tuple[Any, tuple[int, ...]]:
    if mask.key_blocks is None:
        return [(GetAttrKey("blocks"), mask.blocks)], mask.block_size
    return [(GetAttrKey("indices"), mask.indices)], (*mask.block_size, mask.key_blocks)


def _unflatten_blocks(sizes: tuple[int, ...], leaves: Any) -> BlockMask:
    height, width, *key_blocks = sizes
    return BlockMask._unchecked(leaves[0], (height, width), *key_blocks)


def register() -> None:
    register_pytree_with_keys(BlockMask, _flatten_blocks, _unflatten_blocks)
    for kind in MODS.values():
        register_pytree_with_keys(kind, _flatten_mod, functools.partial(_unflatten_mod, kind))
    # Flax's modules refuse a pytree of arrays unless its type is registered, and a mask may be made
    # before Flax is imported. A Flax that is missing, or does not suit this JAX, refuses nothing.
    with contextlib.suppress(Exception):
        for each in (BlockMask, *MODS.values()):
            importlib.import_module("flax.nnx").register_data_type(each)
