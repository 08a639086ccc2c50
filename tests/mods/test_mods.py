"""What a mod accepts and refuses, and the dual numbers that differentiate its twin."""

import gc
import pickle
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import cuflash
from cuflash import MaskMod, ScoreMod
from cuflash._attention.arguments import _describe_again
from cuflash._cuda.device import UnavailableError, nvrtc_version
from cuflash._mods import split_mod
from cuflash._mods.dual import _CHOOSERS, _PARTIALS, SCORE, Dual

Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 20, 2, 8))


@pytest.mark.parametrize(
    ("expression", "arguments", "error", "message"),
    [
        ("", {}, ValueError, "expression is empty"),
        (" \n", {}, ValueError, "expression is empty"),
        ("q_pos\n> 1", {}, ValueError, r"contains '\\n'.*one line"),
        ("return 1;", {}, ValueError, "contains ';'"),
        ("q_pos // 2", {}, ValueError, "contains '//'.*comment"),
        ("q_pos ≥ 2", {}, ValueError, "contains '≥'.*ASCII"),
        (1, {}, TypeError, "expression is of type int.*Python function"),
        ("1", {"head": 1}, ValueError, "'head', which is a built-in variable"),
        ("1", {"score": 1}, ValueError, "'score', which is a built-in variable"),
        ("1", {"expf": 1}, ValueError, "'expf', which is a math function"),
        ("1", {"floor": 1}, ValueError, "'floor', which is a math function"),
        ("1", {"float": 1}, ValueError, r"'float', which is a C\+\+ keyword"),
        ("1", {"_x": 1}, ValueError, "'_x'; a name must be an ASCII letter"),
        ("1", {"a b": 1}, ValueError, "'a b'; a name must be"),
        ("1", {"a": [1, 2]}, TypeError, "a is of type list.*array"),
        ("1", {"a": 1j}, TypeError, "a is of type complex"),
        ("1", {"a": 2**31}, ValueError, "a is 2147483648.*32 bits"),
        ("1", {"numpy": "1"}, TypeError, "numpy= cannot be used.*not a callable"),
        ("1", {"numpy": lambda i, j: 1, "a": 1}, TypeError, "numpy=.*'i'.*q_pos, kv_pos, a"),
    ],
)
@pytest.mark.parametrize("kind", [ScoreMod, MaskMod])
def test_a_bad_mod_is_refused(kind, expression, arguments, error, message):
    with pytest.raises(error, match=f"{kind.__name__}.*{message}"):
        kind(expression, **arguments)


def test_a_mask_has_no_score():
    with pytest.raises(TypeError, match="'score'"):
        MaskMod("1", numpy=lambda score: score)


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (np.ones(3, np.complex64), TypeError, r"score_mod\.a has dtype complex64"),
        (np.ones((3, 0)), ValueError, r"score_mod\.a has shape \(3, 0\)"),
    ],
)
def test_a_bad_array_is_refused(array, error, message):
    with pytest.raises(error, match=message):
        cuflash.attention(Q, K, V, score_mod=ScoreMod("score", numpy=lambda score: score, a=array))


def test_the_cpu_needs_a_twin_before_it_writes():
    out = np.ones_like(Q)
    with pytest.raises(ValueError, match=r"mask_mod 'kv_pos < 3' has no NumPy twin.*numpy="):
        cuflash.attention(Q, K, V, mask_mod=MaskMod("kv_pos < 3"), out=out)
    assert (out == 1).all()


@pytest.mark.parametrize(("option", "kind"), [("score_mod", ScoreMod), ("mask_mod", MaskMod)])
def test_a_twin_that_returns_nothing_is_refused(option, kind):
    with pytest.raises(TypeError, match="numpy= of '1' returned None"):
        cuflash.attention(Q, K, V, **{option: kind("1", numpy=lambda: None)})


