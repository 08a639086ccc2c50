"""Compiles kernel variants with NVRTC, and fails on a spill or a "Potential Performance Loss".

    python -m tests.tools.compile_variants [--all] [WORD ...]

The variants are those that real calls plan. By default the calls cover every kernel file, every
tile shape and every feature, and take the architectures in turn, so that CI has time for them.
`--all` plans every call for every architecture. Words keep the calls whose label has all of them.
"""

import argparse
import itertools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np

import cuflash
from cuflash._core.datasheets import named_device
from cuflash._cuda import compile as compiler
from cuflash.testing import _mods as mods
from cuflash.testing._tangents import derivatives
from tests.support import executors
from tests.support.executors import plans_of

FP8 = ml_dtypes.float8_e4m3fn
BFLOAT16 = ml_dtypes.bfloat16
DEVICES = {
    named_device(name).arch: named_device(name)
    for name in ("A100", "RTX 3090", "RTX 4090", "H100", "B200", "RTX 5090")
}
TOKENS, HEADS = 4096, 4
HEAD_DIMS = [(dim, dim) for dim in range(32, 257, 32)] + [(192, 128), (64, 256), (256, 64)]

_LENGTHS = np.zeros(2, np.int32)
_PER_HEAD = np.zeros(HEADS, np.float32)
FEATURES = {
    "lengths and segments": {
        "kv_lengths": _LENGTHS,
        "segment_ids": np.zeros((2, TOKENS), np.int32),
    },
    "softcap": {"softcap": 30.0},
    "alibi and sinks": {"alibi_slopes": _PER_HEAD, "sinks": _PER_HEAD},
    "bias": {"bias": np.zeros((HEADS, 1, TOKENS), BFLOAT16)},
    "dropout": {"dropout": 0.1, "seed": 0},
    "deterministic": {"deterministic": True},
    "high": {"precision": "high"},
    "mods": {
        "score_mod": mods.TABLE(table=np.zeros((HEADS, 9), np.float32), gain=1.0, reach=4),
        "mask_mod": mods.PREFIX(prefix=_LENGTHS),
    },
}
TRAINED = {
    "table": lambda s, b, h, i, j, w: s + w[h, np.clip(j - i, -128, 128) + 128],
    "temperature": lambda s, b, h, i, j, w: s * w[0, h],
    "gate": lambda s, b, h, i, j, w: s + w[h, i] - w[h, j],
}
TRACED = {
    "traced window": {"window": np.zeros(2, np.int32)},
    "traced scale": {"scale": _PER_HEAD[:, None, None]},
    "traced scales": {"scale": np.zeros(TOKENS, np.float32)},
}


def differentiated(q, k, v, wrt=None, **options):
    cuflash.attention(q, k, v, causal=True, **options)
    _, backward = cuflash.attention_vjp(q, k, v, causal=True, **options)
    backward(np.empty((*q.shape[:-1], v.shape[-1]), q.dtype), wrt=wrt)


def attention(dtype, dims, tokens=TOKENS, group=1, **options):
    q, v = (np.empty((2, tokens, HEADS, dim), dtype) for dim in dims)
    return partial(differentiated, q, q[:, :, ::group], v[:, :, ::group], **options)


def eight_bits(dtype, dims, **options):
    return partial(cuflash.attention, *attention(dtype, dims).args, precision="8bit", **options)


