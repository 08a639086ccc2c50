"""`attention` behind the signatures of `jax.nn` and Flax. Flax itself is not needed."""
# mypy: allow-untyped-calls

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from cuflash._core.arrays import broadcasts_to
from cuflash.jax._arrays import Arrays, wide
from cuflash.jax._attention import attend_with, attention
from cuflash.jax._traced import Window, split_scale, window_operand
from cuflash.jax._weights import attention_weights


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: ArrayLike | Window | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`, with its arguments and conventions, on cuflash's kernels.

    So the first query lines up with the first key, and the residual has the inputs' dtype and no
    gradient. The one difference: a row that sees no key gives 0 and a residual of -inf, where JAX
    gives the mean of all the values. `implementation` names which of JAX's own is being replaced,
    and either gives the same result.

    As in JAX, `scale` broadcasts to (B, Hkv, T, S), so the query heads of a group share theirs.
    It has a gradient unless it varies along both T and S. A window's sides may be negative.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}; it must be 'xla', 'cudnn' or None")
    q, k, v = (jnp.array(x, copy=False, ndmin=4) for x in (query, key, value))
    fixed_scale, scales = _split_scale(scale, q, k)
    fixed_window, window = _split_window(local_window_size)
    arguments = {
        "q": q,
        "k": k,
        "v": v,
        "scale": fixed_scale,
        "causal": bool(is_causal),
        "window": fixed_window,
        "q_offset": 0,
        "q_lengths": _optional(query_seq_lengths),
        "kv_lengths": _optional(key_value_seq_lengths),
        "mask": _optional(mask),
        "bias": _as_bias(bias, q),
        "return_lse": bool(return_residual),
        "forward_mode": True,
    }
    result, rows = attend_with(arguments, scales, window), jnp.shape(query)[:-1]
    if not return_residual:
        return result.reshape(*rows, v.shape[-1])
    out, lse = result
    return out.reshape(*rows, v.shape[-1]), jax.lax.stop_gradient(lse).astype(q.dtype).reshape(rows)


def _split_scale(scale: Any, q: jax.Array, k: jax.Array) -> tuple[Any, jax.Array | None]:
    """JAX's scale as a number, or else as an array that broadcasts to (B, H, T, S)."""
    if scale is None or isinstance(scale, int | float):
        return None if scale is None else float(scale), None
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(scale))
    scale = jnp.asarray(scale) if traced or np.size(scale) > 1 else np.asarray(scale)
    if scale.size == 1 and scale.ndim <= 4:
        return split_scale(scale.reshape(()))
    kv_heads = k.shape[-2]
    full = (*q.shape[:-3], kv_heads, q.shape[-3], k.shape[-3])
    array = jnp.array(scale, copy=False, ndmin=len(full))
    if not broadcasts_to(array.shape, full):
        raise ValueError(
            f"scale has shape {scale.shape}; it must broadcast to (B, Hkv, T, S) = {full}"
        )
    if array.shape[-3] == 1:
        return None, array
    *batch, _, rows, columns = array.shape
    groups = (*batch, kv_heads, q.shape[-2] // kv_heads, rows, columns)
    return None, jnp.broadcast_to(array[..., None, :, :], groups).reshape(*batch, -1, rows, columns)


def _split_window(size: Any) -> tuple[Any, jax.Array | None]:
    """JAX's window as `attention`'s option if that can hold it, or else as the operand."""
    if size is None:
        return None, None
    sides = tuple(size) if isinstance(size, tuple | list) or np.ndim(size) else (size, size)
    if len(sides) != 2 or any(map(np.ndim, sides)):
        raise ValueError(f"local_window_size is {size!r}; it must be a scalar or a pair of them")
    if any(isinstance(side, jax.core.Tracer) for side in sides):
        return None, window_operand(sides)
    fixed = [None if side is None or float(side) == math.inf else side for side in sides]
    if any(side is not None and not float(side) >= 0 for side in fixed):
        return None, window_operand(fixed)
    return [None if side is None else int(side) for side in fixed], None


def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    promote_dtype: Callable[..., Any] | None = None,
) -> jax.Array:
    """An `attention_fn` for the attention modules of `flax.linen` and `flax.nnx`.

    The arguments are Flax's, so `deterministic` turns dropout off and a mask may hold numbers.
    Dropout draws other bits than Flax does, and a row that sees no key gives 0.

    Args:
        precision: For float32, `jax.lax.Precision.DEFAULT` chooses TF32. Any other, or None, gives
            products as good as float32's.
        module: What `sow_weights=True` passes. As in Flax, it gets the weights before dropout, in
            the result's dtype, as its intermediate "attention_weights".
        is_causal: The first query lines up with the first key. But a single query with a mask is a
            step of decoding: only the mask knows its position, so the mask alone decides.
        force_fp32_for_softmax: The softmax is always in float32. As in Flax, this makes the result
            float32 too.

    Raises:
        ValueError: For a custom einsum, which needs the T x S matrix.
    """
    for name, given, default in (
        ("qk_attn_weights_einsum", qk_attn_weights_einsum, jnp.einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum, jnp.einsum),
        ("einsum_dot_general", einsum_dot_general, jax.lax.dot_general),
    ):
        if given is not None and given is not default:
            raise ValueError(
                f"{name} is given, but cuflash's attention never forms the weights, so it cannot "
                "pass them to an einsum; use Flax's own attention_fn for that"
            )
    q, k, v = (promote_dtype or _promote_dtype)((query, key, value), dtype=dtype)
    causal = bool(is_causal) and (mask is None or q.shape[-3:-2] != (1,))
    dropout = 0.0 if deterministic else float(dropout_rate)
    fastest = isinstance(precision, str | jax.lax.Precision) and precision in _FASTEST
    precision = "fast" if fastest and q.dtype == jnp.float32 else "default"
    options: dict[str, Any] = {"causal": causal, "q_offset": 0, "precision": precision}
    attend: Callable[..., jax.Array] = functools.partial(
        attention, dropout=dropout, seed=dropout_rng, forward_mode=True, **options
    )
    arrays = {"q": q, "k": k, "v": v, "bias": _as_bias(bias, q), "mask": _optional(mask, bool)}
    if dropout and broadcast_dropout:
        jax.eval_shape(attend, **arrays)  # so that an error speaks of the caller's shapes
        out = _one_head_at_a_time(attend, {n: x for n, x in arrays.items() if x is not None})
    else:
        out = attend(**arrays)
    out = out.astype(wide(out.dtype)) if force_fp32_for_softmax else out
    if module is not None:
        weights = attention_weights(q, k, bias=arrays["bias"], mask=arrays["mask"], **options)
        module.sow(_intermediates(module), "attention_weights", weights.astype(out.dtype))
    return out


def _intermediates(module: Any) -> Any:
    """What a module of linen, or of nnx, calls that collection."""
    nnx = sys.modules.get("flax.nnx")
    return nnx.Intermediate if nnx and isinstance(module, nnx.Module) else "intermediates"


def _promote_dtype(arrays: tuple[jax.Array, ...], dtype: DTypeLike | None) -> list[jax.Array]:
    if dtype is None:
        dtype = jnp.result_type(*arrays)
        if not jnp.issubdtype(dtype, jnp.inexact):
            dtype = wide(dtype)
    return [jnp.asarray(x, dtype) for x in arrays]


_FASTEST = (jax.lax.Precision.DEFAULT, "default", "fastest", "bfloat16")


def _one_head_at_a_time(attend: Callable[..., jax.Array], arrays: Arrays) -> jax.Array:
    """Maps over examples and heads. Each is then example 0 and head 0, so all drop alike."""
    *batch, _, heads, _ = arrays["q"].shape
    rank, kv_heads = arrays["q"].ndim, arrays["k"].shape[-2]

    def grouped(x: jax.Array) -> jax.Array:
        """From (..., heads, rows, columns) to (..., Hkv, group, rows, columns), or sizes of 1."""
        x = jnp.expand_dims(x, range(rank - x.ndim))
        groups = min(x.shape[-3], kv_heads)
        return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:])

    def mapped(axes: int, arrays: Arrays) -> jax.Array:
        if axes == 0:
            return attend(**arrays | {name: arrays[name][:, None] for name in "qkv"})[:, 0]
        q = arrays["q"]
        varied = {name: _split_like(q, x) for name, x in arrays.items() if len(x) == len(q)}
        shared = {name: x[0] for name, x in arrays.items() if name not in varied}
        return jax.vmap(lambda own: mapped(axes - 1, own | shared))(varied)

    by_head = arrays | {name: arrays[name].swapaxes(-3, -2) for name in "qkv"}
    out = mapped(len(batch) + 2, jax.tree.map(grouped, by_head))
    return out.reshape(*batch, heads, *out.shape[-2:]).swapaxes(-3, -2)


def _split_like(q: jax.Array, x: jax.Array) -> jax.Array:
    """With explicit mesh axes, `vmap` needs all its arrays' first axes to be sharded alike."""
    wanted, (first, *others) = jax.typeof(q).sharding, jax.typeof(x).sharding.spec
    if first != wanted.spec[0]:
        x = jax.sharding.reshard(x, wanted.update(spec=jax.P(wanted.spec[0], *others)))
    return x


def _optional(value: ArrayLike | None, dtype: DTypeLike | None = None) -> jax.Array | None:
    return None if value is None else jnp.asarray(value, dtype)


def _as_bias(bias: ArrayLike | None, q: jax.Array) -> jax.Array | None:
    array = _optional(bias)
    if array is None or array.dtype in (jnp.float16, jnp.bfloat16):
        return array
    return array.astype(wide(q.dtype))
