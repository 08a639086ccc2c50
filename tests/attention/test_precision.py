"""precision="high": results with no error but their own rounding."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import cuflash
from cuflash.testing._calls import call
from cuflash.testing._cases import Case, cases
from cuflash.testing._variants import Normal, variants
from tests.support.backends import BACKENDS, JAX, check_drawn, on

AT_THE_FLOOR = 1.15
WITH_FLOAT32 = [backend for backend in BACKENDS if "float32" in backend.dtypes]


def in_dtypes(*dtypes, among=BACKENDS):
    """Runs a test for each `backend` and `dtype` that go together."""
    rows = [each.param(dtype) for each in among for dtype in dtypes if dtype in each.dtypes]
    return pytest.mark.parametrize(("backend", "dtype"), rows)


def over_floor(backend, arrays, deterministic=False, **options):
    """Each result's error over that of the exact result, rounded."""
    exact = call(cuflash.reference, arrays, return_lse=False, **options)
    options |= {"precision": "high", "deterministic": deterministic}
    results = backend.run(arrays, return_lse=False, **options)

    def error(name, result):
        return np.linalg.norm(result.astype(float) - exact[name])

    return {
        name: error(name, result) / error(name, exact[name].astype(result.dtype))
        for name, result in results.items()
    }


def assert_at_the_floor(errors):
    assert all(error <= AT_THE_FLOOR for error in errors.values()), errors


def normal(dtype, **sizes):
    return Case(dtype, given=("dout",), **sizes).arrays()


@in_dtypes("bfloat16", "float16", "float32")
def test_real_activations_reach_the_floor(backend, dtype):
    with np.load(Path(cuflash.__file__).parent / "_cli" / "data" / "gpt2.npz") as file:
        arrays = {name: file[name].astype(dtype) for name in ("q", "k", "v", "dout")}
    assert_at_the_floor(over_floor(backend, arrays, causal=True))


@in_dtypes("bfloat16", "float32")
def test_wide_grouped_heads_reach_the_floor(backend, dtype):
    arrays = normal(dtype, queries=150, keys=200, group=3, head_dim=256, value_dim=256)
    assert_at_the_floor(over_floor(backend, arrays))


@on(*BACKENDS)
@pytest.mark.parametrize("power", [-14, 0, 10])
def test_float16_gradients_reach_the_floor_at_any_size_of_ds(backend, power):
    """dS shrinks or grows with v, and the scale brings dq and dk back into range."""
    arrays = normal("float16", queries=150, keys=200)
    for name in ("q", "k"):
        arrays[name] *= np.float16(2.0 ** (power / 2))
    arrays["v"] *= np.float16(2.0 ** (power / 2))
    arrays["dout"] *= np.float16(2.0 ** (power / 2))
    assert_at_the_floor(over_floor(backend, arrays, scale=2.0**-power / 8))


@on(*BACKENDS)
def test_float16_keeps_weights_that_it_cannot_hold(backend):
    """The first key takes all the weight but has no value, so the output is made of the rest."""
    arrays = normal("float16", queries=150, keys=200)
    q, k, v = (arrays[name] for name in "qkv")
    q[..., 0], k[..., 0] = 8, 0
    k[..., 0, :, 0] = 19
    v *= np.float16(1024)
    v[..., 0, :, :] = 0
    assert_at_the_floor(over_floor(backend, arrays))


@in_dtypes("bfloat16", "float16", "float32")
def test_nearly_one_hot_rows_reach_the_floor(backend, dtype):
    """dP and delta agree to 3 digits, so delta needs more than a rounded output can give."""
    arrays = normal(dtype, queries=150, keys=200)
    q, k = arrays["q"], arrays["k"]
    q[..., 0], k[..., 0] = 8, 0
    k[..., 0, :, 0] = 12 if dtype == "float16" else 14
    assert_at_the_floor(over_floor(backend, arrays))


@in_dtypes("float16", "float32")
@pytest.mark.parametrize("queries", [2, 40])
def test_split_keys_reach_the_floor(backend, dtype, queries):
    arrays = Case(dtype, queries=queries, keys=2500, group=4, given=()).arrays()
    assert_at_the_floor(over_floor(backend, arrays))


@pytest.mark.slow
@in_dtypes("float16", "float32", among=[each for each in BACKENDS if each is not JAX])
def test_drawn_variants_stay_within_the_tighter_bound(backend, dtype):
    features = ["positions", "masks", "softcap", "bias", "sinks", "dropout"]
    drawn = variants(cases(dtype, 64, 64, backend.longest), features)
    check_drawn(backend, drawn.map(at_high_precision), "high", share=0.5)


def at_high_precision(case):
    return replace(case, options={**case.options, "precision": "high"})


def gained(score, kv_pos, gain, t):
    return gain * score + gain * t[kv_pos]


@on(*WITH_FLOAT32)
@pytest.mark.parametrize("deterministic", [False, True])
def test_no_feature_falls_back_to_float32_arithmetic(backend, deterministic):
    """None of these numbers is a float32, and rounding one would cost more than the floor."""
    operands = {"bias": Normal((4, 1, 90)), "sinks": Normal((4,))}
    case = Case("float32", (2,), 70, 90, 2, 2, 64, 64, given=("dout",), operands=operands)
    arrays = case.arrays() | {"alibi_slopes": np.float32([0.3, 0.1, 0.03, 0.01])}
    arrays["score_mod.t"] = np.random.default_rng(0).standard_normal(90, np.float32)
    mod = partial(cuflash.ScoreMod, "gain * score + gain * t[kv_pos]", numpy=gained, gain=1.1)
    options = {"scale": 0.3, "softcap": 9.7, "dropout": 0.1, "seed": 1, "score_mod": mod}
    assert_at_the_floor(over_floor(backend, arrays, deterministic=deterministic, **options))


@on(*WITH_FLOAT32)
def test_float32_in_uneven_spans_with_padding_and_a_bias(backend):
    """Each span writes its own columns of the padded rows, and only one adds to dbias."""
    options = {"precision": "high", "q_lengths": [70, 5], "kv_lengths": [33, 90]}
    operands = {"bias": Normal((70, 90))}
    backend.check(Case("float32", (2,), 70, 90, 1, 2, 130, 203, options=options, operands=operands))


@on(*WITH_FLOAT32)
def test_float32_through_a_page_table(backend):
    plain = cases("float32", 64, 160, backend.longest).map(lambda case: replace(case, given=()))
    drawn = variants(plain, ["pages"])
    check_drawn(backend, drawn.map(at_high_precision), "high pages", share=0.25)


def test_saved_doubles_do_not_look_like_nan_to_jax():
    jax = pytest.importorskip("jax")
    from cuflash.jax import attention

    arrays = normal("float32", queries=500, keys=20, group=4)
    q, k, v = (arrays[name] for name in "qkv")
    with jax.debug_nans(True):
        out, backward = jax.vjp(lambda q: attention(q, k, v, precision="high"), q)
        results = {"out": out, "dq": backward(arrays["dout"])[0]}
    cuflash.testing.assert_attention_close(results, **arrays, precision="high")


def test_the_bound_refuses_float32_arithmetic():
    arrays = normal("float32", queries=150, keys=200)
    results = call(cuflash, arrays, return_lse=False)
    with pytest.raises(AssertionError, match=r"(?s)out\[.*dq\[.*dk\[.*dv\["):
        cuflash.testing.assert_attention_close(results, **arrays, precision="high")
