"""The public assertions."""

from collections.abc import Mapping
from typing import Any, get_args

from cuflash._core.arrays import Array
from cuflash._core.formats import E4M3, AttentionPrecision, Precision
from cuflash._cuda.arrays import to_host
from cuflash.testing._calls import flattened
from cuflash.testing._eight_bit_tolerance import expect_at_any_precision
from cuflash.testing._fp8_product_tolerance import expect_fp8_product
from cuflash.testing._tolerance import assert_close, expect_product


def assert_attention_close(
    results: Mapping[str, Any],
    q: Array,
    k: Array,
    v: Array | None = None,
    *,
    dout: Array | None = None,
    dlse: Array | None = None,
    precision: str = "default",
    **options: Any,
) -> None:
    """Holds every element to float64 attention, within what a correct kernel's roundings allow.

    Arrays may be NumPy's, CuPy's or JAX's. Time and memory grow with T x S.

    Args:
        results: Any of "out", "lse" and "max" and, with `dout`, "dq", "dk", "dv", "dbias",
            "dsinks" and "dmod", which maps names to arrays as `Gradients.dmod` does.
        q, k, v: The inputs, in the dtype that the function under test was given.
        dout, dlse: The gradients that its backward pass was given.
        precision: "fast" also allows TF32, and gradients taken from the rounded output.
            "high" allows results little more than their own rounding. "8bit" expects cuflash's
            own roundings to 8 bits.
        **options: Those of `cuflash.attention` that bear on the exact result.

    Raises:
        AssertionError: Naming the worst element of each result that is wrong. NaN always is.
    """
    _check_precision(precision, get_args(AttentionPrecision))
    if not isinstance(results, Mapping) or not results:
        raise TypeError('results must map at least one name to an array, as in {"out": out}')
    if dout is not None and all(options.get(x) is not None for x in ("page_table", "cu_seqlens")):
        raise ValueError("dout is given, and packed queries with a page_table have no gradients")
    given = {"q": q, "k": k, "v": v, "dout": dout, "dlse": dlse, **options}
    given["return_max"] = "max" in results
    if "dmod" in results:
        given["wrt"] = [
            *results["dmod"],
            *(x for x in ("bias", "sinks") if given.get(x) is not None),
        ]
    results = flattened(results)
    expected = expect_at_any_precision(
        precision, **{name: _on_host(x) for name, x in given.items()}
    )
    if unknown := [name for name in results if name not in expected]:
        raise ValueError(
            f"results has {unknown[0]!r}; these arguments determine only {', '.join(expected)}"
            + (" (gradients need dout)" if dout is None else "")
        )
    assert_close(results, expected)


def assert_matmul_close(
    result: Array,
    a: Array,
    b: Array,
    a_scale: float | Array | None = None,
    b_scale: float | Array | None = None,
    *,
    precision: str = "default",
) -> None:
    """Holds every element to `numpy.matmul` in float64, allowing float32 sums and one rounding.

    With precision="fast", float32 inputs may also be rounded to TF32. FP8 inputs take scales, and
    unless precision is "high", may be summed 128 terms at a time as Hopper's tensor cores do.

    Raises:
        AssertionError: Naming the worst element. NaN is always wrong.
    """
    _check_precision(precision, get_args(Precision))
    a, b, a_scale, b_scale = _on_host((a, b, a_scale, b_scale))
    if a.dtype == E4M3.dtype:
        expected = expect_fp8_product(a, b, a_scale, b_scale, result.dtype, precision)
    elif a_scale is None and b_scale is None:
        expected = expect_product(a, b, result.dtype, precision)
    else:
        raise TypeError(f"a scale is given, and a has dtype {a.dtype}; scales need {E4M3.dtype}")
    assert_close({"result": result}, {"result": expected})


def _check_precision(precision: str, known: tuple[str, ...]) -> None:
    if precision not in known:
        raise ValueError(f"precision is {precision!r}; it must be one of {known}")


def _on_host(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_on_host, value))
    return to_host(value) if hasattr(value, "shape") else value
