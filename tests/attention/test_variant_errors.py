"""A bad option is refused by name, and good ones reach the GPU's planner as it expects them."""

import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import cuflash
from cuflash._cuda import executor
from cuflash.testing._calls import to_gpu

Q, K = np.ones((2, 5, 4, 8), np.float16), np.ones((2, 7, 2, 8), np.float16)
BATCHED, PACKED = {"q": Q, "k": K, "v": K}, {"q": Q[0], "k": K[0], "v": K[0]}
INDEX_DATA = ("q_offset", "q_lengths", "kv_lengths", "cu_seqlens", "segment_ids")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


BAD_OPTIONS = [
    ({"window": 3}, TypeError, r"window is 3.*\(left, right\)"),
    ({"window": (1.0, 0)}, TypeError, r"window is \(1.0, 0\).*integer"),
    ({"window": (True, 0)}, TypeError, r"window is \(True, 0\)"),
    ({"window": (-1, 0)}, ValueError, r"window is \(-1, 0\).*None to be open"),
    ({"q_offset": 2**30}, ValueError, "q_offset holds 1073741824.*1073741823"),
    ({"q_offset": -(2**70)}, ValueError, "q_offset holds -1180591620717411303424.*1073741823"),
    ({"q_offset": [0, -(2**30)]}, ValueError, "q_offset holds -1073741824"),
    ({"q_offset": 1.0}, TypeError, "q_offset has dtype float64.*integers"),
    ({"q_offset": True}, TypeError, "q_offset has dtype bool"),
    ({"q_offset": [1, 2, 3]}, ValueError, r"q_offset has shape \(3,\).*\(2,\)"),
    ({"q_lengths": [5, 6]}, ValueError, "q_lengths holds 6.*0 to 5"),
    ({"kv_lengths": [-1, 7]}, ValueError, "kv_lengths holds -1.*0 to 7"),
    ({"kv_lengths": np.array([2**32 + 1, 1])}, ValueError, "kv_lengths holds 4294967297"),
    ({"kv_lengths": [[1], [2]]}, ValueError, r"kv_lengths has shape \(2, 1\)"),
    ({"kv_lengths": "12"}, TypeError, "kv_lengths has dtype <U2"),
    ({"kv_lengths": {1, 2}}, TypeError, "kv_lengths is of type set"),
    ({"cu_seqlens": [0, 5]}, ValueError, r"cu_seqlens.*batch axes \(2,\)"),
    (PACKED | {"cu_seqlens": [0, 6]}, ValueError, "cu_seqlens for q holds 6.*0 to 5"),
    (PACKED | {"cu_seqlens": [0, 4, 3]}, ValueError, "cu_seqlens for q falls from 4 to 3"),
    (PACKED | {"cu_seqlens": []}, ValueError, r"cu_seqlens for q has shape \(0,\).*n \+ 1"),
    (PACKED | {"cu_seqlens": 3}, ValueError, r"cu_seqlens for q has shape \(\)"),
    (PACKED | {"cu_seqlens": [[0, 5], [0, 7]]}, ValueError, r"cu_seqlens for q has shape \(2, 2"),
    (PACKED | {"cu_seqlens": ([0, 5], [0, 2, 7])}, ValueError, r"for k has shape \(3,\).*\(2,\)"),
    (PACKED | {"cu_seqlens": [0, 2, 5], "q_lengths": [3, 3]}, ValueError, "holds 3.*0 to 2"),
    (PACKED | {"cu_seqlens": [0, 2, 5], "q_offset": [1] * 3}, ValueError, r"\(n,\) = \(2,\)"),
    ({"segment_ids": [0] * 5}, ValueError, r"segment_ids for k has shape \(5,\).*\(2, 7\)"),
    ({"segment_ids": [[0] * 5, [0] * 7]}, TypeError, "segment_ids.*a tuple of two"),
    ({"segment_ids": ([0], [0] * 7)}, ValueError, r"segment_ids for q has shape \(1,\)"),
    ({"mask": ones(5, 7)}, TypeError, "mask has dtype float32.*bool"),
    ({"mask": ones(2, 5, 7, dtype=bool)}, ValueError, r"mask has shape \(2, 5, 7\).*\(2, 4, 5, 7"),
    ({"mask": ones(1, 1, 1, 5, 7, dtype=bool)}, ValueError, r"mask has shape \(1, 1, 1, 5, 7\)"),
    ({"mask": [[True]]}, TypeError, "mask is of type list"),
    ({"block_mask": ones(1, 1, dtype=bool)}, TypeError, r"block_mask is.*cuflash\.BlockMask"),
    (
        {"block_mask": cuflash.BlockMask(ones(2, 2, dtype=bool), (4, 2))},
        ValueError,
        r"block_mask has shape \(2, 2\).*\(2, 4, 2, 4\)",
    ),
    ({"softcap": 0}, ValueError, "softcap is 0.*positive"),
    ({"softcap": float("inf")}, ValueError, "softcap is inf.*finite"),
    ({"softcap": True}, TypeError, "softcap is True"),
    ({"bias": ones(5, 7, dtype=bool)}, TypeError, "bias has dtype bool.*float16"),
    ({"bias": ones(7, 5)}, ValueError, r"bias has shape \(7, 5\).*H, T, S"),
    ({"alibi_slopes": ones(2)}, ValueError, r"alibi_slopes has shape \(2,\).*\(4,\)"),
    ({"alibi_slopes": ones(4, dtype="e")}, TypeError, "alibi_slopes has dtype float16.*float32"),
    ({"sinks": ones(2, 4)}, ValueError, r"sinks has shape \(2, 4\).*\(4,\)"),
    ({"sinks": ones(1)}, ValueError, r"sinks has shape \(1,\).*\(4,\)"),
    ({"dropout": 1, "seed": 0}, ValueError, "dropout is 1.*less than 1"),
    ({"dropout": -0.1, "seed": 0}, ValueError, "dropout is -0.1.*at least 0"),
    ({"dropout": float("nan"), "seed": 0}, ValueError, "dropout is nan"),
    ({"dropout": None}, TypeError, "dropout is None"),
    ({"dropout": 0.1}, ValueError, "dropout needs a seed"),
    ({"seed": -1}, ValueError, r"seed is -1.*2\*\*64 - 1"),
    ({"seed": 2**64}, ValueError, "seed is 18446744073709551616"),
    ({"seed": 1.0}, TypeError, "seed is 1.0.*integer"),
    ({"seed": ones(2, dtype="int32")}, TypeError, "seed has dtype int32.*uint32"),
    ({"seed": ones(3, dtype="uint32")}, ValueError, r"seed has shape \(3,\).*\(2,\)"),
    ({"score_mod": "score"}, TypeError, r"score_mod is of type str.*cuflash\.ScoreMod"),
    ({"mask_mod": cuflash.ScoreMod("score")}, TypeError, "mask_mod is of type ScoreMod.*MaskMod"),
    ({"deterministic": 1}, TypeError, "deterministic is 1.*True or False"),
]


