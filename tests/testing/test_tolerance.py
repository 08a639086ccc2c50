"""The tolerance accepts the kernels' roundings, and rejects the faults that kernels have."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuflash._attention.schema import ROWS
from cuflash.reference._attention import Dense, summed_to, transpose
from cuflash.testing import _mods as mods
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._cases import Case, arguments, cases
from cuflash.testing._values import ATTENTION_VALUES
from cuflash.testing._variants import Normal, variants

NAMES = ("out", "lse", "dq", "dk", "dv")
ARITHMETICS = [
    ("bfloat16", "default"),
    ("bfloat16", "fast"),
    ("float16", "default"),
    ("float32", "default"),
    ("float32", "fast"),
]


def flush(x):
    """As the GPU does to float32's subnormal numbers."""
    return np.where(abs(x) < 2.0**-126, 0, x)


@np.errstate(over="ignore")
def model(arrays, *, fault=None, **options):
    """Dense attention with the kernels' roundings. `fault` edits the mask of visible pairs."""
    given = arguments(arrays, options)
    dout, dlse = given.pop("dout", None), given.pop("dlse", None)
    dtype, fast = arrays["q"].dtype, given.pop("precision", None) == "fast"
    dense = Dense(**given)

    def operand(x):
        x = flush(x.astype(dtype).astype(np.float32))
        if fast and dtype == np.float32:
            return ((x.view(np.uint32) + 2**12) >> 13 << 13).view(np.float32)
        return x

    q, k, v, kept = operand(dense.q), operand(dense.k), operand(dense.v), np.float32(dense.kept)
    visible = dense.visible if fault is None else fault(dense.visible.copy())
    scores, cap_slope, mod_slope = model_logits(dense, q @ transpose(k), dtype)
    scores, sink = np.where(visible, scores, -np.inf), np.float32(dense.sink)
    peak = np.maximum(scores.max(axis=-1, keepdims=True, initial=-1e38), sink)
    weights, sink_weight = flush(np.exp(scores - peak)), flush(np.exp(sink - peak))
    total = weights.sum(axis=-1, keepdims=True) + sink_weight
    out = operand(weights * kept) @ v / np.maximum(total, 1)
    with np.errstate(divide="ignore"):
        lse = dense.like_q(peak + np.log(total))[..., 0]
    results = {"out": dense.like_q(out)}
    if dout is not None:
        weights, sink_weight = (flush(x / np.maximum(total, 1)) for x in (weights, sink_weight))
        dout, dlse = map(np.float32, dense.cotangents(dout, dlse))
        delta = (dout * (out.astype(dtype) if fast else out)).sum(axis=-1, keepdims=True) - dlse
        dbiased = weights * (kept * (operand(dout) @ transpose(v)) - delta) * mod_slope
        dscores = operand(dbiased * cap_slope)
        results["dq"] = dense.like_q(dense.scale * (dscores @ k))
        results["dk"] = dense.like_k(dense.scale * (transpose(dscores) @ q))
        results["dv"] = dense.like_k(transpose(operand(weights * kept)) @ operand(dout))
        for name, terms in [("bias", dbiased), ("sinks", -(sink_weight * delta).sum((-2, -1)))]:
            if name in given:
                results[f"d{name}"] = summed_to(given[name].shape, terms)
    dtypes = {name: given.get(ROWS[name].name, arrays["q"]).dtype for name in results}
    return {name: flush(x).astype(dtypes[name]) for name, x in results.items()} | {"lse": lse}


def model_logits(dense, products, dtype):
    """The logits in float32, and the derivatives of the soft cap and of the score mod."""
    variant, scores, cap_slope = dense.variant, dense.scale * products, 1
    if variant.softcap:
        tanh = np.tanh(scores / variant.softcap) * (1 if dtype == np.float32 else 1 - 5.9e-5)
        scores, cap_slope = variant.softcap * tanh, 1 - tanh * tanh
    if variant.bias is not None:
        scores = scores + np.where(dense.visible, variant.bias.astype(np.float32), 0)
    if variant.alibi_slopes is not None:
        distance = np.float32(abs(dense.pairs.q_pos - dense.pairs.kv_pos))
        scores = scores - variant.alibi_slopes[:, None, None] * distance
    mod_slope = np.float32(dense.mod_slope(np.float64(scores)))
    if variant.score_mod is not None:
        scores = np.float32(dense.modified(scores))
    return scores, cap_slope, mod_slope


