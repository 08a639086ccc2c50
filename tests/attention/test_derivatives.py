"""`attention_jvp`, and the operations behind JAX's second derivatives, on every backend."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash import reference
from cuflash.testing import _mods as mods
from cuflash.testing._cases import Case, Layout
from cuflash.testing._tangent_tolerance import expect_derivatives
from cuflash.testing._tangents import drawn_tangents
from cuflash.testing._tolerance import assert_close
from cuflash.testing._variants import Normal, Segments
from tests.support.backends import EMULATED_HOPPER, EMULATED_PORTABLE, HOPPER, NUMPY, PORTABLE_99K

PLAIN = Case("bfloat16", (2,), 131, 197, 1, 2, 56, 40, options={"causal": True})
SCORES = replace(
    PLAIN,
    options={"softcap": 4.0, "dropout": 0.25, "seed": 7, "score_mod": mods.SMOOTH},
    operands={
        "bias": Normal((2, 131, 197), "bfloat16"),
        "alibi_slopes": np.float32([0.1, 0.01]),
        "sinks": Normal((2,)),
        "score_mod.gains": Normal((2,)),
    },
)
CASES = {
    "plain": PLAIN,
    "wide": replace(PLAIN, batch=(), queries=261, keys=300, head_dim=128, value_dim=128),
    "scores": SCORES,
    "packed": replace(
        PLAIN,
        dtype="float16",
        batch=(),
        keys=131,
        head_dim=96,
        options={"precision": "high", "deterministic": True, "scale": -0.125, "return_max": True},
        operands={
            "cu_seqlens": np.int32([0, 1, 1, 70, 129]),
            "segment_ids": Segments((131,), 50, ordered=True),
            "bias": Normal((131,)),
            "sinks": Normal((2,)),
        },
    ),
    "float32": replace(
        PLAIN, dtype="float32", options={"q_lengths": [131, 5], "kv_lengths": [70, 0]}
    ),
    # The sinks take nearly all the weight, so the keys' share of each tangent is tiny.
    "doubles": replace(
        Case("float32", (), 40, 70, 1, 2, 32, 32, options={"precision": "high", "softcap": 4.0}),
        operands={"sinks": np.float32([40, 0])},
    ),
    "long": Case("bfloat16", (), 17, 16500, 1, 1, 32, 32, mean=1),
    "tall": Case("bfloat16", (), 16500, 17, 1, 1, 32, 32, mean=1),
    "widest": Case("bfloat16", (), 40, 70, 1, 1, 256, 248),
}


def on_cases(*rows):
    params = [backend.param(name) for backend, names in rows for name in names]
    return pytest.mark.parametrize(("backend", "name"), params)


def check(backend, case, without=()):
    arrays = case.arrays()
    arrays |= drawn_tangents(arrays)
    arrays = {name: x for name, x in arrays.items() if name not in without}
    results = backend.derivatives(arrays, **case.options)
    expected = expect_derivatives(arrays, **case.options)
    assert results.keys() == expected.keys()
    assert_close(results, expected)


@on_cases(
    (NUMPY, CASES),
    (EMULATED_HOPPER, ["scores", "packed", "long", "tall"]),
    (EMULATED_PORTABLE, ["float32", "doubles", "widest"]),
    (HOPPER, ["plain", "wide", "scores"]),
    (PORTABLE_99K, ["float32"]),
)
def test_matches_the_reference(backend, name):
    check(backend, CASES[name])


@pytest.mark.parametrize("backend", [x.param() for x in (NUMPY, EMULATED_HOPPER, HOPPER)])
def test_edges_that_need_no_other_kernels(backend):
    for values in ("one-hot", "rising", "huge", "very negative"):
        check(backend, replace(PLAIN, batch=(), values=values))
    for sizes in ({"keys": 0}, {"queries": 0}, {"keys": 40}, {"queries": 1, "keys": 1}):
        check(backend, replace(PLAIN, **sizes))
    check(backend, PLAIN, without=("tq", "tv", "uk", "dlse"))
    check(
        backend,
        replace(PLAIN, head_dim=43, value_dim=35, layouts={"k": Layout(steps=((-3, -1),))}),
        without=("tk",),
    )


@pytest.mark.parametrize("backend", [x.param() for x in (NUMPY, EMULATED_HOPPER, HOPPER)])
def test_a_tangent_that_cancels_keeps_its_digits(backend):
    """Rounding P * z' before taking the mean off would err by 2^-9 of the terms, not of the sum."""
    arrays = replace(PLAIN, values="one-hot", given=(), options={}).arrays()
    shared = np.broadcast_to(8 * arrays["k"][:, :1], arrays["k"].shape)
    arrays["tk"] = shared + drawn_tangents(arrays)["tk"]
    exact = expect_derivatives(arrays)["tout"].value
    error = backend.derivatives(arrays)["tout"].astype(np.float64) - exact
    assert np.linalg.norm(error) < 2.0**-8 * np.linalg.norm(exact)


