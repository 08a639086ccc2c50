"""`attention_weights` on NumPy and CuPy arrays."""

from collections.abc import Mapping
from typing import Any

from cuflash._attention.api import _prepare, any_values, attention
from cuflash._attention.operations import WEIGHTS
from cuflash._attention.schema import KEYWORDS, OPTIONS
from cuflash._core.arrays import Array
from cuflash._cuda import executor

_DEFAULTS = {
    name: default
    for name, default in (attention.__kwdefaults__ or {}).items()
    if name in KEYWORDS or name in OPTIONS
}


def attention_weights(q: Array, k: Array, **options: Any) -> Array:
    """The matrix by which `attention` multiplies v. It is the one result that grows as T x S.

    For some rows only, slice q and pass the first one's position as `q_offset`.

    Args:
        q: (..., T, H, D).
        k: (..., S, Hkv, D), or with a `page_table` a pool. S is then all that the table can hold.
        **options: Those of `attention`, but for `out` and those that ask for more results.

    Returns:
        (..., H, T, S) in float32, with 0 for each pair that is hidden or padded, or that lies in
        two packed sequences. A row sums to 1, less its sink's share, or to 0 if it sees no key.
        `dropout` drops and scales the same weights as in `attention`.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype, device or option, before any launch.
    """
    problem, arrays, words = _prepare(as_attention(q, k, options))
    return executor.run(WEIGHTS, problem, arrays, ("weights",), words)["weights"]


def as_attention(q: Array, k: Array, options: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of an attention call with the same weights. Nothing reads its v."""
    arguments = {"q": q, "k": k, **with_defaults(options, "attention_weights takes q, k")}
    return arguments | any_values(arguments)


def with_defaults(options: Mapping[str, Any], takes: str) -> dict[str, Any]:
    """All the options of attention. `takes` words a function's other arguments, for an error."""
    if unknown := [name for name in options if name not in _DEFAULTS]:
        raise TypeError(
            f"{unknown[0]} is given; {takes} and only these options: {', '.join(_DEFAULTS)}"
        )
    return {**_DEFAULTS, **options}
