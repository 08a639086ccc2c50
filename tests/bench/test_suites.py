"""The suites of `cuflash bench`, in small: on NumPy's arrays, and on a GPU on CuPy's."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest

import cuflash
from cuflash._attention import operations
from cuflash._attention.planner import plan_forward
from cuflash._attention.problem import describe
from cuflash._attention.schema import Options
from cuflash._cli import bench, main
from cuflash._core.arrays import ArraySpec
from cuflash.bench import (
    _ablation,
    _attention,
    _caches,
    _decoding,
    _eight_bits,
    _fp8_cache,
    _fp8_matmul,
    _latent,
    _matmul,
    _measure,
    _serving,
    _softmax,
    _sparse,
    _variants,
    _weights,
)
from cuflash.bench._attention import BOTH, FORWARD, Attention, Shape, direct
from cuflash.bench._cases import normal
from cuflash.bench._check import Sample, WrongResultError, sum_limit, verify
from cuflash.bench._suites import SUITES
from cuflash.reference._attention import Dense
from tests.support import emulator

pytest.importorskip("matplotlib")

SMALL = Shape(2, 256, 2, 2, 16, True)
CACHES = {"even": (1, [64, 64]), "ragged": (4, [1030, 40, 700])}
CHOICES = {
    Shape(1, 256, 6, 2, 16, True): [_sparse.Choice((1, 16), 4), _sparse.Choice((1, 16), 2, True)],
    replace(SMALL, causal=False): [_sparse.Choice((32, 32), 2)],
    replace(SMALL, queries=1): [_sparse.Choice((1, 16), 3)],
}
SMALL_SUITES = {  # the cases, and the keys of a row
    "sparse": (
        functools.partial(_sparse.cases, choices=CHOICES),
        "case|pass|dense|indices|bools|ratio|useful TFLOP/s|error",
    ),
    "variants": (
        functools.partial(_variants.cases, shape=SMALL),
        "variant|forward|forward share|backward|backward share|both|both share|error",
    ),
    "8bit": (functools.partial(_eight_bits.cases, shapes=[SMALL]), "case|default|8bit|ratio|error"),
    "decode": (
        functools.partial(_decoding.cases, caches=CACHES),
        "case|contiguous|pages of 16|error",
    ),
    "prefill": (
        functools.partial(_decoding.prefill, shapes=[Shape(1, 300, 1, 1, 16, True, queries=40)]),
        "case|pass|split|not split|ratio|MiB|error",
    ),
    "serving": (
        functools.partial(
            _serving.cases, steps={"mixed": [replace(SMALL, queries=n) for n in (9, 1)]}
        ),
        "case|pass|paged|paged, deterministic|unpaged, in turn|ratio|MiB|error",
    ),
    "latent": (
        functools.partial(_latent.cases, shapes=[Shape(2, 128, 4, 1, 576, True, queries=2)]),
        "case|TFLOP/s|GB/s|error",
    ),
    "fp8-cache": (
        functools.partial(_fp8_cache.cases, shapes=[replace(SMALL, queries=2)]),
        "case|FP8|16-bit|ratio|error",
    ),
    "fp8-matmul": (
        functools.partial(_fp8_matmul.cases, shapes=[(9, 17, 33)]),
        "case|FP8|16-bit|ratio|error",
    ),
    "weights": (
        functools.partial(_weights.cases, shapes=[SMALL, Shape(1, 90, 4, 2, 16, True, queries=3)]),
        "case|cuflash|fill|ratio|error",
    ),
    "matmul": (
        functools.partial(_matmul.shapes, shapes=[(9, 17, 33, "float32")]),
        "case|cuflash|cuBLAS|ratio|error|cuBLAS error",
    ),
    "sweep": (functools.partial(_matmul.sweep, sizes=[8, 9]), "size|divisible by|cuflash|cuBLAS"),
}
GPU_SUITES = {
    "ladder": (functools.partial(_matmul.ladder, size=64), "kernel|TFLOP/s|of cuBLAS"),
    "roofline": (functools.partial(_matmul.roofline, size=4), "case|FLOP/byte|TFLOP/s|GB/s"),
    "softmax": (
        functools.partial(_softmax.cases, arrays=[((5, 70), 0, "bfloat16")]),
        "case|cuflash|copy|ratio|error",
    ),
    "caches": (
        functools.partial(_caches.cases, batches=[(3, 20)]),
        "case|cuflash|copy|ratio|error",
    ),
    "ablation": (_ablation.cases, "case|ms|TFLOP/s|modelled MB|measured MB"),
}


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(_attention, "_CHECKED_SCORES", 1)


@pytest.fixture
def rows_of(monkeypatch, tmp_path):
    """Runs the command on other cases."""

    def run(xp, name, cases):
        monkeypatch.setattr(bench, "_choose", lambda names: (names, xp, "a device"))
        monkeypatch.setattr(_measure, "race", lambda calls, wait: dict.fromkeys(calls, 1e-6))
        monkeypatch.setitem(SUITES, name, SUITES[name]._replace(cases=cases))
        assert main(["bench", "--out", str(tmp_path), name]) == 0
        for ending in SUITES[name].plots:
            assert (tmp_path / f"{name}{ending}.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / f"{name}.json").read_text())["rows"]

    return run


@pytest.mark.parametrize("name", SMALL_SUITES)
def test_a_suite_passes_its_checks_and_keeps_its_keys(rows_of, name):
    cases, keys = SMALL_SUITES[name]
    rows = rows_of(np, name, cases)
    assert {"|".join(row) for row in rows} == {keys}
    empty = {key for key in rows[0] if all(row[key] is None for row in rows)}
    assert empty <= {"ratio", "MiB", "error"}  # which need a contender that is named cuflash


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["decode", "fp8-cache", "fp8-matmul", "sparse", "weights", *GPU_SUITES]
)
def test_a_suite_runs_on_a_gpu(rows_of, monkeypatch, name):
    monkeypatch.setattr(_ablation, "_profile", list)
    cases, keys = (SMALL_SUITES | GPU_SUITES)[name]
    assert {"|".join(row) for row in rows_of(pytest.importorskip("cupy"), name, cases)} == {keys}


def jax_arrays():
    return (
        pytest.importorskip("cupy") if pytest.importorskip("jax").default_backend() == "gpu" else np
    )


def test_the_derivatives_pass_their_checks(rows_of):
    xp = jax_arrays()
    from cuflash.bench._derivatives import cases

    rows = rows_of(xp, "derivatives", lambda xp: cases(xp, [replace(SMALL, length=40)]))
    assert [row["pass"] for row in rows] == ["jvp", "penalty"]
    assert all(0 < row["error"] < 0.02 and row["xla"] > 0 for row in rows)


def test_the_steps_of_the_ring_add_up_to_the_one_device_result(rows_of):
    xp = jax_arrays()
    from cuflash.bench._ring import cases

    (row,) = rows_of(xp, "ring", lambda xp: cases(xp, [16], ranks=2, heads=2, dim=16))
    assert "|".join(row) == "case|forward step, ms|backward step, ms|one device, ms|difference"
    assert row["case"] == "2 x 16"
    assert 0 < row["difference"] < 0.01


@pytest.mark.slow
def test_a_training_step_matches_xlas(rows_of):
    xp = jax_arrays()
    from cuflash.bench._training import cases

    (row,) = rows_of(xp, "train", lambda xp: cases(xp, Shape(2, 32, 2, 2, 16, True), 1, 64))
    assert 0 < row["error"] < 0.02


@pytest.mark.slow
def test_a_step_beside_a_busy_thread_matches_xlas(rows_of):
    xp = jax_arrays()
    from cuflash.bench._busy import cases

    rows = rows_of(xp, "busy", lambda xp: cases(xp, Shape(1, 32, 2, 2, 16, True), 2))
    assert [0 < row["error"] < 0.02 for row in rows] == [True] * 4


def check(case, contender="cuflash", margin=1):
    run = case.contenders[contender]()
    return verify(run.results(), case.samples(), margin * min(case.limit, run.limit))


def test_the_caches_suite_passes_its_checks():
    cases = [x for x in _caches.cases(np, [(3, 20), (2, 1)]) if "cuflash" in x.contenders]
    assert [check(case) <= case.limit for case in cases] == [True] * 6


def spy(monkeypatch, change):
    """`change` gets the arguments of each call of attention, and gives those to use."""
    for name in ("attention", "attention_vjp"):
        real = getattr(cuflash, name)
        monkeypatch.setattr(cuflash, name, lambda real=real, **given: real(**change(given)))


def ignore(monkeypatch, option):
    def change(given):
        assert given.pop(option) is not None
        return given

    spy(monkeypatch, change)


OPTIONS = {  # the variant that shows each
    "causal": "causal",
    "window": "window of 32",
    "cu_seqlens": "packed",
    "segment_ids": "documents",
    "mask": "documents, by mask",
    "q_lengths": "padded",
    "kv_lengths": "padded",
    "q_offset": "offset",
    "sinks": "sinks",
    "block_mask": "25% of blocks",
    "dropout": "dropout",
    "scale": "scale of 1 / D",
    "softcap": "soft cap",
    "alibi_slopes": "ALiBi",
    "bias": "dense bias",
    "score_mod": "T5 table",
    "mask_mod": "prefix mod",
}


def variant(label, direction, xp=np, shape=SMALL):
    return next(
        c for c in _variants.cases(xp, shape) if (c.label, c.direction) == (label, direction)
    )


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("option", OPTIONS)
def test_ignoring_an_option_errs_by_ten_times_the_limit(monkeypatch, option, direction):
    case = variant(OPTIONS[option], direction)
    check(case)
    ignore(monkeypatch, option)
    with pytest.raises(WrongResultError, match="relative error"):
        check(case, margin=10)


@pytest.mark.parametrize(
    ("label", "result"),
    [
        ("trained T5 table", "dmod.table"),
        ("trained temperature", "dmod.heat"),
        ("trained gate", "dmod.total"),
        ("largest logits", "max"),
    ],
)
@pytest.mark.parametrize("length", [256, 1024], ids=["whole", "sampled"])
def test_a_further_result_that_is_not_computed_fails(label, result, length):
    case = variant(label, BOTH, shape=replace(SMALL, length=length))
    results = case.contenders["cuflash"]().results()
    verify(results, case.samples(), case.limit)
    with pytest.raises(WrongResultError, match=f"in {result},"):
        verify(results | {result: 0 * results[result]}, case.samples(), 10 * case.limit)


def test_every_option_of_the_variants_is_tested_and_its_visible_pairs_are_counted(monkeypatch):
    calls, seen = [], set()
    spy(monkeypatch, lambda given: calls.append(given) or given)
    for case in _variants.cases(np, SMALL):
        if case.direction == FORWARD:
            case.contenders["cuflash"]().call()
            seen |= set(calls[-1])
            options = {n: x for n, x in calls[-1].items() if n in {*"qkv", *OPTIONS, "seed"}}
            assert Dense(**options).visible.sum() * 4 * SMALL.head_dim == case.flops
    assert seen == {*"qkv", *OPTIONS, "seed", "backend", "deterministic", "precision", "return_max"}


def test_chosen_blocks_are_counted_and_ignoring_them_errs_by_ten_times_the_limit(monkeypatch):
    cases, calls = [x for x in _sparse.cases(np, CHOICES) if "indices" in x.contenders], []
    spy(monkeypatch, lambda given: calls.append(given) or given)
    for case in cases:
        if case.direction == FORWARD:
            case.contenders["indices"]().call()
            q, mask, causal = (calls[-1][name] for name in ("q", "block_mask", "causal"))
            k = np.zeros((len(q), 256, 2, 16))
            assert Dense(q, k, k, block_mask=mask, causal=causal).visible.sum() * 64 == case.flops
    ignore(monkeypatch, "block_mask")
    for case in cases:
        with pytest.raises(WrongResultError, match="relative error"):
            check(case, "indices", margin=10)


@pytest.mark.parametrize("option", ["causal", "kv_lengths"])
def test_ignoring_an_option_of_decoding_errs_by_ten_times_the_limit(monkeypatch, option):
    ignore(monkeypatch, option)
    with pytest.raises(WrongResultError, match="relative error"):
        check(list(_decoding.cases(np, CACHES))[-1], "contiguous", margin=10)


@pytest.mark.parametrize("option", ["k_scale", "v_scale"])
def test_ignoring_a_scale_of_the_cache_errs_by_ten_times_the_limit(monkeypatch, option):
    ignore(monkeypatch, option)
    with pytest.raises(WrongResultError, match="relative error"):
        check(next(_fp8_cache.cases(np, [replace(SMALL, queries=2)])), "FP8", margin=10)


def test_ignoring_the_order_of_pages_errs_by_ten_times_the_limit(monkeypatch):
    spy(monkeypatch, lambda given: given | {"page_table": np.arange(8, dtype="i").reshape(2, 4)})
    with pytest.raises(WrongResultError, match="relative error"):
        check(next(_decoding.cases(np, CACHES)), "pages of 16", margin=10)


def test_weights_that_ignore_causal_err_by_ten_times_the_limit(monkeypatch):
    real = cuflash.attention_weights
    monkeypatch.setattr(cuflash, "attention_weights", lambda q, k, **options: real(q, k))
    with pytest.raises(WrongResultError, match="relative error"):
        check(next(_weights.cases(np, [SMALL])), margin=10)


def test_a_wide_window_is_not_hidden_by_the_large_results_of_the_first_rows(monkeypatch):
    attention = Attention(np, Shape(1, 1500, 1, 1, 16, True, left=409), gradients=False)
    ignore(monkeypatch, "window")
    with pytest.raises(WrongResultError, match="relative error"):
        check(attention.case(FORWARD, {"cuflash": direct()}, epsilons=4), margin=10)


def test_one_more_rounding_fails_high_precision_and_other_bits_fail_determinism(monkeypatch):
    """NumPy's path has neither fault, with or without the option, so they are put in."""
    real, random = cuflash.attention, np.random.default_rng(0)

    def rounded_twice(q, k, v, **options):
        out = real(*(x.astype(np.float32) for x in (q, k, v)), **options)
        return (out * (1 + 2.0**-8 * random.uniform(-0.7, 0.7, out.shape))).astype(q.dtype)

    monkeypatch.setattr(cuflash, "attention", rounded_twice)
    check(variant("causal", FORWARD))
    with pytest.raises(WrongResultError, match="relative error"):
        check(variant("high precision", FORWARD), margin=5)
    with pytest.raises(WrongResultError, match="differs between two"):
        check(variant("deterministic", FORWARD))


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["precision", "deterministic"])
def test_ignoring_how_to_compute_fails_on_a_gpu(monkeypatch, option):
    label = {"precision": "high precision"}.get(option, option)
    case = variant(label, BOTH, pytest.importorskip("cupy"), Shape(2, 4096, 8, 8, 128, True))
    check(case)
    ignore(monkeypatch, option)
    with pytest.raises(WrongResultError):
        check(case, margin=4)


