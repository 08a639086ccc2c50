"""`BlockMask`: its patterns, its conversions and its picture."""

import copy
import io
import operator
import pickle
import tracemalloc

import numpy as np
import pytest

import cuflash
from cuflash import BlockMask, MaskMod, _block_mask
from cuflash.testing._calls import to_gpu

PREFIX = np.array([0, 41], np.int32)
EXPRESSION = "kv_pos < prefix[example] || abs(q_pos - kv_pos) <= 3 * head"


def twin(example, head, q_pos, kv_pos, prefix):
    return (kv_pos < prefix[example]) | (abs(q_pos - kv_pos) <= 3 * head)


def rows(mask):
    return ["".join(".#"[int(live)] for live in row) for row in mask.blocks]


def any_by_block(dense, height, width):
    queries, keys = dense.shape[-2:]
    blocks = [
        [dense[..., i : i + height, j : j + width].any((-2, -1)) for j in range(0, keys, width)]
        for i in range(0, queries, height)
    ]
    return np.moveaxis(np.array(blocks), (0, 1), (-2, -1))


def test_local_global():
    mask = BlockMask.local_global(4 * 128 + 1)
    assert rows(mask) == ["#####", "###..", "####.", "#.###", "#..##"]
    assert (mask.block_size, mask.density) == ((128, 128), 19 / 25)
    assert repr(mask) == "<BlockMask of (5, 5) blocks, each (128, 128), 76.0% live>"


def test_strided():
    mask = BlockMask.strided(5 * 16, stride=3, radius=0, block_size=16)
    assert rows(mask) == ["#..#.", ".#..#", "..#..", "#..#.", ".#..#"]


def test_butterfly():
    assert rows(BlockMask.butterfly(5, block_size=1)) == [
        "###.#",
        "##.#.",
        "#.##.",
        ".###.",
        "#...#",
    ]


def test_and_and_or_broadcast():
    by_row, by_column = BlockMask([[True], [False]], 8), BlockMask([False, True], (8, 8))
    assert rows(by_row & by_column) == [".#", ".."]
    assert rows(by_row | by_column) == ["##", ".#"]


