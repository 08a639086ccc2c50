"""The tile map is right, and costs what the rules leave visible. Work is counted, never timed."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import cuflash
from cuflash._core.datasheets import named_device
from cuflash._core.plan import DEFAULT_POLICY, Launch, Policy
from cuflash._core.view import Pointer
from cuflash._cuda.source import read_source
from cuflash.testing._cases import Case
from cuflash.testing._tolerance import assert_close, expect
from cuflash.testing._variants import Segments
from tests.support import emulator, executors
from tests.support.backends import EMULATED_HOPPER, HOPPER, PORTABLE, on

H100, TILE, MILLION = named_device("H100"), 128, 2**20
SUMMARISE = "attention/passes/summarise.cu"
COUNTERS = {  # the two words before the map count what follows these
    "const auto bounded = [&](Range tiles) {": (
        "problem.tile_map.words[-2] += tiles.begin < tiles.end;"
    ),
    "tile = 32 * word + bit;": "problem.tile_map.words[-1] += lane_index() == 0;",
}


def counting(file):
    text = read_source(file)
    for place, count in COUNTERS.items() if file == SUMMARISE else ():
        assert text.count(place) == 1
        text = text.replace(place, place + count)
    return text


class Summary(NamedTuple):
    bounded: int  # boxes, each by one lane
    surveyed: int  # tiles, each by a warp
    lines: np.ndarray

    def walk(self, line, tiles):
        """Whether each live one of the band's `tiles` is partial, and how many words say so."""
        found, word, read = {}, tiles[0] // 32, 0
        while word <= tiles[-1] // 32:
            high, low = divmod(int(self.lines[line, word - tiles[0] // 32]), 2**32)
            found |= {32 * word + n: bool(high >> n & 1) for n in range(32) if low >> n & 1}
            word, read = word + 1 + (0 if low else high), read + 1
        return found, read


def forward(queries, keys, use, device=H100, policy=DEFAULT_POLICY, **options):
    q, k = (np.empty((n, 1, 64), np.float16) for n in (queries, keys))
    with executors.planning(device, lambda plan, arrays, _: use(plan, arrays), policy):
        cuflash.attention(q, k, k, deterministic=True, **options)


def summary(queries, keys, **options):
    """Runs a call's kernels as far as summarise.cu."""
    found = []

    def run(plan, arrays):
        files = [step.kernel.file if isinstance(step, Launch) else "" for step in plan.steps]
        *before, last = plan.steps[: files.index(SUMMARISE) + 1]
        assert {("kRows", TILE), ("kColumns", TILE)} <= set(last.kernel.constants)
        problem = last.params["problem"]
        shape = last.params["tiles"], problem["tile_map"]["tile"]
        words = np.r_[np.zeros(2, np.uint64), np.full(np.prod(shape), 2**64 - 1, np.uint64)]
        problem = problem | {"tile_map": problem["tile_map"] | {"words": Pointer("map", 16)}}
        steps = (*before, replace(last, params=last.params | {"problem": problem}))
        rules = {name: x for name, x in arrays.items() if name not in ("q", "k", "v", "out")}
        emulator.run(replace(plan, steps=steps), rules | {"map": words}, read=counting)
        found.append(Summary(int(words[0]), int(words[1]), words[2:].reshape(shape)))

    forward(queries, keys, run, **options)
    return found[0]


def scratch(tokens, **options):
    sizes = []
    forward(tokens, tokens, lambda plan, _: sizes.append(plan.scratch_bytes), **options)
    return sizes[0]


def same_document(b, h, i, j, ids, lag):
    return ids[b, i - lag] == ids[b, j]


def runs(random, count, mean):
    """Ascending ids, in runs of about `mean`."""
    return np.int32(random.random(count) < 1 / mean).cumsum(dtype=np.int32)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("rule", "window", "multiprocessors"),
    [
        ("blocks", (None, None), 1),
        ("blocks", (9000, 300), 132),
        ("segments", (None, None), 1),
        ("segments", (None, None), 132),
        ("mask", (9000, 300), 1),
        ("mod", (None, None), 1),
    ],
)
def test_each_tile_of_the_band_is_marked_as_its_pairs_are(rule, window, multiprocessors):
    device = H100._replace(multiprocessors=multiprocessors)
    random, (queries, keys), offset = np.random.default_rng(0), (500, 140_050), 12_100
    blocks = runs(random, 3 * 1401, 60).reshape(3, -1) % 5 == 0
    ids = runs(random, keys, 900)
    pair = ids[offset - 500 :][:queries], ids
    dense = blocks.repeat(100, 1).repeat(200, 0)[:queries, :keys]
    visible = pair[0][:, None] == ids if rule in ("segments", "mod") else dense
    options = {
        "blocks": {"block_mask": cuflash.BlockMask(blocks, (200, 100))},
        "segments": {"segment_ids": pair},
        "mask": {"mask": visible},
        "mod": {"mask_mod": cuflash.MaskMod(same_document, ids=ids[None], lag=500)},
    }[rule]
    found = summary(queries, keys, device=device, window=window, q_offset=offset, **options)
    left, right = (keys if side is None else side for side in window)
    for line, row in enumerate(range(0, queries, TILE)):
        first, last = max(offset + row - left, 0), offset + min(row + TILE, queries) - 1 + right
        tiles = range(first // TILE, min(last, keys - 1) // TILE + 1)
        pairs = {n: visible[row : row + TILE, n * TILE : (n + 1) * TILE] for n in tiles}
        assert found.walk(line, tiles)[0] == {n: not x.all() for n, x in pairs.items() if x.any()}


@pytest.mark.emulated
def test_nothing_outside_the_band_is_looked_at():
    rule = {"mask": np.ones((1, 1), bool), "causal": True}
    packed = summary(MILLION // 8, MILLION // 8, cu_seqlens=np.r_[: MILLION // 8 + 1 : 256], **rule)
    assert packed.surveyed == 512 * 3
    assert packed.bounded == 512 * 2 + packed.surveyed
    assert summary(MILLION // 8, MILLION // 8, window=(128, 0), **rule).surveyed == 1024 * 2 - 1


@pytest.mark.emulated
@pytest.mark.parametrize("rule", ["segments", "mod"])
def test_documents_cost_what_they_leave_visible(rule):
    lines, ids = 2048, np.arange(2048 * TILE, dtype=np.int32) // 256
    mod = cuflash.MaskMod(same_document, ids=ids[None], lag=0)
    options = {"segment_ids": ids} if rule == "segments" else {"mask_mod": mod}
    found = summary(len(ids), len(ids), causal=True, **options)
    assert found.surveyed == 0
    assert found.bounded <= lines * (lines // 64 + 32)  # the band's words, and one word's tiles
    assert found.walk(2001, range(2002)) == ({2000: False, 2001: False}, 2)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("mod", "per_line"),
    [
        (cuflash.MaskMod("kv_pos >= 0"), 0),
        (lambda b, h, i, j: (j <= i) & ((j < 4) | (i - j < 1000)), 4),
        (lambda b, h, i, j: (abs(i // 128 - j // 128) <= 2) & (abs(i % 128 - j % 128) <= 32), 5),
    ],
    ids=["always", "sinks and a window", "neighbourhood"],
)
def test_a_mod_is_asked_about_pairs_only_in_the_tiles_that_it_cuts(mod, per_line):
    lines = 512
    found = summary(lines * TILE, lines * TILE, mask_mod=mod)
    walks = [found.walk(line, range(lines))[0] for line in range(lines)]
    assert found.surveyed == sum(sum(walk.values()) for walk in walks) <= per_line * lines
    assert found.bounded <= lines * (lines // 32 + 32 * min(per_line, 3))


def test_only_a_large_map_takes_extremes_and_never_a_frugal_one():
    def plan(tokens, **more):
        found, ids = [], np.zeros(tokens, np.int32)
        forward(tokens, tokens, lambda plan, _: found.append(plan), segment_ids=ids, **more)
        return found[0]

    small, large, frugal = plan(8192), plan(MILLION), plan(MILLION, policy=Policy(frugal=True))
    assert [len(x.kernels) for x in (small, large, frugal)] == [2, 4, 2]
    passes = [{k for k in (*x.kernels, *x.spares) if "passes" in k.file} for x in (small, large)]
    assert passes[0] == passes[1]
    assert frugal.scratch_bytes == (MILLION // TILE) ** 2 // 4
    assert large.scratch_bytes - frugal.scratch_bytes < 1.1 * MILLION


def test_a_window_keeps_the_map_linear():
    rule = {"mask": np.ones((1, 1), bool), "policy": Policy(frugal=True)}
    assert scratch(MILLION, **rule) == (MILLION // TILE) ** 2 // 4
    assert scratch(MILLION, window=(1000, 0), **rule) == MILLION // TILE * 2 * 8


@pytest.mark.emulated
def test_a_walk_passes_over_a_gap_in_one_step():
    blocks = np.zeros((1, MILLION // TILE), bool)
    blocks[0, [0, 5000]] = True
    mask = cuflash.BlockMask(blocks)
    found = summary(12 * TILE, MILLION, device=emulator.HOPPER, block_mask=mask)
    assert found.surveyed == 0
    assert found.walk(7, range(MILLION // TILE)) == ({0: False, 5000: False}, 4)


@on(EMULATED_HOPPER, HOPPER, PORTABLE)
@pytest.mark.parametrize("window", [(None, None), (4200, 9000)])
@pytest.mark.parametrize("lengths", [(20, 21_000), (21_000, 20)])
def test_walks_follow_lines_of_many_words(backend, lengths, window):
    """Pieces of the keys, and a group's heads, begin and end within gaps."""
    long = np.int32(np.isin(np.arange(21_000) // 150, [1, 30, 31, 83, 138]))
    ids = {
        f"segment_ids.{x}": long if n > 20 else np.ones(n, np.int32)
        for x, n in zip("qk", lengths, strict=True)
    }
    options = {
        "window": window,
        "q_offset": (lengths[1] - lengths[0]) // 2,
        "segment_ids": partial(lambda q, k: (q, k)),
    }
    backend.check(Case("bfloat16", (), *lengths, 1, 2, 32, 32, options=options, operands=ids))


@on(EMULATED_HOPPER, HOPPER, PORTABLE)
def test_each_example_has_extremes_of_its_own(backend):
    batch = 3 if backend is EMULATED_HOPPER else 150  # enough for the plan to take them
    ids = {"segment_ids": Segments((batch, 600), 300, ordered=True)}
    arrays = Case("bfloat16", (batch,), 600, 600, 1, 1, 32, 32, operands=ids).arrays()
    results = backend.run(arrays)
    for example in range(batch):  # all at once, the reference would take 10 GB
        found, given = ({name: x[example] for name, x in y.items()} for y in (results, arrays))
        assert_close(found, expect(**given))
