"""Block masks from traced indices, under JAX's transformations."""
# ruff: noqa: E402

import functools
import operator
import pickle

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cuflash import BlockMask
from cuflash.jax import attention
from cuflash.testing._block_lists import Lists, listed
from cuflash.testing._tolerance import Expected, assert_close
from tests.support.jax_calls import attributes, calls_of
from tests.support.jax_variants import both_passes, every_array, expect_of, stacked
from tests.support.meshes import mesh_of, place, run

SIZE, LISTS, BOOLS = (1, 8), "block_mask.indices", "block_mask.blocks"
OPTIONS = {"block_mask": functools.partial(listed, keys=40, block_size=SIZE)}
PLAIN = ("q", "k", "v", "dout", "dlse")
step = functools.partial(both_passes, options=OPTIONS)


def draw(seed=0, heads=4, rows=(2, 2, 24)):
    arrays = {name: every_array(seed, heads=heads)[name] for name in PLAIN}
    return arrays | {LISTS: Lists((*rows, 3), 5, wild=True)(np.random.default_rng(seed))}


def test_blocks_that_top_k_chose_have_gradients_and_no_grid():
    arrays = draw()
    merit = np.random.default_rng(0).random((2, 2, 24, 5), np.float32)

    def choose(arrays, merit):
        return step(arrays | {LISTS: jax.lax.top_k(merit, 2)[1]})

    best = {LISTS: np.argsort(merit)[..., -2:]}
    assert_close(jax.jit(choose)(arrays, merit), expect_of(arrays | best, OPTIONS))
    for call in calls_of(choose, arrays, merit):
        assert (call["operands"]["choices"], call["options"]["key_blocks"]) == ((2, 2, 24, 2), 5)
    assert "bool" not in str(jax.make_jaxpr(choose)(arrays, merit))


def test_a_call_without_lists_names_no_option_of_theirs():
    """So a release that lacks them can run it."""
    (text,) = attributes(jax.jit(attention).lower(*(draw()[name] for name in "qkv")))
    assert "key_blocks" not in text


@pytest.mark.parametrize("mapped", [(LISTS,), PLAIN], ids=["lists", "the-rest"])
def test_a_mapped_call_is_each_call_alone(mapped):
    shared, *others = (draw(seed, rows=(2, 24)) for seed in range(4))
    calls = [shared | {name: own[name] for name in mapped} for own in others]
    given = shared | {name: np.stack([call[name] for call in calls]) for name in mapped}
    axes = {name: 0 if name in mapped else None for name in given}
    expected = stacked([expect_of(call, OPTIONS) for call in calls])
    assert_close(jax.jit(jax.vmap(step, (axes,)))(given), expected)


@pytest.mark.parametrize(
    ("kind", "devices", "heads", "form"),
    [
        (AxisType.Auto, 2, 2, LISTS),
        (AxisType.Explicit, 2, 8, LISTS),
        (AxisType.Explicit, 4, 2, LISTS),
        (AxisType.Auto, 4, 2, BOOLS),
    ],
    ids=["by-key-head", "by-query-head", "more-devices-than-key-heads", "bools"],
)
def test_heads_are_split_with_their_blocks(kind, devices, heads, form):
    arrays, options = draw(heads=8, rows=(2, heads, 24)), OPTIONS
    if form == BOOLS:
        arrays[BOOLS] = listed(arrays.pop(LISTS), 40, SIZE).blocks
        options = {"block_mask": functools.partial(BlockMask, block_size=SIZE)}
    split = PLAIN if devices == 2 else ("q", "dout", "dlse")
    specs = dict.fromkeys(split, P(None, None, "x")) | {form: P(None, "x") if devices == 2 else P()}
    given = place(arrays, mesh_of(kind, x=devices), specs)
    results, collectives = run(functools.partial(both_passes, options=options), given)
    expected = expect_of(arrays, options)
    assert collectives == (set() if devices == 2 else {"all-reduce"})
    for name in ("dk", "dv") if collectives else ():  # each device rounds its share of the sum
        value, error = expected[name]
        expected[name] = Expected(value, error + 2.0**-8 * abs(value).max())
    assert_close(results, expected)


@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P(None, None, "x")], ids=str)
@pytest.mark.parametrize("combine", [operator.and_, operator.or_])
def test_sharded_lists_combine_and_give_their_grid(combine, spec):
    lists, mesh = draw()[LISTS], mesh_of(AxisType.Explicit, x=2)
    grid = BlockMask(np.random.default_rng(0).random((4, 24, 5)) < 0.5, SIZE)

    def grids(lists):
        mask = listed(lists, 40, SIZE)
        others = (mask, BlockMask.from_indices([0, 3], 40, block_size=SIZE), grid)
        return [combine(mask, other).blocks for other in others]

    expected = grids(lists)
    with jax.set_mesh(mesh):
        for function in (grids, jax.jit(grids)):
            for found, right in zip(function(jax.device_put(lists, spec)), expected, strict=True):
                np.testing.assert_array_equal(found, right)


def test_an_exported_program_takes_new_lists():
    pytest.importorskip("flatbuffers")
    allow = [jax.export.DisabledSafetyCheck.custom_call("cuflash")]
    saved = jax.export.export(jax.jit(step), disabled_checks=allow)(draw()).serialize()
    assert_close(jax.export.deserialize(saved).call(draw(1)), expect_of(draw(1), OPTIONS))


def test_a_mask_is_a_pytree_of_its_indices():
    traces, inputs = [], {name: draw()[name] for name in "qkv"}

    @jax.jit
    def attend(mask):
        traces.append(repr(mask))
        return attention(
            **inputs, block_mask=mask | BlockMask.from_indices([0], 40, block_size=SIZE)
        )

    for lists in (draw(seed)[LISTS].clip(-1, 4) for seed in (1, 2)):
        mask = BlockMask.from_indices(lists, 40, block_size=SIZE)
        with_first = {LISTS: np.pad(lists, [(0, 0)] * 3 + [(0, 1)])}
        assert_close({"out": attend(mask)}, expect_of(inputs | with_first, OPTIONS))
    assert traces == ["<BlockMask of (2, 2, 24, 5) blocks, each (1, 8), in lists of 3>"]
    ((path, _),) = jax.tree.leaves_with_path(mask)
    assert jax.tree_util.keystr(path) == ".indices"
    labels = pickle.loads(pickle.dumps(jax.tree.map(lambda _: "frozen", mask)))
    assert jax.tree.structure(labels) == jax.tree.structure(mask)
    assert "frozen" in repr(labels)