def every_function(s, b, h, i, j):
    """Each query takes one, at a score that keeps clear of its poles and kinks."""
    x = 1.5 + np.tanh(s) / 4
    smooth = (np.exp, np.exp2, np.expm1, np.log, np.log2, np.log1p, np.sqrt, np.sin, np.cos)
    terms = [f(x) for f in (*smooth, np.arctan, np.sinh, np.cosh)]
    terms += [
        1 / x,
        x**2.5,
        3**x,
        x**x,
        abs(-x * x),
        x * x % (x / 4 + 0.7),
        np.logaddexp(x, -x),
        np.exp(s * s / 8),
    ]
    return sum(np.where(i % len(terms) == n, term, 0) for n, term in enumerate(terms))


@pytest.mark.parametrize("backend", [x.param() for x in (NUMPY, EMULATED_PORTABLE)])
def test_the_second_derivative_of_every_function_of_a_mod(backend):
    case = Case("float32", (), 40, 9, 1, 1, 8, 8, options={"score_mod": every_function})
    check(backend, case, without=("uq", "uk", "uv"))
    check(backend, replace(case, sharpness=0), without=("uq", "uk", "uv"))  # where slopes are 0


def test_results_come_as_attention_gives_them():
    q, k, v = replace(PLAIN, given=()).arrays().values()
    given = q, k, v, None, None, -v
    (out, lse), (tout, tlse) = cuflash.attention_jvp(*given, return_lse=True)
    usual = cuflash.attention(q, k, v, return_lse=True)
    pairs = zip((out, lse, tlse), (*usual, np.zeros_like(lse)), strict=True)
    for found, right in (*pairs, *zip(cuflash.attention_jvp(*given), (out, tout), strict=True)):
        np.testing.assert_array_equal(found, right, strict=True)
    np.testing.assert_allclose(np.float32(tout), -np.float32(out), rtol=2.0**-7, atol=1e-6)
    for module in (cuflash, reference):
        (_, largest), alone = module.attention_jvp(*given, return_max=True)
        np.testing.assert_array_equal(largest, module.attention(q, k, v, return_max=True)[1])
        np.testing.assert_array_equal(alone, module.attention_jvp(*given)[1], strict=True)


_Q = np.zeros((1, 4, 2, 8), np.float16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tk": _Q[:, :3]}, ValueError, "tk has shape"),
        ({"tv": _Q.astype(np.float32)}, TypeError, "tv has dtype float32"),
        ({"tq": 1.0}, TypeError, "tq is of type float"),
        ({"tbias": _Q[0, 0, 0, :4]}, ValueError, "tbias is given and bias is None"),
        ({"sinks": _Q[0, 0, :, 0], "tsinks": _Q[0, 0, 0]}, ValueError, "tsinks has shape"),
        ({"out": _Q}, TypeError, "out is given; attention_jvp takes"),
        ({"page_table": [[0]], "kv_lengths": [4]}, ValueError, "page_table is given"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        cuflash.attention_jvp(**dict.fromkeys(("q", "k", "v", "tq", "tk", "tv"), _Q) | change)


def test_explain_has_the_plans_or_the_refusal():
    q = np.empty((2**17, 1, 256), np.float32)
    explain = partial(cuflash.explain, q, q, q, derivatives=True)
    assert "def hvp" in explain().source
    assert "second derivatives: numpy" in str(explain())
    assert "attention_hvp(" in explain(device="H100").source
    with pytest.raises(ValueError, match="dims of 256 and 256 in float32 leave no tile"):
        explain(device="RTX 4090")
