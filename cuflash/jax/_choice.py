"""Carries a choice of names from a `custom_vjp`'s forward rule to its backward rule.

JAX keeps a trace of the forward rule for each set of differentiated inputs, but only the latest
trace's pytree of residuals. So that tree must not vary, and the choice lies in its leaves' shapes.
"""

from collections.abc import Container, Iterable

import jax.numpy as jnp

from cuflash.jax._arrays import Arrays


def as_residual(possible: Iterable[str], chosen: Container[str]) -> Arrays:
    """Empty arrays. Transformations add axes only in front of theirs."""
    return {name: jnp.zeros((0, int(name in chosen)), jnp.int8) for name in possible}


def chosen_in(residual: Arrays) -> tuple[str, ...]:
    return tuple(name for name, empty in residual.items() if empty.shape[-1])
