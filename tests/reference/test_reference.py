"""The reference, which judges everything else, against finite differences and against JAX."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuflash import reference
from cuflash.reference._dropout import kept, philox
from cuflash.testing._calls import call
from cuflash.testing._cases import Case, arguments
from cuflash.testing._tangent_tolerance import expect_derivatives
from cuflash.testing._tangents import drawn_tangents, split
from cuflash.testing._variants import Normal, Pattern, variants


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [None, -0.7])
@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3)])
def test_gradients_match_finite_differences(queries, keys, scale, causal):
    arrays = Case("float64", (2,), queries, keys, 2, 2, head_dim=3, value_dim=2).arrays()
    options, step = {"scale": scale, "causal": causal}, 1e-5
    results = call(reference, arrays, **options)

    def loss(name, index, shift):
        inputs = {key: arrays[key].copy() for key in "qkv"}
        inputs[name][index] += shift
        out, lse = reference.attention(**inputs, return_lse=True, **options)
        return (out * arrays["dout"]).sum() + (
            np.where(lse == -np.inf, 0, lse) * arrays["dlse"]
        ).sum()

    for name in "qkv":
        slopes = [
            (loss(name, index, step) - loss(name, index, -step)) / (2 * step)
            for index in np.ndindex(arrays[name].shape)
        ]
        np.testing.assert_allclose(results["d" + name].ravel(), slopes, rtol=0, atol=100 * step**2)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "group", "scale"),
    [(17, 17, 3, 1, None), (9, 20, 2, 3, 0.5), (1, 7, 1, 4, -0.3)],
)
def test_matches_jax(queries, keys, kv_heads, group, scale, causal):
    jax = pytest.importorskip("jax")
    arrays = Case("float32", (2,), queries, keys, kv_heads, group, 8, 8, ("dout",)).arrays()

    def attend(q, k, v):
        # JAX lines the first query up with the first key, so put the missing queries in front.
        q = jax.numpy.pad(q, ((0, 0), (keys - queries, 0), (0, 0), (0, 0)))
        results = jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=causal, return_residual=True
        )
        return tuple(result[:, -queries:] for result in results)

    @jax.jit
    def both(q, k, v, dout):
        out, backward, lse = jax.vjp(attend, q, k, v, has_aux=True)
        return out, lse, *backward(dout)

    with jax.default_matmul_precision("highest"):
        theirs = both(**arrays)
    ours = call(reference, arrays, scale=scale, causal=causal)
    for (name, result), other in zip(ours.items(), theirs, strict=True):  # JAX's softmax is float32
        np.testing.assert_allclose(result, other, 1e-5, 1e-5, equal_nan=False, err_msg=name)


@given(data=st.data())
def test_every_variants_gradients_match_finite_differences(data):
    """Along one random direction for each input."""
    names = ["positions", "masks", "softcap", "alibi", "bias", "sinks", "dropout"]
    mods = st.sampled_from(["smooth_mod", "table_mod", "kinked_mod", "prefix_mod", "chunks_mod"])
    features = [name for name in names if not data.draw(st.booleans())]
    plain = st.sampled_from([Case("float64", (2,), 9, keys, 2, 2, 3, 2) for keys in (9, 12)])
    case = data.draw(variants(plain, [*features, data.draw(mods)]))
    arrays, step, random = case.arrays(), 1e-6, np.random.default_rng(0)
    results = call(reference, arrays, **case.options)
    dout, dlse = np.nan_to_num(arrays.pop("dout")), np.nan_to_num(arrays.pop("dlse"))

    def loss(name, shift):
        inputs = arguments(arrays | {name: arrays[name].astype(float) + shift}, case.options)
        out, lse = reference.attention(**inputs, return_lse=True)
        return (out * dout).sum() + (np.where(lse == -np.inf, 0, lse) * dlse).sum()

    for name in sorted(arrays.keys() & {"q", "k", "v", "bias", "sinks"}):
        way = random.normal(size=arrays[name].shape)
        slope = (loss(name, step * way) - loss(name, -step * way)) / (2 * step)
        assert (results[f"d{name}"] * way).sum() == pytest.approx(slope, rel=1e-6, abs=1e-6), name


@given(data=st.data())
def test_every_variants_tangents_match_finite_differences(data):
    """Of the results, of their tangents, and of the gradients, along one random direction."""
    names = ["positions", "masks", "softcap", "alibi", "bias", "sinks", "dropout", "smooth_mod"]
    features = [name for name in names if not data.draw(st.booleans())]
    plain = st.sampled_from([Case("float64", (2,), 9, keys, 2, 2, 3, 2) for keys in (9, 12)])
    case, step = data.draw(variants(plain, features)), 1e-4
    arrays = case.arrays()
    arrays |= {x: arrays[x].astype(float) for x in ("bias", "sinks") if x in arrays}
    moved = drawn_tangents(arrays)
    exact = expect_derivatives(arrays | moved, **case.options)

    def shifted(way, distance):
        return arrays | {
            x[1:]: arrays[x[1:]] + distance * y for x, y in moved.items() if x[0] == way
        }

    def tangents(own):
        given = split(own, case.options)[0] | {x: y for x, y in moved.items() if x[0] == "t"}
        found = reference.attention_jvp(**given, return_lse=True)[1]
        return dict(zip(("tout", "tlse"), found, strict=True))

    for way, function in (("t", lambda own: call(reference, own, **case.options)), ("u", tangents)):
        above, below = (function(shifted(way, x)) for x in (step, -step))
        for name in above:
            high, low = (np.where(x[name] == -np.inf, 0, x[name]) for x in (above, below))
            slope = (high - low) / (2 * step)
            np.testing.assert_allclose(exact["t" + name].value, slope, 1e-4, 1e-4, False, name)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"window": (3, 1)}, {"local_window_size": (3, 1)}),
        ({"window": (2, 4), "causal": True}, {"local_window_size": (2, 4), "is_causal": True}),
        ({"kv_lengths": [5, 9]}, {"key_value_seq_lengths": np.int32([5, 9])}),
        ({"q_lengths": [3, 7]}, {"query_seq_lengths": np.int32([3, 7])}),
    ],
    ids=["window", "causal window", "kv_lengths", "q_lengths"],
)
def test_variants_match_jax(ours, theirs):
    jax = pytest.importorskip("jax")
    operands = {"bias": Normal((1, 4, 7, 9)), "mask": Pattern((2, 1, 7, 9), "noise")}
    arrays = Case("float32", (2,), 7, 9, 2, 2, 8, 8, ("dout",), operands=operands).arrays()
    arrays["mask"] |= np.eye(7, 9, dtype=bool) | np.eye(1, 9, dtype=bool)  # JAX fills empty rows

    @jax.jit
    def both(q, k, v, bias, mask, dout):
        def attend(q, k, v, bias):
            return jax.nn.dot_product_attention(q, k, v, bias, mask, **theirs)

        out, backward = jax.vjp(attend, q, k, v, bias)
        return out, *backward(dout)

    with jax.default_matmul_precision("highest"):
        others = both(**arrays)
    results = call(reference, arrays, return_lse=False, q_offset=0, **ours)
    for (name, result), other in zip(results.items(), others, strict=True):
        np.testing.assert_allclose(result, other, 1e-5, 1e-5, equal_nan=False, err_msg=name)


def test_packed_sequences_are_calls_of_their_own():
    case = Case("float64", queries=9, keys=12, group=2, head_dim=3, value_dim=2)
    options = {"causal": True, "window": (2, None), "alibi_slopes": [0.5, 0.25], "sinks": [0, 1]}
    arrays = case.arrays()
    packed = call(reference, arrays, cu_seqlens=([1, 4, 9], [0, 7, 11]), **options)
    for rows, columns in [(slice(1, 4), slice(0, 7)), (slice(4, 9), slice(7, 11))]:
        parts = dict.fromkeys(("k", "v", "dk", "dv"), columns)
        inputs = {name: array[parts.get(name, rows)] for name, array in arrays.items()}
        alone = call(reference, inputs, **options)
        for name in ("out", "lse", "dq", "dk", "dv"):
            part = packed[name][parts.get(name, rows)]
            np.testing.assert_allclose(part, alone[name], 0, 1e-13, equal_nan=False)


@pytest.mark.parametrize(
    ("rounds", "counter", "key", "answer"),
    [
        (7, (0, 0), 0, (0x257A3673, 0xCD26BE2A)),
        (7, (0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0xAB302C4D, 0x3DC9D239)),
        (7, (0x243F6A88, 0x85A308D3), 0x13198A2E, (0xBEDBBE6B, 0xE4C770B3)),
        (10, (0, 0), 0, (0xFF1DAE59, 0x6CD10DF2)),
        (10, (0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0x2C3F628B, 0xAB4FD7AD)),
        (10, (0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_philox_gives_the_known_answers_of_random123(rounds, counter, key, answer):
    assert philox(*counter, key, rounds) == answer


def test_dropout_keeps_its_share_independently_along_every_axis():
    keep = kept(0.25, 2**63 + 1, *np.ogrid[:4, :4, :128, :128])
    five_sigma = 5 / np.sqrt(keep.size)
    noise = (keep - 0.75) / np.sqrt(0.75 * 0.25)
    assert abs(noise.mean()) < five_sigma
    for axis, shift in [(0, 1), (1, 1), (2, 1), (2, 8), (3, 1), (3, 8)]:
        assert abs((noise * np.roll(noise, shift, axis)).mean()) < five_sigma


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_works_in_float64_whatever_the_dtype(dtype):
    arrays = Case(dtype, queries=3, keys=4).arrays()
    wide = call(reference, {name: array.astype(np.float64) for name, array in arrays.items()})
    for name, result in call(reference, arrays).items():
        assert result.dtype == np.float64
        assert np.array_equal(result, wide[name])