def check_model(case):
    arrays = case.arrays()
    arrays.pop("out", None)
    expected = tolerance.expect(**arguments(arrays, case.options))
    tolerance.assert_close(model(arrays, **case.options), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@given(data=st.data())
def test_accepts_the_kernels_roundings(dtype, data):
    dims = st.sampled_from([32, 64, 256])
    check_model(data.draw(cases(dtype, data.draw(dims), data.draw(dims))))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@given(data=st.data())
def test_accepts_the_kernels_roundings_in_every_variant(dtype, data):
    names = st.sampled_from(["positions", "masks", "softcap", "alibi", "bias", "sinks", "dropout"])
    mod = data.draw(st.sampled_from([[], ["table_mod"], ["smooth_mod"], ["kinked_mod"]]))
    features = data.draw(st.lists(names, unique=True)) + mod
    check_model(data.draw(variants(cases(dtype, 64, 64, longest=200), features)))


@pytest.mark.parametrize("values", ATTENTION_VALUES)
@pytest.mark.parametrize(("dtype", "precision"), ARITHMETICS)
def test_hard_values_pass_and_still_show_a_fault(dtype, precision, values):
    case = Case(dtype, queries=70, keys=90, options={"precision": precision}, values=values)
    check_model(case)
    arrays = case.arrays()
    expected = tolerance.expect(**arrays, **case.options)
    assert all(np.isfinite(error).all() for _, error in expected.values())
    if (dtype, precision, values) != ("float32", "fast", "very negative"):  # TF32 keeps nothing
        wrong = model(arrays | {"v": arrays["v"][::-1]}, **case.options)
        assert "out" in rejected(wrong, expected)


def test_a_flushed_weight_may_take_a_larger_gradient_with_it():
    """dk = P (dP - delta) q is a normal number, though P is not."""
    options, lost = {"scale": 0.5}, 0
    for seed in range(20):
        case = Case("bfloat16", (), 1, 16, 1, 1, 192, 128, options=options, sharpness=4, seed=seed)
        check_model(case)
        exact = tolerance.expect(**case.arguments())["dk"].value
        lost += np.sum((model(case.arrays(), **options)["dk"] == 0) & (abs(exact) > 2.0**-122))
    assert lost


def test_logits_beyond_float32s_resolution_need_only_finite_results():
    arrays = Case("float32", queries=5, keys=9, sharpness=1e12).arrays()
    expected = tolerance.expect(**arrays)
    assert not rejected(model(arrays), expected)
    assert rejected({"out": np.full_like(arrays["dout"], np.inf)}, expected)


def test_only_a_result_beyond_the_dtypes_range_may_be_infinite():
    expected = tolerance.Expected(np.array([7e4, -7e4, 6e4, 1]), np.array([1, 1, 1, 1e9]))
    ratios = tolerance.excess(np.full(4, np.inf, np.float16), expected)
    assert list(ratios > 1) == [False, True, True, True]


def one_key_too_many(visible):
    return visible | np.roll(visible, 1, axis=-1)


def one_key_too_few(visible):
    return visible & np.roll(visible, -1, axis=-1)


def dropped_tile(visible):
    visible[..., -16:, 16:32] = False
    return visible


def dropped_pair(visible):
    visible[..., -1, -1] = False
    return visible


@pytest.fixture(scope="module", params=ARITHMETICS, ids="-".join)
def problem(request):
    """Every row sees at least 200 keys, so that one key more or less changes little."""
    dtype, precision = request.param
    arrays = Case(dtype, queries=200, keys=400, group=2).arrays()
    options = {"causal": True, "precision": precision}
    return arrays, options, tolerance.expect(**arrays, **options)


@pytest.mark.parametrize("fault", [one_key_too_many, one_key_too_few, dropped_tile])
def test_every_result_alone_shows_a_wrong_mask(problem, fault):
    arrays, options, expected = problem
    for name, result in model(arrays, fault=fault, **options).items():
        with pytest.raises(AssertionError, match=rf"^{name}\["):
            tolerance.assert_close({name: result}, expected)


def test_rejects_a_single_dropped_pair(problem):
    arrays, options, expected = problem
    with pytest.raises(AssertionError, match=r"dv\[399, "):
        tolerance.assert_close(model(arrays, fault=dropped_pair, **options), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_names_a_single_element_that_is_not_finite(problem, name, value):
    arrays, options, expected = problem
    results = model(arrays, **options)
    results[name][7, 0] = value
    with pytest.raises(AssertionError, match=rf"^{name}\[7, 0.* is {value}; it must be"):
        tolerance.assert_close(results, expected)


def test_rejects_a_forgotten_lse_gradient(problem):
    arrays, options, expected = problem
    results = model({name: arrays[name] for name in ("q", "k", "v", "dout")}, **options)
    with pytest.raises(AssertionError, match=r"^dq\[.*\ndk\["):
        tolerance.assert_close(results, expected)


@pytest.mark.parametrize(("dtype", "coarser"), [("float16", "bfloat16"), ("float32", "float16")])
def test_rejects_the_arithmetic_of_a_coarser_type(dtype, coarser):
    arrays = Case(coarser, queries=100, keys=100, given=("dout",)).arrays()
    expected = tolerance.expect(**{name: array.astype(dtype) for name, array in arrays.items()})
    results = model(arrays)
    for name in ("out", "dq", "dk", "dv"):
        assert tolerance.excess(results[name], expected[name]).max() > 1, name


SLOPES = np.float32([0.02, 0.05])
SCORES = {"softcap": 2.0, "alibi_slopes": SLOPES, "dropout": 0.1, "seed": 5, "window": (150, 9)}
WRONG_OPTIONS = {
    "window off by one": {"window": (150, 8)},
    "cap off by 5%": {"softcap": 2.1},
    "slopes of the other head": {"alibi_slopes": SLOPES[::-1]},
    "slopes off by 5%": {"alibi_slopes": SLOPES * 1.05},
    "positions off by one": {"q_offset": 1},
    "another seed": {"seed": 5 + 2**32},
    "dropout off by 1%": {"dropout": 0.11},
    "no score mod": {"score_mod": None},
}


@pytest.fixture(scope="module", params=ARITHMETICS, ids="-".join)
def variant(request):
    dtype, precision = request.param
    operands = {
        "bias": Normal((200, 200), dtype),
        "sinks": np.float32([1, 2]),
        "score_mod.gains": np.float32([0.5, 1]),
    }
    arrays = Case(dtype, queries=200, keys=200, group=2, operands=operands).arrays()
    options = SCORES | {"score_mod": mods.SMOOTH, "precision": precision}
    expected = tolerance.expect(**arguments(arrays, options))
    tolerance.assert_close(model(arrays, **options), expected)
    return arrays, options, expected


def rejected(results, expected):
    return {name for name in results if tolerance.excess(results[name], expected[name]).max() > 1}


@pytest.mark.parametrize("fault", WRONG_OPTIONS)
def test_both_passes_show_a_slightly_wrong_option(variant, fault):
    arrays, options, expected = variant
    results = model(arrays, **options | WRONG_OPTIONS[fault])
    assert rejected(results, expected) >= {"out", "dq", "dk", "dv", "dbias"}


@pytest.mark.parametrize(
    ("slope", "wrong"), [(1, {"dq", "dk"}), (2, {"dq", "dk", "dbias"})], ids=["softcap", "mod"]
)
def test_rejects_a_forgotten_derivative(variant, slope, wrong):
    def forgetful(*inputs, whole=model_logits):
        return [1 if index == slope else part for index, part in enumerate(whole(*inputs))]

    arrays, options, expected = variant
    with mock.patch(f"{__name__}.model_logits", forgetful):
        assert rejected(model(arrays, **options), expected) == wrong


def test_rejects_a_sink_that_counts_twice(variant):
    arrays, options, expected = variant
    results = model(arrays | {"sinks": arrays["sinks"] + np.float32(np.log(2))}, **options)
    assert rejected(results, expected) == set(expected)


@pytest.mark.parametrize("name", ["dbias", "dsinks"])
def test_rejects_a_sum_that_misses_some_rows(variant, name):
    arrays, options, expected = variant
    fewer = {key: arrays[key].copy() for key in ("dout", "dlse")}
    for cotangent in fewer.values():
        cotangent[128:, 1] = 0
    assert name in rejected(model(arrays | fewer, **options), expected)


def test_padding_must_be_exact():
    case = Case(queries=3, keys=3, options={"q_lengths": 2, "kv_lengths": 2})
    expected = tolerance.expect(**arguments(case.arrays(), case.options))
    results = model(case.arrays(), **case.options)
    assert not rejected(results, expected)
    for result in results.values():
        result[2] = 1e-30
    assert rejected(results, expected) == set(NAMES)


def test_an_empty_row_must_be_exact():
    arrays = Case(queries=2, keys=1).arrays()
    expected = tolerance.expect(**arrays, causal=True)
    for name, value in [("out", 1e-30), ("dq", 1e-30), ("lse", -3e38), ("lse", np.inf)]:
        result = model(arrays, causal=True)[name]
        result[0] = value
        with pytest.raises(AssertionError, match=rf"^{name}\[0, "):
            tolerance.assert_close({name: result}, expected)


def test_nan_does_not_match_nan():
    nan = np.full(1, np.nan)
    with pytest.raises(AssertionError, match="is nan"):
        tolerance.assert_close({"out": nan}, {"out": tolerance.Expected(nan, nan)})


def test_shapes_do_not_broadcast():
    expected = {"out": tolerance.Expected(np.zeros(3), np.ones(3))}
    with pytest.raises(AssertionError, match="has shape"):
        tolerance.assert_close({"out": np.zeros(1)}, expected)
