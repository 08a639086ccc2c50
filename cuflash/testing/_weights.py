"""`attention_weights` on the arrays of a `Case`, and what it must give."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cuflash._core.arrays import Array
from cuflash.reference._attention import Dense
from cuflash.testing._cases import arguments, unpaged
from cuflash.testing._tolerance import Arithmetic, Expected, _Errors

_OF_THE_OUTPUT = ("v", "out", "dout", "dlse", "return_lse")


def weights_by(module: Any, arrays: Mapping[str, Array], **options: Any) -> dict[str, Array]:
    """The weights of the attention that `call` would run with the same arguments."""
    given = {n: x for n, x in arguments(arrays, options).items() if n not in _OF_THE_OUTPUT}
    return {"weights": module.attention_weights(**given)}


def expect_weights(arrays: Mapping[str, Array], **options: Any) -> dict[str, Expected]:
    """They have the errors that `expect` allows the softmax, and then float32's rounding."""
    given = {
        n: x for n, x in unpaged(arguments(arrays, options)).items() if n not in _OF_THE_OUTPUT
    }
    rounding = Arithmetic.of(given["q"].dtype, given.pop("precision", "default"))
    given.pop("deterministic", None)
    dense = Dense(v=given["k"][..., :0], **given)
    errors, stored = _Errors(dense, rounding), Arithmetic.of(np.dtype(np.float32), "default")
    return {"weights": stored.finish(errors.dropped, errors.weights * dense.kept)}
