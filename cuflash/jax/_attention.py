"""`attention` for JAX: the checks, and the forward and backward passes as a `custom_vjp`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from cuflash._attention.api import as_returned, results_of
from cuflash._attention.arguments import check_call
from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.problem import Problem, refuse_forward_only, seed_words
from cuflash._attention.schema import ROWS, SCALES, TENSORS, Backend
from cuflash._block_mask import BlockMask
from cuflash._core.arrays import Indices
from cuflash._core.checks import check_flag
from cuflash._core.formats import AttentionPrecision
from cuflash._mods import Function, MaskMod, ScoreMod
from cuflash._mods.formula import Formula
from cuflash._mods.twins import twins_of
from cuflash.jax._arrays import Arrays, take_array, take_arrays
from cuflash.jax._choice import as_residual, chosen_in
from cuflash.jax._derivatives import gradients_for
from cuflash.jax._primitive import Signature, run
from cuflash.jax._traced import Window, cap_operand, split_scale, split_window, with_traced

_Saved: TypeAlias = tuple[Arrays, Arrays, Arrays]


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None = None,
    *,
    value_dim: int | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: Indices | None = None,
    q_lengths: Indices | None = None,
    kv_lengths: Indices | None = None,
    page_table: Indices | None = None,
    cu_seqlens: Indices | tuple[Indices, Indices] | None = None,
    segment_ids: Indices | tuple[Indices, Indices] | None = None,
    mask: ArrayLike | None = None,
    block_mask: BlockMask | None = None,
    softcap: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: ArrayLike | None = None,
    score_mod: ScoreMod | Function | None = None,
    mask_mod: MaskMod | Function | None = None,
    precision: AttentionPrecision = "default",
    deterministic: bool = False,
    backend: Backend = "auto",
    return_lse: bool = False,
    return_max: bool = False,
    forward_mode: bool = False,
) -> Any:
    """Exact attention, softmax(scale * q k^T) v, without ever forming the T x S matrix.

    The options are those of `cuflash.attention`. Every array may be traced, those in a `BlockMask`
    or a mod too, and so may `scale`, `softcap` and the sides of `window`; the other options are
    Python values. It works under `jit`, `grad`, `vmap`, `scan`, `checkpoint` and `shard_map`, and
    on arrays that are sharded by batch or heads. q, k, v, `scale`, `bias`, `alibi_slopes`, `sinks`
    and all that a score mod reads have gradients. All but the slopes and a mod's arrays also have
    second derivatives, and with `forward_mode` tangents.

    Args:
        q: (..., T, H, D).
        k: (..., S, Hkv, D). Query head h reads key head h // (H / Hkv).
        v: (..., S, Hkv, Dv), or None with `value_dim`. XLA would copy a slice of k.
        seed: For `dropout`: an integer or a PRNG key, either of which may be traced.
        forward_mode: Allow `jax.jvp` and `jax.jacfwd` of the call itself. Without it the call is
            a `custom_vjp`, on which JAX forbids them. Gradients run the same kernels either way.

    Returns:
        The output, (..., T, H, Dv), or a tuple of it and whichever of lse and max are asked for.
        The first two have gradients, and max is as if stopped by `jax.lax.stop_gradient`.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype or option, while tracing or lowering.
        NotImplementedError: For a derivative that is not built, such as a third one.
    """
    arguments = dict(locals())
    arguments["scale"], traced_scale = split_scale(scale)
    arguments["window"], traced_window = split_window(window)
    return attend_with(arguments, traced_scale, traced_window)


def attend_with(
    arguments: Mapping[str, Any], scale: jax.Array | None, window: jax.Array | None
) -> Any:
    """`attention`, with a scale that broadcasts to (..., H, T, S) and a "window" operand."""
    problem, inputs = with_traced(*check(arguments), scale, window)
    function = attend if may_jit(problem) else _attend
    wanted = results_of(arguments["return_lse"], arguments.get("return_max", False))
    forward_mode = check_flag("forward_mode", arguments["forward_mode"])
    return as_returned(function(problem, wanted, inputs, forward_mode), wanted)


def may_jit(problem: Problem) -> bool:
    """`jit` spares an eager call its tracing, but would keep a twin, and all that it captures."""
    return all(isinstance(x, Formula) for x in twins_of(problem.options).values())


def check(arguments: Mapping[str, Any]) -> tuple[Problem, Arrays]:
    """The problem that `attention`'s arguments describe, and its arrays by name."""
    softcap, cap = split_scale(arguments.get("softcap"), "softcap")
    given = {"seed": _as_words(arguments.get("seed")), "softcap": softcap if cap is None else 1.0}
    given |= {name: _as_stored_scale(arguments.get(name)) for name in SCALES.values()}
    problem, inputs, host_seed = check_call({**arguments, **given}, take_array)
    if cap is not None:
        inputs["softcap"] = cap_operand(cap, problem.dtype)
    return problem, inputs if host_seed is None else inputs | {"seed": seed_words(host_seed)}


