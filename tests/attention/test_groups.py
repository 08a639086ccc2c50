"""The backward pass of grouped heads, summed within a work or by atomics."""

from dataclasses import replace

import numpy as np
import pytest

import cuflash
from cuflash._attention.planning import groups
from cuflash._cuda import executor
from cuflash.testing._cases import Case, cases
from cuflash.testing._variants import variants
from tests.support.backends import EMULATED, HOPPER, PORTABLE, PORTABLE_99K, check_drawn, on

KERNELS = (HOPPER, PORTABLE, PORTABLE_99K, *EMULATED)


@pytest.fixture
def split(monkeypatch):
    """Every group is split. Plans made meanwhile are forgotten."""
    monkeypatch.setattr(groups, "split_pays", lambda *_: True)
    executor._program.cache_clear()
    yield
    executor._program.cache_clear()


@on(*KERNELS)
@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (250, 232)])
@pytest.mark.usefixtures("split")
def test_split_groups_match_the_reference(backend, head_dim, value_dim):
    sizes = ("bfloat16", (2,), 150, 139, 2, 3, head_dim, value_dim)
    backend.check(Case(*sizes, options={"causal": True}))


@on(*KERNELS)
@pytest.mark.usefixtures("split")
def test_split_groups_take_every_feature(backend):
    grouped = cases("float16", 64, 64, backend.longest).map(lambda case: replace(case, group=2))
    features = ["positions", "masks", "bias", "dropout"]
    check_drawn(backend, variants(grouped, features), "groups", share=0.5)


def backward_plan(batch, length, heads, kv_heads, **options):
    q, k = (np.empty((batch, length, count, 128), np.float16) for count in (heads, kv_heads))
    return cuflash.explain(q, k, k, device="H100", **options)._passes[-1].plan


def is_split(kernels):
    return any(("kSplitGroup", True) in kernel.constants for kernel in kernels)


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ((1, 4096, 8, 1), {}, True),
        ((4, 3000, 28, 4), {"causal": True}, True),
        ((4, 3000, 28, 4), {"causal": True, "deterministic": True}, False),
        ((4, 3000, 28, 4), {}, False),
        ((64, 512, 32, 8), {"causal": True}, False),
        ((1, 4096, 8, 8), {}, False),
    ],
    ids=["few works", "drifting works", "deterministic", "even works", "short works", "no groups"],
)
def test_groups_are_split_where_whole_ones_would_be_slow(sizes, options, expected):
    assert is_split(backward_plan(*sizes, **options).kernels) == expected


def test_either_choice_compiles_the_other():
    whole, split = backward_plan(64, 512, 32, 8), backward_plan(1, 4096, 8, 1)
    assert {*whole.kernels, *whole.spares} == {*split.kernels, *split.spares}
