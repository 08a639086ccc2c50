"""Head dims over 256, and values that are the keys' first channels."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash._core.datasheets import named_device
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._cases import Case
from cuflash.testing._palette import KernelVariant
from cuflash.testing._tangent_tolerance import expect_derivatives
from cuflash.testing._tangents import drawn_tangents
from cuflash.testing._weights import expect_weights
from tests.support import executors
from tests.support.backends import (
    EMULATED,
    EMULATED_HOPPER,
    EMULATED_PORTABLE,
    HOPPER,
    JAX,
    NUMPY,
    PORTABLE_99K,
    check_drawn,
    on,
)
from tests.support.checks import assert_same_bits
from tests.support.inputs import normal

KERNELS = (HOPPER, PORTABLE_99K, *EMULATED)
VARIANTS = {
    "masks": KernelVariant("tiles", "bfloat16", 512, 512, features=("positions", "masks")),
    "high": KernelVariant("tiles", "float16", 384, 128, "high", ("bias", "latent")),
    "narrow keys": KernelVariant("tiles", "bfloat16", 64, 448, "default", ("dropout",)),
    "pages": KernelVariant("paged", "bfloat16", 576, 512, features=("packed_pages", "latent")),
    "two pools": KernelVariant("paged", "float16", 320, 320, features=("pages", "masks")),
    "split": KernelVariant("split", "bfloat16", 576, 64, features=("float32_sinks", "latent")),
    "long": KernelVariant("long", "bfloat16", 320, 320, features=("latent",)),
}
LATENT = Case("bfloat16", (2,), 2, 320, 1, 16, 576, 512, given=(), options={"value_dim": 512})
PAGED = replace(
    LATENT,
    options=LATENT.options | {"causal": True},
    operands={
        "kv_lengths": np.int32([315, 70]),
        "page_table": np.int32([range(5), range(9, 4, -1)]),
    },
    pool=(10, 64),
)


@on(NUMPY, JAX, *KERNELS)
@pytest.mark.parametrize(
    "case",
    [PAGED, Case("bfloat16", (), 70, 100, 1, 2, 500, 500, options={"causal": True})],
    ids=["latent", "training"],
)
def test_wide_heads_match_the_reference(backend, case):
    backend.check(case)


@pytest.mark.slow
@on(HOPPER, EMULATED_HOPPER)
@pytest.mark.parametrize("name", VARIANTS)
def test_options_on_hopper(backend, name):
    check_drawn(backend, VARIANTS[name].cases(130), name, share=0.15)


@pytest.mark.slow
@on(HOPPER, EMULATED_HOPPER)
@pytest.mark.parametrize(
    "case",
    [
        replace(PAGED, group=64),
        replace(PAGED, group=128, options=PAGED.options | {"window": (130, 0)}),
        replace(PAGED, group=64, operands=PAGED.operands | {"q_lengths": np.int32([1, 0])}),
    ],
    ids=["two queries", "window", "padded"],
)
def test_pairs_of_blocks_share_their_pages(backend, case):
    call = partial(cuflash.attention, **case.arrays(), **case.options)
    (plan,) = executors.plans_of(call, named_device("H100"))
    assert max(kernel.cluster for kernel in plan.kernels) == 2
    backend.check(case)


@pytest.mark.slow
@on(HOPPER, EMULATED_HOPPER)
def test_a_mask_may_hide_a_whole_tile_from_some_packed_heads(backend):
    mask = np.broadcast_to(np.arange(16)[:, None, None] % 3 > 0, (16, 2, 320))
    backend.check(replace(LATENT, operands={"mask": mask}))


@pytest.mark.slow
@on(HOPPER, EMULATED_HOPPER)
def test_split_keys_save_the_residuals_of_a_rows_padding(backend):
    backend.check(Case("bfloat16", (1,), 1, 520, 1, 1, 288, 288))


@pytest.mark.slow
@on(PORTABLE_99K, EMULATED_PORTABLE)
@pytest.mark.parametrize(
    "case",
    [
        Case("float32", (), 20, 40, 1, 2, 290, 12, options={"kv_lengths": 37}),
        replace(PAGED, dtype="float32", value_dim=283, options=PAGED.options | {"value_dim": 283}),
        Case("bfloat16", (1,), 2, 600, 1, 4, 520, 312, given=()),
    ],
    ids=["float32", "float32 pages", "two caches"],
)
def test_the_largest_rows_fit_a_small_gpu(backend, case):
    backend.check(case)


@pytest.mark.parametrize("gpu", ["RTX 4090", "A100", "H100"])
@pytest.mark.parametrize("precision", ["default", "high"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_width_has_a_plan(gpu, dtype, precision):
    for dims in ((512, 512), (576, 512), (576, 1), (576, 256), (1, 512), (257, 300)):
        q, k, v = (np.empty((1, 2048, 2, dim), dtype) for dim in (dims[0], *dims))
        paged = {"page_table": [[0]], "kv_lengths": [9]}
        for queries, more in ((q, {}), (q[:, :1], {}), (q, paged | {"deterministic": True})):
            cuflash.explain(queries, k, v, device=gpu, precision=precision, **more)
        cuflash.explain(q, k, device=gpu, precision=precision)


@on(NUMPY, JAX, *KERNELS)
def test_dk_holds_both_gradients(backend):
    case = Case("bfloat16", (2,), 40, 70, 1, 2, 61, 35, options={"value_dim": 35})
    backend.check(case)
    assert "dv" not in backend.run(case.arrays(), **case.options)


def test_the_reference_adds_dv_to_dk():
    q, k, dout = normal((5, 2, 8)), normal((7, 1, 8)), normal((5, 2, 3))
    apart = cuflash.reference.attention_vjp(q, k, k[..., :3])[1](dout)
    found = cuflash.reference.attention_vjp(q, k, value_dim=3)[1](dout)
    assert found.dv is None
    assert np.array_equal(found.dk, apart.dk + np.pad(apart.dv, [(0, 0), (0, 0), (0, 5)]))


@pytest.mark.parametrize("value_dim", [-1, 0, 9])
def test_the_reference_refuses_channels_that_k_lacks(value_dim):
    with pytest.raises(ValueError, match=f"value_dim is {value_dim}"):
        cuflash.reference.attention(normal((5, 2, 8)), normal((7, 1, 8)), value_dim=value_dim)


@pytest.mark.parametrize("module", [cuflash, cuflash.reference])
def test_tk_holds_both_tangents(module):
    q, k, tk = (normal((5, 2, 8), "float64", seed=seed) for seed in range(3))
    apart = cuflash.reference.attention_jvp(q, k, k[..., :3], None, tk, tk[..., :3])
    assert np.allclose(module.attention_jvp(q, k, None, None, tk, None, value_dim=3), apart)
    with pytest.raises(ValueError, match="tv is given and v is None"):
        module.attention_jvp(q, k, None, None, tk, tk[..., :3], value_dim=3)


@pytest.mark.slow
@on(NUMPY, PORTABLE_99K, EMULATED_PORTABLE)
def test_weights_and_other_derivatives(backend):
    arrays = replace(LATENT, keys=40).arrays()
    tolerance.assert_close({"weights": backend.weights(arrays)}, expect_weights(arrays))
    arrays = Case("bfloat16", (), 20, 40, 1, 1, 264, 24).arrays()
    arrays |= {name: x for name, x in drawn_tangents(arrays).items() if name[0] == "t"}
    tolerance.assert_close(backend.derivatives(arrays), expect_derivatives(arrays))


@pytest.mark.parametrize("gpu", ["RTX 4090", "H100"])
@pytest.mark.parametrize("dims", [(576, 512), (192, 128)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_view_of_the_keys_is_read_with_them(gpu, dims, dtype):
    q, k = (np.empty((2, length, 1, dims[0]), dtype) for length in (1, 4096))

    def plan(*v, **options):
        call = partial(cuflash.attention, q, k, *v, **options)
        return executors.plans_of(call, named_device(gpu))[0]

    def shares(plan):
        return [dict(kernel.constants).get("kValuesInKeys", False) for kernel in plan.kernels]

    assert plan(k[..., : dims[1]]) == plan(value_dim=dims[1])
    assert shares(plan(value_dim=dims[1])) == [True, False]  # and combine.cu
    assert shares(plan(value_dim=dims[1] - 3)) == [True, False, False]  # and a copy of out
    for other in (k[..., -dims[1] :], k[:, ::-1, :, : dims[1]], k.copy()[..., : dims[1]]):
        assert not any(shares(plan(other)))


def test_jax_does_not_slice_the_cache():
    jax, module = pytest.importorskip("jax"), pytest.importorskip("cuflash.jax")
    q, k = normal((1, 2, 576)), normal((9, 1, 576))
    program = jax.jit(lambda q, k: module.attention(q, k, value_dim=512)).lower(q, k).compile()
    assert "[9,1,576]" in program.as_text()
    assert "[9,1,512]" not in program.as_text()


@on(HOPPER, EMULATED_HOPPER)
def test_a_tokens_bits_do_not_depend_on_its_chunk(backend):
    arrays, options = PAGED.arrays(), PAGED.options | {"deterministic": True}
    whole = backend.run(arrays, **options)
    last = backend.run(arrays | {"q": arrays["q"][:, 1:]}, **options)
    assert_same_bits(last, {name: x[:, 1:] for name, x in whole.items()})
    tolerance.assert_close(whole, tolerance.expect(**arrays, **options))


@pytest.mark.parametrize(
    ("dims", "options", "error", "message"),
    [
        ((513, 8), {}, ValueError, "derivatives need at most 512, and only the forward pass"),
        ((8, 8), {"value_dim": 8}, TypeError, "v and value_dim are both given"),
        ((8, None), {"value_dim": 4.0}, TypeError, "value_dim is 4.0; it must be an integer"),
        ((8, None), {"value_dim": 9}, ValueError, "value_dim is 9 .* from 1 to k's head dim"),
        ((8, None), {"value_dim": 0}, ValueError, "value_dim is 0"),
        ((576, None), {"value_dim": 513}, ValueError, "at most 512"),
    ],
)
def test_the_limits_are_named(dims, options, error, message):
    k, v = (dim and np.zeros((2, 1, dim), np.float32) for dim in dims)
    with pytest.raises(error, match=message):
        cuflash.attention_vjp(k, k, v, **options)
