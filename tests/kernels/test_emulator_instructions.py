"""Holds the emulator to the hardware: both run the same probes, and must give the same answers.

The answers are stated here in NumPy, so each side can be checked where the other is missing.
"""

import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cuflash._core.plan import Kernel, Launch, Plan, TensorMap
from cuflash._core.view import Pointer
from cuflash._cuda import compile as compiler
from cuflash._cuda.device import UnavailableError, find_device, import_cupy, nvrtc_version
from cuflash._cuda.launch import Program
from tests.support import emulator
from tests.support.emulator import probes

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "float": np.float32}
WIDTHS = (16, 96, 256)
WARP = Kernel("probes/warp.cu", (), "sm_80", 32, 512)
COPIES = Kernel("probes/copies.cu", (), "sm_90a", 384, 3088)
WGMMA = {
    name: Kernel(
        "probes/wgmma.cu",
        (("Element", name),),
        "sm_90a",
        128,
        131080,
        tuple((name, n) for n in WIDTHS),
    )
    for name in ("f16", "bf16")
}
LANES = np.arange(32)


@pytest.fixture(autouse=True)
def _find_probes(monkeypatch):
    probes.install(monkeypatch)


def run_on_gpu(plan, arrays):
    if plan.kernels[0].arch == "sm_90a" and find_device().arch != 90:
        pytest.skip("the probe needs a Hopper GPU")
    cupy = import_cupy()
    copies = {name: cupy.asarray(array.view(np.uint8)) for name, array in arrays.items()}
    Program(plan, 0).run({name: copy.data.ptr for name, copy in copies.items()}, 0)
    for name, copy in copies.items():
        arrays[name].view(np.uint8)[...] = copy.get()


