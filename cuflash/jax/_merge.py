"""`merge_attention` for JAX, in plain `jax.numpy`, which XLA fuses and differentiates."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cuflash._attention.merge import check_parts
from cuflash.jax._arrays import take_array


def merge_attention(
    outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]
) -> tuple[jax.Array, jax.Array]:
    """Attention over all the keys, from its results over disjoint parts of them.

    Gradients flow to both arguments. A row of a part whose lse is -inf counts for nothing.

    Args:
        outs: Each part's output, (..., T, H, Dv).
        lses: Each part's log-sum-exp, (..., T, H) in float32.

    Returns:
        (output, lse), like those of a part. A row that is empty in every part gives 0 and -inf.
    """
    parts = [*check_parts(outs, lses, take_array)[1].values()]
    out, lse = merge(parts[: len(outs)], parts[len(outs) :])
    return out.astype(parts[0].dtype), lse


@jax.jit
def merge(outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The same without checks, and with the output left in the type that it was summed in."""
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    empty = peak == -jnp.inf
    wide = jnp.result_type(*outs, *lses)
    weights = [weight(lse.astype(wide), peak) for lse in lses]
    total = jnp.where(empty, 1, sum(weights))
    out = sum(
        (share / total)[..., None] * jnp.where((lse == -jnp.inf)[..., None], 0, part)
        for share, part, lse in zip(weights, outs, lses, strict=True)
    )
    return jnp.asarray(out), jnp.where(empty, -jnp.inf, peak + jnp.log(total)).astype(peak.dtype)


def weight(lse: jax.Array, reference: jax.Array) -> jax.Array:
    """exp(lse - reference), which is 0, and has no gradient, wherever lse is -inf."""
    empty = lse == -jnp.inf  # -inf - -inf is never formed, for the sake of `jax.debug_nans`
    return jnp.exp(jnp.where(empty, -jnp.inf, lse - jnp.where(empty, 0, reference)))