class FakeGpuArray:
    """What the host code reads of a CuPy array."""

    def __init__(self, array, *where, **how):
        self.shape, self.ndim, self.dtype, self.get = (
            array.shape,
            array.ndim,
            array.dtype,
            array.copy,
        )
        self.data, self.device = SimpleNamespace(device_id=0), mock.MagicMock()


@pytest.fixture
def fake_gpu(monkeypatch):
    """`attend(**options)` gives what a call on GPU arrays hands to the code that launches it."""
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=FakeGpuArray))
    monkeypatch.setattr("cuflash._cuda.driver.on_gpu", mock.MagicMock())
    monkeypatch.setattr("cuflash._attention.api.upload", upload := mock.Mock(wraps=FakeGpuArray))
    monkeypatch.setattr("cuflash._attention.blocks.upload", upload)
    monkeypatch.setattr(executor, "run", run := mock.MagicMock())

    def attend(inputs=BATCHED, **options):
        cuflash.attention(**{name: FakeGpuArray(x) for name, x in inputs.items()}, **options)
        _, problem, arrays, _, words = run.call_args.args
        return SimpleNamespace(problem=problem, arrays=arrays, words=words)

    return SimpleNamespace(attend=attend, upload=upload)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("bad", "error", "message"), BAD_OPTIONS, ids=[row[2] for row in BAD_OPTIONS]
)
def test_bad_option(gpu, bad, error, message):
    arguments = {
        name: to_gpu(x) if gpu and isinstance(x, np.ndarray) and name not in INDEX_DATA else x
        for name, x in (BATCHED | bad).items()
    }
    for function in (cuflash.attention, cuflash.attention_vjp, cuflash.explain):
        with pytest.raises(error, match=message):
            function(**arguments)


@pytest.mark.parametrize(
    ("good", "bad"),
    [({"causal": True}, {"causal": 1}), ({"window": (1, 0)}, {"window": (1.0, 0)})],
)
def test_a_good_call_does_not_vouch_for_an_equal_bad_one(good, bad):
    cuflash.attention(**BATCHED, **good)
    with pytest.raises(TypeError, match=next(iter(bad))):
        cuflash.attention(**BATCHED, **bad)


def test_the_three_signatures_agree():
    def options(function, own):
        return [p for p in inspect.signature(function).parameters.values() if p.name not in own]

    shared = options(cuflash.attention_vjp, [])
    assert options(cuflash.attention, ["out"]) == shared
    # Without v, it explains `attention_weights`.
    explained = options(cuflash.explain, ["v", "wrt", "derivatives", "device"])
    assert explained == options(cuflash.attention_vjp, ["v"])
    assert all(f"  {each.name}: " in cuflash.attention.__doc__ for each in shared)


