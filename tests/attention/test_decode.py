"""Split keys and the decoding kernel: few queries, few heads and unequal lengths."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

import cuflash
from cuflash._cuda.device import import_cupy
from cuflash.testing._calls import to_gpu
from cuflash.testing._cases import Case
from cuflash.testing._tolerance import assert_close, expect
from cuflash.testing._variants import Normal, variants
from tests.support import emulator
from tests.support.backends import EMULATED, HOPPER, PORTABLE, PORTABLE_99K, check_drawn, on
from tests.support.checks import assert_same_bits

DECODERS = (HOPPER, PORTABLE_99K, EMULATED[1])
EVERYTHING = "positions masks bias softcap alibi sinks dropout table_mod prefix_mod"
# Dtype, head dims, (queries, group) that fill the same tile, and features.
MAIN = [
    ("bfloat16", 64, 64, [(1, 4), (16, 1), (3, 5), (1, 1)], "positions"),
    ("float16", 32, 96, [(16, 3), (9, 8), (1, 40)], EVERYTHING),
]
MORE = [
    ("bfloat16", 128, 128, [(1, 4), (2, 7)], ""),
    ("bfloat16", 128, 128, [(4, 8), (16, 2), (3, 7)], "positions alibi sinks deterministic"),
    ("float16", 256, 256, [(1, 8), (5, 3)], "positions softcap masks"),
    ("bfloat16", 192, 128, [(16, 4), (13, 9)], "strided_bias dropout"),
    ("float32", 64, 64, [(1, 4), (12, 1)], EVERYTHING),
    ("float32", 256, 256, [(1, 4), (16, 5)], "positions"),
]


@pytest.fixture(autouse=True)
def idle_multiprocessors(monkeypatch):
    """Emulated GPUs large enough that these calls are split."""
    for name in ("HOPPER", "CONSUMER"):
        monkeypatch.setattr(emulator, name, getattr(emulator, name)._replace(multiprocessors=16))


def rows(backend):
    chosen = MAIN if backend in EMULATED and settings.default.derandomize else MAIN + MORE
    return [
        pytest.param(backend, *row, marks=backend.marks, id=f"{backend}-{row[0]}-{index}")
        for index, row in enumerate(chosen)
        if row[0] in backend.dtypes
    ]


def kernels(q_shape, k_shape, device="H100", **options):
    """The files of the kernels that `attention` would run."""
    q, k = (np.broadcast_to(np.zeros(s[-1], np.float16), s) for s in (q_shape, k_shape))
    plan = cuflash.explain(q, k, k, device=device, **options)._passes[0].plan
    return [kernel.name.removeprefix("attention_") for kernel in plan.kernels if "/" in kernel.file]


@pytest.mark.parametrize("device", ["H100", "RTX 4090"])
def test_the_planner_splits_what_would_leave_the_gpu_idle(device):
    forward = "hopper_forward" if device == "H100" else "portable_forward"
    step, cache = (1, 32, 128), (8192, 8, 128)
    assert kernels(step, cache, device) == ["decode", "combine"]
    assert kernels((128, *step), (128, *cache), device) == ["decode"]
    balanced = kernels((2, *step), (2, *cache), device, kv_lengths=[5, 8000])
    assert balanced == ["balance", "decode", "combine"]
    assert kernels((512, 1, 128), (8192, 1, 128), device) == [forward, "combine"]
    assert kernels((512, 1, 128), (8192, 1, 128), device, deterministic=True) == [forward]
    assert kernels((8192, 32, 128), cache, device) == [forward]


def test_every_balanced_piece_has_room_at_once():
    q, k = (np.broadcast_to(np.zeros(128, np.float16), (16, n, 8, 128)) for n in (1, 8192))
    plan = cuflash.explain(q, k, k, device="H100", kv_lengths=[8192] * 16)._passes[0].plan
    (launch,) = (step for step in plan.steps if step.kernel.name == "attention_decode")
    assert launch.blocks <= 132 * (227 * 1024 // launch.kernel.shared_bytes)


@pytest.mark.parametrize(
    ("backend", "dtype", "head_dim", "value_dim", "shapes", "features"),
    [row for backend in DECODERS for row in rows(backend)],
)
def test_few_queries_match_the_reference(backend, dtype, head_dim, value_dim, shapes, features):
    @st.composite
    def plain(draw):
        queries, group = draw(st.sampled_from(shapes))
        return Case(
            dtype,
            draw(st.sampled_from([(3,), (1,), (2,)])),
            queries,
            draw(st.sampled_from([700, 513, 1024])),
            draw(st.sampled_from([2, 1])),
            group,
            head_dim - draw(st.sampled_from([0, 8])),
            value_dim - draw(st.sampled_from([8, 0])),
            given=(),
            options={"causal": draw(st.booleans())},
            seed=draw(st.integers(0, 2**16)),
        )

    batched = variants(plain(), features.split()).filter(lambda case: case.batch)
    check_drawn(backend, batched, f"decode {dtype} {features}", share=1 / 2)


def cached(lengths, keys, queries=1, **changes):
    operands = {"kv_lengths": np.int32(lengths)}
    case = Case("bfloat16", (len(lengths),), queries, keys, 1, 4, given=(), operands=operands)
    return replace(case, **changes)


@pytest.mark.quick
@on(*DECODERS)
def test_very_unequal_lengths(backend):
    backend.check(cached([3, 0, 6000, 64, 1, 700, 65, 257], 6000, 2, options={"causal": True}))


@on(*DECODERS)
@pytest.mark.parametrize("scale", [-3e4, 1e30])
def test_huge_logits_survive_the_merge(backend, scale):
    arrays = cached([1500, 900], 1500).arrays()
    results = backend.run(arrays, scale=scale)
    out, lse = cuflash.reference.attention(**arrays, scale=scale, return_lse=True)
    np.testing.assert_array_equal(results["out"].astype(float), out)  # one key has all the weight
    np.testing.assert_allclose(results["lse"], lse, rtol=1e-5)


@on(*DECODERS)
def test_a_nan_shows_only_where_it_is_seen(backend):
    arrays = cached([1500, 1500, 0], 1500).arrays()
    arrays["k"][0, 1400] = np.nan
    out = backend.run(arrays)["out"].astype(np.float32)
    assert np.isnan(out[0]).all()
    assert np.isfinite(out[1]).all()
    assert not out[2].any()


@on(*DECODERS)
@pytest.mark.parametrize("length", [300, 4500])
def test_deterministic_bits_depend_on_neither_batch_nor_padding(backend, length):
    arrays = cached([7000, length, 5], 7000).arrays()
    together = backend.run(arrays, deterministic=True)
    own = {name: array[1:2] for name, array in arrays.items()}
    own |= {name: own[name][:, :length] for name in ("k", "v")}
    alone = backend.run(own, deterministic=True)
    assert_same_bits(alone, {name: result[1:2] for name, result in together.items()})


@on(*DECODERS)
def test_deterministic_bits_do_not_depend_on_padded_queries(backend):
    arrays = cached([2900, 100], 3000, 8).arrays()
    together = backend.run(arrays | {"q_lengths": np.int32([1, 8])}, deterministic=True)
    own = {name: array[:1] for name, array in arrays.items()}
    alone = backend.run(own | {"q": own["q"][:, :1]}, deterministic=True)
    assert_same_bits(alone, {name: result[:1, :1] for name, result in together.items()})


@on(*DECODERS)
def test_tiles_that_a_mask_hides_from_a_whole_group_are_not_read(backend):
    """Were one read, its NaN would show. Each head of a group has a tile of its own."""
    arrays = Case(batch=(2,), queries=3, keys=4500, kv_heads=2, group=3, given=()).arrays()
    head, tile = np.arange(6)[:, None, None], np.arange(4500) // 64
    rule = cuflash.MaskMod(lambda b, h, i, j: (j // 64 == 5 * h + b) | (j // 64 == 69))
    mask = np.stack([(tile == 5 * head + b) | (tile == 69) for b in range(2)])
    right = expect(**arrays, mask=mask, causal=True)
    unseen = ~mask.reshape(2, 2, 3, 4500).any(axis=2).swapaxes(1, 2)
    arrays["v"][unseen] = np.nan
    for more, options in [({"mask": mask}, {"kv_lengths": [4500] * 2}), ({}, {"mask_mod": rule})]:
        assert_close(backend.run(arrays | more, causal=True, **options), right)


@on(*DECODERS)
def test_more_tiles_than_the_balancing_block_has_threads(backend):
    backend.check(cached([*range(0, 260), 1500], 1500, head_dim=32, value_dim=32))


@on(HOPPER, PORTABLE, *EMULATED)
def test_split_prefill_saves_what_the_backward_pass_needs(backend):
    operands = {
        "kv_lengths": np.int32([3100, 70]),
        "mask": np.arange(3100) % 1000 < 600,
        "sinks": Normal((2,)),
    }
    case = Case("bfloat16", (2,), 40, 3100, 1, 2, options={"causal": True}, operands=operands)
    backend.check(case)


@on(HOPPER, PORTABLE)
@pytest.mark.parametrize(("head_dim", "features"), [(128, ""), (64, ""), (128, EVERYTHING)])
def test_split_prefill_matches_the_reference(backend, head_dim, features):
    shapes = st.sampled_from([(1, 4500), (200, 2100), (17, 3333)])
    dims = (head_dim, head_dim)
    plain = shapes.map(lambda shape: Case("float16", (1,), *shape, 1, 2, *dims, given=()))
    check_drawn(backend, variants(plain, features.split()), f"prefill {features}", share=1 / 4)


@pytest.mark.gpu
@pytest.mark.parametrize("paged", [False, True])
def test_a_captured_step_follows_the_lengths_as_they_grow(paged):
    cupy, host = import_cupy(), cached([4096] * 3, 4096, 2).arrays()
    q, k, v = (to_gpu(host[name]) for name in ("q", "k", "v"))
    lengths, out = cupy.zeros(3, np.int32), cupy.empty_like(q)
    options = {"causal": True, "kv_lengths": lengths, "out": out}
    if paged:
        k, v = k.reshape(-1, 16, 1, 64), v.reshape(-1, 16, 1, 64)
        options["page_table"] = cupy.arange(3 * 256, dtype=np.int32).reshape(3, 256)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cuflash.attention(q, k, v, **options)
        stream.begin_capture()
        cuflash.attention(q, k, v, **options)
        graph = stream.end_capture()
        for grown in ([2, 2, 3], [17, 300, 65], [4096, 301, 1000]):
            lengths.set(np.int32(grown), stream)
            graph.launch(stream)
            exact = cuflash.reference.attention(**host | {"kv_lengths": grown}, causal=True)
            np.testing.assert_allclose(out.get().astype(float), exact, rtol=2**-7, atol=2**-7)
