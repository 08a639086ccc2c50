"""The public functions of attention on NumPy and CuPy arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from cuflash._attention.arguments import CheckedCall, check_call, check_wrt, plain_problem
from cuflash._attention.blocks import Blocks
from cuflash._attention.bounds import check_bounds, checks_devices
from cuflash._attention.explanation import Explanation, explanation_of
from cuflash._attention.operations import BACKWARD, FORWARD
from cuflash._attention.problem import HOST_SEED, Problem, refuse_forward_only
from cuflash._attention.schema import MAX_HEAD_DIM, Backend, Reach, trained_argument
from cuflash._core.arrays import Array, Arrays, Indices
from cuflash._core.checks import check_flag
from cuflash._core.formats import AttentionPrecision
from cuflash._core.view import address_of
from cuflash._cuda import executor
from cuflash._cuda.arrays import (
    as_array,
    as_array_beside,
    check_writable,
    is_cupy,
    stream_of,
    to_host,
    upload,
)
from cuflash._cuda.driver import PER_THREAD_STREAM
from cuflash._cuda.executor import NO_WORDS, Words
from cuflash._cuda.lifetime import as_loan
from cuflash._mods import Function, MaskMod, ScoreMod


@dataclass(frozen=True)
class Gradients:
    """What `backward` returns. Each has its input's shape and dtype, or is None if not asked for.

    `dmod` holds those of the score mod's arrays, by name. With `value_dim`, `dk` holds `dv` too.
    """

    dq: Array
    dk: Array
    dv: Array | None = None
    dbias: Array | None = None
    dsinks: Array | None = None
    dmod: ClassVar[Mapping[str, Array]] = MappingProxyType({})  # so `vars` gives only arrays


@dataclass(frozen=True)
class _WithMod(Gradients):
    dmod: Mapping[str, Array] = field(default_factory=dict)  # type: ignore[misc]


def attention(
    q: Array,
    k: Array,
    v: Array | None = None,
    *,
    value_dim: int | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Reach | None = None,
    q_offset: Indices | None = None,
    q_lengths: Indices | None = None,
    kv_lengths: Indices | None = None,
    page_table: Indices | None = None,
    cu_seqlens: Indices | tuple[Indices, Indices] | None = None,
    segment_ids: Indices | tuple[Indices, Indices] | None = None,
    mask: Array | None = None,
    block_mask: Blocks | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    score_mod: ScoreMod | Function | None = None,
    mask_mod: MaskMod | Function | None = None,
    precision: AttentionPrecision = "default",
    deterministic: bool = False,
    backend: Backend = "auto",
    return_lse: bool = False,
    return_max: bool = False,
    out: Array | None = None,
) -> Any:
    """Exact attention, softmax(scale * q k^T) v, without ever forming the T x S matrix.

    GPU arrays run the CUDA kernels on the current stream and give CuPy arrays. NumPy arrays run
    the same algorithm on the CPU. All options combine, in the order: scale, soft cap, bias and
    ALiBi, `score_mod`, masks, softmax with sinks, dropout. Query i sits at position
    p = i + q_offset, and key j at j.

    Offsets, lengths and ids may be on the host, where they are checked, or int32 on the GPU, where
    they are clamped (and checked too if CUFLASH_DEBUG=1). Other arrays lie where q does.

    Args:
        q: (..., T, H, D).
        k: (..., S, Hkv, D). Query head h reads key head h // (H / Hkv).
        v: (..., S, Hkv, Dv), or None with `value_dim`.
        value_dim: n: the values are `k[..., :n]`, as in latent attention, and are read only once.
        k_scale: A number or float32 (Hkv,), 1 by default. Beside a 16-bit q, k and v may be FP8
            (`float8_e4m3fn`). The keys are then `k * k_scale`, and there are no gradients.
        v_scale: The same for v.
        scale: Multiplies the scores; 1 / sqrt(D) by default.
        causal: Position p sees the keys j <= p.
        window: (left, right): position p sees p - left <= j <= p + right. None opens a side.
        q_offset: One number, or one for each example. By default the last real query lines up
            with the last real key; with T == S and only one of the length arrays, it is 0.
        q_lengths: (...,): how many queries of each example are real. The rest give 0 and -inf.
        kv_lengths: (...,): how many keys are real. The rest may hold anything, even NaN.
        page_table: (..., pages): k and v are then pools, (pool, page size, Hkv, D), and key j is
            row j % page size of page `page_table[..., j // page size]`. It needs `kv_lengths`,
            ignores the entries past them, and has no gradients. With `cu_seqlens`, which then packs
            only q, it is (n, pages).
        cu_seqlens: (n + 1,), or a (q, kv) tuple: where each of n sequences starts in unbatched
            q, k and v. Positions restart in each, and offsets and lengths are then (n,).
        segment_ids: (..., T), or a (q, kv) tuple: only equal ids attend.
        mask: bool, broadcastable to (..., H, T, S): True attends.
        block_mask: A `cuflash.BlockMask`: only its live blocks attend. `BlockMask.from_indices`
            lets each query choose its own.
        softcap: c: each score s becomes c * tanh(s / c).
        bias: Broadcastable to (..., H, T, S), and added to the scores. -inf hides a key.
        alibi_slopes: float32 (H,): adds -slope * abs(p - j).
        sinks: (H,): one more logit in each row's softmax and lse, which has no value.
        dropout: The share of the weights to drop after the softmax. It needs a seed.
        seed: An integer below 2**64, or its low and high words as a uint32 array (2,).
        score_mod: A `ScoreMod`, or a function (score, b, h, i, j) that gives each new logit.
        mask_mod: A `MaskMod`, or a function (b, h, i, j) that is true where i attends to j.
        precision: "fast" uses TF32 for float32, and takes gradients from the rounded output.
            "high" leaves results with only their own rounding, and takes longer. "8bit" rounds
            the products' operands to 8 bits, for speed on Hopper; it has no gradients.
        deterministic: The same bits on every run, whatever else is in an example's batch.
        backend: "hopper" or "portable" forces a family of kernels.
        return_lse: Also return each row's natural log-sum-exp, (..., T, H) in float32.
        return_max: Also return each row's largest visible logit, likewise. Sinks do not count.
        out: Where to write the result. It must not overlap an input.

    Returns:
        The output, (..., T, H, Dv), or a tuple of it and whichever of lse and max are asked for. A
        row that sees no key gives 0, an lse of -inf or its sink, and a max of -inf.

    Raises:
        ValueError, TypeError: For a wrong shape, dtype, device or option, before any launch.
    """
    problem, arrays, words = _prepare(locals())
    problem = _noting_shared_values(problem, arrays)
    wanted = results = results_of(return_lse, return_max)
    if out is not None:
        target = _take(problem, "out", out, arrays["q"])
        check_writable(target, arrays)
        arrays["out"], wanted = target, wanted[1:]
    return as_returned(executor.run(FORWARD, problem, arrays, wanted, words), results)


def attention_vjp(
    q: Array,
    k: Array,
    v: Array | None = None,
    *,
    value_dim: int | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Reach | None = None,
    q_offset: Indices | None = None,
    q_lengths: Indices | None = None,
    kv_lengths: Indices | None = None,
    page_table: Indices | None = None,
    cu_seqlens: Indices | tuple[Indices, Indices] | None = None,
    segment_ids: Indices | tuple[Indices, Indices] | None = None,
    mask: Array | None = None,
    block_mask: Blocks | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    score_mod: ScoreMod | Function | None = None,
    mask_mod: MaskMod | Function | None = None,
    precision: AttentionPrecision = "default",
    deterministic: bool = False,
    backend: Backend = "auto",
    return_lse: bool = False,
    return_max: bool = False,
) -> tuple[Any, Callable[..., Gradients]]:
    """Attention and its backward pass. The arguments are those of `attention`.

    Returns:
        What `attention` returns, and `backward(dout, dlse=None, *, wrt=None)`, which gives the
        `Gradients` and can be called any number of times. `wrt` lists which of "bias", "sinks" and
        the score mod's float arrays get gradients beside q, k and v; by default, the first two.
        `backward` holds the inputs and the output by reference, so change none of them in place
        before its last call.
    """
    problem, inputs, words = _prepare(locals())
    refuse_forward_only(problem)
    results = results_of(return_lse, return_max)
    forward = _noting_shared_values(problem, inputs)
    saved = executor.run(FORWARD, forward, inputs, results + problem.saved, words)
    returned = as_returned(saved, results)
    for name in results[1:]:
        del saved[name]
    stream = stream_of(saved["q"])

    def backward(
        dout: Array, dlse: Array | None = None, *, wrt: Sequence[str] | None = None
    ) -> Gradients:
        names = check_wrt(problem, wrt)
        arrays = {**saved, "dout": _take(problem, "dout", dout, saved["q"])}
        if dlse is not None:
            arrays["dlse"] = _take(problem, "dlse", dlse, saved["q"])
        if stream == PER_THREAD_STREAM or stream != stream_of(saved["q"]):
            for array in saved.values():  # the first stream would reuse them once they are freed
                as_loan(array)
        arrays = executor.run(BACKWARD, problem, arrays, names, words)
        dmod = {x: arrays[name] for name in names if (x := trained_argument(name))}
        found = {name: arrays[name] for name in names if not trained_argument(name)}
        return _WithMod(**found, dmod=dmod) if dmod else Gradients(**found)

    return returned, backward


def explain(
    q: Array,
    k: Array,
    v: Array | None = None,
    *,
    value_dim: int | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Reach | None = None,
    q_offset: Indices | None = None,
    q_lengths: Indices | None = None,
    kv_lengths: Indices | None = None,
    page_table: Indices | None = None,
    cu_seqlens: Indices | tuple[Indices, Indices] | None = None,
    segment_ids: Indices | tuple[Indices, Indices] | None = None,
    mask: Array | None = None,
    block_mask: Blocks | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    score_mod: ScoreMod | Function | None = None,
    mask_mod: MaskMod | Function | None = None,
    precision: AttentionPrecision = "default",
    deterministic: bool = False,
    backend: Backend = "auto",
    return_lse: bool = False,
    return_max: bool = False,
    wrt: Sequence[str] | None = None,
    derivatives: bool = False,
    device: str | None = None,
) -> Explanation:
    """What `attention` and `attention_vjp` would do with these arguments. Nothing is launched.

    Only the arrays' shapes, dtypes and layout matter, so `numpy.empty` arrays will do.

    Args:
        v: Without it or `value_dim`, the call explained is `attention_weights`.
        wrt: As `backward` takes it. Training a mod's arrays takes other kernels.
        derivatives: Also explain `attention_jvp`, and what JAX runs for a second derivative.
        device: Plan for this GPU instead of where the arrays are: "H100", "A100", "RTX 4090",
            "RTX 5090", "B200" and others, which a wrong name lists. It need not be present.

    Returns:
        An object whose text gives the kernels and why, their tiles, stages, registers and shared
        memory, and FLOPs and modelled bytes against the roofline. `.source` is the code itself.
    """
    arguments, weights = dict(locals()), v is None and value_dim is None
    problem, inputs, _ = check_arguments(
        arguments | any_values(arguments) if weights else arguments
    )
    results, gradients = results_of(return_lse, return_max), check_wrt(problem, wrt)
    if check_flag("derivatives", derivatives):
        refuse_forward_only(problem)
    problem = problem if weights else _noting_shared_values(problem, inputs)
    return explanation_of(problem, inputs, results, gradients, device, weights, derivatives)


def any_values(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments that give a call of `attention_weights` some values, which it does not read."""
    if isinstance(precision := arguments.get("precision"), str) and precision == "8bit":
        raise ValueError("precision is '8bit', which attention_weights lacks; choose another")
    if tuple(getattr(arguments["k"], "shape", ()))[-1:] <= (MAX_HEAD_DIM,):
        return {"v": arguments["k"], "value_dim": None}
    return {"v": None, "value_dim": MAX_HEAD_DIM, "v_scale": arguments.get("k_scale")}


