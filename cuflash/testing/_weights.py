"""`attention_weights` on the arrays of a `Case`, and what it must give."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import cuflash
from cuflash._attention.api import any_values, check_arguments
from cuflash._attention.operations import WEIGHTS
from cuflash._core.arrays import Array
from cuflash._core.plan import Device, Kernel
from cuflash._core.view import View
from cuflash.reference._attention import Dense
from cuflash.reference._pages import over_pages
from cuflash.testing._cases import arguments
from cuflash.testing._tolerance import Arithmetic, Expected, _Errors


def _of_weights(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of attention's arguments that bear on its weights."""
    others = ("v", "value_dim", "out", "dout", "dlse", "wrt")
    return {n: x for n, x in given.items() if n not in others and not n.startswith("return_")}


def weights_by(module: Any, arrays: Mapping[str, Array], **options: Any) -> dict[str, Array]:
    """The weights of the attention that `call` would run with the same arguments."""
    return {"weights": module.attention_weights(**_of_weights(arguments(arrays, options)))}


def _has_weights(given: Mapping[str, Any]) -> bool:
    return "dout" not in given and given.get("precision") != "8bit"


def fuzzed_weights(arrays: Mapping[str, Array], **options: Any) -> dict[str, Array]:
    """The fuzzer checks cuflash's weights in each case that has no gradients to check."""
    return weights_by(cuflash, arrays, **options) if _has_weights({**arrays, **options}) else {}


def weights_kernels(given: Mapping[str, Any], device: Device) -> set[Kernel]:
    """Those that `fuzzed_weights` runs."""
    if not _has_weights(given):
        return set()
    problem, inputs, _ = check_arguments(_of_weights(given) | any_values(given))
    views = {name: View.of(name, array) for name, array in inputs.items()}
    return set(WEIGHTS.plan(problem, views, device, ["weights"]).kernels)


def expect_weights(arrays: Mapping[str, Array], **options: Any) -> dict[str, Expected]:
    """They have the errors that `expect` allows the softmax, and then float32's rounding."""
    return over_pages(_expect_unpaged, _of_weights(arguments(arrays, options)), query_axis=1)


def _expect_unpaged(
    q: Array, k: Array, precision: str = "default", deterministic: bool = False, **options: Any
) -> dict[str, Expected]:
    dense = Dense(q, k, k[..., :0], **options)
    errors = _Errors(dense, Arithmetic.of(q.dtype, precision))
    stored = Arithmetic.of(np.dtype(np.float32), "default")
    return {"weights": stored.finish(errors.dropped, errors.weights * dense.kept)}
