"""A mod that is a Python function means what it means in NumPy, or is refused by name."""

import functools
import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import cuflash
from cuflash import MaskMod, ScoreMod
from cuflash._cuda.compile import inspect
from cuflash._cuda.device import UnavailableError, nvrtc_version
from cuflash._mods import split_mod
from cuflash._mods.formula import SPELLINGS
from cuflash._mods.trace import _REWRITES
from cuflash._mods.twins import bind_twin
from cuflash._mods.widths import _total_range
from cuflash.testing._cases import Case
from cuflash.testing._variants import variants
from tests.support.backends import EMULATED, HOPPER, JAX, NUMPY, PORTABLE, check_drawn, on

Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 20, 2, 8))
TABLE = np.float32(np.random.default_rng(1).standard_normal((2, 9)))
KERNELS = (PORTABLE, EMULATED[1])


def t5(score, b, h, i, j, table):
    reach = table.shape[1] // 2
    return score + table[h, np.clip(j - i, -reach, reach) + reach]


def doubling(x, times):
    for _ in range(times):
        x = x + np.tanh(x)
    return x


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s if i > j else 0", r"if, and, or.*np\.where\(c, x, y\)"),
        ("s * (i > 0 and j > 0)", r"\(a\) & \(b\)"),
        ("s * (not i)", r"not.*~\(a\)"),
        ("s * (0 <= j <= i)", r"chained comparison.*\(a <= x\) & \(x <= b\)"),
        ("s * (h in (1, 2))", "in, a chained"),
        ("min(s, 1)", r"min\(\).*np\.minimum"),
        ("math.exp(s)", r"np\.exp\(x\) for math\.exp"),
        ("s + int(s)", r"x\.astype\(int\)"),
        ("s + TABLE[h, j]", "pass an array by keyword"),
        ("s + TABLE[0][j]", "pass an array by keyword"),
        ("s + [1, 2][h]", "pass an array by keyword"),
        ("s + TABLE", "ndarray where a number is needed; pass an array by keyword"),
        ("np.arcsin(s)", r"numpy\.arcsin cannot be traced; write it with .*tanh"),
        ("np.sum(s)", r"numpy\.sum cannot"),
        ("np.add.reduce(s)", r"numpy\.add\.reduce"),
        ("np.where(i)", r"numpy\.where"),
        ("np.round(s, 1)", r"numpy\.round cannot take decimals"),
        ("math.trunc(s)", "functions of math"),
        ("s - (i - j).abs()", r"\.abs cannot be traced.*np\.abs\(x\)"),
        ("s + t.T[j, h]", r"\.T cannot be traced; an array can only be indexed"),
        ("s + t[h]", "uses t as a number; that needs 1 more"),
        ("s * (t[h] == 0)", "uses t as a number"),
        ("t[h, i, j]", "too many indices"),
        ("t[h, i / 2]", r"no integer.*astype\(int\)"),
        ("t[h, i < j]", "no integer"),
        ("t[h, 1:]", "no slices"),
        ("2**h", r"2\.0 \*\* x"),
        ("s & 1", "bitwise_and"),
        ("(i < j) - (j < i)", "boolean subtract"),
        ("s.astype(np.float16)", "converts to float16"),
        ("None", "NoneType where a number"),
    ],
)
def test_what_cannot_be_traced_is_named(body, message):
    function = eval(f"lambda s, b, h, i, j, t: {body}", {"np": np, "math": math, "TABLE": TABLE})
    with pytest.raises(
        TypeError, match=rf"ScoreMod cannot trace f\(score, .*t=\.\.\.\).*{message}"
    ):
        ScoreMod(function, t=TABLE)


