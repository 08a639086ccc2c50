"""Attention to FP8 keys and values: exact over what is stored, in every kernel that reads them."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash._core.datasheets import named_device
from cuflash._core.formats import E4M3
from cuflash.testing._cases import Case, Layout
from cuflash.testing._palette import KernelVariant
from cuflash.testing._tolerance import assert_close, expect
from cuflash.testing._variants import Normal
from cuflash.testing._weights import expect_weights
from tests.support.backends import (
    EMULATED_HOPPER,
    EMULATED_PORTABLE,
    HOPPER,
    JAX,
    NUMPY,
    PORTABLE,
    PORTABLE_99K,
    check_drawn,
    on,
)
from tests.support.executors import plans_of

FP8 = E4M3.dtype
BY_HEAD = {"k_scale": np.float32([0.05, -0.11]), "v_scale": np.float32([3, 0.01])}
LENGTHS = {"kv_lengths": np.int32([590, 77])}
PLAIN = Case("bfloat16", (2,), 1, 640, 2, 4, 128, 128, (), operands=BY_HEAD | LENGTHS, fp8=16)
TABLE = {"page_table": np.random.default_rng(0).permutation(80).astype(np.int32).reshape(2, 40)}
PAGED = replace(PLAIN, operands=PLAIN.operands | TABLE, pool=(80, 16))
CASES = {  # each has NaN past its lengths
    "decode pages": PAGED,
    "prefill": replace(
        PLAIN,
        dtype="float16",
        queries=70,
        group=1,
        head_dim=88,
        value_dim=64,
        options={"causal": True, "k_scale": 0.03, "v_scale": -0.3},
        operands=LENGTHS,
    ),
    "prefill pages": replace(PAGED, queries=70, group=1, options={"window": (100, 0)}),
    "decode views": replace(
        PLAIN,
        head_dim=24,
        value_dim=96,
        layouts={"k": Layout(offset=1), "v": Layout(steps=((-3, -1),))},
    ),
    "packed": replace(
        PLAIN,
        batch=(),
        queries=300,
        options={"cu_seqlens": ([0, 10, 280], [3, 201, 500]), "softcap": 5.0, "return_max": True},
        operands=BY_HEAD | {"sinks": Normal((8,))},
    ),
    "mixed batch": replace(
        PAGED, queries=90, operands=PAGED.operands | {"q_lengths": np.int32([1, 77])}
    ),
    "split": replace(PLAIN, batch=(), queries=20, keys=4200, group=1, operands=BY_HEAD),
    "long": replace(
        PLAIN, batch=(), keys=40000, head_dim=32, value_dim=32, operands=BY_HEAD, mean=1
    ),
    "deterministic": replace(PAGED, queries=3, options={"deterministic": True}),
    "high": replace(
        PLAIN, dtype="float16", head_dim=256, value_dim=256, options={"precision": "high"}
    ),
    "latent": replace(PAGED, head_dim=576, value_dim=512, options={"value_dim": 512}),
    "wide": replace(PLAIN, queries=70, group=1, head_dim=320, value_dim=384),
    "wide decode": replace(PLAIN, head_dim=512, value_dim=384, options={"value_dim": 384}),
    "no keys": replace(PLAIN, queries=20, keys=0, operands=BY_HEAD),
}
EMULATED = {
    EMULATED_HOPPER: ["prefill", "prefill pages"],
    EMULATED_PORTABLE: ["decode pages", "prefill"],
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(backend.param(x) for backend in (NUMPY, HOPPER, PORTABLE, PORTABLE_99K) for x in CASES),
        *(backend.param(x) for backend, names in EMULATED.items() for x in names),
        *map(JAX.param, ("decode pages", "prefill", "latent")),
    ],
)
def test_the_result_is_that_of_the_scaled_values(backend, name):
    backend.check(CASES[name])


@on(NUMPY, JAX, PORTABLE)
def test_so_are_the_weights(backend):
    arrays = replace(PAGED, queries=3).arrays()
    assert_close({"weights": backend.weights(arrays)}, expect_weights(arrays))


@on(HOPPER, PORTABLE)
@pytest.mark.parametrize("kind", ["tiles", "paged", "prefill"])
def test_drawn_calls(backend, kind):
    features = ("positions" if kind == "tiles" else "pages", "masks", "dropout", "fp8_by_head")
    variant = KernelVariant(kind, "bfloat16", 96, 64, features=features)
    check_drawn(backend, variant.cases(300), kind, share=1 / 2)


@pytest.mark.parametrize(
    ("backend", "queries", "dtype"),
    [
        backend.param(queries, dtype)
        for backend in (NUMPY, HOPPER, PORTABLE)
        for queries in (1, 70)
        for dtype in ("bfloat16", "float16")
    ],
)
def test_every_stored_value_is_read_exactly(backend, queries, dtype):
    """Each sequence has one key, so its value is the output and its one channel the logit."""
    stored = np.arange(256, dtype=np.uint8).view(FP8)
    q, k, v = np.ones((256, queries, 1, 32), dtype), *np.zeros((2, 256, 1, 1, 32), FP8)
    k[np.arange(256), 0, 0, np.arange(256) % 32] = stored
    logits = backend.run({"q": q, "k": k, "v": v}, scale=1.0, return_max=True)["max"]
    np.testing.assert_array_equal(logits[:, -1, 0], stored.astype(np.float32))
    out = backend.run({"q": q, "k": v, "v": k}, return_max=True)["out"]
    np.testing.assert_array_equal(out[:, -1:].astype(np.float32), k.astype(np.float32))


def test_the_reference_multiplies_by_the_scales():
    given = replace(PLAIN, keys=9, operands=BY_HEAD).arguments()
    k, v = (given[x].astype(float) * given[f"{x}_scale"][:, None] for x in "kv")
    right = cuflash.reference.attention(given["q"], k, v)
    assert np.array_equal(cuflash.reference.attention(**given), right)


@pytest.mark.parametrize("device", ["H100", "A100"])
@pytest.mark.parametrize("queries", [1, 4096])
def test_scratch_does_not_grow_with_the_pool(device, queries):
    q = np.empty((2, queries, 32, 128), "bfloat16")
    pool = np.broadcast_to(np.zeros((16, 8, 128), FP8), (2**20, 16, 8, 128))
    pages = {"page_table": np.zeros((2, 4096), np.int32), "kv_lengths": [9000, 9000]}
    (plan,) = plans_of(lambda: cuflash.attention(q, pool, pool, **pages), named_device(device))
    assert plan.scratch_bytes < 2**22


def test_explain_counts_a_byte_for_each_element():
    q, k = np.empty((1, 1, 128), "float16"), np.empty((2**20, 1, 128), FP8)
    text = repr(cuflash.explain(q, k, k, k_scale=0.5))
    assert re.search(r"float16 on FP8 keys and values, k_scale=0.5\n.* on 256 MiB", text, re.DOTALL)
    assert "backward" not in text


def small(**changes):
    cache = np.zeros((5, 2, 16), FP8)
    return {"q": np.zeros((3, 4, 16), "float16"), "k": cache, "v": cache} | changes


HALVES = np.zeros((5, 2, 16), "float16")
BAD = [
    ({"q": np.zeros((3, 4, 16), FP8)}, TypeError, "q has dtype float8_e4m3fn; only k and v may"),
    ({"q": np.zeros((3, 4, 16), "f4")}, TypeError, "q must then be float16 or bfloat16"),
    ({"v": HALVES}, TypeError, "both must be FP8, or neither"),
    (
        {"k": HALVES, "v": HALVES, "k_scale": 2},
        TypeError,
        "k_scale is given for a cache of float16",
    ),
    ({"k": HALVES, "v": HALVES, "v_scale": np.ones(2, "f4")}, TypeError, "v_scale is given for"),
    (
        {"k_scale": np.ones(4, "f4")},
        ValueError,
        "k_scale has shape (4,); it must broadcast to (Hkv,)",
    ),
    ({"v_scale": np.ones((1, 2, 1), "f4")}, ValueError, "v_scale has shape (1, 2, 1)"),
    ({"v_scale": np.ones(2, "f2")}, TypeError, "v_scale has dtype float16; it must be float32"),
    ({"k_scale": [1.0, 2.0]}, TypeError, "k_scale is of type list"),
    ({"k_scale": True}, TypeError, "k_scale is True"),
    ({"v_scale": np.nan}, ValueError, "v_scale is nan; it must be finite"),
    ({"k_scale": 1e30, "scale": 1e30}, ValueError, "scale times k_scale is"),
    ({"v": None, "value_dim": 8, "k_scale": 2}, ValueError, "v_scale is None"),
]


@pytest.mark.parametrize(("changes", "error", "words"), BAD)
def test_bad_input(changes, error, words):
    for module in (cuflash, pytest.importorskip("cuflash.jax")):
        with pytest.raises(error, match=re.escape(words)):
            module.attention(**small(**changes))


def test_there_are_no_derivatives():
    for differentiate in (
        cuflash.attention_vjp,
        cuflash.reference.attention_vjp,
        lambda **given: cuflash.attention_jvp(**given, tq=given["q"], tk=None, tv=None),
    ):
        with pytest.raises(ValueError, match="an FP8 call has no gradients"):
            differentiate(**small())


@pytest.mark.parametrize("changes", [{}, {"k": HALVES, "v": HALVES, "k_scale": 2}])
def test_nor_has_the_reference_any_that_would_leave_out_a_scale(changes):
    jvp = partial(cuflash.reference.attention_jvp, tq=None, tk=HALVES, tv=None)
    for differentiate in (cuflash.reference.attention_vjp, jvp):
        with pytest.raises(ValueError, match="an FP8 call has no gradients"):
            differentiate(**small(**changes))


@on(NUMPY, PORTABLE, EMULATED_PORTABLE)
def test_a_subnormal_row_is_stored_as_zeros_of_its_own_signs(backend):
    arrays = {"k": np.resize([1e-38, -1e-38], (1, 1, 16)).astype("bfloat16")}

    def append(own):
        cache = own["out"].view(E4M3.dtype)
        cuflash.append_kv(cache, None, own["k"], None, kv_lengths=1, k_scale=-(2.0**-120))
        return {"out": own["out"]}

    stored = backend._watched(append, arrays | {"out": np.ones((1, 1, 16), np.uint8)})["out"]
    assert stored.ravel().tolist() == [0, 0x80] * 8


@on(NUMPY, HOPPER, PORTABLE, EMULATED_PORTABLE)
def test_a_sum_that_is_flushed_before_its_scale_is_within_the_tolerance(backend):
    """The second key has a weight of 2^-125, and the only value."""
    v = np.resize(np.repeat([0, 0.25], 64), (2, 1, 64)).astype(E4M3.dtype)
    arrays = {"q": np.zeros((20, 1, 64), "bfloat16"), "k": v, "v": v}
    arrays["bias"] = np.float32([0, -125 * np.log(2)])
    assert_close(backend.run(arrays, v_scale=512.0), expect(**arrays, v_scale=512.0))


@on(NUMPY, HOPPER, PORTABLE, EMULATED_HOPPER)
@pytest.mark.parametrize(("queries", "keys"), [(70, 1), (1, 1), (1, 2048)], ids=str)
def test_a_small_scale_beside_a_large_sink_leaves_a_normal_output(backend, queries, keys):
    """Each key has a weight of 2^-122, and that times the scale is subnormal."""
    v = np.full((keys, 1, 64), 256).astype(E4M3.dtype)
    arrays = {"q": np.zeros((queries, 1, 64), "bfloat16"), "k": v, "v": v}
    arrays["sinks"] = np.float32([122 * np.log(2)])
    assert (np.float32(backend.run(arrays, v_scale=2.0**-8)["out"]) == keys * 2.0**-122).all()


@on(NUMPY, HOPPER, PORTABLE)
def test_a_tiny_key_scale_does_not_widen_the_tolerance(backend):
    """The products are the same: only a float32 factor moves from one scale to the other."""
    q, k = np.random.default_rng(0).standard_normal((2, 9, 1, 64))
    arrays = {"q": q.astype("float16"), "k": k.astype(FP8), "v": k.astype(FP8)}
    tiny = {"k_scale": 2.0**-30, "scale": 2.0**27}
    expected = expect(**arrays, **tiny)
    np.testing.assert_allclose(expected["lse"].error, expect(**arrays)["lse"].error, 1e-6)
    assert_close(backend.run(arrays, **tiny), expected)
