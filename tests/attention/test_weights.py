"""`attention_weights`, on every backend: against the reference, and against `attention`."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import cuflash
from cuflash._core.datasheets import DATASHEETS, named_device
from cuflash.reference._pages import gather_pages
from cuflash.testing._cases import Case, arguments, cases
from cuflash.testing._palette import KernelVariant
from cuflash.testing._tolerance import assert_close, expect
from cuflash.testing._variants import Normal, Pattern, variants
from cuflash.testing._weights import expect_weights
from tests.support.backends import (
    EMULATED_HOPPER,
    EMULATED_PORTABLE,
    HOPPER,
    JAX,
    NUMPY,
    PORTABLE_99K,
    check_drawn,
    on,
)
from tests.support.executors import plans_of, with_operands
from tests.support.inputs import packed

KERNELS = (PORTABLE_99K, EMULATED_PORTABLE)  # the families share one
BACKENDS = (NUMPY, JAX, *KERNELS)

SCORES = "softcap alibi sinks dropout"
ROWS = [
    ("bfloat16", 64, "default", "positions"),
    ("float16", 128, "default", ""),
    ("bfloat16", 256, "default", "masks strided_bias kinked_mod"),
    ("float16", 32, "high", f"positions float32_bias {SCORES} relative_mod chunks_mod"),
    ("float32", 256, "default", "positions masks dropout"),
    ("float32", 64, "high", f"bias {SCORES} smooth_mod"),
    ("bfloat16", 64, "default", f"pages masks bias {SCORES}"),
    ("float64", 32, "default", "positions bias sinks table_mod"),
]

BUSY = Case(
    *("bfloat16", (), 150, 150, 2, 2, 40, 24),
    given=(),
    options={"causal": True, "softcap": 4.0, "dropout": 0.25, "seed": 3},
    operands={
        "cu_seqlens": np.int32([2, 3, 3, 140, 147]),
        "mask": Pattern((4, 150, 150), "noise"),
        "bias": Normal((150, 150)),
        "sinks": Normal((4,)),
    },
)


def check(backend, case):
    arrays = case.arrays()
    weights = backend.weights(arrays, **case.options)
    assert weights.dtype == np.float32
    assert_close({"weights": weights}, expect_weights(arrays, **case.options))
    return weights


def check_weights_of(backend, strategy, label):
    judge = backend.within(backend.around)
    judge.check = partial(check, backend)
    check_drawn(judge, strategy, label, share=1 / 2)


@pytest.mark.parametrize(
    ("backend", "dtype", "head_dim", "precision", "features"),
    [
        backend.param(*row[:3], row[3].replace(" ", "+"), quick=row is ROWS[0])
        for backend in BACKENDS
        for row in (ROWS[:1] if backend is JAX else ROWS)
        if row[0] in backend.dtypes
    ],
)
def test_matches_the_reference(backend, dtype, head_dim, precision, features):
    kind, features = "paged" if "pages" in features else "tiles", features.replace("+", " ")
    variant = KernelVariant(kind, dtype, head_dim, 32, precision, tuple(features.split()))
    check_weights_of(backend, variant.cases(backend.longest), str(variant))


@on(*KERNELS)
def test_index_data_on_the_device_is_clamped(backend):
    strategy = variants(cases("bfloat16", 64, 32, backend.longest), ["positions"], wild=True)
    check_weights_of(backend, strategy, "wild")


@pytest.mark.quick
@on(*BACKENDS, HOPPER, EMULATED_HOPPER)
def test_times_v_they_are_the_output(backend):
    given = BUSY.arguments()
    v = np.nan_to_num(given["v"].astype(float)).repeat(BUSY.group, axis=1)
    out = np.einsum("hts,shd->thd", check(backend, BUSY), v)
    assert_close({"out": out}, expect(**given))


@on(*BACKENDS)
@pytest.mark.parametrize("size", ["queries", "keys"])
def test_empty_sizes(backend, size):
    assert check(backend, replace(Case(queries=3, keys=3), **{size: 0})).size == 0


@on(*BACKENDS)
def test_packed_queries_against_pages_count_their_own_keys(backend):
    arrays, plain = packed([70, 0, 1, 9], [130, 50, 99, 9], page_size=7, first=3, spare=5)
    options = {"causal": True, "dropout": 0.5, "seed": 1}
    real = np.arange(70) < np.c_[plain["q_lengths"]]
    right = expect_weights(plain, **options)["weights"]
    right = right._make(np.pad(x.swapaxes(0, 1)[:, real], [(0, 0), (3, 5), (0, 0)]) for x in right)
    assert_close({"weights": backend.weights(arrays, **options)}, {"weights": right})
    del arrays["v"]
    np.testing.assert_allclose(
        cuflash.reference.attention_weights(**arrays, **options), right.value
    )


@on(NUMPY, *KERNELS)
def test_a_window_and_a_scale_on_the_device(backend):
    arrays = Case(queries=70, keys=70, given=()).arrays()
    operands = {"window": np.int32([9, 3]), "scale": np.float32([-0.5])}
    weights = backend.within(lambda: with_operands(**operands)).weights(arrays, scale=0.25)
    assert_close({"weights": weights}, expect_weights(arrays, window=(9, 3), scale=-0.125))


@on(*BACKENDS)
def test_a_slice_of_q_with_its_offset_gives_those_rows(backend):
    arrays = Case(queries=200, keys=200, given=()).arrays()
    right = expect_weights(arrays, causal=True)["weights"]
    some = backend.weights(arrays | {"q": arrays["q"][77:80]}, causal=True, q_offset=77)
    assert_close({"weights": some}, {"weights": right._make(x[:, 77:80] for x in right)})


@on(*BACKENDS)
def test_nan_shows_in_the_rows_that_see_it_and_a_hidden_pair_stays_zero(backend):
    arrays = Case(queries=150, keys=150, given=()).arrays()
    arrays["k"][100] = np.nan
    seen = np.tri(150, dtype=bool)
    for weights in (
        backend.weights(arrays, causal=True),
        cuflash.reference.attention_weights(arrays["q"], arrays["k"], causal=True),
    ):
        assert np.array_equal(np.isnan(weights[0]), seen & seen[:, 100:101])
        assert not weights[0, ~seen].any()


def test_the_references_weights_times_v_are_its_output():
    paged = Case(
        *("float32", (2,), 3, 20, 2, 2),
        given=(),
        pool=(9, 5),
        operands={"kv_lengths": np.int32([20, 7]), "page_table": np.arange(8).reshape(2, 4)},
    )
    for case in (BUSY, paged):
        given = arguments(case.arrays(), case.options)
        out, v = cuflash.reference.attention(**given), given.pop("v").astype(float)
        if case.pool:
            v = gather_pages(v, given["page_table"], case.batch)
        weights = cuflash.reference.attention_weights(**given)
        product = np.einsum("...hts,...shd->...thd", weights, np.nan_to_num(v).repeat(2, -2))
        np.testing.assert_allclose(product, out, atol=1e-14)


Q = np.zeros((2, 5, 4, 8), np.float16)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"v": Q}, TypeError, "v is given; attention_weights takes q, k and only"),
        ({"out": Q}, TypeError, "out is given"),
        ({"return_lse": True}, TypeError, "return_lse is given"),
        ({"casual": True}, TypeError, "casual is given.*causal"),
        ({"k": None}, TypeError, "k is of type NoneType"),
        ({"k": Q[..., :4]}, ValueError, "k has head dim 4"),
        ({"k": Q.astype(np.float32)}, TypeError, "k has dtype float32"),
        ({"mask": np.ones((3, 5), bool)}, ValueError, r"mask has shape \(3, 5\)"),
        ({"kv_lengths": [6, 1]}, ValueError, "kv_lengths holds 6"),
        ({"dropout": 0.5}, ValueError, "dropout needs a seed"),
        ({"backend": "hopper"}, ValueError, "backend is 'hopper'"),
    ],
)
def test_bad_input_is_refused_by_name(changes, error, words):
    with pytest.raises(error, match=words):
        cuflash.attention_weights(**{"q": Q, "k": Q} | changes)


@pytest.mark.parametrize("name", DATASHEETS)
def test_every_gpu_takes_one_launch_and_no_scratch(name):
    q, device = np.empty((2, 300, 4, 256), np.float32), named_device(name)
    call = partial(cuflash.attention_weights, q, q, mask=np.tri(300, dtype=bool))
    (plan,) = plans_of(call, device)
    assert (len(plan.steps), plan.scratch_bytes) == (1, 0)
    assert plan.kernels[0].shared_bytes <= device.shared_bytes


def test_explain_without_v_is_about_the_weights():
    q = np.empty((1, 4096, 16, 128), np.float16)
    on_cpu, on_gpu = (cuflash.explain(q, q, device=device) for device in (None, "H100"))
    assert re.search(r"weights: numpy.*68.7 GFLOP on 1.03 GiB", str(on_cpu), re.DOTALL)
    assert "def weights" in on_cpu.source
    assert re.findall(r"// ==== (\S+)", on_gpu.source) == ["attention/pipelines/weights.cu"]
    assert "bound by memory" in " ".join(str(on_gpu).split())
    with pytest.raises(ValueError, match="return_lse is True and v is None"):
        cuflash.explain(q, q, return_lse=True)
    with pytest.raises(ValueError, match="backend is 'hopper'"):
        cuflash.explain(q, q, backend="hopper", device="A100")


@on(NUMPY, *KERNELS)
def test_high_precision_keeps_the_smallest_normal_weights_beside_a_sink(backend):
    q = np.zeros((1, 1, 32), np.float16)
    arrays = {"q": q, "k": q, "sinks": np.float32([120 * np.log(2)])}
    assert backend.weights(arrays, precision="high") * 2.0**120 == pytest.approx(1, rel=1e-4)
