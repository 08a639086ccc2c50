"""precision="8bit"."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash._cuda.device import find_device
from cuflash.testing import assert_attention_close
from cuflash.testing._cases import Case, poisoned
from cuflash.testing._palette import KernelVariant, kernel_variant
from cuflash.testing._values import ATTENTION_VALUES
from tests.support.backends import EMULATED_HOPPER, HOPPER, JAX, NUMPY, check_drawn, on
from tests.support.checks import assert_same_bits
from tests.support.inputs import normal

EIGHT = {"precision": "8bit"}
ROWS = Case(batch=(1,), queries=200, keys=300, group=2, given=(), options=EIGHT)
BACKENDS = (NUMPY, HOPPER, EMULATED_HOPPER)


def with_options(case, **options):
    return replace(case, options=EIGHT | options)


def relative(found, right):
    found, right = (x.astype(np.float64) for x in (found, right))
    return np.linalg.norm(found - right) / np.linalg.norm(right)


def error(backend, arrays, **options):
    out = backend.run(arrays, **EIGHT, **options)["out"]
    return relative(out, cuflash.reference.attention(**arrays, **options))


@on(*BACKENDS)
def test_hard_values_and_any_scale(backend):
    case = replace(ROWS, queries=70, group=1)
    for values in ATTENTION_VALUES:
        backend.check(replace(with_options(case, causal=True), values=values))
    for scale in (-0.3, 0.0, 3000.0):
        backend.check(with_options(case, scale=scale, window=(100, 20)))


@on(*BACKENDS)
def test_error_on_noise_with_or_without_an_offset_in_the_keys(backend):
    """FP8 takes 2.6% from V, and 3.2% from the weights. The integers take about 1%."""
    for values in ("normal", "key offset"):
        assert 0.03 < error(backend, replace(ROWS, values=values).arrays()) < 0.044


@on(HOPPER, EMULATED_HOPPER)
def test_the_numpy_path_has_the_kernels_roundings(backend):
    arrays = replace(ROWS, mean=1).arrays()
    found, modelled = (x.run(arrays, **EIGHT, window=(150, 0)) for x in (backend, NUMPY))
    assert relative(found["out"], modelled["out"]) < 2**-8  # which is bfloat16's own rounding
    assert abs(found["lse"] - modelled["lse"]).mean() < 0.002


@on(*BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "dims", "features"),
    [
        ("float16", (96, 160), ("positions", "float32_sinks", "maxima")),
        ("bfloat16", (256, 32), ("masks", "bias", "softcap", "alibi", "dropout", "table_mod")),
    ],
    ids=["lengths", "features"],
)
def test_drawn_calls(backend, dtype, dims, features):
    variant = KernelVariant("tiles", dtype, *dims, "8bit", features)
    check_drawn(backend, variant.cases(backend.longest), str(variant), share=0.4)


FUZZED = (kernel_variant("test", n, ["float16", "bfloat16"], eight_bits=True) for n in range(60))


@on(HOPPER)
@pytest.mark.parametrize("variant", [x for x in FUZZED if x.precision == "8bit"], ids=str)
def test_the_fuzzers_variants(backend, variant):
    check_drawn(backend, variant.cases(backend.longest), str(variant), share=0.5)


@on(*BACKENDS)
@pytest.mark.parametrize("junk", [np.nan, 1e30])
def test_only_a_sequences_own_keys_reach_its_scales(backend, junk):
    arrays = replace(ROWS, batch=(), queries=40, keys=200, group=1, mean=1).arrays()
    options = EIGHT | {"window": (100, 0), "q_offset": 160}
    alone = backend.run(arrays, cu_seqlens=([0, 40], [0, 200]), **options)
    arrays["k"][:60] = arrays["v"][:60] = junk  # which the window leaves behind
    around = np.full((37, 1, 64), junk, "bfloat16")
    arrays = {name: np.concatenate([around, x, around, around]) for name, x in arrays.items()}
    options["cu_seqlens"] = [0, 37, 114, 151], [0, 37, 274, 311]
    among = backend.run(arrays, q_lengths=[37, 40, 37], kv_lengths=[37, 200, 37], **options)
    assert_same_bits(alone, {name: x[37:77] for name, x in among.items()})
    assert not among["out"][77:114].any()


@on(*BACKENDS)
def test_the_keys_other_channels_do_not_reach_the_values_scale(backend):
    arrays = replace(ROWS, queries=40, keys=150, group=1).arrays()
    del arrays["v"]
    arrays["q"][..., 20:24], arrays["k"][..., 20:24] = 0, 2.0**20
    assert error(backend, arrays, value_dim=20) < 0.05


@on(*BACKENDS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_shows_in_the_rows_that_see_its_tile(backend, bad):
    def spoiled(name, row):
        arrays = replace(ROWS, queries=256, keys=256, group=1).arrays()
        arrays[name][0, row, 0, 3] = bad
        return np.isnan(backend.run(arrays, **EIGHT, causal=True)["out"][0, :, 0, 3].astype(float))

    assert np.flatnonzero(spoiled("q", 5)).tolist() == [5]
    for name in "kv":  # key 132 is one of the centre's samples
        assert spoiled(name, 132).tolist() == [False] * 128 + [True] * 128


@pytest.mark.parametrize(
    ("backend", "keys"), [NUMPY.param(2**15), EMULATED_HOPPER.param(2**13), HOPPER.param(2**20)]
)
def test_faint_keys_count_at_any_length(backend, keys):
    """The last key has half of the weight. Left in the tensor cores, it would hide the rest."""
    q, k = np.zeros((1, 1, 1, 64), "bfloat16"), np.zeros((1, keys, 1, 64), "bfloat16")
    v = normal(k.shape) / 4 + 1
    q[..., 0], k[:, -1, :, 0], v[:, -1] = 8, np.log(keys), 3
    arrays = {"q": q, "k": k, "v": v.astype("bfloat16")}
    assert error(backend, arrays) < 0.01


@on(*BACKENDS)
def test_what_the_bytes_hold_exactly_comes_out_exactly(backend):
    huge = np.full((1, 2, 1, 64), 133120, "bfloat16")
    assert (backend.run(dict.fromkeys("qkv", huge), **EIGHT)["out"] == 133120).all()
    k = np.zeros((1, 256, 1, 64), "bfloat16")
    for hidden in (slice(128), slice(128, 256)):
        bias = np.zeros(256, np.float32)
        bias[hidden] = np.finfo(np.float32).min
        found = backend.run({"q": k[:, :1], "k": k, "v": np.ones_like(k), "bias": bias}, **EIGHT)
        assert (found["out"] == 1).all()
        assert found["lse"] == pytest.approx(np.log(128), abs=1e-5)


@on(*BACKENDS)
def test_no_keys_and_no_queries(backend):
    backend.check(replace(ROWS, keys=0))
    backend.check(replace(ROWS, queries=0))
    backend.check(with_options(replace(ROWS, keys=3), causal=True))


def test_the_tolerance_tells_other_roundings_and_a_wrong_mask():
    arrays = replace(ROWS, sharpness=2).arrays()
    out = cuflash.attention(**arrays, **EIGHT, window=(200, 0))
    assert_attention_close({"out": out}, **arrays, **EIGHT, window=(200, 0))
    for options in ({"window": (200, 0)}, {"window": (201, 0), **EIGHT}):
        out = cuflash.attention(**arrays, **options)
        with pytest.raises(AssertionError, match="out"):
            assert_attention_close({"out": out}, **arrays, **EIGHT, window=(200, 0))


def test_explain_shows_the_rounding_and_no_backward_pass():
    text = str(cuflash.explain(**ROWS.arguments(), device="H100"))
    assert all(word in text for word in ("round_keys", "eight_bit_forward", "FP8"))
    assert "hopper_backward" not in text


X = normal((1, 4, 1, 64))


@pytest.mark.parametrize(
    ("function", "changes", "kind", "message"),
    [
        (cuflash.attention, dict.fromkeys("qkv", X.astype("f4")), TypeError, "q has dtype float32"),
        (cuflash.attention, {"v": poisoned((1, 4, 1, 320), X.dtype)}, ValueError, "at most 256"),
        (cuflash.attention, {"page_table": [[0]], "kv_lengths": [4]}, ValueError, "no pages"),
        (cuflash.attention, dict.fromkeys("kv", X.astype("float8_e4m3fn")), TypeError, "k and v"),
        (cuflash.attention_vjp, {}, ValueError, "no derivatives"),
        (cuflash.attention_jvp, {"tq": X, "tk": X, "tv": X}, ValueError, "no derivatives"),
        (cuflash.explain, {"device": "A100"}, ValueError, "Only the Hopper kernels"),
        (cuflash.explain, {"device": "H100", "backend": "portable"}, ValueError, "Hopper"),
    ],
)
def test_refusals(function, changes, kind, message):
    with pytest.raises(kind, match=message):
        function(**{"q": X, "k": X, "v": X} | changes, **EIGHT)


def test_weights_and_matmul_refuse_it():
    on_hopper = partial(cuflash.explain, device="H100")
    for function in (cuflash.attention_weights, cuflash.explain, on_hopper, cuflash.matmul):
        with pytest.raises(ValueError, match="precision is '8bit'"):
            function(X, X, **EIGHT)


def test_jax_has_it_forward_only():
    jax, module = pytest.importorskip("jax"), pytest.importorskip("cuflash.jax")
    if jax.default_backend() == "gpu" and find_device().hopper_refusal:
        pytest.skip("needs a Hopper GPU")
    JAX.check(with_options(ROWS, causal=True, softcap=5.0))
    with pytest.raises(ValueError, match="no derivatives"):
        jax.grad(lambda q: module.attention(q, X, X, **EIGHT).astype("float32").sum())(X)
