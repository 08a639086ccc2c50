"""A mask's bounds over a box hold its value at every pair, for drawn lines of C and functions.

Both are computed by the kernels' own source, so they meet C's types and roundings as a call does.
"""

import contextlib
import functools
import re
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import settings

import cuflash
from cuflash import MaskMod
from cuflash._core.plan import SCRATCH, Launch
from cuflash._core.view import Pointer
from cuflash._cuda.device import find_device, import_cupy
from cuflash._cuda.launch import Program
from cuflash._mods import intervals
from cuflash.testing._calls import to_gpu
from tests.support import emulator, executors
from tests.support.emulator import probes

LENGTH, HEADS = 2100, 3
_random = np.random.default_rng(0)
ARGUMENTS = {
    "n": 5,
    "big": 2**31 - 1,
    "gain": 0.7,
    "ids": np.int32(_random.random(LENGTH) < 0.004).cumsum(dtype=np.int32) - 2,
    "rows": np.int16(_random.random((HEADS, 2, LENGTH)) < 0.01).cumsum(-1, np.int16)[..., ::-1],
    "live": _random.random((5, 7)) < 0.7,
    "words": np.uint32([0, 1, 7, 2**31, 2**32 - 1]),
    "longs": np.int64([-(2**63), -(2**52) - 1, -3, 2**31, 2**52, 2**53 + 1, 2**63 - 1]),
    "huge": np.uint64([0, 5, 2**63, 2**64 - 1]),
    "reals": np.float32([0, np.nan, 1e-40, -2.5, 2**24, 3e38, np.inf, 1]),
}

# Grammars, in which I is an integer, R a real, T a truth and X any of them. Each has its leaves,
# and then its operations. C's are guarded wherever they would be undefined.
C = {
    "I": (
        "q_pos; kv_pos; q_pos; kv_pos; (q_pos - kv_pos); (kv_pos / 64); head; n; big; 0; 1; 3; 16; "
        "127; (-7); 1000; 65536; 5u; 2654435761u; 3ll; 9ull",
        "(I + I); (I - I); (I * I); (I * 3); (-I); (+I); (~I); (I & I); (I | I); (I ^ I); "
        "(I & 63); (I >> 4); (I << 3); (I / 7); (I % 16); (I / n); (I % n); (I / -3); (I % -5); "
        "(J != 0 && J != -1 ? I / J : 0); (J != 0 && J != -1 ? I % J : 1); "
        "(J >= 0 && J < 31 ? I << J : 2); (J >= 0 && J < 31 ? I >> J : 3); abs(I); min(I, I); "
        "max(I, I); clamp<int>(I, I, I); (X ? I : I); (int)I; (unsigned)I; (short)I; (u8)I; "
        "(signed char)I; (long long)I; (u64)I; (int)(R / 4); (T + T); __popc(I); ids[I]; "
        "ids[kv_pos]; rows[head][I][I]; rows[I][1][q_pos]; live[I][I]; words[I]; huge[I]; "
        "(longs[I] >> 1); sizeof(I)",
    ),
    "R": (
        "gain; 0.5f; 0.1; 1e-30f; 1e15f; (q_pos * 0.1f); (float)kv_pos; INFINITY",
        "(R + X); (R - R); (R * X); (X / R); (R * R - R); (-R); fabs(R); floor(R); sqrt(R); "
        "fmin(R, R); max(R, I); (float)I; (double)X; (T ? R : I); reals[I]; exp(R)",
    ),
    "T": (
        "true; (kv_pos <= q_pos); (kv_pos < 700)",
        "(X < X); (I <= I); (X > X); (R >= X); (I == I); (X != X); (X == X); (X && X); (X || X); "
        "(!X); (T & T); (T | T); (T ^ T); (bool)X",
    ),
}
NUMPY = {
    "I": (
        "i; j; i; j; (i - j); (j // 64); h; n; big; (b + 3); (b - 7); (b + 2**40)",
        "(I + I); (I - I); (I * I); (J * J); (-I); (~I); (I & I); (I | I); (I ^ I); (I // I); "
        "(I % I); (I // 7); (I % 12); (I % 16); (I // -3); (I << I); (I >> I); (I >> 3); abs(I); "
        "np.clip(I, -9, 300); np.where(T, I, I); I.astype('i1'); I.astype('u2'); I.astype('u4'); "
        "I.astype('i4'); ids[I]; rows[h, I, I]; words[I]; longs[I]; huge[I].astype('i8')",
    ),
    "R": (
        "gain; (i * 0.1); (j / 16)",
        "(R + I); (R - R); (R * R); (I / I); np.floor(R); np.hypot(I, I); np.minimum(R, R); "
        "np.maximum(R, I); (R % R); np.ceil(R); reals[I]",
    ),
    "T": ("(j <= i)", "(I < I); (R <= R); (I == I); (R != I); (T & T); (T | T); (~T); live[I, I]"),
}