@pytest.mark.parametrize(
    ("option", "mod", "message"),
    [
        ("score_mod", ScoreMod("__no(1)"), r'score_mod\(1\).*"__no" is undefined\s+__no\(1\)'),
        ("mask_mod", MaskMod("__no(1<<q_pos*9)"), r"mask_mod\(1\).*\s__no\(1<<q_pos\*9\)"),
    ],
)
def test_a_mistake_in_the_line_gets_the_compilers_message(option, mod, message):
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(str(error))
    q = Q.astype(np.float16)
    with pytest.raises(ValueError, match=f"(?s){option} does not compile.*{message}"):
        str(cuflash.explain(q, q, q, device="A100", **{option: mod}))


def test_an_int_and_a_float_are_different_programs():
    specs = [split_mod(ScoreMod("score / a", a=a))[0] for a in (1, True, np.int8(1), 1.0)]
    assert specs[0] == specs[1] == specs[2] != specs[3]


def test_repr():
    mod = ScoreMod(" score + a * t[head] ", t=np.ones(4, np.int8), a=np.float32(0.5))
    assert repr(mod) == "ScoreMod('score + a * t[head]', a=0.5, t=<int8 (4,)>)"


def test_a_twin_gets_the_names_that_it_asks_for():
    seen = {}

    def everything(**names):
        seen.update(names)
        return True

    narrow = {"a": np.ones(1, np.int8), "b": np.ones(1, bool), "c": np.ones(1, np.float16)}
    cuflash.attention(Q, K, V, q_offset=5, mask_mod=MaskMod("1", numpy=everything, **narrow))
    assert [seen.pop(name).dtype for name in narrow] == [np.int64, np.int64, np.float32]
    assert {name: x.ravel().tolist() for name, x in seen.items()} == {
        "example": [0, 1],
        "head": [0, 1],
        "q_pos": list(range(5, 25)),
        "kv_pos": list(range(20)),
    }


@pytest.mark.parametrize(
    "use",
    [
        lambda **mod: cuflash.attention(Q, K, V, **mod),
        lambda **mod: cuflash.attention_vjp(Q, K, V, **mod)[1](Q),
        lambda **mod: cuflash.explain(*[np.float16(Q)] * 3, device="A100", **mod),
    ],
)
@pytest.mark.parametrize(("option", "kind"), [("score_mod", ScoreMod), ("mask_mod", MaskMod)])
def test_no_cache_keeps_a_twin_or_tells_two_apart(use, option, kind):
    def call():
        captured = np.ones(1)
        use(**{option: kind("1", numpy=lambda: captured)})
        return weakref.ref(captured)

    first, misses = call(), _describe_again.cache_info().misses
    second = call()
    gc.collect()
    assert first() is second() is None
    assert _describe_again.cache_info().misses == misses


def test_a_mod_that_ignores_the_score_stops_its_gradient():
    mod = ScoreMod("-kv_pos", numpy=lambda kv_pos: -kv_pos)
    out, backward = cuflash.attention_vjp(Q, K, V, score_mod=mod)
    assert np.allclose(out, cuflash.attention(0 * Q, K, V, bias=-np.arange(20.0)), 0, 1e-14)
    assert not backward(out).dq.any()


def in_place(x):
    x += 1
    x *= x
    return x


@pytest.mark.parametrize(
    "function",
    [
        *(f for f in _PARTIALS if f.nin == 1),
        *(
            lambda x, f=f: f(x, 1.2) + f(0.7, x) + f(x, x * x)
            for f in (*_PARTIALS, *_CHOOSERS)
            if f.nin == 2
        ),
        lambda x: abs(1 - x) + (-x) ** 2,
        lambda x: np.where(x > 1, 2, x * x),
        lambda x: np.clip(x, 0.5, 1.5) + x.clip(None, 1) + np.floor(x) + np.zeros_like(x),
        lambda x: np.sqrt(np.maximum(x - 1, 0)),
        lambda x: np.minimum(x / np.arange(4), 3),
        in_place,
    ],
)
@np.errstate(all="ignore")  # as in the NumPy path
def test_dual_numbers_match_differences(function):
    x, step = np.array([0.3, 0.8, 1.1, 1.9]), 1e-6
    result = function(Dual(x.copy(), {SCORE: 1}))
    assert np.array_equal(result.value, function(x.copy()))
    assert np.allclose(
        result.slopes[SCORE], (function(x + step) - function(x - step)) / (2 * step), 0, 1e-7
    )