def test_out_must_not_overlap_an_operand():
    out = np.ones_like(Q)
    table = cuflash.ScoreMod("score", numpy=lambda score: score, table=out[1])
    for option, value in (("bias", out[0, :, 0, :7]), ("score_mod", table)):
        with pytest.raises(ValueError, match=f"out overlaps {option}"):
            cuflash.attention(**BATCHED, **{option: value}, out=out)


def test_numpy_scalars_and_any_integer_dtype_are_taken():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 9, 1, 8))
    plain = {"window": (2, None), "q_offset": 1, "kv_lengths": [9, 4], "softcap": 2.0, "seed": 7}
    odd = {
        "window": [np.uint8(2), None],
        "q_offset": np.int16(1),
        "kv_lengths": np.array([9, 4], np.uint64),
        "softcap": np.array(2, np.float16),
        "seed": np.array([7, 0], np.uint32),
    }
    assert np.array_equal(*(cuflash.attention(q, k, v, dropout=0.5, **x) for x in (plain, odd)))


def test_backward_keeps_the_lengths_that_were_checked():
    lengths = np.array([3, 7], np.int32)
    out, backward = cuflash.attention_vjp(**BATCHED, kv_lengths=lengths)
    before = backward(out).dv
    lengths[0] = 7
    assert np.array_equal(backward(out).dv, before)


def test_explain_names_the_options():
    text = repr(cuflash.explain(**BATCHED, window=(3, 0), bias=ones(5, 7), kv_lengths=[1, 2]))
    assert "window=(3, 0), kv_lengths[2], bias[5, 7]" in text


def test_host_index_data_is_uploaded_as_int32(fake_gpu):
    arrays = fake_gpu.attend(PACKED, cu_seqlens=(0, 2, 5), kv_lengths=np.array([1, 2])).arrays
    assert fake_gpu.upload.call_count == 2
    assert arrays["q_starts"] is arrays["kv_starts"]
    assert arrays["q_starts"].get().tolist() == [0, 2, 5]
    assert arrays["kv_lengths"].get().dtype == np.int32


@pytest.mark.parametrize("name", ["blocks", "choices"])
def test_a_block_mask_is_uploaded_once(fake_gpu, name):
    mask = (
        cuflash.BlockMask([[True]]) if name == "blocks" else cuflash.BlockMask.from_indices([0], 7)
    )
    first, second = (fake_gpu.attend(block_mask=mask).arrays[name] for _ in range(2))
    assert isinstance(first, FakeGpuArray)
    assert first is second
    assert fake_gpu.upload.call_count == 1


def test_a_new_seed_or_twin_is_the_same_problem(fake_gpu):
    first, second = (
        fake_gpu.attend(dropout=0.5, seed=seed, mask_mod=cuflash.MaskMod("1", numpy=lambda: 1))
        for seed in (0, 2**64 - 1)
    )
    assert first.problem == second.problem
    assert (first.words, second.words) == ({"host_seed": 0}, {"host_seed": 2**64 - 1})


def test_a_seed_without_dropout_is_not_passed_on(fake_gpu):
    plain = fake_gpu.attend()
    for seed in (3, FakeGpuArray(ones(2, dtype="uint32"))):
        call = fake_gpu.attend(seed=seed)
        assert (call.problem, list(call.arrays), call.words) == (plain.problem, [*"qkv"], {})


def test_device_index_data_is_checked_only_for_debugging(fake_gpu, monkeypatch):
    lengths = FakeGpuArray(np.array([1, 8], np.int32))
    monkeypatch.delenv("CUFLASH_DEBUG", raising=False)
    assert fake_gpu.attend(kv_lengths=lengths).arrays["kv_lengths"] is lengths
    mask = cuflash.BlockMask.from_indices(lengths, 7, block_size=(1, 2))
    assert fake_gpu.attend(block_mask=mask).arrays["choices"] is lengths
    monkeypatch.setenv("CUFLASH_DEBUG", "1")
    with pytest.raises(ValueError, match=r"block_mask holds 8.*-1 to 3"):
        fake_gpu.attend(block_mask=mask)
    with pytest.raises(ValueError, match=r"kv_lengths holds 8.*0 to 7"):
        fake_gpu.attend(kv_lengths=lengths)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"q_lengths": FakeGpuArray(ones(2, dtype="int64"))}, TypeError, "dtype int64.*int32"),
        ({"mask": ones(7, dtype=bool)}, ValueError, "mask is on the CPU.*GPU 0"),
        ({"mask_mod": cuflash.MaskMod("a[0]", a=ones(1))}, ValueError, r"mod\.a is on the CPU"),
    ],
)
def test_what_only_a_gpu_refuses(fake_gpu, bad, error, message):
    with pytest.raises(error, match=message):
        fake_gpu.attend(**bad)


def test_a_gpu_refuses_an_operand_of_float64():
    with pytest.raises(TypeError, match="bias has dtype float64"):
        cuflash.explain(**BATCHED, bias=ones(7, dtype="float64"), device="H100")
