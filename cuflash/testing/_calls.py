"""Calls cuflash, or its reference, on the arrays of a `Case`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cuflash._attention.api import results_of
from cuflash._core.arrays import Array
from cuflash._cuda.arrays import new_on_gpu
from cuflash._cuda.device import import_cupy
from cuflash.testing._cases import arguments

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def call(
    module: Any,
    arrays: Mapping[str, Array],
    *,
    return_lse: bool = True,
    wrt: Sequence[str] | None = None,
    **options: Any,
) -> dict[str, Array]:
    """Attention by `module`'s functions, and its gradients if there is a "dout", all by name."""
    inputs = {name: array for name, array in arrays.items() if name not in ("dout", "dlse")}
    inputs, gradients = arguments(inputs, options), {}
    if "dout" in arrays:
        result, backward = module.attention_vjp(**inputs, return_lse=return_lse)
        found = backward(arrays["dout"], arrays.get("dlse"), wrt=wrt)
        gradients = flattened({name: x for name, x in vars(found).items() if x is not None})
    else:
        result = module.attention(**inputs, return_lse=return_lse)
    return by_name(result, return_lse, options.get("return_max", False)) | gradients


def by_name(result: Any, return_lse: bool, return_max: bool) -> dict[str, Array]:
    names = results_of(return_lse, return_max)
    return dict(zip(names, result if names[1:] else [result], strict=True))


def flattened(results: Mapping[str, Any]) -> dict[str, Array]:
    """With "dmod.NAME" for each entry of "dmod"."""
    dmod = {f"dmod.{name}": x for name, x in results.get("dmod", {}).items()}
    return {name: x for name, x in results.items() if name != "dmod"} | dmod


def memory_of(array: Array) -> tuple[Array, int]:
    """The bytes of the whole allocation that a NumPy view lies in, and where the view starts."""
    owner = array
    while owner.base is not None:
        owner = owner.base
    return owner.ravel(order="K").view(np.uint8), array.ctypes.data - owner.ctypes.data


def to_gpu(array: Array) -> Array:
    """A CuPy array with the same strides and alignment, and the same bytes around it."""
    cupy = import_cupy()
    if array.size == 0:
        return new_on_gpu(array.shape, array.dtype)
    memory, start = memory_of(array)
    return new_on_gpu(array.shape, array.dtype, cupy.asarray(memory).data + start, array.strides)


def copy_back(array: Array, on_gpu: Array) -> None:
    """Undoes `on_gpu = to_gpu(array)`: overwrites the array, and the bytes around it."""
    if array.size:
        memory, start = memory_of(array)
        (on_gpu.data - start).copy_to_host(memory.ctypes.data, memory.size)
