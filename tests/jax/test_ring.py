"""`ring_attention` against the one-device reference: on CPU devices, mapped, and in processes."""
# ruff: noqa: E402

import functools
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from cuflash import ScoreMod
from cuflash.jax import _attention, _ring, ring_attention
from cuflash.testing._tolerance import assert_close
from tests.support.jax_variants import both_passes, expect_of
from tests.support.meshes import BY_TOKEN, RING_SPECS, draw_ring, mesh_of, place, ring_step, run
from tests.support.processes import run_python

EVERYTHING = {"causal": True, "softcap": 4.0, "dropout": 0.25}
MODS = {
    "score_mod": ScoreMod(
        lambda s, b, h, i, j, t: s * t[h, i] + t[b, j],
        t=np.float32(np.sin(np.mgrid[:4, :24].sum(0))),
    ),
    "mask_mod": lambda b, h, i, j: (i + 2 * j) % 5 != h,
}


def draw_everything(tokens, dtype=np.float32):
    return draw_ring(tokens, extras=("segment_ids", "sinks", "seed"), dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "arrays", "options"),
    [
        (8, draw_everything(256), EVERYTHING),
        (8, draw_everything(128), {"window": (20, 3), "dropout": 0.5, "scale": -0.3}),
        (8, draw_ring(24), {"window": (0, 0)}),
        (3, draw_ring(18), {"causal": True, "window": (14, None)}),
        (3, draw_ring(15), {"causal": True}),
        (4, draw_ring(24, 8), {"causal": True}),
        (2, draw_ring(8, 12), {}),
        (1, draw_ring(8), {"causal": True}),
        (3, draw_ring(24), MODS | {"causal": True}),
        (2, draw_ring(8, 12), MODS),
    ],
    ids=[
        *("everything", "window", "no-hop", "three", "odd-share", "empty-rows", "cross", "alone"),
        *("zigzag-mods", "cross-mods"),
    ],
)
def test_a_ring_gives_what_one_device_does(devices, arrays, options):
    mesh = mesh_of(ring=devices)
    results, collectives = run(ring_step(mesh, options), place(arrays, mesh, RING_SPECS))
    assert "all-gather" not in collectives
    assert_close(results, expect_of(arrays, options))


def test_the_gradient_of_a_ring_under_vmap():
    def attend(**arrays):
        ring = jax.vmap(lambda x: ring_attention(**x, axis_name="ring", return_lse=True))
        by_token = P(None, "ring")
        return jax.shard_map(ring, mesh=mesh_of(ring=2), in_specs=by_token, out_specs=by_token)(
            {name: arrays[name] for name in "qkv"}
        )

    arrays = draw_ring(8)
    assert_close(jax.jit(lambda x: both_passes(x, {}, attend))(arrays), expect_of(arrays, {}))


def test_high_precision_cannot_be_forced_on_to_hopper():
    step = ring_step(mesh_of(ring=2), {"precision": "high", "backend": "hopper"})
    with pytest.raises(ValueError, match="no float32 kernels"):
        step(draw_ring(8, dtype=jnp.bfloat16))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_shard_map_that_leaves_xla_the_batch(kind):
    mesh, arrays = mesh_of(kind, data=2, ring=2), draw_ring(8, extras=("segment_ids", "sinks"))
    given = place(arrays, mesh, dict.fromkeys(BY_TOKEN, P("data", "ring")))
    with jax.set_mesh(mesh):
        results, _ = run(ring_step(mesh, {}), given)
    assert_close(results, expect_of(arrays, {}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(jnp.float32, "default"), (jnp.bfloat16, "default"), (jnp.bfloat16, "high")],
)
def test_a_ring_of_mapped_ranks_on_the_default_device(dtype, precision):
    """This is how a single GPU runs the whole ring."""
    arrays = draw_everything(256, dtype)

    shares = {name: arrays[name].reshape(2, 4, 64, *arrays[name].shape[2:]) for name in BY_TOKEN}
    attend = functools.partial(ring_attention, axis_name="ring", precision=precision)
    step = jax.vmap(lambda own: both_passes(arrays | own, EVERYTHING, attend), 1, 1, "ring")
    results = {
        name: x.sum(1) if name == "dsinks" else x.reshape(2, 256, *x.shape[3:])
        for name, x in jax.jit(step)(shares).items()
    }
    if dtype == jnp.float32 or precision == "high":
        expected = expect_of(arrays, EVERYTHING | {"precision": precision})
    else:
        # Delta comes from rounded parts, as with precision="fast". And where one device rounds a
        # term of a gradient once, in P or dS, a ring also rounds the step's dout and its result.
        expected = expect_of(arrays, EVERYTHING | {"precision": "fast"})
        for name in ("dq", "dk", "dv"):
            expected[name] = expected[name]._replace(error=3 * expected[name].error)
    assert_close(results, expected)


def test_memory_follows_a_devices_own_share():
    def temporary_bytes(devices):
        mesh = mesh_of(ring=devices)
        given = place(draw_ring(512 * devices), mesh, RING_SPECS)
        compiled = jax.jit(ring_step(mesh, {})).lower(given).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) == temporary_bytes(4)


def test_a_causal_ring_gives_every_device_the_same_work_in_every_step():
    problem, _ = _attention.check(
        {name: draw_ring(8)[name] for name in "qkv"} | {"causal": True, "seed": None}
    )
    ring = _ring.Ring(problem, "ring", 4)

    def visible(rank, hop):
        pairs = ring.pairs(rank, (rank - hop) % 4)
        return sum(np.tri(4, k=int(place["q_offset"])).sum() for _, _, place in pairs)

    assert [{visible(rank, hop) for rank in range(4)} for hop in ring.hops] == [
        {36},
        {32},
        {32},
        {32},
    ]


def test_dropout_on_shares_that_cut_its_blocks_is_refused():
    step = ring_step(mesh_of(ring=2), {"dropout": 0.5, "seed": 0})
    with pytest.raises(ValueError, match=r"24 and 24 tokens on each device.*multiples of 16"):
        jax.eval_shape(step, draw_ring(48))


@pytest.mark.slow
def test_two_processes():
    code = """
        import sys
        import jax

        address, rank = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )

        from jax.experimental.multihost_utils import process_allgather
        from cuflash.testing._tolerance import assert_close
        from tests.support.jax_variants import expect_of
        from tests.support.meshes import RING_SPECS, draw_ring, mesh_of, place, ring_step, run

        mesh, arrays = mesh_of(ring=2), draw_ring(64)
        results, _ = run(ring_step(mesh, {"causal": True}), place(arrays, mesh, RING_SPECS))
        assert_close(process_allgather(results, tiled=True), expect_of(arrays, {"causal": True}))
        print("share", results["out"].addressable_data(0).shape)
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    start = functools.partial(
        run_python, code, address, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1"
    )
    with ThreadPoolExecutor(2) as pool:
        assert all("share (2, 32, 4, 16)" in printed for printed in pool.map(start, range(2)))
