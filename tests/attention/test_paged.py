"""`page_table`: keys and values in a pool of pages."""

import numpy as np
import pytest

import cuflash
from cuflash._cuda.device import import_cupy
from cuflash.testing import _tolerance as tolerance
from cuflash.testing._cases import Layout, poisoned
from tests.support.backends import EMULATED, HOPPER, JAX, NUMPY, PORTABLE_99K, on
from tests.support.inputs import packed, paged
from tests.support.pages import check, check_packed

ON_DEVICE = (JAX, HOPPER, PORTABLE_99K, EMULATED[1])


@pytest.mark.quick
@on(NUMPY, *ON_DEVICE)
@pytest.mark.parametrize("page_size", [1, 7, 16, 1000])
def test_pages_of_any_size(backend, page_size):
    check(backend, *paged([700, 0, 33], page_size), causal=True)


@on(NUMPY, *ON_DEVICE)
def test_many_queries_against_pages(backend):
    check(backend, *paged([300, 90], 16, queries=90), causal=True, window=(150, None))


@on(NUMPY, *ON_DEVICE)
@pytest.mark.parametrize("layout", [Layout(swap=(-3, -2)), Layout(steps=((-4, -1),), offset=1)])
def test_a_pool_may_be_any_view(backend, layout):
    check(backend, *paged([100, 33], 16, layout=layout))


@on(NUMPY, *ON_DEVICE)
def test_examples_share_pages(backend):
    arrays, plain = paged([100, 70], 16)
    arrays["page_table"][1, :3] = arrays["page_table"][0, :3]
    for name in ("k", "v"):
        plain[name][1, :48] = plain[name][0, :48]
    check(backend, arrays, plain)


@on(NUMPY, *ON_DEVICE)
def test_pages_behind_the_window_are_not_read(backend):
    arrays, plain = paged([100], 4, queries=1)
    arrays["v"][arrays["page_table"][0, :20]] = poisoned((4, 2, 64), "bfloat16")
    check(backend, arrays, plain, window=(19, 0))


@on(*ON_DEVICE)
def test_page_ids_on_the_device_are_clamped(backend):
    arrays, plain = paged([48, 48], 16)
    for name in ("k", "v"):
        arrays[name] = plain[name][0, :48].reshape(3, 16, 2, 64)
        plain[name] = arrays[name][[[0, 1, 2], [2, 0, 0]]].reshape(2, 48, 2, 64)
    arrays["page_table"] = np.int32([[-(2**31), 1, 2**31 - 1], [3, -1, 0]])
    check(backend, arrays, plain)


@on(NUMPY, *ON_DEVICE)
@pytest.mark.parametrize(
    ("counts", "lengths"),
    [([1, 1, 1, 1], [900, 3, 0, 260]), ([70, 0, 1, 9], [300, 50, 600, 9]), ([5], [5])],
    ids=["decoding", "mixed", "alone"],
)
def test_packed_queries_against_pages(backend, counts, lengths):
    check_packed(backend, *packed(counts, lengths, first=3, spare=20), causal=True)


@on(NUMPY, *ON_DEVICE)
def test_packed_queries_take_the_other_options(backend):
    arrays, plain = packed([3, 11, 1], [40, 300, 77], page_size=7)
    random = np.random.default_rng(0)
    real = np.arange(11) < np.c_[plain["q_lengths"]]
    shared = {"sinks": np.float32([0, 1, -1, 2]), "q_offset": np.int32([10, 200, 76])}
    bias = random.standard_normal((3, 4, 11, plain["k"].shape[1]), np.float32)
    plain |= shared | {"bias": bias, "mask": bias > -1}
    arrays |= shared | {name: plain[name].swapaxes(0, 1)[:, real] for name in ("bias", "mask")}
    check_packed(backend, arrays, plain, window=(100, 2), dropout=0.25, seed=5)


@on(NUMPY, *ON_DEVICE)
def test_a_packed_sequence_has_the_same_bits_alone(backend):
    arrays = packed([2, 40], [2500, 100])[0]
    alone = {"q": arrays["q"][:2], "cu_seqlens": np.int32([0, 2])}
    alone |= {name: arrays[name][:1] for name in ("page_table", "kv_lengths")}
    whole, part = (backend.run(x, deterministic=True)["out"] for x in (arrays, arrays | alone))
    assert whole[:2].tobytes() == part.tobytes()


def test_packed_sequences_are_balanced_in_scratch_that_their_number_hardly_grows():
    def plan(count):
        q, pool = np.empty((count, 32, 128), np.float16), np.empty((64, 16, 8, 128), np.float16)
        table, lengths = np.zeros((count, 8192), np.int32), np.ones(count, np.int32)
        indices = {"page_table": table, "kv_lengths": lengths, "cu_seqlens": np.arange(count + 1)}
        return cuflash.explain(q, pool, pool, device="H100", **indices)._passes[0].plan

    few, many = plan(64), plan(1024)
    names = [kernel.name.removeprefix("attention_") for kernel in few.kernels]
    assert names == ["balance", "decode", "combine"]
    assert many.scratch_bytes < 1.01 * few.scratch_bytes


def test_the_reference_unpacks_queries():
    arrays, plain = packed([2, 0, 3], [20, 5, 7], 3, first=1)
    found, exact = cuflash.reference.attention(**arrays), cuflash.reference.attention(**plain)
    np.testing.assert_allclose(found, np.concatenate([0 * exact[0, :1], exact[0, :2], exact[2]]))


