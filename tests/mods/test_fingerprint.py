"""A function that was traced before is not traced again, unless anything may have changed."""

import types
from unittest import mock

import numpy as np
import pytest

import cuflash._mods
from cuflash import MaskMod, ScoreMod


def test_a_new_but_equal_function_is_not_traced_again():
    def make(reach, table):
        def near(distance):
            return np.clip(distance, -reach, reach)

        return ScoreMod(lambda s, b, h, i, j, t, n: s + t[near(j - i) % len(t)] * n, t=table, n=2)

    first = make(71, np.zeros(9))
    with mock.patch.object(cuflash._mods, "trace", side_effect=AssertionError):
        assert repr(make(71, np.ones(9))) == repr(first)
    others = [make(72, np.zeros(9)), make(71, np.zeros(8)), make(71, np.zeros(9, np.uint8))]
    assert len({repr(mod).split("<")[0] for mod in (first, *others)}) == 4


@pytest.mark.parametrize(
    ("before", "body", "change"),
    [
        ("n = 1", "n", "n = 2"),
        ("n = 0.0", "n", "n = -0.0"),
        ("n = np.int8(1)", "(j.astype(np.int8) + n)", "n = np.int16(1)"),
        ("n = (1, (2,))", "n[1][0]", "n = (1, (3,))"),
        ("n = ([1],)", "n[0][0]", "n[0][0] = 2"),
        ("n = np.ones(1)", "n[0]", "n[0] = 2"),
        ("n = types.SimpleNamespace(x=1)", "n.x", "n.x = 2"),
        ("n = types.ModuleType('n'); n.x = 1", "n.x", "n.x = 2"),
        ("n = 1; g = lambda: sum(n for _ in 'a')", "g()", "n = 2"),
        ("g = lambda n=1: n", "g()", "g.__defaults__ = (2,)"),
        ("g = lambda *, n=1: n", "g()", "g.__kwdefaults__['n'] = 2"),
        ("g = lambda: 0; g.n = 1", "g.n", "g.n = 2"),
        ("g = np.sin", "g(s)", "g = np.cos"),
        ("", "abs(s)", "abs = np.sin"),
        ("n = 1; g = lambda k: k and n + g(k - 1)", "g(2)", "n = 2"),
        ("", "np.random.random()", ""),
        ("n = 1\ndef g():\n global n\n n += 1\n return n", "g()", ""),
        ("def g():\n import time\n return time.perf_counter_ns()", "g()", ""),
    ],
)
def test_whatever_it_reaches_may_change(before, body, change):
    names = {"np": np, "types": types}
    exec(before, names)
    function = eval(f"lambda s, b, h, i, j: s + {body}", names)
    first = repr(ScoreMod(function))
    exec(change, names)
    assert repr(ScoreMod(function)) != first


def test_a_score_and_a_mask_are_told_apart():
    def function(*given):
        return given[0] > 1

    assert "score" in repr(ScoreMod(function))
    assert "example" in repr(MaskMod(function))
