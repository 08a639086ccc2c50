"""On a GPU, XLA records cuflash's calls in CUDA graphs, and a warm step runs none of its Python."""
# ruff: noqa: E402

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.sharding import Mesh, PartitionSpec

from cuflash import ScoreMod
from cuflash.jax import _handlers, _xla
from cuflash.testing._tolerance import assert_close, expect
from tests.support.jax_calls import both_passes, causal, draw, with_lse

pytestmark = pytest.mark.gpu

LAYERS = 3
ALWAYS_RECORD = {"xla_gpu_graph_min_graph_size": 1}
NEVER_RECORD = {"xla_gpu_enable_command_buffer": ""}


@pytest.fixture(autouse=True)
def entries():
    """Counts XLA's calls into Python, in any stage."""
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    dispatch = _xla._Server._dispatch
    with mock.patch.object(_xla._Server, "_dispatch", autospec=True, side_effect=dispatch) as spy:
        yield spy


def layer(x, gains):
    return x + jnp.tanh(causal(*(jnp.sin(x * gain) for gain in gains)))


def unrolled(gains, x):
    return functools.reduce(layer, gains, x)


def scanned(gains, x, layer=layer):
    """Deeper than the 16 sets of addresses that XLA keeps records for."""
    deep = jnp.tile(gains, (6, 1, 1))
    return jax.lax.scan(lambda x, each: (layer(x, each), None), x, deep)[0]


def rematerialised(gains, x):
    return scanned(gains, x, jax.checkpoint(layer))


def sharded(gains, x):
    mesh, batch = Mesh(jax.devices()[:2], ("batch",)), PartitionSpec("batch")
    return jax.shard_map(unrolled, mesh=mesh, in_specs=(PartitionSpec(), batch), out_specs=batch)(
        gains, x
    )


@pytest.mark.parametrize(
    "model",
    [unrolled, scanned, rematerialised, jax.vmap(unrolled, (None, 0)), sharded],
    ids=["unrolled", "scan", "scan and remat", "vmap", "shard_map"],
)
def test_a_warm_training_step_enters_no_python(model, entries):
    def step(gains, x):
        slopes = jax.grad(lambda gains: model(gains, x).astype(jnp.float32).mean())(gains)
        return gains - slopes

    def train(options):
        compiled = jax.jit(step, donate_argnums=0, compiler_options=options)
        gains, counts = jnp.ones((LAYERS, 3, 64), jnp.bfloat16), []
        for shift in range(12):
            entries.reset_mock()
            gains = compiled(gains, np.roll(draw()[0], shift, axis=1)).block_until_ready()
            counts.append(entries.call_count)
        return gains, counts

    gains, counts = train({})
    assert counts[0] > 0
    assert statistics.median(counts) == 0, counts  # XLA records again when a buffer moves
    direct, counts = train(NEVER_RECORD)
    assert min(counts) >= 2 * LAYERS
    np.testing.assert_allclose(np.float32(gains), np.float32(direct), rtol=2.0**-7, equal_nan=False)


def test_a_scan_runs_each_pass_once():
    def loss(weights, x):
        return jax.lax.scan(lambda x, w: (causal(x, x, x) @ w, None), x, weights)[0].sum()

    lowered = jax.jit(jax.grad(loss)).lower(jnp.ones((LAYERS, 64, 64), jnp.bfloat16), draw()[0])
    assert lowered.compile().as_text().count('custom_call_target="cuflash"') == 2


def test_threads_share_a_graph_whose_buffers_move():
    """On more addresses than XLA keeps records for, and then on old ones with new values."""
    step = jax.jit(functools.partial(both_passes, with_lse), compiler_options=ALWAYS_RECORD)
    batches = [[np.roll(x, shift, axis=1) for x in draw()] for shift in range(20)]
    expected = [expect(*arrays, causal=True) for arrays in batches]

    def run(number):
        on_device = jax.device_put(batches[number])
        return on_device, step(*on_device)

    for order in np.random.default_rng(0).permuted(np.tile(np.arange(20), (3, 1)), axis=1):
        with ThreadPoolExecutor(4) as pool:
            kept = list(pool.map(run, order))
        for number, (_, results) in zip(order, kept, strict=True):
            assert_close(results, expected[number])
        del kept


def test_a_deserialised_executable_loads_its_kernels_before_it_runs():
    arrays = draw()
    saved = serialize(jax.jit(functools.partial(both_passes, with_lse)).lower(*arrays).compile())
    _handlers._cuda_program.cache_clear()
    step = deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
    with mock.patch.object(_handlers, "Program", side_effect=AssertionError("loaded too late")):
        assert_close(jax.block_until_ready(step(*arrays)), expect(*arrays, causal=True))


def test_a_kernel_that_was_not_loaded_ahead_is_loaded_while_recording():
    """XLA does not instantiate an executable that cuflash 0.1.0 left in JAX's cache."""
    arrays, mod = draw(), ScoreMod("score + 0 * 271828")  # no other test has loaded it
    attend = functools.partial(both_passes, functools.partial(with_lse, score_mod=mod))
    with mock.patch.object(_handlers, "_local_gpus", list):
        step = jax.jit(attend, compiler_options=ALWAYS_RECORD).lower(*arrays).compile()
    assert_close(step(*arrays), expect(*arrays, causal=True))


def test_a_mod_that_does_not_compile_is_refused_before_the_program_runs():
    attend = jax.jit(functools.partial(causal, score_mod=ScoreMod("__no(1)")))
    lowered = attend.lower(*draw()[:3])
    with pytest.raises(jax.errors.JaxRuntimeError, match="cuflash: ValueError: score_mod does not"):
        lowered.compile()


def test_an_error_while_recording_spoils_no_later_run():
    arrays = draw()
    step = jax.jit(functools.partial(both_passes, with_lse), compiler_options=ALWAYS_RECORD)
    with (
        mock.patch.object(_handlers.Program, "run", side_effect=KeyboardInterrupt),
        pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="cuflash: KeyboardInterrupt"),
    ):
        jax.block_until_ready(step(*arrays))
    assert_close(step(*arrays), expect(*arrays, causal=True))
