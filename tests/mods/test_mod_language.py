"""A mod's line of C is refused when the mod is made, or means what its Python form means."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import cuflash
from cuflash import MaskMod, ScoreMod
from cuflash._cuda.compile import inspect
from cuflash._cuda.device import UnavailableError, nvrtc_version
from cuflash._mods.syntax import COMPARISONS
from cuflash._mods.widths import INT, range_of, widen
from cuflash.testing._cases import Case
from cuflash.testing._variants import variants
from tests.support.backends import EMULATED, HOPPER, JAX, NUMPY, PORTABLE, check_drawn, on

ARGUMENTS = {
    "n": 3,
    "gain": 0.5,
    "ids": np.ones(4, np.int32),
    "live": np.ones(4, bool),
    "table": np.ones((4, 4), np.float32),
}
KERNELS = (PORTABLE, EMULATED[1])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("scoer * sigmoid(((", r"ends where C needs a number"),
        ("(score", r"ends where C needs '\)'"),
        ("score) + (1", r"'\)' at column 6"),
        ("2 score", "'score' at column 3, where C needs an operator"),
        ("score * 1f", "'1f'"),
        ("n + 1_000", "'1_000'"),
        ("q_pos--1", "'--'"),
        ("(" * 5000 + "1" + ")" * 5000, "nested too deeply"),
        ("scoer + 1", "'scoer', which is not defined; did you mean 'score'"),
        ("score * M_PI", "'M_PI'.*keyword argument"),
        ("sigmoid(score)", r"'sigmoid', which CUDA does not have; write 1 / \(1"),
        ("tanhh(score)", "did you mean 'tanh'"),
        ("max(1, 2, 3)", "max takes 2"),
        ("exp()", "exp takes 1"),
        ("log10(q_pos + 1)", r"log10 needs a float; write log10f\(...\)$"),
        ("ceil(q_pos / 2)", "write ceilf.*drops the fraction"),
        ("fmod(q_pos, 2)", "write fmodf"),
        ("isnan(ids[0])", r"write isnan\(float\(...\)\)"),
        ("clamp(score, -1, 1)", r"one type; write min\(max\(score, -1\), 1\)"),
        ("clamp(q_pos, 0.5, 2)", "one type"),
        ("ids[erf(gain)]", r"convert it with int"),
        ("round(gain) & 1", r"only integers; convert a float with int"),
        ("erff(score)", "erff, whose derivative is not known"),
        ("2 * (float)(score + 1)", "drop the score's gradient"),
        ("table[head]", r"table\[head\] as a number; it needs \[i\] after"),
        ("score + table", r"needs \[i\]\[i\] after"),
        ("ids[0][1]", r"ids\[0\] is a number"),
        ("ids[gain]", "index is a float"),
        ("ids[-1]", "never counts from the end"),
        ("table[head, q_pos]", r"a\[i\]\[j\]"),
        ("ids[1:]", "no slices"),
        ("q_pos = kv_pos", "written =="),
        ("score = 0 ? 1 : score", "written =="),
        ("q_pos - 16 <= kv_pos <= q_pos", "write q_pos - 16 <= kv_pos && kv_pos <= q_pos"),
        ("q_pos == kv_pos == n", "write q_pos == kv_pos && kv_pos == n"),
        ("q_pos < kv_pos == n", "write q_pos < kv_pos && kv_pos == n"),
        ("q_pos == kv_pos < n", "write q_pos == kv_pos && kv_pos < n"),
        ("score ** 2", r"pow\(a, b\)"),
        ("score ^ 2", r"only integers; a power is pow"),
        ("gain % 2", "only integers"),
        ("q_pos // 2", "/ divides integers"),
        ("score if q_pos else 0", r"c \? x : y"),
        ("head in (1, 2)", r"x == a \|\| x == b"),
        ("np.exp(score)", r"as exp\(x\)"),
        ("q_pos > 1 or True", "write true"),
        ("not q_pos == kv_pos", r"write !\(q_pos == kv_pos\)"),
        ("not ids[q_pos] == ids[kv_pos]", "not comes before =="),
        ("not kv_pos % 2", r"write !\(kv_pos % 2\)"),
        ("not q_pos * kv_pos > 5", r"not comes before \*"),
        ("!q_pos < 5", "! comes before <"),
        ("q_pos & 1 == 0", r"write \(q_pos & 1\) == 0"),
        ("0 != kv_pos & 1", r"write 0 != \(kv_pos & 1\)"),
        ("ids[head] & 4 != 0", "!= comes before &"),
        ("q_pos ^ kv_pos < 8", r"< comes before \^"),
        ("~(q_pos < kv_pos)", "negate with !"),
        ("~live[kv_pos] && q_pos", "negate with !"),
        ("~(q_pos < 3) | (kv_pos < 3)", "negate with !"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_refused_without_a_compiler(line, message):
    with pytest.raises(ValueError, match=f"ScoreMod's expression .*{message}"):
        ScoreMod(line, **ARGUMENTS)


@pytest.mark.parametrize(
    ("line", "twin"),
    [
        ("keep[kv_pos] | kv_pos == 0", lambda keep, kv_pos: keep[kv_pos] | (kv_pos == 0)),
        ("kv_pos > 0 & keep[kv_pos]", lambda keep, kv_pos: (kv_pos > 0) & keep[kv_pos]),
        ("!keep[kv_pos] == keep[head]", lambda keep, kv_pos: keep[kv_pos] != keep[0]),
    ],
)
def test_a_line_that_is_right_for_flags_is_warned_of_and_still_runs(line, twin):
    keep, q = np.int32([0, 1, 0, 1]), np.random.default_rng(0).standard_normal((4, 1, 8))
    with pytest.warns(UserWarning, match="to keep C's order"):
        mod = MaskMod(line, numpy=twin, keep=keep)
    expected = cuflash.reference.attention(q, q, q, mask=twin(keep, np.arange(4)) != 0)
    np.testing.assert_allclose(cuflash.attention(q, q, q, mask_mod=mod), expected)


def test_a_mask_cannot_read_the_score():
    with pytest.raises(ValueError, match=r"'score'.*only a ScoreMod"):
        MaskMod("score > 0")


GOOD = [
    "float(q_pos) + (float)kv_pos + static_cast<float>(head) + (unsigned long long)-n",
    "q_pos > 1 and not (kv_pos > 2) or true xor false",
    "__popc(q_pos * n << 30) + __expf(gain) + erff(q_pos << 40) + ::exp(gain) + erff(score.value)",
    "(q_pos * 2654435761u >> 7 ^ 0xFFul ^ 0b11 ^ 017 ^ 1'000LL ^ 'a') + .5e-3f + 1. + 0x1p3",
    "(q_pos < n) == (kv_pos < n)",
    "log10f(q_pos) + fmod(q_pos, gain) + rhypot(n, n) + ids[lround(gain)] + isnan(float(n))",
    "clamp(score, Dual(-1), Dual(1) * gain) + clamp(erf(gain), 0.f, 1.f)",
    "min<int>(1, 2) + clamp<float>(q_pos, 0, 2) + max<float, int>(n, gain)",
    "q_pos > 3 & kv_pos < 5 | head == 0",
    "live[kv_pos] & kv_pos % 2 == 0",
    "ids[kv_pos] & kv_pos <= q_pos",
    "~(q_pos < 3) & (kv_pos < 3)",
    "!ids[q_pos] == !ids[kv_pos]",
    "!live[q_pos] * gain - -n + - -n",
    "clamp(ids[q_pos] * n, 0, n) + sizeof(long long) + int(score)",
    "table[ids[head] - n][q_pos << 33] * exp(-gain * (ids[0] * ids[1])) / max(1 << 40, 1u)",
    "score > 1 << 35 ? score : 1 << 35",
]


@pytest.mark.slow
def test_the_rest_of_the_language_is_accepted_and_compiles():
    for line in GOOD:  # their sum, with its assignment, is left to the compiler
        ScoreMod(line, **ARGUMENTS)
    mod = ScoreMod("score = score + " + " + ".join(f"({line})" for line in GOOD), **ARGUMENTS)
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(str(error))
    q = np.ones((8, 1, 16), np.float16)
    assert inspect(cuflash.explain(q, q, q, device="A100", score_mod=mod)._kernels[0]).cubin


def test_a_line_can_be_long():
    line = " || ".join(f"kv_pos == {n}" for n in range(3000))
    assert line in repr(MaskMod(line))
    assert widen(line, {"kv_pos": INT}) is line


@pytest.mark.parametrize(
    "line",
    [
        "kv_pos < ids[example] || kv_pos <= q_pos",
        "score + table[head][kv_pos - q_pos + n]",
        "score * exp(-table[0][head] * (q_pos - kv_pos))",
        "abs(min(max(q_pos / n, 2), n - 3) - kv_pos % n) <= 2",
        "(q_pos * 31 + kv_pos) * 2654435761u >> 31",
        "ids[head] >> (kv_pos & 31) & 1",
    ],
)
def test_an_ordinary_mod_stays_in_32_bits(line):
    sizes = dict.fromkeys(("q_pos", "kv_pos", "head", "example"), (0, 2**20))
    assert widen(line, sizes | {"n": (64, 64), "ids": INT}) is line


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if a * b < 0 else 1)


MEANINGS = {
    **{op: eval(f"lambda a, b: a {op} b") for op in ("+", "-", "*", "&", "|", "^", "<<", ">>")},
    "/": quotient,
    "%": lambda a, b: a - quotient(a, b) * b,
    "min": min,
    "max": max,
}


@pytest.mark.parametrize("op", MEANINGS)
def test_a_range_holds_every_result(op):
    ranges = [(low, high) for low in range(-5, 6) for high in range(low, 6)]
    for a in ranges:
        for b in ranges:
            low, high = range_of(op, a, b)
            for y in range(b[0], b[1] + 1):
                if not ((y == 0 and op in "/%") or (y < 0 and op in ("<<", ">>"))):
                    assert all(low <= MEANINGS[op](x, y) <= high for x in range(a[0], a[1] + 1))


@on(NUMPY, JAX, HOPPER, *KERNELS)
def test_a_squared_distance_does_not_overflow(backend):
    def twin(score, q_pos, kv_pos, g):
        return score - g * (q_pos - kv_pos) ** 2

    mod = ScoreMod("score - g * ((q_pos - kv_pos) * (q_pos - kv_pos))", numpy=twin, g=1e-9)
    options = {"score_mod": mod, "q_offset": 46341 + 20}  # 46341^2 is just over 2^31
    backend.check(Case("float16", (), 20, 70, 1, 1, 64, 64, options=options, given=()))


@on(NUMPY, HOPPER, *KERNELS)
def test_the_fuzzers_wide_mods(backend):
    plain = st.just(Case("float16", (2,), 30, 70, 1, 2, 64, 64, given=()))
    check_drawn(backend, variants(plain, ["hashed_mod", "striped_mod"]), "wide", share=1 / 3)


@on(NUMPY, *KERNELS)
def test_slopes_at_a_kink_and_at_a_pole(backend):
    def twin(score, kv_pos):
        return abs(score) + np.sqrt(np.maximum(score - 1, 0)) + 0.5 * score

    mod = ScoreMod("abs(score) + sqrt(max(score - 1, 0)) + 0.5 * score", numpy=twin)
    k = np.arange(2, dtype=np.float16)[:, None, None] * np.ones(64, np.float16)
    arrays = {"q": 0 * k[:1], "k": k, "v": k, "dout": k[1:]}
    assert (backend.run(arrays, score_mod=mod)["dq"] == 0.5 * 16 / 8).all()


# A drawn line is both C and Python. Its integers stay below 2^63, and it divides none.
VALUES = {"n": 2**31 - 1, "m": -70001, "ids": np.int32([-(2**31), 2**31 - 1, 46341, -3] * 4)}
FACTORS = st.sampled_from(["q_pos", "kv_pos", "n", "m", "ids[kv_pos]", "-ids[kv_pos]", "65537"])
TERMS = st.one_of(
    st.builds("{} * {}".format, FACTORS, FACTORS),
    st.builds("({} << kv_pos + 16)".format, FACTORS),
    st.builds("abs({} - {})".format, FACTORS, FACTORS),
    st.builds("max({} + {}, {})".format, FACTORS, FACTORS, FACTORS),
    st.builds("({} * {} >> 33 ^ {})".format, FACTORS, FACTORS, FACTORS),
    FACTORS,
)
ORDER = st.sampled_from(COMPARISONS)
TESTS = st.builds("{} {} {}".format, TERMS, ORDER, TERMS)
HABITS = st.one_of(
    st.builds("{} {} {}".format, TESTS, ORDER, TERMS),
    st.builds("not {}".format, TESTS),
    st.builds("kv_pos {} {}".format, st.sampled_from("&|^"), TESTS),
)
LINES = st.recursive(
    TESTS | HABITS,
    lambda lines: (
        st.builds("{} {} {}".format, lines, st.sampled_from(["and", "or"]), lines)
        | st.builds("not ({})".format, lines)
    ),
    max_leaves=3,
)


@seed(0)
@settings(max_examples=200)
@given(HABITS)
def test_a_drawn_habit_of_pythons_is_refused(line):
    with pytest.raises(ValueError, match=r"does not chain|comes before"):
        MaskMod(line, **VALUES)


def assert_lines_mean(backend, meanings, offset):
    """Each head takes one line as its mask, so that one kernel serves them all."""
    choice = " : ".join(f"head == {head} ? ({line})" for head, line in enumerate(meanings))
    mod = partial(MaskMod, f"{choice} : false", n=VALUES["n"], m=VALUES["m"])
    q, k = np.zeros((4, len(meanings), 16), np.float16), np.zeros((16, 1, 16), np.float16)
    arrays = {
        "q": q,
        "k": k,
        "v": np.eye(16, dtype=q.dtype)[:, None],
        "mask_mod.ids": VALUES["ids"],
    }
    seen = backend.run(arrays, mask_mod=mod, q_offset=offset)["out"] > 0
    names = VALUES | {"ids": VALUES["ids"].tolist(), "quotient": quotient}
    for head, (line, python) in enumerate(meanings.items()):
        meant = eval(f"lambda q_pos, kv_pos: bool({python})", names)
        expected = [[meant(offset + i, j) for j in range(16)] for i in range(4)]
        assert seen[:, head].tolist() == expected, line


@on(*KERNELS)
def test_a_drawn_line_is_refused_or_means_what_python_means(backend):
    accepted = {}

    @seed(0)
    @settings(max_examples=300)
    @given(LINES)
    def draw(line):
        try:
            MaskMod(line, **VALUES)
        except ValueError:
            return
        accepted[line] = line

    draw()
    assert len(accepted) > 20
    assert_lines_mean(backend, dict(list(accepted.items())[:80]), 2**30 - 5)


@on(*KERNELS)
def test_wide_division_is_exact_and_unsigned_arithmetic_wraps(backend):
    meanings = {
        "(q_pos * m + kv_pos) * 2654435761u >> 31": "(q_pos * m + kv_pos) * 2654435761 >> 31 & 1",
        "q_pos * n - q_pos * n + kv_pos - 5 < 3u": "0 <= kv_pos - 5 < 3",
        "int(n * kv_pos) < 0": "n * kv_pos >> 31 & 1",
        "ids[kv_pos] >> 30 + kv_pos": "ids[kv_pos] >> 30 + kv_pos",
        "ids[kv_pos] / (-1 - kv_pos) > 0": "quotient(ids[kv_pos], -1 - kv_pos) > 0",
    }
    for a in ("(ids[kv_pos] * n + q_pos)", "(ids[kv_pos] - q_pos)", "(ids[kv_pos] * m)"):
        for b in ("(kv_pos + 1)", "m", "ids[kv_pos]", "(q_pos * m)", "7"):
            meanings[f"{a} / {b} & 1"] = f"quotient({a}, {b}) & 1"
            meanings[f"{a} % {b} & 2"] = f"{a} - quotient({a}, {b}) * {b} & 2"
    assert_lines_mean(backend, meanings, 2**30 - 5)


@pytest.mark.parametrize(
    "expression",
    [
        "(score = score * 2, score * score)",
        "clamp<Dual>(score, -1, 1)",
        "score + decltype(q_pos)(1.5)",
        'q_pos < 0 ? nanf("") : score',
        "score + *(const float*)&gain",
    ],
)
def test_cpp_beyond_the_parser_is_left_to_the_compiler(expression):
    q = np.zeros((8, 1, 8), np.float16)
    mod = cuflash.ScoreMod(expression, gain=1.0)
    assert expression in cuflash.explain(q, q, q, score_mod=mod, device="A100").source


@pytest.mark.parametrize(
    ("line", "refined"),
    [
        ("30 * tanh(score / 30) + q_pos / gain", 0),
        ("score + floor(q_pos / 2)", 0),
        ("score / gain + floor(abs(q_pos / gain) + 1)", 1),
        ("score / gain > 1 ? score / 2 : int(q_pos / 41.0f) + ceilf(kv_pos / gain)", 3),
        ("q_pos / gain - 1 ? score : 0", 1),
    ],
)
def test_a_score_pays_for_exact_division_only_ahead_of_a_step(line, refined):
    assert widen(line, {"score": None, "q_pos": (0, 9)}).count("mods::quotient") == refined


@on(HOPPER, *KERNELS)
@pytest.mark.parametrize("option", ["mask_mod", "score_mod"])
def test_a_float_division_is_exact_at_the_edge_of_a_chunk(backend, option):
    """In float32, w * (1 / w) is below 1 for each finite width here."""
    widths = np.float32([41, 47, 55, 61, np.inf])
    line = "floor(q_pos / w[head]) == floor(kv_pos / w[head])"
    mod = partial(MaskMod, line)
    if option == "score_mod":  # a dual number is divided by multiplying, in the emulator too
        mod = partial(ScoreMod, line.replace("q_pos", "(score + q_pos)") + " ? score : -INFINITY")
    q, v = np.zeros((128, 5, 128), np.float16), np.eye(128, dtype=np.float16)[:, None]
    arrays = {"q": q, "k": 0 * v, "v": v, f"{option}.w": widths}
    chunks = np.arange(128)[:, None] // widths
    seen = backend.run(arrays, **{option: mod})["out"] > 0
    assert np.array_equal(seen, chunks[:, :, None] == chunks.T)


@on(*KERNELS)
def test_c_that_only_looks_like_a_slip_means_what_c_means(backend):
    meanings = {
        "q_pos < 4 == kv_pos < 4": "(q_pos < 4) == (kv_pos < 4)",
        "min(kv_pos, 1) & q_pos > 2": "kv_pos > 0 and q_pos > 2",
        "min<int>(kv_pos + 0.5, 9) * n == 3 * n": "kv_pos == 3",
        "clamp<float>(kv_pos, 0, 3) / 2 == 1.5": "kv_pos >= 3",
    }
    assert_lines_mean(backend, meanings, 2)


def test_nvrtc_compiles_an_exact_division_of_two_floats():
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(str(error))
    q, mod = np.ones((256, 1, 16), np.float16), MaskMod("float(q_pos) / 3.0f > kv_pos")
    assert inspect(cuflash.explain(q, q, q, device="A100", mask_mod=mod)._kernels[0]).cubin
