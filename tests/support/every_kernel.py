"""Small ragged calls that between them launch every kernel file, each with its check."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

import cuflash
from cuflash import testing
from cuflash._core.datasheets import named_device
from cuflash._core.formats import E4M3
from cuflash._cuda.arrays import to_host
from cuflash._cuda.device import find_device, import_cupy
from cuflash.testing import _mods as mods
from cuflash.testing._caches import assert_rotated
from cuflash.testing._calls import call, to_gpu
from cuflash.testing._cases import Case, Layout, poisoned
from cuflash.testing._subjects import expected
from cuflash.testing._tangent_tolerance import expect_derivatives
from cuflash.testing._tangents import derivatives, drawn_tangents
from cuflash.testing._tolerance import assert_close
from cuflash.testing._variants import Normal, Pattern, Segments
from cuflash.testing._weights import expect_weights, weights_by
from tests.support import ROOT
from tests.support.checks import assert_merged, assert_quantized, assert_same_bits, assert_softmax
from tests.support.choices import choosing
from tests.support.executors import plans_of

_SOURCES = ROOT / "kernels_cu"
FILES = {path.relative_to(_SOURCES).as_posix() for path in _SOURCES.rglob("*.cu")}


class Call(NamedTuple):
    inputs: Callable  # (seed) -> NumPy arrays by name
    run: Callable  # (those, or their copies on the GPU) -> results by name
    check: Callable  # (inputs, results on the host)

    def on_gpu(self, seed=0):
        inputs = self.inputs(seed)
        self.check(inputs, download(self.run(upload(inputs))))


def upload(arrays):
    return {name: to_gpu(array) for name, array in arrays.items()}


def download(arrays):
    return {name: to_host(array) for name, array in arrays.items()}


def attention(family, case):
    def inputs(seed):
        arrays = replace(case, seed=seed).arrays()  # a copy has no margins to hide an overrun
        return {name: x if name in case.layouts else x.copy() for name, x in arrays.items()}

    def check(arrays, results):
        given = {name: x for name, x in arrays.items() if name != "out"}
        assert_close(results, expected(given, case.options))

    return Call(inputs, partial(call, cuflash, backend=family, **case.options), check)


def weights(case):
    return attention("portable", case)._replace(
        run=partial(weights_by, cuflash, **case.options),
        check=lambda arrays, found: assert_close(found, expect_weights(arrays, **case.options)),
    )


def moving(family, case):
    def inputs(seed):
        arrays = attention(family, case).inputs(seed)
        return arrays | drawn_tangents(arrays)

    return Call(
        inputs,
        partial(derivatives, backend=family, **case.options),
        lambda arrays, found: assert_close(found, expect_derivatives(arrays, **case.options)),
    )


def matmul(kernel, dtype, rows, columns, depth, gives_out=False):
    def inputs(seed):
        normal = partial(np.random.default_rng(seed).normal, 0, 1)
        arrays = {"a": normal((rows, depth)), "b": normal((depth, columns))}
        arrays = {name: array.astype(dtype) for name, array in arrays.items()}
        return arrays | ({"out": poisoned((rows, columns), dtype)} if gives_out else {})

    return Call(
        inputs,
        lambda arrays: {"out": cuflash.matmul(**arrays, kernel=kernel)},
        lambda arrays, found: testing.assert_matmul_close(found["out"], arrays["a"], arrays["b"]),
    )


def fp8_matmul(kernel, rows, columns, depth):
    def inputs(seed):
        normal = partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
        a, b = (normal(shape).astype(E4M3.dtype) for shape in ((rows, depth), (depth, columns)))
        return {"a": a, "b": b, "a_scale": normal((rows, 1)), "b_scale": normal((1, columns))}

    return Call(
        inputs,
        lambda arrays: {"out": cuflash.matmul(**arrays, kernel=kernel)},
        lambda arrays, found: testing.assert_matmul_close(found["out"], **arrays),
    )


def softmax(dtype, shape, axis):
    def check(arrays, results):
        assert_softmax(results["out"], arrays["x"], axis)

    return Call(
        lambda seed: {"x": np.random.default_rng(seed).normal(0, 3, shape).astype(dtype)},
        lambda arrays: {"out": cuflash.softmax(arrays["x"], axis)},
        check,
    )


def merge(dtype, count, shape=(2, 9, 3, 13)):
    def inputs(seed):
        normal = partial(np.random.default_rng(seed).normal, 0, 1)
        outs = {f"outs[{i}]": normal(shape).astype(dtype) for i in range(count)}
        return outs | {f"lses[{i}]": normal(shape[:-1]).astype(np.float32) for i in range(count)}

    def parts(arrays):
        return [[arrays[f"{kind}[{i}]"] for i in range(count)] for kind in ("outs", "lses")]

    def run(arrays):
        return dict(zip(("out", "lse"), cuflash.merge_attention(*parts(arrays)), strict=True))

    def check(arrays, results):
        assert_merged(results["out"], results["lse"], *parts(arrays))

    return Call(inputs, run, check)


def rope(dtype, shape, **options):
    def inputs(seed):
        random = np.random.default_rng(seed)
        positions = random.integers(2**24, size=shape[:-2], dtype=np.int32)
        return {"x": random.normal(size=shape).astype(dtype), "positions": positions}

    return Call(
        inputs,
        lambda arrays: {"out": cuflash.rope(**arrays, **options)},
        lambda arrays, found: assert_rotated(found["out"], **arrays, **options),
    )


def quantize(dtype, shape, axis):
    return Call(
        lambda seed: {"x": np.random.default_rng(seed).normal(size=shape).astype(dtype)},
        lambda arrays: dict(
            zip(("x8", "scale"), cuflash.quantize(**arrays, axis=axis), strict=True)
        ),
        lambda arrays, found: assert_quantized(**found, **arrays, axis=axis),
    )


def append(case):
    """The case's queries are the new keys, and are written to a copy of its keys."""

    def run(module, arrays):
        cache, indices = arrays["k"].copy(), {name: arrays[name] for name in case.operands}
        module.append_kv(cache, None, arrays["q"][..., : case.kv_heads, :], None, **indices)
        return {"k": cache}

    return attention("portable", case)._replace(
        run=partial(run, cuflash),
        check=lambda arrays, found: assert_same_bits(found, run(cuflash.reference, arrays)),
    )


