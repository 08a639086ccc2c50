"""Lets a Flax module hold a mask or a mod as a plain attribute, as it could in 0.1.0."""

import sys


def mark_as_data(kind: type) -> None:
    """nnx refuses any other pytree of arrays. Importing it here would be slow, and may fail."""
    if "cuflash.jax" in sys.modules and (nnx := sys.modules.get("flax.nnx")):
        getattr(nnx, "register_data_type", id)(kind)  # one without it refuses nothing