@pytest.mark.parametrize("twin", [np.arcsin, np.sum, np.asarray, np.add.reduce])
def test_an_unknown_derivative_is_refused(twin):
    with pytest.raises(TypeError, match=r"derivative is not known.*tanh"):
        twin(Dual(np.ones(2), {SCORE: 1}))


def test_memory_stays_linear_with_every_kind_of_option():
    length = 4096
    q = np.ones((length, 1, 8), np.float32)
    options = {
        "mask": np.broadcast_to(True, (length, length)),
        "bias": np.zeros(length, np.float32),
        "score_mod": ScoreMod("2 * score", numpy=lambda score: 2 * score),
        "mask_mod": MaskMod("kv_pos < 100", numpy=lambda kv_pos: kv_pos < 100),
    }
    tracemalloc.start()
    try:
        out, backward = cuflash.attention_vjp(q, q, q, dropout=0.5, seed=1, **options)
        backward(out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < length**2 / 4  # a quarter of a byte for each score


@pytest.mark.parametrize(
    "bits", [lambda salt, head: salt.view("u4")[head], lambda salt, head: salt[head].view("u4")]
)
def test_a_twin_can_view_the_bits_of_an_int32_array(bits):
    def twin(score, salt, head, kv_pos):
        return score * (bits(salt, head) % 7) + salt[head] * salt[head] % 5 * kv_pos

    line = "score * ((unsigned)salt[head] % 7) + salt[head] * salt[head] % 5 * kv_pos"
    mod = ScoreMod(line, numpy=twin, salt=np.int32([-5, 2**20 + 1]))
    out, backward = cuflash.attention_vjp(Q, K, V, score_mod=mod)
    gains = np.array([[(2**32 - 5) % 7], [(2**20 + 1) % 7]])
    bias = np.array([25 % 5, (2**20 + 1) ** 2 % 5])[:, None, None] * np.arange(20.0)
    assert np.allclose(out, cuflash.attention(Q * gains, K, V, bias=bias), 0, 1e-12)
    assert {type(x) for x in (out, backward(out).dq, backward(out).dk)} == {np.ndarray}


def test_the_pickles_of_the_first_release_load():
    stored = Path(__file__).with_name("made_by_0.1.0.pickle").read_bytes()
    score, mask, gradients = pickle.loads(stored)
    made = ScoreMod("score * g + a[head]", g=2.0, a=np.float32([1, 2]))
    assert (type(score), type(mask), type(gradients)) == (ScoreMod, MaskMod, cuflash.Gradients)
    np.testing.assert_equal(split_mod(score), split_mod(made))
    assert split_mod(mask) == split_mod(MaskMod("kv_pos < n", n=3))
    assert (gradients.dv.tolist(), gradients.dbias) == ([3, 6], None)


def shifted(kv_pos, n, a):
    return kv_pos + n + a[0]


class Window(MaskMod):
    def __init__(self, size):
        super().__init__("q_pos - kv_pos < size", size=size)


@pytest.mark.parametrize("kind", [ScoreMod, MaskMod])
def test_a_new_pickle_names_nothing_private(kind):
    mod = kind("kv_pos + n + a[0]", numpy=shifted, a=np.ones(2), n=1.0)
    mod.label = "mine"
    stored = pickle.dumps([mod, cuflash.Gradients(Q, K, V)])
    assert b"cuflash._" not in stored
    np.testing.assert_equal(vars(pickle.loads(stored)[0]), vars(mod))
    assert repr(pickle.loads(pickle.dumps(Window(4)))) == repr(Window(4))