_PLAIN = Case("bfloat16", (2,), 131, 197, 1, 2, 56, 40, options={"causal": True})
_STEP = Case("float16", (3,), 2, 777, 2, 3, 72, 120, given=())
_ATTENTION = {
    "plain": _PLAIN,
    "many works": replace(_PLAIN, batch=(6,), queries=19, keys=37, kv_heads=47, group=1),
    "split groups": replace(_PLAIN, batch=(1,), queries=211, group=7),
    "views": replace(_PLAIN, head_dim=43, value_dim=35, layouts={"k": Layout(steps=((-3, -1),))}),
    "no keys": replace(_PLAIN, keys=0),
    "no queries": replace(_PLAIN, queries=0),
    "split keys": replace(_PLAIN, batch=(1,), queries=21, keys=2111, group=1),
    "lengths": replace(_PLAIN, options={"q_lengths": [131, 5], "kv_lengths": [70, 197]}),
    "packed": replace(
        _PLAIN, batch=(), keys=131, operands={"cu_seqlens": np.int32([0, 1, 1, 70, 129])}
    ),
    "wide": replace(_PLAIN, dtype="float16", head_dim=248, value_dim=232),
    "values in wide keys": replace(
        _PLAIN,
        batch=(1,),
        queries=67,
        keys=99,
        head_dim=328,
        value_dim=296,
        options={"value_dim": 296},
    ),
    "high precision": replace(_PLAIN, options={"precision": "high"}),
    "masks": replace(
        _PLAIN,
        head_dim=120,
        value_dim=104,
        queries=197,
        options={"block_mask": partial(cuflash.BlockMask, block_size=(128, 100))},
        operands={
            "block_mask.blocks": np.bool_([[1, 0], [1, 1]]),
            "mask": Pattern((2, 1, 197, 197), "noise"),
            "segment_ids": Segments((2, 197), 150, ordered=True),
        },
    ),
    "many segments": replace(
        _PLAIN,
        batch=(267,),
        keys=131,
        group=1,
        operands={"segment_ids": Segments((267, 131), 90, ordered=True)},
    ),
    "scores": replace(
        _PLAIN,
        options={"softcap": 8.0, "dropout": 0.25, "seed": 7},
        operands={
            "bias": Normal((2, 131, 197), "bfloat16"),
            "alibi_slopes": np.float32([0.1, 0.01]),
            "sinks": Normal((2,)),
        },
    ),
    "bias tiles": replace(_PLAIN, keys=200, operands={"bias": Normal((2, 2, 131, 200), "float16")}),
    "pages": replace(
        _PLAIN,
        keys=7 * 29,
        given=(),
        pool=(14, 29),
        operands={
            "q_lengths": np.int32([131, 2]),
            "kv_lengths": np.int32([200, 60]),
            "page_table": np.arange(13, -1, -1, np.int32).reshape(2, 7),
        },
    ),
    "page boxes": replace(
        _PLAIN,
        keys=7 * 40,
        given=(),
        pool=(14, 40),
        operands={
            "q_lengths": np.int32([131, 2]),
            "kv_lengths": np.int32([256, 60]),
            "page_table": np.arange(13, -1, -1, np.int32).reshape(2, 7),
        },
    ),
    "deterministic mods": replace(
        _PLAIN,
        options={
            "deterministic": True,
            "score_mod": partial(mods.TABLE, gain=0.5, reach=4),
            "mask_mod": mods.PREFIX,
            "wrt": ["bias", "table"],
        },
        operands={
            "bias": Normal((197,)),
            "score_mod.table": Normal((2, 9)),
            "mask_mod.prefix": np.int32([9, 150]),
        },
    ),
}
_ATTENTION["fp8 pages"] = replace(_ATTENTION["pages"], options={"k_scale": 0.06}, fp8=16)
_ATTENTION["chosen by each query"] = choosing(_PLAIN, (1, 48), 3)
_ATTENTION["chosen tiles"] = choosing(_PLAIN, (64, 64), 2)
_PORTABLE_ATTENTION = {
    "float32": replace(_PLAIN, dtype="float32"),
    "doubles": replace(_PLAIN, dtype="float32", value_dim=140, options={"precision": "high"}),
    "decode doubles": replace(_STEP, dtype="float32", options={"precision": "high"}),
    "decode": replace(_STEP, given=("out",)),
    "decode lengths": replace(_STEP, options={"kv_lengths": [777, 0, 300]}),
    "decode pages": replace(
        _STEP,
        pool=(30, 111),
        operands={
            "kv_lengths": np.int32([777, 1, 300]),
            "page_table": np.arange(29, 8, -1, np.int32).reshape(3, 7),
        },
    ),
}
_PORTABLE_ATTENTION["decode chosen"] = choosing(_PORTABLE_ATTENTION["decode pages"], (1, 64), 5)