def test_a_function_of_the_wrong_kind_is_refused():
    with pytest.raises(TypeError, match=r"f\(score, example, head, q_pos, kv_pos\).*4 positional"):
        cuflash.attention(Q, K, V, score_mod=lambda b, h, i, j: i >= j)
    with pytest.raises(TypeError, match="returns a float; a mask must be a bool"):
        MaskMod(lambda b, h, i, j: np.where(i >= j, 0, -np.inf))
    with pytest.raises(TypeError, match="a function and numpy="):
        ScoreMod(t5, numpy=t5, table=TABLE)
    kept = []
    MaskMod(lambda b, h, i, j: kept.append(i + 1) or True)
    with pytest.raises(TypeError, match="kept from another call"):
        MaskMod(lambda b, h, i, j: j < kept[0])


def test_an_integer_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"too large.*astype\(np\.uint64\)"):
        MaskMod(lambda b, h, i, j: i * 0x9E3779B97F4A7C15 >> 63)
    MaskMod(lambda b, h, i, j: i.astype(np.uint64) * 0x9E3779B97F4A7C15 >> 63)


def test_a_change_in_place_cannot_be_seen_under_another_name():
    def shifted(s, b, h, i, j):
        s += j / 9
        s **= 1
        i **= 1
        return s + i

    found, exact = (x.attention(Q, K, V, score_mod=shifted) for x in (cuflash, cuflash.reference))
    assert np.allclose(found, exact, 0, 1e-12)
    with pytest.raises(TypeError, match=r"under another name; write x = x \+ y"):
        ScoreMod(lambda s, *places: shifted(s, *places) * s)


def test_a_function_can_be_long_but_cannot_explode():
    many = MaskMod(lambda b, h, i, j: functools.reduce(operator.or_, [j == n for n in range(2000)]))
    assert np.allclose(cuflash.attention(Q, K, V, mask_mod=many), cuflash.attention(Q, K, V))
    with pytest.raises(ValueError, match="characters of C"):
        ScoreMod(lambda s, b, h, i, j: doubling(s, 200))
    with pytest.raises(ValueError, match="nests over"):
        ScoreMod(lambda s, b, h, i, j: functools.reduce(lambda x, _: np.sin(x), range(99), s))


