"""Arrays on meshes of CPU devices, and a ring over one."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from cuflash.jax import ring_attention
from tests.support.jax_variants import both_passes

BY_TOKEN = ("q", "k", "v", "segment_ids", "dout", "dlse")
RING_SPECS = dict.fromkeys(BY_TOKEN, P(None, "ring"))


def mesh_of(kind=AxisType.Auto, **sizes):
    devices = jax.devices("cpu")[: np.prod([*sizes.values()])]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def place(arrays, mesh, specs):
    return {n: jax.device_put(x, NamedSharding(mesh, specs.get(n, P()))) for n, x in arrays.items()}


def run(step, arrays):
    """The results, and the kinds of collective in the compiled program."""
    compiled = jax.jit(step).lower(arrays).compile()
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    return compiled(arrays), set(re.findall(pattern, compiled.as_text()))


def draw_ring(queries, keys=None, extras=(), dtype=np.float32):
    random = np.random.default_rng(0)
    q, dout = random.standard_normal((2, 2, queries, 4, 16)).astype(dtype)
    k, v = random.standard_normal((2, 2, keys or queries, 2, 16)).astype(dtype)
    optional = {
        "segment_ids": random.integers(0, 3, (2, queries), np.int32),
        "sinks": np.array([0, 2, -np.inf, -1], np.float32),
        "seed": np.array([3, 4], np.uint32),
    }
    dlse = random.standard_normal(q.shape[:-1], np.float32)
    arrays = {"q": q, "k": k, "v": v, "dout": dout, "dlse": dlse}
    return arrays | {name: optional[name] for name in extras}


def ring_step(mesh, options):
    """Both passes, on whole arrays that are split by token."""

    def attend(**arrays):
        return jax.shard_map(
            lambda own: ring_attention(**own, **options, axis_name="ring", return_lse=True),
            mesh=mesh,
            in_specs=({name: RING_SPECS.get(name, P()) for name in arrays},),
            out_specs=P(None, "ring"),
            axis_names={"ring"},
        )(arrays)

    return lambda arrays: both_passes(arrays, {}, lambda return_lse, **arrays: attend(**arrays))