def _calls():
    for family in ("hopper", "portable"):
        for name, case in _ATTENTION.items():
            yield f"{family} attention {name}", attention(family, case)
        yield f"{family} derivatives", moving(family, _PLAIN)
        yield f"{family} matmul ragged", matmul(family, "bfloat16", 131, 203, 77, gives_out=True)
        yield f"{family} matmul deep", matmul(family, "float16", 37, 45, 4104)
        yield f"{family} matmul float32", matmul(family, "float32", 131, 70, 77)
        yield f"{family} matmul fp8", fp8_matmul(family, 131, 203, 277)
    for name in ("lengths", "packed"):
        case = _ATTENTION[name]
        case = replace(case, given=(), options={**case.options, "precision": "8bit"})
        yield f"hopper attention 8bit {name}", attention("hopper", case)
    yield "hopper matmul clusters", matmul("hopper", "bfloat16", 1801, 1800, 520)
    for name, case in _PORTABLE_ATTENTION.items():
        yield f"portable attention {name}", attention("portable", case)
    yield "weights packed", weights(_ATTENTION["packed"])
    yield "weights pages", weights(_PORTABLE_ATTENTION["decode pages"])
    for rung in ("uncoalesced", "coalesced", "shared", "registers", "tensor_core"):
        yield f"ladder {rung}", matmul(rung, "float16", 131, 70, 77)
    yield "append pages", append(replace(_PORTABLE_ATTENTION["decode pages"], queries=1))
    yield "rope", rope("bfloat16", (2, 37, 5, 64))
    yield "rope ragged", rope("float32", (37, 3, 22), interleaved=True)
    yield "quantize", quantize("float32", (3, 41, 2, 37), (0, 1, 3))
    yield "merge", merge("bfloat16", 18)
    yield "softmax rows", softmax("float16", (37, 101), 1)
    yield "softmax columns", softmax("float32", (1031, 13), 0)
    yield "softmax skewed columns", softmax("bfloat16", (601, 131), 0)
    yield "softmax stashed rows", softmax("bfloat16", (3, 20001), 1)
    yield "softmax long rows", softmax("bfloat16", (3, 50257), 1)
    yield "softmax streamed", softmax("float32", (2, 230001), 1)


CALLS = dict(_calls())
# Between them they make every kind of allocation: results, saved state, uploads and scratch.
SOME = [
    "hopper attention lengths",
    "hopper matmul ragged",
    "portable attention views",
    "portable attention decode",
    "portable matmul deep",
    "merge",
    "softmax streamed",
]


def calls_for(device):
    return {label: x for label, x in CALLS.items() if device.arch == 90 or "hopper" not in label}


def plans(calls, device):
    return plans_of(lambda: [each.run(each.inputs(0)) for each in calls], device)


def call_from_threads(threads=6, repeats=8):
    """Each thread has its own values and stream, and they start on each call together."""
    calls = [each for label, each in calls_for(find_device()).items() if label in SOME]
    barrier = threading.Barrier(threads)

    def work(seed):
        stream = import_cupy().cuda.Stream(non_blocking=True)
        try:
            with stream:
                for each in calls[:: 1 if seed % 2 else -1]:
                    inputs = each.inputs(seed)
                    copies = [upload(inputs) for _ in range(repeats)]
                    barrier.wait()
                    for results in [each.run(copy) for copy in copies]:
                        each.check(inputs, download(results))
        except threading.BrokenBarrierError:
            pass  # another thread failed, and says why
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


def plan_of(label):
    return plans([CALLS[label]], named_device("H100"))[0]
