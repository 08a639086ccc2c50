"""`return_max`: each row's largest visible logit."""

from dataclasses import replace

import numpy as np
import pytest

import cuflash
from cuflash.testing import assert_attention_close
from cuflash.testing._cases import Case
from tests.support.backends import BACKENDS, EMULATED, HOPPER, NUMPY, PORTABLE, on

ROWS = Case(batch=(2,), queries=70, keys=150, group=2, given=())
OPTIONS = {"return_max": True, "causal": True, "q_lengths": [70, 9], "kv_lengths": [150, 4]}


@on(*BACKENDS)
def test_with_padding_empty_rows_any_scale_and_sinks_that_do_not_count(backend):
    for scale, sharpness in [(None, 1), (-0.3, 1), (0.0, 1), (1.0, 3000)]:
        options, operands = OPTIONS | {"scale": scale}, {"sinks": np.float32([99, 0])}
        backend.check(replace(ROWS, options=options, operands=operands, sharpness=sharpness))


@on(*BACKENDS)
@pytest.mark.parametrize(("queries", "keys"), [(2, 900), (20, 2100)], ids=["decode", "split"])
def test_across_pieces_of_keys(backend, queries, keys):
    options = {"return_max": True}
    backend.check(replace(ROWS, batch=(1,), queries=queries, keys=keys, options=options))


@on(NUMPY, PORTABLE, EMULATED[1])
def test_a_nan_shows_and_so_does_infinity(backend):
    arrays = replace(ROWS, batch=(1,), queries=20, keys=2100).arrays()
    arrays["k"][0, 2090] = np.nan
    found = backend.run(arrays, causal=True, return_max=True)["max"]
    assert np.isnan(found[0, :, 0]).tolist() == [False] * 10 + [True] * 10
    arrays["q"][...], arrays["k"][0, 2090] = 1, np.inf
    assert (backend.run(arrays, return_max=True)["max"] == np.inf).all()


@pytest.mark.parametrize("module", [cuflash, cuflash.reference])
def test_it_comes_last_and_has_these_values(module):
    q, k = np.float32([1, -1, 5]).reshape(3, 1, 1), np.float32([2, 3]).reshape(2, 1, 1)
    options = {"causal": True, "sinks": np.float32([50]), "return_max": True}
    _, largest = module.attention(q, k, k, **options)
    (_, lse, again), _ = module.attention_vjp(q, k, k, return_lse=True, **options)
    assert largest.tolist() == again.tolist() == [[-np.inf], [-2], [15]]
    assert (lse == 50).all()
    with pytest.raises(AssertionError, match="max"):
        assert_attention_close({"max": largest + np.float32(1e-3)}, q, k, k, causal=True)


def test_the_flag_is_checked_and_explained():
    q = np.ones((4, 1, 8), np.float16)
    with pytest.raises(TypeError, match="return_max"):
        cuflash.attention(q, q, q, return_max="yes")
    assert "kReturnsMax = true" in cuflash.explain(q, q, q, return_max=True, device="H100").source


def test_in_jax_it_has_no_gradient_and_a_ring_finds_it_too():
    jax = pytest.importorskip("jax")
    from cuflash.jax import attention, ring_attention
    from tests.support.meshes import mesh_of

    q = np.random.default_rng(0).standard_normal((16, 2, 8), np.float32)
    options = {"causal": True, "sinks": np.float32([50, 0])}

    def ring(q, **options):
        def share(q):
            return ring_attention(q, q, q, axis_name="ring", **options)

        tokens = jax.sharding.PartitionSpec("ring")
        return jax.shard_map(share, mesh=mesh_of(ring=2), in_specs=tokens, out_specs=tokens)(q)

    def loss(q, attend):
        out, largest = attend(q, return_max=True, **options)
        return out.sum() + largest.sum(), largest

    plain = jax.grad(lambda q: attention(q, q, q, **options).sum())(q)
    for attend in (lambda q, **options: attention(q, q, q, **options), ring):
        dq, largest = jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)(q, attend)
        np.testing.assert_allclose(dq, plain, 0, 1e-5)
        assert_attention_close({"max": largest}, q, q, q, **options)


@on(NUMPY, HOPPER, PORTABLE)
def test_a_logit_of_subnormal_queries_is_within_the_tolerance(backend):
    """Tensor cores line their terms up as if they were normal, and so cut more off the rest."""
    q, k = np.full((9, 1, 128), 2.0**-24, np.float16), np.ones((1, 1, 128), np.float16)
    k[..., 1::2] = 2.0**-6 - 2.0**-17
    results = backend.run({"q": q, "k": k, "v": k}, return_max=True)
    assert_attention_close(results, q, k, k)