def results_of(return_lse: bool, return_max: bool) -> tuple[str, ...]:
    names = ("out", "lse") if check_flag("return_lse", return_lse) else ("out",)
    return (*names, "max") if check_flag("return_max", return_max) else names


def as_returned(arrays: Mapping[str, Array], results: tuple[str, ...]) -> Any:
    return tuple([arrays[name] for name in results]) if results[1:] else arrays[results[0]]


def check_arguments(arguments: Mapping[str, Any]) -> CheckedCall:
    """`check_call` for NumPy and CuPy arrays. Index data on the host stays there."""
    q = as_array("q", arguments["q"])
    return check_call(
        arguments,
        lambda name, value: q if name == "q" else as_array_beside(name, value, "q", q),
        twins=isinstance(q, np.ndarray),
    )


def _prepare(arguments: Mapping[str, Any]) -> tuple[Problem, Arrays, Words]:
    """The checked call, with every array where q is."""
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    alike = type(q) is type(k) is type(v) and is_cupy(q)
    alike = alike and q.data.device_id == k.data.device_id == v.data.device_id
    if alike and (plain := plain_problem(arguments)):
        return plain, {"q": q, "k": k, "v": v}, NO_WORDS
    problem, arrays, seed = check_arguments(arguments)
    words = NO_WORDS if seed is None else {HOST_SEED: seed}
    q = arrays["q"]
    if isinstance(q, np.ndarray):
        return problem, arrays, words
    if checks_devices():
        bounded = (x for x in arrays if problem.row(x).kind == "band" or x == "choices")
        check_bounds(problem, {name: to_host(arrays[name]) for name in bounded})
    copies: dict[int, Array] = {}  # the two of a pair may be one array
    for name, array in [item for item in arrays.items() if isinstance(item[1], np.ndarray)]:
        if id(array) not in copies:
            is_blocks = problem.row(name).keyword == "block_mask"  # which are uploaded only once
            copies[id(array)] = (
                arguments["block_mask"]._beside(q) if is_blocks else upload(array, q)
            )
        arrays[name] = copies[id(array)]
    return problem, arrays, words


def _noting_shared_values(problem: Problem, arrays: Arrays) -> Problem:
    """For a forward pass: with `value_dim`, if v is a view of k's first channels.

    A narrow k that is all of v stays an ordinary call.
    """
    widest = problem.head_dim if problem.is_wide else problem.head_dim - 1
    if problem.value_dim > widest:
        return problem
    k, v = arrays["k"], arrays["v"]
    if k.strides != v.strides or address_of(k) != address_of(v):
        return problem
    return problem._replace(options=problem.options._replace(value_dim=problem.value_dim))


def _take(problem: Problem, name: str, value: Any, q: Array) -> Array:
    array = as_array_beside(name, value, "q", q)
    spec = Problem.spec if isinstance(q, np.ndarray) else _remembered_spec
    spec(problem, name).check(name, array)
    return array


_remembered_spec = functools.lru_cache(maxsize=1024)(Problem.spec)  # a GPU's problem has no twins