def test_packed_sequences_each_need_a_row_of_the_table():
    arrays = packed([2, 3], [20, 7])[0]
    with pytest.raises(ValueError, match=r"it must be \(n, pages\) = \(2, 3\)"):
        cuflash.attention(**arrays | {"page_table": arrays["page_table"][0]})


def test_the_reference_follows_the_table():
    arrays, plain = paged([20, 7], 3)
    found, exact = cuflash.reference.attention(**arrays), cuflash.reference.attention(**plain)
    np.testing.assert_array_equal(found, exact)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_lengths": None}, ValueError, "needs its lengths"),
        ({"kv_lengths": [49, 1]}, ValueError, "kv_lengths holds 49"),
        ({"page_table": [[0, 8, 0], [0, 0, 0]]}, ValueError, "page_table holds 8; .* 0 to 7"),
        ({"page_table": [[0, -1, 0], [0, 0, 0]]}, ValueError, "page_table holds -1"),
        ({"page_table": np.zeros((3, 3), int)}, ValueError, r"page_table has shape \(3, 3\)"),
        ({"page_table": np.zeros((2, 3))}, TypeError, "page_table has dtype float64"),
        ({"k": np.zeros((16, 2, 64), "bfloat16")}, ValueError, "pool, page size, Hkv, D"),
        ({"v": np.zeros((8, 4, 2, 64), "bfloat16")}, ValueError, "v has shape .* same pages"),
        ({"cu_seqlens": [0, 2]}, ValueError, "cu_seqlens is given and q has batch axes"),
        ({"cu_seqlens": ([0, 2], [0, 2])}, ValueError, "offsets of q alone"),
    ],
)
def test_a_bad_paged_call_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        cuflash.attention(**paged([20, 7], 16)[0] | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seqlens": ([0, 2, 3], [0, 20, 27])}, "offsets of q alone"),
        ({"cu_seqlens": [[0, 2, 3], [0, 20]]}, "offsets of q alone"),
        ({"page_table": np.zeros((3, 2), int)}, r"page_table has shape \(3, 2\).* \(2,\)"),
        ({"page_table": 0}, r"page_table has shape \(\)"),
        ({"k": np.zeros((16, 1, 4))}, "k(_cache)? has shape .*pool, page size"),
    ],
)
def test_the_reference_refuses_a_bad_paged_call(changes, message):
    given = {"cu_seqlens": [0, 2, 3], "kv_lengths": [20, 7], "page_table": [[0, 1], [2, 3]]}
    given |= changes
    q, pool = np.zeros((3, 1, 4)), given.pop("k", np.zeros((4, 16, 1, 4)))
    for function, arrays in [
        (cuflash.reference.attention, (q, pool, pool)),
        (cuflash.reference.attention_weights, (q, pool)),
        (cuflash.reference.append_kv, (pool, None, q, None)),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arrays, **given)


@pytest.mark.gpu
def test_debugging_checks_page_ids_on_the_device(monkeypatch):
    monkeypatch.setenv("CUFLASH_DEBUG", "1")
    cupy = import_cupy()
    q, pool = cupy.zeros((1, 1, 1, 64), np.float16), cupy.zeros((2, 16, 1, 64), np.float16)
    table, lengths = cupy.array([[0, 2]], np.int32), cupy.array([17], np.int32)
    with pytest.raises(ValueError, match="page_table holds 2"):
        cuflash.attention(q, pool, pool, page_table=table, kv_lengths=lengths)


def test_gradients_are_refused():
    jax = pytest.importorskip("jax")
    from cuflash.jax import attention

    arrays = paged([20, 7], 16)[0]
    for library in (cuflash, cuflash.reference):
        with pytest.raises(ValueError, match="no gradients"):
            library.attention_vjp(**arrays)
    with pytest.raises(ValueError, match="no gradients"):
        jax.grad(lambda q: attention(**arrays | {"q": q}).sum())(arrays["q"])


def test_explain_has_only_a_forward_pass():
    explanation = cuflash.explain(**paged([20, 7], 16)[0], device="H100")
    assert [each.title for each in explanation._passes] == ["forward"]
    assert "kPaged = true" in explanation.source


@pytest.mark.parametrize("mapped", [("q", "page_table", "kv_lengths"), ("k", "v")])
def test_vmap_over_examples_or_pools(mapped):
    jax = pytest.importorskip("jax")
    from cuflash.jax import attention

    arrays, plain = paged([40, 7], 16)
    stacked = {name: np.stack([arrays[name]] * 3) for name in mapped}
    for out in jax.vmap(lambda own: attention(**arrays | own))(stacked):
        tolerance.assert_close({"out": np.asarray(out)}, tolerance.expect(**plain))


def test_decoding_in_a_scan_equals_one_causal_pass():
    jax = pytest.importorskip("jax")
    from cuflash.jax import attention

    arrays, plain = paged([600, 600], 16, queries=600)

    def step(length, q):
        own = {"q": q[:, None], "kv_lengths": length + 1}
        return length + 1, attention(**arrays | own)[:, 0]

    _, outs = jax.lax.scan(step, np.int32([570, 570]), arrays["q"][:, 570:].swapaxes(0, 1))
    exact = tolerance.expect(**plain | {"q": plain["q"][:, 570:]}, causal=True)
    tolerance.assert_close({"out": np.asarray(outs).swapaxes(0, 1)}, exact)