def draw(random, grammar, kind, depth):
    """J stands for one integer, however often it comes."""
    kind = random.choice("IIRT") if kind == "X" else kind
    leaves, operations = grammar[kind]
    if depth == 0 or random.random() < 0.15:
        return random.choice(leaves.split("; "))
    form, part = random.choice(operations.split("; ")), functools.partial(draw, random, grammar)
    same = part("I", depth - 1)
    return re.sub(r"\b[IJRTX]\b", lambda x: same if x[0] == "J" else part(x[0], depth - 1), form)


def as_mod(text, grammar):
    if grammar is C:
        return MaskMod(text, **ARGUMENTS)
    function = eval(f"lambda b, h, i, j, {', '.join(ARGUMENTS)}: {text}", {"np": np})
    # A mask is a truth, and this is the line of the value that it is made from.
    line = MaskMod(lambda *x, **named: function(*x, **named) != 0, **ARGUMENTS)._spec.expression
    mod = MaskMod("true", **ARGUMENTS)
    mod._spec = mod._spec._replace(expression=re.sub(r" != (\(Real\)0\.)?0\)$", ")", line))
    return mod


def boxes(random, offset):
    """Single pairs, small boxes, and strips that are long enough for both sizes of extremes."""
    sizes = [(1, 1), (2, 3), (4, 4), (1, 7), (7, 1), (5, 9), (1, 40), (33, 2)] * 15
    sizes += [(1, 300), (300, 1), (1, 130), (130, 1)] * 2
    for queries, keys in sizes:
        i, j = (random.randint(0, random.choice([9, LENGTH - n])) for n in (queries, keys))
        yield random.randrange(HEADS), offset + i, j, queries, keys


def probed(mods, offset, random, device, run):
    """Each mod's wrong pairs and decided boxes, by the probe in the place of summarise.cu."""
    planned, q = [], np.empty((LENGTH, HEADS, 8), np.float16)
    small = device._replace(multiprocessors=1)  # so that arrays get their extremes
    with executors.planning(small, lambda *found: planned.append(found)):
        for mod in mods:
            cuflash.attention(q, q, q, mask_mod=mod, q_offset=offset, backend="portable")
    texts = []
    for n, (plan, _, _) in enumerate(planned):
        bodies = dict(plan.kernels[-1].generated)
        assert intervals.IN_DOUBT not in bodies[intervals.BODY]
        for name, body in (("value", "plan/mask_mod"), ("bounds", intervals.BODY)):
            texts += [f"template <> DEVICE auto Masks::{name}<{n}>() const {{", bodies[body], "}"]
    plan, arrays, _ = planned[0]
    *extremes, summarise, _ = plan.steps
    assert len(extremes) == 2
    kept = [x for x in summarise.kernel.constants if x[0] not in ("kRows", "kColumns", "kKeyRows")]
    kernel = replace(
        summarise.kernel,
        file="probes/bounds.cu",
        constants=(*kept, ("kMasks", len(mods))),
        threads=128,
        generated=(*summarise.kernel.generated, ("plan/masks", "\n".join(texts))),
    )
    own = {name: np.zeros(len(mods), np.int32) for name in ("wrong", "decided")}
    own["boxes"] = np.int32(list(boxes(random, offset)))
    params = {name: summarise.params[name] for name in ("problem", "extremes")}
    probe = Launch(kernel, 1, params | {name: Pointer(name) for name in own})
    run(replace(plan, steps=(*extremes, probe), spares=()), arrays, own)
    return own["wrong"], own["decided"]