def _as_stored_scale(scale: Any) -> Any:
    """A number may have any type, once JAX has traced it. Anything else is left to the checks."""
    is_scalar = isinstance(scale, jax.Array) and scale.ndim == 0
    is_number = is_scalar and jnp.isdtype(scale.dtype, ("integral", "real floating"))
    return scale.astype(jnp.float32) if is_number else scale


def _as_words(seed: Any) -> Any:
    """A PRNG key or a JAX integer as a seed's two words. Anything else is left to the checks."""
    if not isinstance(seed, jax.Array):
        return seed
    if jnp.issubdtype(seed.dtype, jnp.integer):
        if seed.ndim == 0:
            high = seed >> 32 if seed.dtype.itemsize > 4 else jnp.zeros_like(seed)
            return jnp.stack([seed, high]).astype(jnp.uint32)
        raw = jax.eval_shape(lambda: jax.random.PRNGKey(0))
        if seed.shape == (2,) or (seed.shape, seed.dtype) != (raw.shape, raw.dtype):
            return seed
        seed = jax.random.wrap_key_data(seed)
    if not jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    if seed.ndim:
        raise ValueError(f"seed holds keys of shape {seed.shape}; it must be a single key")
    words = jax.random.key_data(seed)
    return words if words.shape == (2,) else jax.random.bits(seed, (2,), jnp.uint32)


def _attend(
    problem: Problem, wanted: tuple[str, ...], inputs: Arrays, forward_mode: bool = False
) -> Arrays:
    """Attention on checked arrays. Of the problem, only the options, dtype and ranks count."""
    function = _run_forward if forward_mode else _attention
    return function(problem, wanted, as_operands(problem, inputs))


def as_operands(problem: Problem, inputs: Arrays) -> Arrays:
    """Checked arrays as the primitive takes them: with all their axes."""
    inputs = take_arrays(**inputs)
    for name, array in inputs.items():
        if (row := problem.row(name)) not in TENSORS:  # `vmap` puts its axes in front of all
            missing = len(problem.batch_shape) + len(row.core) - array.ndim
            inputs[name] = jnp.expand_dims(array, range(missing))
    return inputs


attend = jax.jit(_attend, static_argnums=(0, 1, 3))


def _run_forward(problem: Problem, wanted: tuple[str, ...], inputs: Arrays) -> Arrays:
    unread = ("v",) if problem.options.value_dim else ()  # only derivatives then need the slice
    return Signature(FORWARD.name, problem.options, (), wanted, unread=unread)(inputs)


def _forward(problem: Problem, wanted: tuple[str, ...], primals: Any) -> tuple[Arrays, _Saved]:
    refuse_forward_only(problem)
    inputs = {name: primal.value for name, primal in primals.items()}
    moved = (
        n for n, x in primals.items() if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)
    )
    possible = filter(None, (problem.row(name).gradient for name in inputs))
    gradients = as_residual(possible, [*BACKWARD.always_writes, *gradients_for(problem, moved)])
    results = _run_forward(problem, wanted + problem.saved, inputs)
    state = {name: results[name] for name in ("out", *problem.saved)}
    return {name: results[name] for name in wanted}, (inputs, state, gradients)


def _backward(problem: Problem, wanted: tuple[str, ...], saved: _Saved, cotangents: Arrays) -> Any:
    inputs, state, gradients = saved
    real = {name: x for name, x in cotangents.items() if not isinstance(x, SymbolicZero)}
    given = {str(ROWS[name].gradient): x for name, x in real.items() if name != "max"}
    if "dout" not in given:
        given["dout"] = jnp.zeros_like(state["out"])
    found = run(BACKWARD.name, problem.options, inputs | state | given, chosen_in(gradients))
    return (dict.fromkeys(inputs) | {problem.row(name).name: x for name, x in found.items()},)


_attention = jax.custom_vjp(_run_forward, nondiff_argnums=(0, 1))
_attention.defvjp(_forward, _backward, symbolic_zeros=True)
