"""`attention_jvp` on NumPy and CuPy arrays."""

from collections.abc import Mapping
from typing import Any

from cuflash._attention.api import _prepare, _take, as_returned, results_of
from cuflash._attention.operations import JVP
from cuflash._attention.problem import Problem, refuse_forward_only
from cuflash._attention.schema import tangent
from cuflash._attention.weights import with_defaults
from cuflash._core.arrays import Array, Arrays
from cuflash._cuda import executor


def attention_jvp(
    q: Array,
    k: Array,
    v: Array | None,
    tq: Array | None,
    tk: Array | None,
    tv: Array | None,
    *,
    tbias: Array | None = None,
    tsinks: Array | None = None,
    return_lse: bool = False,
    return_max: bool = False,
    **options: Any,
) -> tuple[Any, Any]:
    """Attention and its derivative along one direction, in one sweep: forward mode.

    Args:
        q, k, v: As for `attention`.
        tq, tk, tv, tbias, tsinks: Each has its array's shape and dtype, or is None for zeros. With
            `value_dim`, tk holds tv too, which must be None.
        return_lse: Also return each row's log-sum-exp, and its tangent.
        return_max: Also return each row's largest logit, which has no tangent.
        **options: Those of `attention`, but for `out` and `page_table`.

    Returns:
        What `attention` returns, and then tout, or with `return_lse` (tout, tlse). A row that sees
        no key has a tout of 0, and a tlse of 0 or its sink's tangent.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype, device or option, before any launch.
    """
    given = {"tq": tq, "tk": tk, "tv": tv, "tbias": tbias, "tsinks": tsinks}
    options = with_defaults(options, "attention_jvp takes arrays, tangents, return_lse, return_max")
    problem, inputs, words = _prepare({"q": q, "k": k, "v": v, **options})
    results = results_of(return_lse, return_max)
    moved = ("tout", "tlse")[: 1 + ("lse" in results)]
    arrays = executor.run(
        JVP, problem, with_tangents(problem, inputs, given), results + moved, words
    )
    return as_returned(arrays, results), as_returned(arrays, moved)


def with_tangents(problem: Problem, inputs: Arrays, tangents: Mapping[str, Any]) -> Arrays:
    """The inputs, and those of the tangents that are given, checked."""
    refuse_forward_only(problem)
    arrays, shared = dict(inputs), problem.options.value_dim
    given = {*inputs, "out", "lse"} - ({"v"} if shared else set())
    for name, value in tangents.items():
        if value is not None:
            if (primal := problem.row(name).name) not in given:
                raise ValueError(f"{name} is given and {primal} is None; a tangent needs its array")
            arrays[name] = _take(problem, name, value, inputs["q"])
            if shared and primal == "k":
                arrays[tangent("v", problem.role(name))] = arrays[name][..., :shared]
    return arrays