def test_the_profile_is_summed_between_holds():
    launches = [
        ("hold", 1, 1),
        ("first", "1,000", 20),
        ("second", 3, 0),
        ("hold", 1, 1),
        ("x", 4, 5),
    ]
    lines = ["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Value"']
    for kernel, read, written in launches:
        lines.append(f'"0","{kernel}","dram__bytes_read.sum","{read}"')
        lines.append(f'"0","{kernel}","dram__bytes_write.sum","{written}"')
    assert _ablation.read_profile("\n".join(lines)) == [1023, 9]


@pytest.mark.emulated
def test_the_one_stage_ring_is_another_kernel_with_the_same_result():
    arrays = {name: normal(np, (300, 1, 128), "bfloat16", seed) for seed, name in enumerate("qkv")}
    spec = ArraySpec(arrays["q"].shape, arrays["q"].dtype)
    problem, plans, results = describe(spec, spec, spec, Options()), [], []
    for planner in (plan_forward, _ablation._plan_one_stage):
        results.append(np.zeros(*spec))
        call = arrays | {"out": results[-1]}
        operation = operations.FORWARD._replace(planner=planner)
        plans.append(operation.plan(problem, emulator.views(call), emulator.HOPPER))
        emulator.run(plans[-1], call)
    assert plans[0].kernels != plans[1].kernels
    assert np.array_equal(*results)
    exact = Sample("out", ..., cuflash.reference.attention(**arrays))
    verify({"out": results[1]}, [exact], sum_limit("bfloat16"))
