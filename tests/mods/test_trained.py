"""Gradients of a score mod's arrays."""

import tracemalloc
from dataclasses import astuple, replace
from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st

import cuflash
from cuflash._attention.operations import BACKWARD
from cuflash._core.datasheets import named_device
from cuflash._cuda import executor
from cuflash._mods import split_mod
from cuflash._mods.reads import reads_of
from cuflash.testing import _mods as mods
from cuflash.testing import assert_attention_close
from cuflash.testing._cases import Case, Layout
from cuflash.testing._tolerance import assert_close, excess, expect
from cuflash.testing._variants import Normal, variants
from tests.support.backends import EMULATED, HOPPER, NUMPY, PORTABLE, check_drawn, on
from tests.support.checks import assert_same_bits
from tests.support.executors import executing, plans_of

KERNELS = (HOPPER, PORTABLE, *EMULATED)
LEARNED = Case(
    "bfloat16",
    (2,),
    150,
    170,
    group=2,
    options={"causal": True, "score_mod": mods.LEARNED, "wrt": ["heat", "gate", "table"]},
    operands={
        "score_mod.heat": Normal((2,), "bfloat16"),
        "score_mod.gate": Normal((2, 170)),
        "score_mod.table": Normal((2, 19), "float16"),
    },
)
Q, K, V, DOUT = np.random.default_rng(0).standard_normal((4, 2, 9, 2, 8))
W = np.random.default_rng(1).standard_normal((2, 9))


def dmod(module, mod, **options):
    backward = module.attention_vjp(Q, K, V, score_mod=mod, **options)[1]
    return backward(DOUT, wrt=["w"]).dmod["w"]


@pytest.mark.parametrize(
    "function",
    [
        lambda s, b, h, i, j, w: s * w[h, 0],
        lambda s, b, h, i, j, w: s + w[b, i] - w[b, j],
        lambda s, b, h, i, j, w: np.tanh(s * w[h][j - i]) * w[h][j - i],
        lambda s, b, h, i, j, w: s + w[-1, 3 * j - 12],  # past both ends
        lambda s, b, h, i, j, w: np.where(w[h, i] >= w[h, j], s * w[b, j], s + w[h, i] ** 2),
        lambda s, b, h, i, j, w: s * w[h, (3 * w[b, j]).astype(int)] + np.floor(w[0, j]),
        lambda s, b, h, i, j, w: s + w[h, (s > 0) * 1] + w[0, j] % 0.7,
        lambda s, b, h, i, j, w: np.where(j > i, -np.inf, s + w[h, j] * np.log(i - j + 1)),
        lambda s, b, h, i, j, w: np.logaddexp(w[0, j], w[1, i]),
        lambda s, b, h, i, j, w: s + np.clip(w[h, j] / abs(i - j), -3, 3),
        lambda s, b, h, i, j, w: s,
    ],
)
@np.errstate(divide="ignore", invalid="ignore")
def test_the_cpu_and_the_reference_match_differences_of_the_loss(function):
    def loss(w):
        mod = cuflash.ScoreMod(function, w=w)
        return (cuflash.reference.attention(Q, K, V, score_mod=mod) * DOUT).sum()

    steps = 1e-6 * np.eye(W.size).reshape(-1, *W.shape)
    exact = np.reshape([(loss(W + x) - loss(W - x)) / 2e-6 for x in steps], W.shape)
    for module in (cuflash, cuflash.reference):
        assert abs(dmod(module, cuflash.ScoreMod(function, w=W)) - exact).max() < 1e-7


