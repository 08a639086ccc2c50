"""Attention's options, in useful FLOPs: those of the pairs that are visible."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cuflash
from cuflash._cuda.arrays import to_host
from cuflash.bench._attention import BACKWARD, BOTH, FORWARD, Attention, Shape, direct
from cuflash.bench._cases import Case, normal
from cuflash.bench._check import BlockOptions, Part
from cuflash.bench._report import Record, Row, by_label

_SHAPE = Shape(2, 8192, 16, 16, 128, True)
_CAP = 1.0  # the scores are unit normal, so a model's cap of 30 would leave them as they are
_REACH = 128


def _t5(score: Any, b: Any, h: Any, i: Any, j: Any, table: Any) -> Any:
    return score + table[h, np.clip(j - i, -_REACH, _REACH) + _REACH]


def _prefix(b: Any, h: Any, i: Any, j: Any, prefix: Any) -> Any:
    return (j <= i) | (j < prefix)


def _same_document(b: Any, h: Any, i: Any, j: Any, ids: Any) -> Any:
    return ids[i] == ids[j]


def _temperature(score: Any, b: Any, h: Any, i: Any, j: Any, heat: Any) -> Any:
    return score * heat[h]


def _gate(score: Any, b: Any, h: Any, i: Any, j: Any, total: Any) -> Any:
    return score + (total[b, h, i] - total[b, h, j])


def cases(xp: Any, shape: Shape = _SHAPE) -> Iterator[Case]:
    def variant(
        label: str,
        exact: BlockOptions = lambda b, h, i, j: {},
        pairs: Any = 0,
        shape: Shape = shape,
        part: Part = lambda b, h: (h,),  # of a trained array, which `exact` cuts out
        **options: Any,
    ) -> Iterator[Case]:
        """`options` are cuflash's. `exact` says the same to the reference, a block at a time."""
        truth: dict[str, Any] = {
            # Dropout's bits follow the indices of the example, the head and the query.
            "start_only": "dropout" in options,
            "maxima": "return_max" in options,
            "trained": dict.fromkeys(options.get("wrt", ()), part),
        }
        attention = Attention(xp, shape, options=exact, **truth)
        for direction in (FORWARD, BACKWARD, BOTH):
            field = {"cuflash": direct(**options)}
            yield attention.case(direction, field, label=label, pairs=int(pairs))

    batch, length, heads = shape.batch, shape.length, shape.heads
    random, tokens = np.random.default_rng(0), np.arange(batch * length)
    width, block = length // 8, length // 64
    yield from variant("causal")
    yield from variant(f"window of {width}", shape=dataclasses.replace(shape, left=width - 1))

    starts = np.r_[0, random.integers(block, length // 2, 64).cumsum()]
    starts = starts[starts < len(tokens)]
    first = starts[np.searchsorted(starts, tokens, side="right") - 1]
    yield from variant(
        "packed",
        lambda b, h, i, j: {"mask": j >= first[i]},
        pairs=(tokens + 1 - first).sum(),
        shape=dataclasses.replace(shape, batch=1, length=len(tokens)),
        cu_seqlens=xp.asarray(np.r_[starts, len(tokens)], np.int32),
    )

    ends = np.array([700, 2900, 3100, 5000, 7300]) * length // 8192
    ids = np.searchsorted(ends, tokens[:length], side="right")
    rules: dict[str, dict[str, Any]] = {
        "documents": {"segment_ids": xp.asarray(np.tile(ids, (batch, 1)), np.int32)},
        "documents, by mask": {"mask": xp.asarray(ids[:, None] == ids)},
    }
    for label, rule in rules.items():
        yield from variant(
            label,
            lambda b, h, i, j: {"mask": ids[i] == ids[j]},
            pairs=batch * (tokens[:length] + 1 - np.r_[0, ends][ids]).sum(),
            **rule,
        )

    real = np.linspace(length // 3, length - block, batch).astype(np.int32)
    yield from variant(
        "padded",
        lambda b, h, i, j: {"mask": np.maximum(i, j) < real[b]},
        pairs=np.square(real, dtype=np.int64).sum(),
        shape=dataclasses.replace(shape, causal=False),
        q_lengths=xp.asarray(real),
        kv_lengths=xp.asarray(real),
    )

    chunk, earlier = length // 2, length // 4
    yield from variant(
        "offset",
        lambda b, h, i, j: {"mask": j <= i + earlier},
        pairs=batch * (tokens[:chunk] + earlier + 1).sum(),
        shape=dataclasses.replace(shape, queries=chunk),
        q_offset=earlier,
    )

    blocks = random.random((64, 64)) < 0.25
    yield from variant(
        "25% of blocks",
        lambda b, h, i, j: {"mask": blocks[i // block, j // block]},
        pairs=batch * blocks.sum() * block**2,
        shape=dataclasses.replace(shape, causal=False),
        block_mask=cuflash.BlockMask(xp.asarray(blocks), block),
    )

    yield from variant(
        "prefix mod",
        lambda b, h, i, j: {"mask": _prefix(b, h, i, j, width)},
        pairs=batch * np.maximum(tokens[:length] + 1, width).sum(),
        shape=dataclasses.replace(shape, causal=False),
        mask_mod=cuflash.MaskMod(_prefix, prefix=width),
    )

    # So many tokens, in so short documents, that any work for each tile of the grid would show.
    many, size = length * block, 2 * block
    documents = np.arange(many, dtype=np.int32) // size
    spellings: dict[str, dict[str, Any]] = {
        "packed": {"cu_seqlens": xp.arange(0, many + 1, size, dtype=np.int32)},
        "by ids": {"segment_ids": xp.asarray(documents)},
        "by mod": {"mask_mod": cuflash.MaskMod(_same_document, ids=xp.asarray(documents))},
    }
    for name, spelling in spellings.items():
        yield from variant(
            f"short documents, {name}",
            lambda b, h, i, j: {"mask": _same_document(b, h, i, j, documents)},
            pairs=many * (size + 1) // 2,
            shape=dataclasses.replace(shape, batch=1, length=many, heads=1, kv_heads=1),
            **spelling,
        )

    yield from variant("dropout", lambda *_: {"dropout": 0.1, "seed": 1}, dropout=0.1, seed=1)
    scale = 1 / shape.head_dim
    yield from variant("scale of 1 / D", lambda *_: {"scale": scale}, scale=scale)
    yield from variant("soft cap", lambda *_: {"softcap": _CAP}, softcap=_CAP)

    slopes = 2.0 ** -np.arange(1, heads + 1, dtype=np.float32)
    yield from variant(
        "ALiBi", lambda b, h, i, j: {"alibi_slopes": slopes[[h]]}, alibi_slopes=xp.asarray(slopes)
    )

    sinks = np.linspace(np.log(length), 2, heads, dtype=np.float32)
    yield from variant("sinks", lambda b, h, i, j: {"sinks": sinks[[h]]}, sinks=xp.asarray(sinks))

    bias = normal(xp, (length, length), shape.dtype, seed=4)
    yield from variant(
        "dense bias",
        lambda b, h, i, j: {"bias": to_host(bias)[i, j]},
        bias=xp.broadcast_to(bias, (heads, length, length)).copy(),
    )

    table = random.standard_normal((heads, 2 * _REACH + 1), np.float32)
    for label, wrt in (("T5 table", []), ("trained T5 table", ["table"])):
        yield from variant(
            label,
            lambda b, h, i, j: {"score_mod": cuflash.ScoreMod(_t5, table=table[[h]])},
            score_mod=cuflash.ScoreMod(_t5, table=xp.asarray(table)),
            wrt=wrt,
        )

    heat = random.uniform(0.5, 1.5, heads).astype(np.float32)
    yield from variant(
        "trained temperature",
        lambda b, h, i, j: {"score_mod": cuflash.ScoreMod(_temperature, heat=heat[[h]])},
        score_mod=cuflash.ScoreMod(_temperature, heat=xp.asarray(heat)),
        wrt=["heat"],
    )

    total = random.uniform(-0.1, 0, (batch, heads, length)).cumsum(-1).astype(np.float32)
    yield from variant(
        "trained gate",
        lambda b, h, i, j: {"score_mod": cuflash.ScoreMod(_gate, total=total[None, None, b, h])},
        score_mod=cuflash.ScoreMod(_gate, total=xp.asarray(total)),
        wrt=["total"],
        part=lambda b, h: (b, h),
    )

    yield from variant("largest logits", return_max=True)
    yield from variant("deterministic", deterministic=True)
    yield from variant("high precision", precision="high")


def rows(records: Sequence[Record]) -> Iterator[Row]:
    groups = by_label(records)
    for label, group in groups.items():
        row: Row = {"variant": label}
        for name, direction in {"forward": FORWARD, "backward": BACKWARD, "both": BOTH}.items():
            rate, usual = (g.of("cuflash", "tflops", direction) for g in (group, groups["causal"]))
            row |= {name: rate, f"{name} share": rate / usual}
        yield row | {"error": group.worst("error")}


def precision(xp: Any, length: int = 4096) -> Iterator[Case]:
    field = {name: direct(precision=name) for name in ("default", "fast", "high")}
    for dim in (64, 128, 256):
        shape = Shape(4, length, 2048 // dim, 2048 // dim, dim, True)
        yield Attention(xp, shape).case(BOTH, field)