def test_host_blocks_cannot_change():
    blocks = np.eye(2, dtype=bool)
    mask = BlockMask(blocks)
    blocks[0, 1] = True
    assert rows(mask) == ["#.", ".#"]
    for each in (mask, copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        with pytest.raises(ValueError, match="read-only"):
            each.blocks[0, 1] = True


@pytest.fixture(params=["numpy", "jax", pytest.param("cupy", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "jax":
        return pytest.importorskip("jax.numpy").asarray
    return to_gpu if request.param == "cupy" else np.asarray


@pytest.mark.parametrize("shape", [(32, 48), (2, 3, 37, 50), (2, 1, 1, 50), (5, 7)])
def test_from_dense(place, shape):
    dense = np.random.default_rng(0).random(shape) < 0.01
    mask, expected = (
        BlockMask.from_dense(place(dense), block_size=(16, 8)),
        any_by_block(dense, 16, 8),
    )
    assert type(mask.blocks) is type(place(dense))
    assert mask.blocks.tolist() == expected.tolist()
    assert mask.density == expected.mean()
    assert (BlockMask(~expected, (16, 8)) | mask).density == 1


LISTS = np.int32([[[3, 0, 3], [-1, -1, -1]], [[1, -1, 2], [2, 2, 2]]])
GRID = np.bool_([[[1, 0, 0, 1], [0, 0, 0, 0]], [[0, 1, 1, 0], [0, 0, 1, 0]]])


def from_lists(lists, keys=30):
    return BlockMask.from_indices(lists, keys, block_size=(1, 8))


def test_from_indices(place):
    wild = LISTS if place is np.asarray else np.where(LISTS < 0, np.int32([4, -2, 2**30]), LISTS)
    mask = from_lists(place(wild))
    assert type(mask.indices) is type(mask.blocks) is type(place(wild))
    assert (mask.blocks.tolist(), mask.key_blocks) == (GRID.tolist(), 4)
    assert repr(mask) == "<BlockMask of (2, 2, 4) blocks, each (1, 8), in lists of 3, 31.2% live>"
    assert pickle.loads(pickle.dumps(mask)).blocks.tolist() == GRID.tolist()
    assert from_lists(place(wild[..., :0])).density == 0


def test_host_indices_of_any_integer_type_are_copied():
    lists = np.uint8([3, 0])
    mask, lists[0] = from_lists(lists), 1
    assert (mask.indices.dtype, mask.indices.tolist()) == (np.int32, [3, 0])
    assert not mask.indices.flags.writeable
    assert from_lists([]).indices.dtype == np.int32


@pytest.mark.parametrize("combine", [operator.and_, operator.or_])
def test_lists_combine_as_their_grids_do(place, combine):
    four_heads = np.random.default_rng(0).random((4, 1, 4)) < 0.5
    grids = (BlockMask(x, (1, 8)) for x in (GRID[0], [[True], [False]], True, place(four_heads)))
    mask = from_lists(place(LISTS))
    for other in (from_lists([3, 1]), from_lists([]), *grids):
        grid = GRID.repeat(2 if other.blocks.ndim == 3 else 1, axis=0)
        expected = combine(grid, np.bool_(other.blocks.tolist())).tolist()
        for both in (combine(mask, other), combine(other, mask)):
            assert (both.indices.dtype, both.blocks.tolist()) == (np.int32, expected)


def test_long_lists_intersect_in_memory_that_follows_their_length(place):
    lists = np.random.default_rng(0).integers(-1, 2000, (2, 8, 1000), np.int32)
    a, b = (from_lists(x, 16000) for x in lists)
    tracemalloc.start()
    a & b
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * lists.nbytes
    both = from_lists(place(lists[0]), 16000) & b
    assert both.blocks.tolist() == (a.blocks & b.blocks).tolist()


def test_a_pickle_of_a_mask_that_knew_no_indices_still_opens():
    mask = BlockMask(GRID)
    del mask._key_blocks
    again = pickle.loads(pickle.dumps(mask))
    assert (again.indices, again.blocks.tolist()) == (None, GRID.tolist())


def by_attention(mod, queries, keys, *, batch_shape, heads, q_offset, block_size):
    """The GPU's method, on NumPy arrays."""
    shape, offset = (
        (*batch_shape, heads, queries, keys),
        keys - queries if q_offset is None else q_offset,
    )
    return BlockMask(
        _block_mask._blocks_by_attention(np, mod, shape, offset, block_size), block_size
    )


def without_twin(mod, *sizes, **keywords):
    return BlockMask.from_mask_mod(MaskMod(EXPRESSION, prefix=PREFIX), *sizes, **keywords)


@pytest.mark.parametrize(
    "convert",
    [BlockMask.from_mask_mod, by_attention, pytest.param(without_twin, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize(("keys", "q_offset", "size"), [(90, None, (16, 8)), (600, 500, (32, 2))])
def test_from_mask_mod(convert, keys, q_offset, size):
    mod = MaskMod(EXPRESSION, numpy=twin, prefix=PREFIX)
    mask = convert(mod, 70, keys, batch_shape=(2,), heads=3, q_offset=q_offset, block_size=size)
    example, head, i, j = np.ogrid[:2, :3, :70, :keys]
    dense = twin(example, head, i + (q_offset or keys - 70), j, PREFIX)
    assert mask.blocks.tolist() == any_by_block(dense, *size).tolist()


def test_a_constant_mod_converts():
    mask = BlockMask.from_mask_mod(MaskMod("1", numpy=lambda: 1), 200, 300)
    assert mask.blocks.tolist() == [[[True] * 3] * 2]


def test_empty_blocks_are_not_computed():
    tiles = []

    def count(score, q_pos, kv_pos):
        tiles.append((q_pos.min() // 128, kv_pos.min() // 128))
        return score

    q, mask = np.ones((1024, 1, 8)), BlockMask.butterfly(1024)
    cuflash.attention(q, q, q, block_mask=mask, score_mod=cuflash.ScoreMod("score", numpy=count))
    assert np.array_equal(tiles, np.argwhere(mask.blocks))


@pytest.mark.gpu
def test_host_and_device_blocks_give_the_same_bits():
    q = to_gpu(np.random.default_rng(0).standard_normal((600, 2, 64)).astype(np.float16))
    host = BlockMask.butterfly(600)
    masks = (host, host, BlockMask(to_gpu(host.blocks)))
    assert len({cuflash.attention(q, q, q, block_mask=mask).tobytes() for mask in masks}) == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: BlockMask(np.eye(2)), TypeError, "blocks has dtype float64.*bool"),
        (lambda: BlockMask("x"), TypeError, "blocks is of type str"),
        (lambda: BlockMask([True], (0, 8)), ValueError, "block_size is 0.*at least 1"),
        (lambda: BlockMask([True], (8, 8, 8)), ValueError, r"block_size is \(8, 8, 8\)"),
        (lambda: BlockMask([True], 8.0), TypeError, "block_size is 8.0.*integer"),
        (lambda: BlockMask([True]) & BlockMask([True], 8), ValueError, r"\(128, 128\) and \(8, 8"),
        (lambda: BlockMask([True] * 2) | BlockMask([True] * 3), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: from_lists([[0]] * 2) & from_lists([[0]] * 3), ValueError, r"\(2, 4\) and \(3, 4"),
        (lambda: BlockMask([True]) | np.ones(1, bool), TypeError, "not with ndarray"),
        (lambda: from_lists([0, 4]), ValueError, "indices holds 4; it must be from -1 to 3"),
        (lambda: from_lists([-2]), ValueError, "indices holds -2"),
        (lambda: from_lists([2**32]), ValueError, "indices holds 4294967296"),
        (lambda: from_lists([0], keys=0), ValueError, "indices holds 0.*from -1 to -1"),
        (lambda: from_lists([0.0]), TypeError, "indices has dtype float64"),
        (lambda: from_lists([True]), TypeError, "indices has dtype bool"),
        (lambda: from_lists([[0], [0, 1]]), TypeError, "indices must be an array of integers"),
        (lambda: from_lists(None), TypeError, "indices is of type NoneType"),
        (lambda: from_lists(0), ValueError, r"indices has shape \(\)"),
        (lambda: from_lists([0], keys=3.0), TypeError, "keys is 3.0"),
        (lambda: from_lists([0]) | from_lists([0], keys=8), ValueError, "4 and 1 key blocks"),
        (lambda: BlockMask([True] * 3, (1, 8)) & from_lists([0]), ValueError, "4 and 3 key blocks"),
        (lambda: BlockMask.strided(512, stride=0), ValueError, "stride is 0"),
        (lambda: BlockMask.local_global(512, radius=-1), ValueError, "radius is -1"),
        (lambda: BlockMask.from_dense(np.ones(4, bool)), ValueError, r"mask has shape \(4,\)"),
        (lambda: BlockMask.from_mask_mod("1", 4, 4), TypeError, "mask_mod is of type str"),
    ],
)
def test_a_bad_block_mask_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def read_png(data):
    return pytest.importorskip("matplotlib.image").imread(io.BytesIO(data)).mean(axis=-1)


def test_the_picture_is_darker_where_more_heads_attend():
    picture = read_png(BlockMask([[[True, True, False]], [[True, False, False]]])._repr_png_())
    assert picture.shape == (128, 384)
    both, one, neither = picture[64, 64::128]
    assert both < one < neither


def test_the_picture_of_lists_is_that_of_their_grid_with_queries_to_scale():
    square = BlockMask.from_indices(LISTS, 30, block_size=8)
    assert square._repr_png_() == from_lists(LISTS.repeat(8, axis=1))._repr_png_()
    assert square._repr_png_() == BlockMask(GRID)._repr_png_()
    tall = from_lists(np.arange(2**18)[:, None] // 8, keys=2**18)  # whose grid would take 8 GiB
    assert max(read_png(tall._repr_png_()).shape) <= 384


@pytest.mark.parametrize("shape", [(2000, 2000), (1, 5000)])
def test_a_picture_is_bounded(shape):
    data = BlockMask(np.random.default_rng(0).random(shape) < 0.5)._repr_png_()
    assert max(read_png(data).shape) <= 384
    assert len(data) < 250_000