@on(NUMPY, *KERNELS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_kind_of_read_beside_every_option(backend, deterministic):
    options = {"softcap": 8.0, "dropout": 0.2, "seed": 1, "deterministic": deterministic}
    options |= {"kv_lengths": [170, 90], "wrt": ["heat", "gate", "table", "bias", "sinks"]}
    operands = {"bias": Normal((2, 1, 170)), "sinks": Normal((2,))}
    layouts = {"score_mod.gate": Layout(swap=(-1, -2), steps=((-1, -2),))}
    backend.check(
        replace(
            LEARNED,
            options=LEARNED.options | options,
            operands=LEARNED.operands | operands,
            layouts=layouts,
        )
    )


@on(NUMPY, PORTABLE, EMULATED[1])
def test_a_line_of_c_in_doubles_with_huge_logits(backend):
    line = "score * -(float)-w[head][0] + (w[0][kv_pos] > 0 ? expf((w)[1][q_pos]) : 0.5)"

    def twin(score, head, q_pos, kv_pos, w):
        return score * w[head, 0] + np.where(w[0, kv_pos] > 0, np.exp(w[1, q_pos]), 0.5)

    options = {"score_mod": partial(cuflash.ScoreMod, line, numpy=twin), "wrt": ["w"]}
    case = Case("float32", (), 40, 40, 2, 1, 32, 32, operands={"score_mod.w": Normal((2, 40))})
    for sharpness in (1, 3000):
        options["precision"] = "high"
        backend.check(replace(case, options=options, sharpness=sharpness))


@on(PORTABLE, EMULATED[1])
@pytest.mark.parametrize("deterministic", [False, True])
def test_no_term_is_lost(backend, deterministic):
    """In doubles, the tolerance is far below any one term."""
    options = LEARNED.options | {"precision": "high", "deterministic": deterministic}
    operands = {name: x._replace(dtype="float32") for name, x in LEARNED.operands.items()}
    shape = {"queries": 70, "keys": 90, "head_dim": 32, "value_dim": 32}
    backend.check(replace(LEARNED, dtype="float32", options=options, operands=operands, **shape))


def test_the_tolerance_rejects_wrong_gradients():
    given = replace(LEARNED, dtype="float32", queries=40, keys=40).arguments()
    for name in LEARNED.options["wrt"]:
        right = expect(**given)[f"dmod.{name}"]
        assert excess(right.value * 1.02, right).max() > 1, name
        assert excess(np.roll(right.value, 1), right).max() > 1, name


@on(HOPPER, PORTABLE)
def test_deterministic_gradients_repeat(backend):
    case = replace(LEARNED, queries=1500, keys=1500)
    first, *others = (backend.run(case.arrays(), deterministic=True, **case.options) for _ in "abc")
    for other in others:
        assert_same_bits(first, other)


@on(NUMPY, *KERNELS)
@pytest.mark.parametrize("empty", [{"queries": 0}, {"keys": 0}, {"batch": (0,)}])
def test_an_empty_call_gives_zeros(backend, empty):
    results = backend.run(replace(LEARNED, **empty).arrays(), **LEARNED.options)
    assert results["dmod.gate"].shape == (2, 170)
    assert not any(results[f"dmod.{name}"].any() for name in LEARNED.options["wrt"])


@pytest.mark.parametrize(
    ("function", "varies"),
    [
        (lambda s, b, h, i, j, w: s * w[b, h] + w[b, h], ["kNever"]),
        (lambda s, b, h, i, j, w: s + w[h, i] - w[h, j // 3], ["kKey", "kQuery"]),
        (lambda s, b, h, i, j, w: s + w[h, np.clip(j - i, -4, 4)], ["kDistance"]),
        (lambda s, b, h, i, j, w: s + w[i, i - j], ["kPair"]),
        (lambda s, b, h, i, j, w: s + w[h, s.astype(int)], ["kPair"]),
        (lambda s, b, h, i, j, w: s * (w[h, i] > 0) + np.floor(w[h, j]), []),
    ],
)
def test_a_read_is_summed_in_registers_over_what_its_place_ignores(function, varies):
    line = split_mod(cuflash.ScoreMod(function, w=W))[0].expression
    assert sorted(read.varies for read in reads_of(line, ("w",), "w")) == varies


def test_wrt_chooses_the_gradients():
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, w, bias: s * w[h, 0] + bias[h, j], w=W, bias=W)
    for module in (cuflash, cuflash.reference):
        backward = module.attention_vjp(Q, K, V, score_mod=mod, bias=W[0], sinks=W[:, 0])[1]
        found = [backward(DOUT, wrt=x) for x in (None, [], ["sinks", "w", "w"], ["bias"])]
        assert [(x.dbias is not None, x.dsinks is not None, [*x.dmod]) for x in found] == [
            (True, True, []),
            (False, False, []),
            (False, True, ["w"]),
            (True, False, ["bias"]),
        ]
        assert len(vars(found[0])) == len(astuple(found[0])) == 5  # as in 0.1.0


def test_assert_attention_close_takes_dmod():
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, w: s * w[h, j], w=W)
    found = dmod(cuflash, mod)
    assert_attention_close({"dmod": {"w": found}}, Q, K, V, dout=DOUT, score_mod=mod)
    with pytest.raises(AssertionError, match=r"dmod\.w"):
        assert_attention_close({"dmod": {"w": -found}}, Q, K, V, dout=DOUT, score_mod=mod)


@pytest.mark.parametrize(
    ("wrt", "error", "message"),
    [
        ("w", TypeError, "wrt is 'w'; it must be a list of names"),
        ([1], TypeError, "must be a list of names"),
        (["table"], ValueError, r"wrt has 'table'.* this call has \['w'\]"),
        (["bias"], ValueError, "wrt has 'bias'"),
        (["ids"], ValueError, "wrt has 'ids'"),
        (["gain"], ValueError, r"wrt has 'gain'.*an array of shape \(1,\)"),
    ],
)
def test_a_wrong_name_is_refused(wrt, error, message):
    def function(s, b, h, i, j, w, ids, gain):
        return s + gain * w[h, ids[j]]

    mod = cuflash.ScoreMod(function, w=W, ids=np.arange(9), gain=2.0)
    with pytest.raises(error, match=message):
        cuflash.attention_vjp(Q, K, V, score_mod=mod)[1](DOUT, wrt=wrt)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score + erff(w[0][head])", "passes it to erff"),
        ("score + ::expf(w[0][head])", "passes it to ::expf"),
        ("score + __expf(2 * w[0][head])", "passes it to __expf"),
        ("Dual((score * w[0][0]).value, 1)", "passes it to .value"),
        ("score.slope * w[0][0]", "reads the slope"),
        ("score *= w[0][0], score", "has '='"),
        ("+".join(f"w[0][{n}]" for n in range(65)), "reads it in 65 places"),
    ],
)
def test_a_derivative_that_is_not_known_is_refused(line, message):
    mod = cuflash.ScoreMod(line, numpy=lambda score: score, w=W)
    with pytest.raises(ValueError, match=f"score_mod's w has no gradient.*{message}"):
        dmod(cuflash, mod)


