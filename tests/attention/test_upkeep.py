"""The Hopper backward kernel's clearing and rounding of dQ's sums (upkeep.cuh)."""

from dataclasses import replace

import numpy as np
import pytest

import cuflash
from cuflash._attention.pipelines import hopper_backward
from cuflash._core.plan import DEFAULT_POLICY, Launch, Policy
from cuflash._cuda import executor
from cuflash.testing._cases import Case, cases, poisoned
from cuflash.testing._variants import variants
from tests.support import emulator, executors
from tests.support.backends import EMULATED_HOPPER, HOPPER, Emulated, check_drawn, on

# The emulator runs blocks one after another, so only a lone block meets finished planes early.
ONE_BLOCK = Emulated(
    "one-block", family="hopper", device=emulator.HOPPER._replace(multiprocessors=1)
)


@pytest.fixture(autouse=True)
def always(monkeypatch):
    """Small calls have upkeep too. Plans made meanwhile are forgotten."""
    monkeypatch.setattr(hopper_backward, "_UPKEEP_WAVES", 0)
    executor._program.cache_clear()
    yield
    executor._program.cache_clear()


@on(HOPPER, EMULATED_HOPPER, ONE_BLOCK)
@pytest.mark.parametrize("queries", [150, 190], ids=["transposed sums", "plain sums"])
def test_matches_the_reference(backend, queries):
    backend.check(Case("float16", (2,), queries, 139, 2, 1, 128, 128))


@on(HOPPER, ONE_BLOCK)
def test_takes_works_with_nothing_to_add(backend):
    drawn = cases("bfloat16", 64, 64, backend.longest)
    check_drawn(backend, variants(drawn, ["positions", "masks"]), "upkeep", share=0.5)


@pytest.mark.emulated
def test_the_last_kernel_is_left_only_the_last_planes():
    def without_it(plan, arrays, words):
        steps = [
            x for x in plan.steps if not isinstance(x, Launch) or "finish" not in x.kernel.file
        ]
        emulator.run(replace(plan, steps=tuple(steps)), arrays, words=words)

    x = np.ones((6, 40, 1, 64), np.float16)
    with executors.planning(ONE_BLOCK.device, without_it, new=poisoned):
        dq = cuflash.attention_vjp(x, x, x)[1](x).dq
    assert np.isfinite(dq[2:].astype(np.float32)).all()


def scratch_and_passes(policy=DEFAULT_POLICY, **options):
    x = np.empty((4, 512, 8, 128), np.float16)
    plan = executors.plans_of(
        lambda: cuflash.attention_vjp(x, x, x, **options)[1](x), emulator.HOPPER, policy
    )[-1]
    return plan.scratch_bytes, sum("hopper_backward" in kernel.file for kernel in plan.kernels)


def test_a_stored_program_can_do_without_its_scratch_and_keep_one_pass():
    (usual, passes), (less, still) = scratch_and_passes(), scratch_and_passes(Policy(upkeep=False))
    assert (less < usual, passes, still) == (True, 1, 1)


def test_there_is_none_where_a_shared_bias_orders_the_works():
    bias = np.empty((8, 512, 512), np.float16)
    assert scratch_and_passes(bias=bias) == scratch_and_passes(Policy(upkeep=False), bias=bias)


@pytest.mark.gpu(arch=90)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(64, 300, 16, 64), (8, 1040, 16, 128), (1, 9000, 7, 128)])
def test_many_waves_of_works_agree_with_a_pass_for_dq_alone(shape, causal):
    cupy = pytest.importorskip("cupy")
    random = cupy.random.default_rng(0)
    q, k, v, dout = (random.standard_normal(shape, np.float32).astype(np.float16) for _ in range(4))
    exact = cuflash.attention_vjp(q, k, v, causal=causal, deterministic=True)[1](dout).dq
    backward = cuflash.attention_vjp(q, k, v, causal=causal)[1]
    for _ in range(20):
        error = abs(backward(dout).dq - exact).max(axis=-1)
        assert (error <= 2**-8 * abs(exact).max(axis=-1) + 1e-6).all()