def choosing(call, block_size):
    """A call that `attention` or `forward` gives, under a block mask's indices."""
    indices = np.zeros((-(-call.args[0].shape[1] // block_size[0]), 4), np.int32)
    return partial(
        call, block_mask=cuflash.BlockMask.from_indices(indices, TOKENS, block_size=block_size)
    )


def trained(name, dim, **options):
    mod = cuflash.ScoreMod(TRAINED[name], w=np.empty((HEADS, TOKENS), np.float32))
    return attention(BFLOAT16, (dim, dim), score_mod=mod, wrt=["w"], **options)


def two_batch_axes(dim, **options):
    q = np.empty((2, 2, TOKENS, HEADS, dim), BFLOAT16).swapaxes(0, 1)  # so they do not merge
    return partial(differentiated, q, q, q, **options)


def placed(call):
    """`call` as one device's part of a larger one, which only sharding and rings ask for."""
    return with_operands(call, origin=np.zeros(4, np.int32))


def with_operands(call, **arrays):
    """`call` with operands that only cuflash.jax passes."""

    def changed():
        with executors.with_operands(**arrays):
            call()

    return changed


def forward(dtype, dim, queries, group=1, page_size=None, keys=TOKENS, **options):
    """Few queries against many keys, which are split."""
    q, k = np.empty((2, queries, group, dim), dtype), np.empty((2, keys, 1, dim), dtype)
    if page_size:
        k = k.reshape(-1, page_size, 1, dim)
        table = np.zeros((2, keys // page_size), np.int32)
        options |= {"page_table": table, "kv_lengths": _LENGTHS}
    return partial(cuflash.attention, q, k, k, **options)


def latent(heads, **options):
    call = forward(BFLOAT16, 576, 1, heads, page_size=64, value_dim=512, **options)
    return partial(cuflash.attention, *call.args[:2], **call.keywords)


def fp8(call):
    """A call that `forward` gives, on an FP8 cache with a scale for each head."""
    q, k, _ = call.args
    cache, scales = np.empty(k.shape, FP8), _PER_HEAD[:1]
    return partial(
        call.func, q, cache, cache.copy(), k_scale=scales, v_scale=scales, **call.keywords
    )


def weights(call):
    """The weights of a call that `attention` or `forward` gives."""
    return partial(cuflash.attention_weights, *call.args[:2], **call.keywords)


def moving(call, directions="t"):
    """Its forward mode and second derivatives likewise."""
    arrays = dict(zip("qkv", call.args, strict=True))
    arrays |= {x + name: array for x in directions for name, array in arrays.items()}
    return partial(derivatives, arrays | {"dout": arrays["q"]}, causal=True, **call.keywords)


def packed_pages(queries=3):
    q, pool = np.empty((queries, HEADS, 128), BFLOAT16), np.empty((512, 16, 1, 128), BFLOAT16)
    indices = {"page_table": np.zeros((2, 256), np.int32), "kv_lengths": _LENGTHS}
    cuflash.attention(q, pool, pool, cu_seqlens=[0, 1, queries], **indices)


def matmul(dtype, m, n, k, **options):
    return partial(cuflash.matmul, np.empty((m, k), dtype), np.empty((k, n), dtype), **options)


def softmax(dtype, shape, axis):
    return partial(cuflash.softmax, np.empty(shape, dtype), axis)


def merge(dtype):
    out, lse = np.empty((8, HEADS, 64), dtype), np.empty((8, HEADS), np.float32)
    return partial(cuflash.merge_attention, [out], [lse])


def rope(dtype, dim, **options):
    return partial(cuflash.rope, np.empty((2, 8, HEADS, dim), dtype), np.arange(8), **options)


def append(dtype, dim):
    k, pools = np.empty((3, HEADS, dim), dtype), np.empty((2, 2, 16, HEADS, dim), dtype)
    indices = {"page_table": [[0], [1]], "kv_lengths": [4, 4], "cu_seqlens": [0, 1, 3]}
    return partial(cuflash.append_kv, *pools, k, k, **indices)


def hopper_calls():
    for dims in [*HEAD_DIMS, (80, 80), (80, 32), (208, 144)]:
        yield f"attention bfloat16 {dims}", attention(BFLOAT16, dims)
    for dim in (64, 128):
        yield f"attention float16 {dim}", attention(np.float16, (dim, dim))
    for dtype in (BFLOAT16, np.float16):  # short sequences take a lower tile
        yield f"attention {np.dtype(dtype).name} short", attention(dtype, (64, 64), tokens=1024)
    for (name, options), dim in itertools.product(FEATURES.items(), (64, 128, 256)):
        yield f"attention {dim} {name}", attention(BFLOAT16, (dim, dim), **options)
    for dim, shape in ((128, (HEADS,)), (128, (2, HEADS)), (64, (2, HEADS))):
        dense = np.empty((*shape, TOKENS, TOKENS), BFLOAT16)
        yield f"attention {dim} dense bias {shape}", attention(BFLOAT16, (dim, dim), bias=dense)
    for dim, size in itertools.product((64, 128), ((1, 64), (64, 64), (64, 128), (128, 128))):
        yield f"attention {dim} choices {size}", choosing(attention(BFLOAT16, (dim, dim)), size)
    fine = cuflash.BlockMask.butterfly(TOKENS, block_size=64)
    yield "attention 64 blocks of 64", attention(BFLOAT16, (64, 64), block_mask=fine)
    yield "attention 512", attention(BFLOAT16, (512, 512))
    yield "latent", latent(16)
    yield "latent paired", latent(128)
    for dim, page_size in ((64, None), (128, 16), (256, 16), (512, None)):
        yield f"fp8 prefill {dim}", fp8(forward(BFLOAT16, dim, TOKENS, HEADS, page_size))
    for dims in ((64, 64), (128, 128), (192, 128), (256, 256)):
        yield f"8bit {dims}", eight_bits(BFLOAT16, dims)
    yield "8bit lengths", eight_bits(np.float16, (128, 128), kv_lengths=_LENGTHS, sinks=_PER_HEAD)
    features = FEATURES["lengths and segments"] | FEATURES["softcap"] | FEATURES["dropout"]
    yield "8bit features", eight_bits(BFLOAT16, (128, 128), **features)
    yield "derivatives 64", moving(attention(BFLOAT16, (64, 64)))
    yield "derivatives 128", moving(attention(BFLOAT16, (128, 128)), "tu")
    yield "prefill paged beside decoding", partial(packed_pages, TOKENS)
    yield "attention 64 long", attention(BFLOAT16, (64, 64), tokens=2**17)
    yield (
        "attention 128 long forward",
        partial(cuflash.attention, *attention(BFLOAT16, (128, 128), 2**17).args),
    )
    for name in TRAINED:
        yield f"attention 128 trained {name}", trained(name, 128)
    yield "attention 128 max", attention(BFLOAT16, (128, 128), return_max=True)
    yield "attention 64 trained deterministic", trained("gate", 64, deterministic=True)
    for name, arrays in TRACED.items():
        yield f"attention 128 {name}", with_operands(attention(BFLOAT16, (128, 128)), **arrays)
    for dim in (64, 128, 256):
        yield f"attention float16 {dim} high", attention(np.float16, (dim, dim), precision="high")
        yield f"attention {dim} grouped", attention(BFLOAT16, (dim, dim), group=HEADS)
        yield f"split {dim}", forward(BFLOAT16, dim, 128)
        yield f"prefill paged {dim}", forward(BFLOAT16, dim, TOKENS, HEADS, page_size=16)
        yield f"attention {dim} axes", two_batch_axes(dim)
        yield (
            f"attention {dim} placed",
            placed(attention(BFLOAT16, (dim, dim), **FEATURES["dropout"])),
        )
    squares = [(size,) * 3 for size in (4096, 1792, 1793, 2176)]  # the last has the largest tile
    for shape in (*squares, (128, 4096, 14336), (16, 6144, 4096), (768, 3072, 16384)):
        yield f"matmul bfloat16 {shape}", matmul(BFLOAT16, *shape)
    yield "matmul float32", matmul(np.float32, 2048, 2048, 2048)
    for shape in (
        (4096,) * 3,
        (8192,) * 3,
        (4096, 7168, 2048),
        (128, 7168, 16384),
        (16, 6144, 4096),
    ):
        yield f"matmul fp8 {shape}", matmul(FP8, *shape)
    yield "matmul fp8 high", matmul(FP8, 4096, 4096, 4096, precision="high")
    stashed = {(400, 50257): 1, (8, 128256): 1, (4096, 4096): 0, (4096, 4095): 0}
    for shape, axis in stashed.items():
        for dtype in (BFLOAT16, np.float32):
            yield f"softmax {np.dtype(dtype).name} {shape} {axis}", softmax(dtype, shape, axis)


def portable_calls():
    for dims in HEAD_DIMS:
        yield f"attention bfloat16 {dims}", attention(BFLOAT16, dims, backend="portable")
    for dim in (64, 128, 256):
        yield f"attention float32 {dim}", attention(np.float32, (dim, dim))
        high = attention(np.float16, (dim, dim), precision="high", backend="portable")
        yield f"attention float16 {dim} high", high
        yield f"attention doubles {dim}", attention(np.float32, (dim, dim), precision="high")
    yield "attention grouped", attention(BFLOAT16, (128, 128), group=HEADS, backend="portable")
    yield "attention float32 96", attention(np.float32, (96, 96))
    for dim in (96, 128):
        lengths = attention(np.float32, (dim, dim), kv_lengths=_LENGTHS)
        yield f"attention float32 {dim} lengths", lengths
    features = FEATURES["lengths and segments"] | FEATURES["bias"] | FEATURES["high"]
    yield "attention doubles features", attention(np.float32, (128, 128), **features)
    yield "attention tf32", attention(np.float32, (128, 128), precision="fast")
    yield "attention float16", attention(np.float16, (128, 128), backend="portable")
    for name, options in FEATURES.items():
        yield (
            f"attention 128 {name}",
            attention(BFLOAT16, (128, 128), backend="portable", **options),
        )
    for dim in (64, 128):
        yield f"attention {dim} axes", two_batch_axes(dim, backend="portable")
    yield "attention trained", trained("table", 128, backend="portable")
    dropping = attention(BFLOAT16, (128, 128), backend="portable", **FEATURES["dropout"])
    yield "attention placed", placed(dropping)
    traced = TRACED["traced window"] | TRACED["traced scale"]
    plain = attention(BFLOAT16, (128, 128), backend="portable")
    yield "attention traced", with_operands(plain, **traced)
    capped = forward(BFLOAT16, 128, 1, HEADS, softcap=1.0)
    yield "decode traced cap", with_operands(capped, softcap=_PER_HEAD[:1])
    yield "decode traced", with_operands(forward(BFLOAT16, 128, 1, HEADS), **traced)
    yield "split", forward(BFLOAT16, 128, 128, backend="portable")
    yield "prefill paged", forward(BFLOAT16, 128, TOKENS, HEADS, 16, backend="portable")
    yield "attention long", attention(BFLOAT16, (128, 128), tokens=2**17, backend="portable")
    yield "split float32", forward(np.float32, 256, 128)
    yield "decode high", forward(np.float16, 128, 1, HEADS, precision="high")
    yield "decode doubles", forward(np.float32, 128, 1, HEADS, precision="high")
    yield "decode", forward(BFLOAT16, 128, 1, HEADS)
    yield "decode by segments", forward(BFLOAT16, 128, 1, HEADS, page_size=16, deterministic=True)
    yield "decode paged long", forward(BFLOAT16, 128, 1, HEADS, page_size=16, keys=2**17)
    yield "decode paged 256", forward(BFLOAT16, 256, 8, HEADS, page_size=16)
    yield "decode paged float32", forward(np.float32, 256, 1, HEADS, page_size=16)
    yield "fp8 decode", fp8(forward(BFLOAT16, 128, 1, HEADS, page_size=16, keys=2**17))
    yield "fp8 prefill", fp8(forward(BFLOAT16, 128, TOKENS, HEADS, backend="portable"))
    yield "decode latent", latent(16, backend="portable")
    yield "attention 512", attention(BFLOAT16, (512, 512), backend="portable")
    yield "decode packed pages", packed_pages
    yield "decode choices", choosing(forward(BFLOAT16, 128, 1, HEADS, page_size=16), (1, 64))
    for size in ((1, 64), (64, 64)):
        plain = attention(BFLOAT16, (128, 128), backend="portable")
        yield f"attention choices {size}", choosing(plain, size)
    scores = FEATURES["alibi and sinks"] | FEATURES["dropout"] | FEATURES["mods"]
    yield "decode features", forward(BFLOAT16, 128, 16, HEADS, return_max=True, **scores)
    for dtype in (BFLOAT16, np.float32):
        name = np.dtype(dtype).name
        yield f"merge {name}", merge(dtype)
        yield (
            f"quantize {name}",
            partial(cuflash.quantize, np.empty((64, 128), dtype), int(dtype is BFLOAT16)),
        )
        yield f"cache rope {name}", rope(dtype, 128)
        yield f"cache rope {name} ragged", rope(dtype, 45, frequencies=[1.0], interleaved=True)
        yield f"cache append {name}", append(dtype, 128 if dtype is BFLOAT16 else 45)
        yield f"matmul {name}", matmul(dtype, 1025, 1025, 1025, kernel="portable")
        for shape, axis in (
            ((4096, 4096), 1),
            ((64, 50257), 1),
            ((4096, 4096), 0),
            ((4, 1 << 20), 1),
            ((8192, 1001), 0),
            ((8, 512, 1001), 1),
            ((8, 200, 1001), 1),
        ):
            yield f"softmax {name} {shape} {axis}", softmax(dtype, shape, axis)
    yield "matmul fp8", matmul(FP8, 1025, 1025, 1025, kernel="portable")
    for rung in ("uncoalesced", "coalesced", "shared", "registers", "tensor_core"):
        yield f"matmul {rung}", matmul(BFLOAT16, 1024, 1024, 1024, kernel=rung)
    scores |= FEATURES["softcap"] | FEATURES["bias"] | FEATURES["lengths and segments"]
    yield "weights", weights(attention(BFLOAT16, (128, 128)))
    yield "weights features", weights(attention(BFLOAT16, (256, 256), **scores))
    yield "weights paged float32", weights(forward(np.float32, 256, 1, HEADS, page_size=16))
    yield "weights doubles", weights(attention(np.float32, (128, 128), precision="high", **scores))
    yield "derivatives", moving(attention(BFLOAT16, (128, 128), backend="portable"))


def labelled_kernels(every_arch):
    def kernels(call, device):
        return [k for plan in plans_of(call, device) for k in (*plan.kernels, *plan.spares)]

    for label, call in hopper_calls():
        yield f"hopper {label}", kernels(call, DEVICES[90])
    turns = itertools.cycle(DEVICES)
    for label, call in portable_calls():
        for arch in DEVICES if every_arch else [next(turns)]:
            yield f"portable sm_{arch} {label}", kernels(call, DEVICES[arch])


def problems_of(kernel):
    return compiler.inspect(kernel).problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="every call on every architecture")
    parser.add_argument("words", nargs="*", help="keep the calls whose label has all of these")
    arguments = parser.parse_args()
    labels = {
        kernel: label
        for label, kernels in labelled_kernels(arguments.all)
        if all(word in label for word in arguments.words)
        for kernel in kernels
    }
    failed = 0
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for kernel, problems in zip(labels, pool.map(problems_of, labels), strict=True):
            if problems:
                failed += 1
                print(f"{labels[kernel]}: {kernel.file}: {'; '.join(problems)}", flush=True)
    print(f"kernels: {len(labels) - failed} passed, {failed} failed")
    return 1 if failed or not labels else 0


if __name__ == "__main__":
    sys.exit(main())
