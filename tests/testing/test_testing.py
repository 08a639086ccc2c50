"""The public face of `cuflash.testing`, and the accuracy report."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import cuflash
from cuflash import testing
from cuflash._cli import main
from cuflash.bench._check import Exact
from cuflash.testing._problems import OPTIONS
from tests.support import backends
from tests.support.backends import EMULATED_PORTABLE, NUMPY, Gpu, on


@given(testing.attention_problems(options=["causal", "bias"], max_length=40, gradients=True))
def test_attention_problems_fit_the_assertion(problem):
    arguments = problem.arguments()
    assert {"q", "k", "v", "dout", "causal"} == arguments.keys() - {"bias"}
    dout = arguments.pop("dout")
    out, backward = cuflash.attention_vjp(**arguments)
    testing.assert_attention_close({"out": out, "dk": backward(dout).dk}, dout=dout, **arguments)


@pytest.mark.parametrize("block_indices", [False, True])
def test_a_block_mask_has_indices_and_key_heads_only_on_request(block_indices):
    shapes, by_key_head = {"max_length": 40, "block_indices": block_indices}, set()

    @settings(max_examples=100)
    @given(testing.attention_problems(always=["block_mask"], **shapes))
    def check(problem):
        q, mask = (problem.arguments()[name] for name in ("q", "block_mask"))
        assert (mask.indices is not None) == block_indices
        if block_indices:
            assert np.all((mask.indices >= -1) & (mask.indices < mask.key_blocks))
        by_key_head.add(1 < (1, 1, *mask.blocks.shape)[-3] < q.shape[-2])

    check()
    assert any(by_key_head) == block_indices


def test_stated_shapes_hold_in_every_problem():
    shapes = {"equal_lengths": True, "equal_heads": True, "equal_dims": True, "batch_rank": 2}
    options, lengths = ["segment_ids", "bias"], set()

    @given(testing.attention_problems(options=options, length_multiple=(8, 12), **shapes))
    def check(problem):
        arguments = problem.arguments()
        q, k, v = (arguments[name] for name in "qkv")
        assert q.shape == k.shape == v.shape
        assert (q.ndim, q.shape[2] % 24) == (5, 0)
        assert all(array.flags.c_contiguous for array in arguments.values())
        lengths.add(q.shape[2])

    check()
    assert len(lengths) > 2


@given(
    testing.attention_problems(
        options=["kv_lengths"],
        head_dims=[24],
        value_dims=[16],
        length_multiple=(1, 512),
        max_length=(1, 1024),
        batch_rank=0,
    )
)
def test_queries_and_keys_can_have_limits_of_their_own(problem):
    arguments = problem.arguments()
    assert arguments.keys() <= {"q", "k", "v", "kv_lengths"}
    assert arguments["q"].shape[::2] == (1, 24)
    assert arguments["v"].shape[::2] in [(512, 16), (1024, 16)]


@pytest.mark.parametrize("option", [name for name in OPTIONS if name != "seed"])
def test_an_option_can_be_in_every_problem(option):
    always = [option, *["seed"] * (option == "dropout")]

    @settings(max_examples=6)
    @given(testing.attention_problems(options=OPTIONS, always=always, head_dims=[8], max_length=9))
    def check(problem):
        assert problem.arguments()[option] is not False

    check()


@given(
    testing.attention_problems(
        always=["cu_seqlens"], equal_lengths=True, length_multiple=16, head_dims=[8]
    )
)
def test_each_packed_sequence_has_the_stated_shape(problem):
    offsets = problem.arguments()["cu_seqlens"]
    assert offsets.ndim == 1
    assert not (offsets % 16).any()


@on(NUMPY, EMULATED_PORTABLE, Gpu("hopper"), Gpu("portable"))
def test_matmul_passes_on_hard_values(backend):
    @settings(max_examples=round(backend.effort * settings().max_examples))
    @given(testing.matmul_problems())
    def check(problem):
        arguments = problem.arguments()
        testing.assert_matmul_close(backend.matmul(**arguments), **arguments)

    check()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_the_matmul_assertion_rejects_narrow_sums_and_a_lost_term(dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(dtype)
    terms = a.astype(np.float32)[:, :, None] * b.astype(np.float32)
    testing.assert_matmul_close(terms.sum(1).astype(dtype), a, b)
    testing.assert_matmul_close(terms.sum(1)[0, 0, ...].astype(dtype), a[0], b[:, 0])
    for wrong in (terms[:, 1:].sum(1), terms.astype(np.float16).cumsum(1)[:, -1]):
        with pytest.raises(AssertionError, match=r"^result\[\d+, \d+\] is "):
            testing.assert_matmul_close(wrong.astype(dtype), a, b)


@pytest.mark.parametrize("packed", [False, True])
def test_the_assertion_follows_a_page_table_past_freed_pages(packed):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((*x, 2, 8), np.float32) for x in ((2, 3), (5, 4), (5, 4)))
    k[0] = v[0] = np.nan
    options = {"page_table": [[-1, 1, 2], [4, 3, -1]], "kv_lengths": [12, 6], "window": (4, 0)}
    gathered = [x[[[1, 1, 2], [4, 3, 3]]].reshape(2, 12, 2, 8) for x in (k, v)]
    out = cuflash.attention(q, *gathered, kv_lengths=[12, 6], window=(4, 0))
    if packed:
        q, out, options["cu_seqlens"] = q.reshape(6, 2, 8), out.reshape(6, 2, 8), [0, 3, 6]
    testing.assert_attention_close({"out": out}, q, k, v, **options)
    options["page_table"][1] = [3, 4, -1]
    with pytest.raises(AssertionError, match=r"out\[[345]," if packed else r"out\[1,"):
        testing.assert_attention_close({"out": out}, q, k, v, **options)


q = np.ones((1, 1, 8), np.float32)
MIXED_STEP = {"page_table": [[0]], "kv_lengths": [1], "cu_seqlens": [0, 1]}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: testing.attention_problems(options=["is_causal"]), "options has 'is_causal'"),
        (lambda: testing.attention_problems(options=["dropout"]), "both of dropout and seed"),
        (lambda: testing.attention_problems(head_dims=[]), "head_dims is"),
        (lambda: testing.attention_problems(always=["is_causal"]), "always has 'is_causal'"),
        (lambda: testing.attention_problems(length_multiple=0), "length_multiple is 0"),
        (lambda: testing.attention_problems(max_length=(1, 2, 3)), "or two for T and S"),
        (lambda: testing.attention_problems(length_multiple=64, max_length=63), "must reach"),
        (lambda: testing.attention_problems(value_dims=[8], equal_dims=True), "leave out"),
        (lambda: testing.attention_problems(batch_rank=3), "batch_rank is 3"),
        (lambda: testing.matmul_problems(dtypes="float16"), "dtypes is 'float16'"),
        (lambda: testing.matmul_problems(max_length=0), "max_length is 0"),
        (lambda: testing.assert_attention_close({}, q, q, q), "at least one"),
        (lambda: testing.assert_attention_close(q, q, q, q), "at least one"),
        (lambda: testing.assert_attention_close({"dq": q}, q, q, q), "gradients need dout"),
        (
            lambda: testing.assert_attention_close({"dq": q}, q, q, q, dout=q, **MIXED_STEP),
            "have no gradients",
        ),
        (lambda: testing.assert_matmul_close(q, q, q, precision="best"), "precision is 'best'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@backends.on(*backends.BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_real_activations_stay_near_the_rounding_floor(backend, dtype):
    with np.load(Path(cuflash.__file__).parent / "_cli" / "data" / "gpt2.npz") as file:
        arrays = {name: file[name].astype(dtype) for name in ("q", "k", "v", "dout")}
    exact = Exact(arrays, budget=2**40, causal=True)
    results = backend.run(arrays, causal=True, return_lse=False)
    errors = {name: exact.error(name, result).over_floor for name, result in results.items()}
    assert all(error <= 2.2 for error in errors.values()), errors


@pytest.mark.slow
def test_the_accuracy_report_writes_a_table_json_and_plots(monkeypatch, tmp_path, capsys):
    pytest.importorskip("jax")
    pytest.importorskip("matplotlib")
    from cuflash.bench import _accuracy

    every = _accuracy.samples
    monkeypatch.setattr(_accuracy, "samples", lambda *given: every(*given)[:2])
    assert main(["accuracy", "--dtype", "bfloat16", "--out", str(tmp_path)]) == 0
    assert "cuflash fast" in capsys.readouterr().out
    report = json.loads((tmp_path / "accuracy.json").read_text())
    real = report["rows"][0]
    assert (report["schema"], real["data"]) == (1, "GPT-2")
    assert 1 <= real["errors"]["cuflash"]["dq"] < min(2.2, real["errors"]["cuflash fast"]["dq"])
    default, rounded = (row["errors"] for row in report["eight_bits"]["precisions"].values())
    assert max(default) < 0.003 < min(rounded) < max(rounded) < 0.03
    for name in ("length", "logit-scale"):
        assert Path(tmp_path, f"accuracy-{name}.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.setattr(_accuracy, "measure", lambda samples: report["rows"])
    (tmp_path / "accuracy.json").unlink()
    (tmp_path / "accuracy.json").symlink_to("/dev/full")
    assert main(["accuracy", "--dtype", "bfloat16", "--out", str(tmp_path)]) == 2
    message = f"cuflash accuracy: cannot write to {tmp_path}: No space left on device\n"
    assert capsys.readouterr() == ("", message)