def emulate(plan, arrays, own):
    emulator.run(plan, arrays | own, read=probes.read)


def run_on_gpu(plan, arrays, own):
    copies = {name: to_gpu(x) for name, x in (arrays | own).items()}
    copies[SCRATCH] = import_cupy().empty(plan.scratch_bytes, np.uint8)
    Program(plan, 0).run({name: copy.data.ptr for name, copy in copies.items()}, 0)
    for name, array in own.items():
        array[...] = copies[name].get()


@pytest.fixture(
    params=[
        pytest.param("emulator", marks=pytest.mark.emulated),
        pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ]
)
def probe(request, monkeypatch):
    probes.install(monkeypatch)
    if request.param == "gpu":
        return functools.partial(probed, device=find_device(), run=run_on_gpu)
    return functools.partial(probed, device=emulator.CONSUMER, run=emulate)


def drawn(random, grammar, count):
    found = {}
    while len(found) < count:
        text = draw(random, grammar, "X", random.choice([1, 2, 2, 3]))
        with contextlib.suppress(TypeError, ValueError, OverflowError):  # as for ~ on a truth
            found[text] = as_mod(text, grammar)
    return found


@pytest.mark.parametrize("grammar", [C, NUMPY], ids=["C", "NumPy"])
def test_the_bounds_of_a_drawn_mask_hold_all_its_values(probe, grammar):
    """The longer profiles draw anew, and also take positions whose products pass 32 bits."""
    random, offset = Random(0 if settings.default.derandomize else None), -5
    for _ in range(settings.default.max_examples // 24):
        mods = drawn(random, grammar, 40)
        wrong, decided = probe(list(mods.values()), offset, random)
        assert [text for text, count in zip(mods, wrong, strict=True) if count] == []
        assert np.median(decided) > 40
        offset = random.choice([-5, 0, 2**24 - 1000, 2**30 - 3000, -(2**30) + 1])


TRAPS = [
    "q_pos < 5u",
    "max(q_pos, 3u)",
    "q_pos / 2u",
    "(q_pos - kv_pos) % 3",
    "q_pos ? 100 / q_pos : 0",
    "head ? 100ll / head + kv_pos * big * 4 % head : 0",
    "kv_pos / (q_pos + 0.5f)",
    "(unsigned)kv_pos * 2654435761u >> 28",
    "(signed char)kv_pos",
    "q_pos * big * big",
    "(q_pos ^ kv_pos) & ~6 | kv_pos << 20",
    "kv_pos * 0.1f - q_pos * 0.1f",
    "(float)(kv_pos + 16777216) == 16777216",
    "(int)(kv_pos * gain)",
    "floor(kv_pos / 3.0f)",
    "sqrt(q_pos * 1.0f) < 2",
    "reals[kv_pos] < 9",
    "reals[kv_pos % 2]",
    "reals[2] * 1e30f",
    "kv_pos < 4 ? reals[1] : 1",
    "longs[kv_pos] > longs[4]",
    "longs[5] - kv_pos",
    "huge[q_pos] > kv_pos",
    "rows[q_pos][kv_pos % 2][kv_pos]",
    "ids[huge[kv_pos]] + ids[q_pos < kv_pos]",
]


def test_wrapping_signs_roundings_and_nan_are_allowed_for(probe):
    mods = [as_mod(line, C) for line in TRAPS] + [as_mod("ids[i - j]", NUMPY)]
    assert probe(mods, -5, Random(0))[0].tolist() == [0] * len(mods)


@pytest.mark.parametrize(
    "line",
    [
        "(decltype(q_pos))-1 < kv_pos",
        "Dual(gain).value < kv_pos",
        "__builtin_expect(kv_pos < n, 1)",
        "*(const int*)ids.data < kv_pos",
        " || ".join(f"kv_pos == {n}" for n in range(200)),
    ],
    ids=lambda line: line[:20],
)
def test_a_line_that_is_obscure_or_long_is_left_in_doubt(line):
    assert intervals.bound(line, ARGUMENTS, {"ids": 1}) == intervals.IN_DOUBT