def gated(length):
    q = np.ones((length, 1, 8), np.float16)
    w = np.zeros(2 * length, np.float32)
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, w: s + w[i] - w[j] + w[j - i], w=w)
    return cuflash.attention_vjp(q, q, q, score_mod=mod)[1](q, wrt=["w"])


def test_memory_is_linear():
    plans = (plans_of(partial(gated, n), named_device("H100")) for n in (2**18, 2**20))
    short, long = (each[-1].scratch_bytes for each in plans)
    assert long <= 4 * short
    tracemalloc.start()
    gated(2048)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2048**2


@on(NUMPY, *KERNELS)
@pytest.mark.parametrize("deterministic", [False, True])
def test_alibis_slopes_have_the_gradient_that_a_mod_gives_them(backend, deterministic):
    """Only cuflash.jax asks for it."""
    arrays, slopes = Case(queries=70, keys=150, group=2).arrays(), np.float32([0.1, -0.01])
    found = {}

    def asking():
        run = executor.run

        def with_slopes(operation, problem, given, wanted, words):
            more = ("dalibi_slopes",) if operation is BACKWARD else ()
            found.update(results := run(operation, problem, given, wanted + more, words))
            return results

        return executing(with_slopes)

    options = {"score_mod": lambda s, *_: 2 * s, "deterministic": deterministic}
    backend.within(asking).run(arrays | {"alibi_slopes": slopes}, **options)
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, w: 2 * (s - w[h] * abs(i - j)), w=slopes)
    right = expect(**arrays, score_mod=mod, wrt=["w"], deterministic=deterministic)
    assert_close({"dmod.w": found["dalibi_slopes"]}, right)


def test_a_call_in_float64_reads_narrower_arrays_in_float64():
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, w: s * np.exp(w[h, j]), w=np.float32(W))
    out, backward = cuflash.attention_vjp(Q, K, V, score_mod=mod)
    results = {"out": out, "dmod": backward(DOUT, wrt=["w"]).dmod}
    assert_attention_close(results, Q, K, V, dout=DOUT, score_mod=mod)


@pytest.mark.parametrize("module", [cuflash, cuflash.reference])
def test_an_element_of_minus_infinity_that_hides_nothing_has_a_gradient_of_0(module):
    w = np.where(np.arange(9) == 4, -np.inf, W)
    found = dmod(module, cuflash.ScoreMod(lambda s, b, h, i, j, w: s * np.exp(w[h, j]), w=w))
    assert np.isfinite(found).all()
    assert np.array_equal(found == 0, np.isinf(w))


@on(NUMPY)
def test_the_fuzzers_trained_mod_beside_a_bias_that_hides_keys(backend):
    plain = st.just(Case("float16", (2,), 30, 70, 1, 2, 64, 64))
    check_drawn(backend, variants(plain, ["bias", "learned_mod"]), "hidden")


def test_explain_takes_wrt():
    q, w = np.float16(Q), np.float32(W)
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, w: s * w[h, j], w=w)
    explain = partial(cuflash.explain, q, q, q, score_mod=mod, device="H100")
    assert "attention_sums_finish" in explain(wrt=["w"]).source
    assert "attention_sums_finish" not in explain().source
    assert "backward" in str(explain(wrt=["w"], device=None))
