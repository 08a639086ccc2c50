"""The gradients of drawn score mods' arrays, against the reference's differences."""

import random
from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash.testing._calls import call
from tests.support.backends import EMULATED_HOPPER, EMULATED_PORTABLE, HOPPER, NUMPY, PORTABLE

INDICES = [
    *("0", "-1", "h", "b", "i", "j", "j - i", "i - j", "-j + i", "i - j - h", "i + j", "h - j"),
    *("np.clip(j - i, -3, 3)", "abs(i - j) // 4", "j // 5", "i * j % 7", "(i - j) * 2**33 >> 34"),
    *("ids[j]", "ids[i - j]", "ids[i].astype(np.uint64)", "(s > 0) * 1"),
    "(2 * u[j] + 0.013).astype(int)",  # the odd constants keep 16-bit values off the steps
]
OF_ONE = [
    *(f"np.{f}({{}})" for f in ("tanh", "sin", "cos", "arctan", "negative", "fabs")),
    *(f"np.{f}(np.tanh({{}}))" for f in ("exp", "exp2", "expm1", "sinh", "cosh", "tan")),
    *(f"np.{f}(1 + np.square({{}}))" for f in ("log", "log2", "log10", "log1p", "sqrt")),
    *(f"np.{f}({{}} + 0.013)" for f in ("floor", "ceil", "sign")),
    *("np.clip({}, -0.53, 0.71)", "(1.5 ** np.tanh({}))", "((1.1 + np.sin({})) ** 1.5)"),
    *("({} + 0.013).astype(int)", "np.where({} > 0.013, 1.5, 0)"),
]
OF_TWO = [
    *(f"({{}} {op} {{}})" for op in "+-*"),
    *(f"np.{f}({{}}, {{}})" for f in ("minimum", "maximum", "logaddexp")),
    *("({} / (2 + np.sin({})))", "((2 + np.sin({})) ** np.tanh({}))"),
    *("np.where(i > j + 1, {}, {})", "np.where(u[j] > u[i] + 0.013, {}, {})"),
]
RANKS = {"u": 1, "w": 2, "x": 3}


def expression(dice, depth):
    if depth:
        form = dice.choice(dice.choice([OF_ONE, OF_TWO]))
        return form.format(expression(dice, depth - 1), expression(dice, dice.randrange(depth)))
    name = dice.choice([*RANKS])
    read = f"{name}[{', '.join(dice.choices(INDICES, k=RANKS[name]))}]"
    return dice.choice([read, read, read, "s"])


def drawn_call(seed, dtype):
    """The arrays, which are views of every kind and have NaN for padding, and the options."""
    dice, numbers = random.Random(seed), np.random.default_rng(seed)
    queries, keys = dice.choice([(20, 37), (70, 33), (17, 130), (1, 9)])
    batch, heads = dice.choice([(), (2,), (2, 1, 2)]), dice.choice([2, 4])

    def normal(*shape, dtype=dtype):
        return numbers.standard_normal(shape).astype(dtype)

    (q, dout), (k, v) = normal(2, *batch, queries, heads, 16), normal(2, *batch, keys, 2, 16)
    arrays = {
        "score_mod.u": normal(90, dtype=dice.choice(["float32", "float16", "bfloat16"]))[::-2],
        "score_mod.w": normal(11, 5, dtype="float32").T,
        "score_mod.x": normal(2, 5, 7, dtype="float32")[:, 1:4],
        "score_mod.ids": numbers.integers(-9, 9, 40).astype(dice.choice(["i1", "u1", "i8"])),
    }
    options = {"wrt": [*RANKS], "causal": dice.random() < 0.4}
    if batch:
        for name, pair in (("q_lengths", (q, dout)), ("kv_lengths", (k, v))):
            rows = pair[0].shape[-3]
            options[name] = numbers.integers(rows // 2, rows + 1, batch, np.int32)
            for array in pair:
                array[np.arange(rows) >= options[name][..., None]] = np.nan
    else:
        options["cu_seqlens"] = [0, queries // 3, queries], [0, keys // 2, keys]
    body = " + ".join(["s", *(expression(dice, dice.choice([1, 2, 3])) for _ in range(3))])
    function = eval(f"lambda s, b, h, i, j, u, w, x, ids: {body}", {"np": np})
    options["score_mod"] = partial(cuflash.ScoreMod, function)
    return body, arrays | {"q": q, "k": k, "v": v, "dout": dout}, options


@pytest.mark.parametrize(
    ("backend", "first", "count"),
    [NUMPY.param(0, 40), EMULATED_PORTABLE.param(0, 2), EMULATED_HOPPER.param(0, 2)]
    # One to a test, for each takes up to a minute to compile.
    + [backend.param(seed, 1) for backend in (PORTABLE, HOPPER) for seed in range(8)],
)
def test_drawn_functions(backend, first, count):
    dtype = "float32" if "float32" in backend.dtypes else "float16"
    for seed in range(first, first + count):
        body, arrays, options = drawn_call(seed, dtype)
        exact = call(cuflash.reference, arrays, **options)
        found = backend.run(arrays, precision="high", deterministic=seed % 2 == 1, **options)
        for name in (f"dmod.{x}" for x in RANKS):
            share = 1e-2 if found[name].itemsize == 2 else 1e-5 if dtype == "float32" else 1e-3
            error = abs(np.float64(found[name]) - exact[name]).max()
            assert error < share * (1 + abs(exact[name]).max()), (seed, name, body)
