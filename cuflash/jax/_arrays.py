"""The caller's arguments as JAX arrays, which travel by name."""
# mypy: allow-untyped-calls

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Arrays: TypeAlias = dict[str, jax.Array]


def take_array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(
            f"{name} is of type {type(value).__name__}; it must be a JAX or NumPy array"
        )
    # `jnp.asarray` counts as a computation, so `jax.debug_infs` would stop at a bias with -inf.
    return value if isinstance(value, jax.Array) else jax.device_put(value)


def take_arrays(**values: Any) -> Arrays:
    """The caller's arguments as JAX arrays that, in a `shard_map`, all vary over the same axes.

    Call it outside a `custom_vjp`, so that JAX sums a replicated argument's gradient over devices.
    """
    arrays = {name: take_array(name, value) for name, value in values.items()}
    varying = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    everywhere = sorted(frozenset().union(*varying.values()), key=str)
    for name, own in varying.items():
        if missing := tuple(axis for axis in everywhere if axis not in own):
            arrays[name] = jax.lax.pcast(arrays[name], missing, to="varying")
    return arrays


def in_words(name: str) -> str:
    """An operand's name, for an error."""
    return name.replace("._closed", "'s closed-over array ")


def wide(dtype: Any) -> Any:
    """The type that sums are kept in: float32, unless `dtype` is wider."""
    return jnp.promote_types(dtype, jnp.float32)