@pytest.fixture(
    params=[
        pytest.param("emulator", marks=pytest.mark.emulated),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def launch(request):
    """Runs one block. Fields that are arrays go in as pointers; `mapped` is for tensor maps."""
    run = (
        run_on_gpu if request.param == "gpu" else functools.partial(emulator.run, read=probes.read)
    )

    def launch(kernel, mapped=None, **fields):
        arrays = {name: x for name, x in fields.items() if isinstance(x, np.ndarray)}
        step = Launch(kernel, 1, fields | {name: Pointer(name) for name in arrays})
        run(
            Plan((step,), 0, "probe", ()), arrays if mapped is None else arrays | {"mapped": mapped}
        )

    return launch


def random_words(*shape):
    return np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)


def small_integers(shape, name, seed=0):
    """Their products and sums are exact, however they are rounded."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(TYPES[name])


def a_fragments(a):
    """(warps * 16, steps * K) -> (thread, step * 4) registers of A."""
    words = np.ascontiguousarray(a).view(np.uint32).reshape(len(a) // 16, 2, 8, -1, 2, 4)
    return words.transpose(0, 2, 5, 3, 4, 1).reshape(2 * len(a), -1).copy()


def from_accumulators(d):
    """(register, thread) -> the (warps * 16, N) matrix."""
    return (
        d.reshape(len(d) // 4, 2, 2, -1, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(-1, 2 * len(d))
    )


def try_warp(launch, part, rows, **fields):
    results = np.zeros((rows, 32), np.uint32)
    launch(WARP, part=part, results=results, **fields)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [WARP, COPIES, WGMMA["bf16"]], ids=lambda kernel: kernel.name)
def test_probe_compiles_for_the_gpu(kernel):
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(str(error))
    assert compiler.inspect(kernel).problems == []


def test_shuffles_votes_bits_and_atomics(launch):
    words, total, tickets = random_words(32, 4), np.ones(1, np.float32), LANES.astype(np.int32)
    results = try_warp(launch, 0, 9, words=words, total=total, tickets=tickets)
    x = words[:, 0]
    shifted = [int(word) << lane & 0xFFFFFFFF for lane, word in enumerate(x)]
    expected = [
        x[(5 * LANES + 3) % 32],
        x[LANES ^ 9],
        np.full(32, ((x & 1) << LANES).sum()),
        np.full(32, 1),
        np.full(32, 2),
        words.view(np.uint8)[:, [2, 4, 7, 1]].copy().view(np.uint32)[:, 0],
        np.bitwise_count(x),
        [(word & -word).bit_length() for word in shifted],
        LANES,
    ]
    assert_array_equal(results, expected)
    assert_array_equal(tickets, LANES + 3)
    assert total == 1 + LANES.sum()


def test_rounding_and_approximate_functions(launch):
    rng = np.random.default_rng(0)
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25, 65519, 65520]
    special = [0, -0.0, np.inf, -np.inf, np.nan, -125, -127, 128]
    spread = rng.standard_normal(240) * 2.0 ** rng.integers(-28, 18, 240)
    x = np.concatenate([ties, special, spread]).astype(np.float32)
    results = try_warp(launch, 1, 8 * 11, reals=x, rounds=8)
    results = results.reshape(8, 11, 32).swapaxes(0, 1).reshape(11, -1)
    floats = results.view(np.float32)
    with np.errstate(all="ignore"):
        for row, dtype in ((0, np.float16), (3, ml_dtypes.bfloat16)):
            assert_array_equal(floats[row], x.astype(dtype).astype(np.float32))
            assert_array_equal(floats[row + 1], 1)
            assert_array_equal(results[row + 2], np.ones(1, dtype).view(np.uint16)[0])
        assert_allclose(
            floats[6],
            np.where(x < -126, 0, np.exp2(x, dtype=float).astype(np.float32)),
            rtol=2**-21,
        )
        assert_allclose(floats[7], np.log2(x, dtype=float), rtol=2**-21, atol=2**-21)
        assert_allclose(floats[8], 1 / x, rtol=2**-22)
    assert_array_equal(floats[9:], [np.fmax(x, 1), np.fmin(x, 1)])


def test_cp_async_and_ldmatrix(launch):
    words = random_words(32, 4)
    results = try_warp(launch, 2, 8, words=words)
    words[5] = 0
    matrices = words[::-1].view(np.uint16).reshape(4, 8, 8)
    assert_array_equal(results.view(np.uint16).reshape(2, 4, 8, 8), [matrices, matrices.mT])


@pytest.mark.parametrize(("part", "name"), list(enumerate(TYPES, start=3)))
def test_mma(launch, part, name):
    depth = 32 // np.dtype(TYPES[name]).itemsize
    a, b = small_integers((16, depth), name), small_integers((8, depth), name, seed=1)
    words = np.zeros((64, 4), np.uint32)
    words[:32] = a_fragments(a)
    words[32:, :2] = b.view(np.uint32).reshape(8, 2, 4).mT.reshape(32, 2)
    if name == "float":
        words |= 0x1FFF  # below TF32, and dropped without rounding
    d = try_warp(launch, part, 4, words=words).view(np.float32) - [[1], [2], [3], [4]]
    assert_array_equal(from_accumulators(d), a.astype(float) @ b.astype(float).T)


def test_mma_of_doubles(launch):
    a, b = small_integers((16, 8), "float"), small_integers((8, 8), "float", seed=1)
    words = np.zeros((64, 4), np.uint32)
    words[:32] = a_fragments(a)
    words[32:, :2] = b.view(np.uint32).reshape(8, 2, 4).mT.reshape(32, 2)
    d = try_warp(launch, 6, 4, words=words).view(np.float32) - [[1], [2], [3], [4]]
    assert_array_equal(from_accumulators(d), a @ b.T)


@pytest.mark.parametrize("corner", [(0, 0, 0), (64, 13, 2), (-8, -3, 1), (0, 0, 3)], ids=str)
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_tma_bulk_load_stmatrix_and_barriers(launch, swizzle, corner):
    columns = swizzle // 2 or 64
    rows = 1024 // columns
    storage = random_words(20 * 48).view(np.uint16)
    shape, strides = (75, 20, 3), (192, 16)  # planes overlap, and a row ends inside 16 bytes
    tensor = TensorMap(
        Pointer("mapped"), 2, shape, strides, (columns, rows, 1), swizzle, storage.nbytes
    )
    words, image, total = (
        random_words(32, 4),
        np.zeros((192, 4), np.uint32),
        np.zeros(4, np.float32),
    )
    fields = {"words": words, "image": image, "total": total}
    launch(COPIES, storage, map=tensor, corner=corner, box_bytes=2048, **fields)

    x, y, z = corner[0] + np.arange(columns), corner[1] + np.arange(rows)[:, None], corner[2]
    inside = (x >= 0) & (x < 75) & (y >= 0) & (y < 20) & (z < 3)
    box = np.where(inside, storage.take(x + 96 * y + 8 * z, mode="clip"), 0)
    chunks = np.arange(128)
    swizzled = chunks ^ (chunks // 8 % (swizzle // 16 or 1))
    assert_array_equal(image[swizzled].view(np.uint16).reshape(box.shape), box)
    assert_array_equal(image[128:160], words)
    assert_array_equal(image[160:][::-1], words.T.reshape(32, 4))
    assert_array_equal(total, [256, 512, 768, 1024])


def descriptors(swizzle, first):
    """Of the 256 x 256 tile's rows, and of its columns, from `first` on."""

    def describe(row, column, leading):
        start = 2 * column // swizzle * 256 * swizzle + row * swizzle + 2 * column % swizzle
        mode = {128: 1, 64: 2, 32: 3}[swizzle]
        return start // 16 | leading // 16 << 16 | 8 * swizzle // 16 << 32 | mode << 62

    return {
        "plain": [describe(first, k, 16) for k in range(0, 64, 16)],
        "transposed": [describe(k, first, 256 * swizzle) for k in range(0, 64, 16)],
    }


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("name", WGMMA)
def test_wgmma(launch, name, swizzle):
    tile, held = small_integers((256, 256), name), small_integers((64, 64), name, seed=1)
    box = (swizzle // 2, 256, 1)
    results = np.ones((3 * sum(WIDTHS), 128), np.float32)
    launch(
        WGMMA[name],
        tile,
        map=TensorMap(
            Pointer("mapped"), 2, (256, 256, 1), (512, tile.nbytes), box, swizzle, tile.nbytes
        ),
        panel_columns=box[0],
        a=descriptors(swizzle, 64),
        b=descriptors(swizzle, 0),
        fragments=a_fragments(held),
        results=results,
    )
    x = tile.astype(float)
    lefts = {
        "plain": x[64:128, :64],
        "transposed": x.T[64:128, :64],
        "registers": held.astype(float),
    }
    rights = {"plain": x.T[:64], "transposed": x[:64]}
    for n, a, b in itertools.product(WIDTHS, lefts, rights):
        d, results = np.split(results, [n // 2])
        expected = lefts[a] @ rights[b][:, :n] + (a == "registers")
        assert_array_equal(from_accumulators(d), expected, f"N = {n}, A {a}, B {b}")


def multiply_bytes(launch, tile):
    """The first 64 rows times the others, with those in shared memory and then in registers."""
    (rows, columns), name = tile.shape, "s8" if tile.dtype == np.int8 else "e4m3"
    width, panel = rows - 64, math.gcd(columns, 128)
    constants = (("Element", name), ("kColumns", columns), ("kWidth", width))
    kernel = Kernel("probes/bytes.cu", constants, "sm_90a", 128, 2**16, ((name, width),))
    box, strides = (panel, rows, 1), (columns, tile.size)
    tensor = TensorMap(Pointer("mapped"), 1, (columns, rows, 1), strides, box, panel, tile.size)
    results = np.zeros((2, width // 2, 128), np.int32 if name == "s8" else np.float32)
    launch(kernel, tile, map=tensor, fragments=a_fragments(tile[:64]), results=results)
    return [from_accumulators(d) for d in results]


@pytest.mark.parametrize("columns", [96, 64, 256])
def test_wgmma_of_integers(launch, columns):
    tile = random_words(64 + 128, columns // 4).view(np.int8)
    for d in multiply_bytes(launch, tile):
        assert_array_equal(d, tile[:64].astype(int) @ tile[64:].astype(int).T)


def truncated_product(a, b):
    """a b^T as the tensor cores sum FP8: 32 terms at a time, to 13 bits below the largest."""

    def power(x, lowest=0.0):
        return np.where(x == 0, 0, np.maximum(np.ldexp(0.5, np.frexp(x)[1]), lowest))

    def cut(x, top):
        unit = np.maximum(top, 2.0**-100) / 2**13
        return np.trunc(x / unit) * unit

    total = np.zeros((len(a), len(b), 1))
    for k in range(0, a.shape[1], 32):
        x, y = a[:, None, k : k + 32].astype(float), b[:, k : k + 32].astype(float)
        top = (power(x, 2**-6) * power(y, 2**-6)).max(-1, keepdims=True)
        top = np.maximum(top, power(total))
        total = cut(total, top) + cut(x * y, top).sum(-1, keepdims=True)
        total = cut(total, power(total))
    return total[..., 0]


def test_wgmma_of_fp8_truncates_its_sums(launch):
    rng, shape = np.random.default_rng(0), (64 + 72, 128)
    sizes = 2.0 ** rng.integers(-9, 4, (shape[0], 1)) * 2.0 ** rng.integers(-3, 4, shape)
    tile = (rng.uniform(-2, 3, shape) * sizes).astype(ml_dtypes.float8_e4m3fn)
    for d in multiply_bytes(launch, tile):
        assert_array_equal(d, truncated_product(tile[:64], tile[64:]))