def test_new_values_and_equal_functions_share_their_kernels():
    def made(n, rows):
        mod = MaskMod(lambda b, h, i, j, n, a: a[j - n] > (i - n) // n, n=n, a=np.ones(rows, "i4"))
        q = np.float16(Q)
        return split_mod(mod)[0].twin, cuflash.explain(q, q, q, mask_mod=mod, device="H100").source

    assert made(1, 5) == made(-7, 300) == made(0, 1)


def test_a_bare_function_is_never_stale():
    def scaled(s, b, h, i, j):
        return s * gain

    for gain in (2, 3.0, 0.5):
        expected = cuflash.attention(Q * gain, K, V)
        assert np.allclose(cuflash.attention(Q, K, V, score_mod=scaled), expected, 0, 1e-12)


def test_indices_count_from_the_end_and_are_then_clamped():
    def mod(s, b, h, i, j, t):
        return t[h][j - 12] + t[-1, 3 * i] * len(t) + sum(row[0] for row in t) * j

    at = np.array([0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 1, 2, 3, 4, 5, 6, 7])
    bias = np.float64(TABLE)[:, None, at] + TABLE[:, 0].sum() * np.arange(20)
    for library in (cuflash, cuflash.reference):
        out = library.attention(Q, K, V, score_mod=ScoreMod(mod, t=TABLE))
        assert np.allclose(out, cuflash.attention(0 * Q, K, V, bias=bias), 0, 1e-5)


def test_the_reference_calls_the_function_itself():
    seen = []
    mod = ScoreMod(lambda s, b, h, i, j: seen.append(type(s)) or s)
    cuflash.reference.attention(Q, K, V, score_mod=mod)
    assert len(seen) == 2
    assert seen[1] is np.ndarray


def flagged(b, h, i, j, on):
    return ~on | (j <= i)


def test_a_pickle_holds_the_function_and_a_bool_stays_one():
    for mod in (ScoreMod(t5, table=TABLE), MaskMod(flagged, on=True)):
        stored = pickle.dumps(mod)
        assert b"cuflash._" not in stored
        assert split_mod(pickle.loads(stored))[0] == split_mod(mod)[0]
    for library in (cuflash, cuflash.reference):
        out = library.attention(Q, K, V, mask_mod=mod)
        assert np.allclose(out, cuflash.attention(Q, K, V, causal=True))


def test_a_block_mask_from_a_bare_function():
    made = cuflash.BlockMask.from_mask_mod(lambda b, h, i, j: j <= i, 64, 64, block_size=16)
    assert np.array_equal(made.blocks[0], np.tri(4))


@pytest.mark.parametrize("op", ["/", "%", "<<", ">>"])
def test_a_range_holds_every_result(op):
    function = {"/": np.floor_divide, "%": np.remainder, "<<": np.left_shift, ">>": np.right_shift}
    ranges = [(low, high) for low in range(-4, 5) for high in range(low, 5)]
    with np.errstate(all="ignore"):
        for a in ranges:
            for b in ranges:
                low, high = _total_range(op, a, b)
                results = function[op](*np.ogrid[a[0] : a[1] + 1, b[0] : b[1] + 1])
                assert low <= results.min() <= results.max() <= high, (a, b)


def every_function(s, b, h, i, j):
    x, y = np.tanh(s / 4), j / 7 + 0.3
    smooth = (np.exp, np.exp2, np.expm1, np.sin, np.cos, np.tan, np.arctan, np.sinh, np.cosh)
    total = sum(f(x) for f in smooth) / 4 + sum(f(2 + x) for f in (np.log, np.log2, np.log10))
    total += np.log1p(np.sqrt(1 + s**2)) + np.logaddexp(s, y) + np.logaddexp(0, x) + y**x
    total -= np.hypot(x, y) + np.minimum(x, y + 1) + np.maximum(-2, x) + (x + 7.5) % 3 + 9 % (7 + x)
    holed = np.where(j % 3 == 0, np.nan, y - 2.1)
    total += np.fmin(x, holed) - np.fmax(holed, x) + np.float_power(j + 1, x / 4)
    total -= np.logaddexp2(x, 1) * np.heaviside(j - i, 0.25)
    steps = sum(f(y) for f in (np.floor, np.ceil, np.rint, np.trunc, np.sign)) + (x - 4.5) // 3
    steps += (3 * y).round() - np.round(i, 0) % 2
    return np.where((i - j) % 5 == 1, -np.inf, total - steps / 3 + abs(x - 2))


@on(NUMPY, JAX, HOPPER, *KERNELS)
def test_every_function_has_its_slope(backend):
    def mask(b, h, i, j):
        return ((i - 50) // 7 != (j - 60) // 7) | (j * 2654435761 * (i + 3) % 1000003 < 500000)

    options = {"score_mod": every_function, "mask_mod": mask}
    backend.check(Case("float16", (2,), 40, 70, 1, 2, 64, 64, options=options))


@on(NUMPY, HOPPER, *KERNELS)
def test_the_fuzzers_functions(backend):
    plain = st.just(Case("float16", (2,), 30, 70, 1, 2, 64, 64, given=()))
    check_drawn(backend, variants(plain, ["relative_mod", "bits_mod"]), "python", share=1 / 3)


# A drawn expression reads these. Each array has an element for each key.
LIMITS = {kind: np.iinfo(kind) for kind in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")}
VALUES = {
    f"a_{kind}": np.array([x.min, x.max, 0, 1, x.max // 3, 7, x.min // 5, 40], kind)
    for kind, x in LIMITS.items()
} | {
    "live": np.arange(8) % 3 == 0,
    "real": np.float32([-2.5, 0.75, 0, 3, -7, 1.5, 64, -0.125]),
    "n": np.int64(-70001),
    "gain": np.float64(0.25),
    "on": np.True_,
}
OFFSET = 2**30 - 5
VARIABLES = st.sampled_from(
    ["i", "j", "(j - 4)", "(j - i)", "real[j - 8]", "n", "gain", "on"]
    + [f"{name}[j]" for name, x in VALUES.items() if x.ndim]
)
NUMBERS = st.sampled_from(
    ["0", "1", "2", "3", "8", "33", "-1", "-5", "0.5", "-1.5", "True", "2**40"]
)
FUNCTIONS = [f for f in (*SPELLINGS, *_REWRITES) if isinstance(f, np.ufunc) and f.nout == 1]
# These lose digits on large numbers, and NumPy runs them in float16 on narrow integers.
INEXACT = [f for f in FUNCTIONS if not any(x[0] in "l?" for x in f.types)]


def applied(functions, parts):
    def call(f, x, y, swap):
        return f"np.{f.__name__}({', '.join([x, y][:: -1 if swap else 1] if f.nin == 2 else [x])})"

    return st.builds(call, st.sampled_from(functions), parts, parts | NUMBERS, st.booleans())


def grown(parts):
    small = parts.map("(({}).astype(int) % 9 / 4 + 0.3)".format)
    return st.one_of(
        applied([f for f in FUNCTIONS if f not in INEXACT], parts),
        applied([np.floor_divide, np.remainder, np.left_shift, np.right_shift, np.multiply], parts),
        applied(INEXACT, small),
        st.builds("np.where({}, {}, {})".format, parts, parts, parts | NUMBERS),
        st.builds("({} > 1).astype('{}')".format, parts, st.sampled_from([*LIMITS, "f8"])),
        st.builds("(i * {}).astype('{}')".format, st.just("n + j"), st.sampled_from([*LIMITS])),
    )


def as_function(body):
    return eval(f"lambda b, h, i, j, {', '.join(VALUES)}: {body}", {"np": np})


MIXED = ["a_u8[j] > j - 4", "a_i8[j] <= a_u8[7 - j]", "a_u8[j] == j - 2", "a_i1[j] != a_u8[j]"]


def pairs():
    """The operators that C reads otherwise, on integers of each width that it tells apart."""
    operands = ["(j - 4)", "a_i4[j]", "a_u4[7 - j]", "a_i8[j]", "a_u8[j]", "a_u8[7 - j]"]
    yield from ("a_i8[j] * 2**40 != 0", "a_i8[j] + 2**62 > 0", "i * i * i * 4096 - 2**62 < 0")
    for op in ("//", "%", "<<", ">>"):
        yield from (f"{a} {op} {b}" for a in operands for b in (*operands[:3], operands[5], "3"))
    yield from MIXED


@functools.cache
def drawn():
    """Expressions that NumPy and the tracer both accept, each with NumPy's value, (4, 8)."""
    found = {}
    places = np.broadcast_arrays(0, 0, OFFSET + np.arange(4)[:, None], np.arange(8))

    @np.errstate(all="ignore")
    def add(body):
        try:
            value = as_function(body)(*places, **VALUES | {"real": np.float64(VALUES["real"])})
            MaskMod(as_function(f"({body}) != 0"), **VALUES)
        except (TypeError, ValueError, OverflowError):
            return
        if value.dtype not in (np.float16, np.float32) and np.isfinite(value).all():
            found[body] = np.broadcast_to(value, (4, 8))

    bodies = given(grown(st.recursive(VARIABLES, grown, max_leaves=3)))(add)
    seed(0)(settings(max_examples=500, database=None)(bodies))()
    for body in pairs():
        add(body)
    assert len(found) > 300
    assert found.keys() >= {*MIXED}
    return found


def agreement(bodies):
    """A mask in which each head says where one expression has NumPy's value."""
    values = [drawn()[body] for body in bodies]
    whole = np.array([x.astype(np.int64) if x.dtype.kind != "f" else 0 * (x > 0) for x in values])
    near = np.array([np.clip(np.float64(x), -1e30, 1e30) for x in values], np.float32)

    def agrees(b, h, i, j, whole, near, **named):
        result = False
        for n, (body, value) in enumerate(zip(bodies, values, strict=True)):
            x, at = as_function(body)(b, h, i, j, **named), (n, i - OFFSET, j)
            assert x.dtype == value.dtype, body
            if value.dtype.kind == "f":
                same = abs(x.clip(-1e30, 1e30) - near[at]) <= 1e-6 * (1 + abs(near[at]))
            else:
                same = x.astype(np.int64) == whole[at]
            result = result | ((h == n) & same)
        return result

    return agrees, VALUES | {"whole": whole, "near": near}


def test_the_formula_of_a_drawn_function_has_its_value():
    for body in drawn():
        function, arguments = agreement([body])
        twin = bind_twin(*split_mod(MaskMod(function, **arguments)), np.float64)
        assert twin(example=0, head=0, q_pos=OFFSET + np.c_[:4], kv_pos=np.r_[:8]).all(), body


@on(*KERNELS)
def test_the_c_of_a_drawn_function_has_its_value(backend):
    bodies = list(drawn())[-220:]
    function, arguments = agreement(bodies)
    arrays = {f"mask_mod.{name}": x for name, x in arguments.items() if x.ndim}
    mod = functools.partial(MaskMod, function, **{x: n for x, n in VALUES.items() if not n.ndim})
    q, v = np.zeros((4, len(bodies), 8), np.float32), np.eye(8, dtype=np.float32)[:, None]
    arrays |= {"q": q, "k": 0 * v, "v": v}
    out = backend.run(arrays, mask_mod=mod, q_offset=OFFSET, precision="high")["out"]
    assert [body for n, body in enumerate(bodies) if not out[:, n].all()] == []


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "precision"), [("f2", "default"), ("f4", "high")])
def test_nvrtc_compiles_every_spelling(dtype, precision):
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(str(error))

    def mask(b, h, i, j, **arrays):
        mixed = sum(x[x[j]] // x[i] % x[h] << x[b] >> x[-1] > 3 for x in arrays.values())
        return every_function(i / 9, b, h, i, j) > mixed

    mod = MaskMod(mask, **{x: VALUES[x] for x in ("a_u2", "a_u4", "a_i8", "a_u8")})
    q = np.ones((256, 1, 16), dtype)
    plan = cuflash.explain(q, q, q, device="A100", precision=precision, mask_mod=mod)
    assert inspect(next(x for x in plan._kernels if "summarise" in x.name)).cubin


@pytest.mark.gpu
def test_cupy_arrays_go_by_keyword():
    import cupy

    table, (q, k, v) = cupy.asarray(TABLE), cupy.asarray([Q, K, V], np.float32)
    out = cuflash.attention(q, k, v, score_mod=ScoreMod(t5, table=table), precision="high")
    exact = cuflash.reference.attention(Q, K, V, score_mod=ScoreMod(t5, table=TABLE))
    assert np.allclose(out.get(), exact, 0, 1e-5)
    with pytest.raises(TypeError, match="by keyword"):
        cuflash.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, j])
    early = MaskMod(lambda b, h, i, j, ends: j < ends[-1], ends=cupy.asarray([64, 20], np.uint32))
    blocks = cuflash.BlockMask.from_mask_mod(early, 16, 64, block_size=16).blocks
    assert blocks.get().ravel().tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("index", "may_be_negative"),
    [
        (lambda i, j: np.clip(j - i, -4, 4) + 4, False),
        (lambda i, j: np.minimum(abs(j - i), 7), False),
        (lambda i, j: np.clip(j - i, -4, 4) + 3, True),
        (lambda i, j: i, True),
        (lambda i, j: abs(i * 2**62), True),  # the lowest integer is its own magnitude
        (lambda i, j: j + (2**63 - 1), True),
        (lambda i, j: j.astype(np.int8).clip(0, 100) + np.int8(100), True),
    ],
)
def test_only_an_index_that_may_be_negative_pays_for_that(index, may_be_negative):
    mod = cuflash.ScoreMod(lambda s, b, h, i, j, w: s + w[index(i, j)], w=np.zeros(9, np.float32))
    assert ("from_end" in repr(mod)) == may_be_negative
