"""`BlockMask`, `ScoreMod` and `MaskMod` as pytrees."""
# ruff: noqa: E402

import copy

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp

from cuflash import BlockMask, MaskMod, ScoreMod, reference
from cuflash.jax import attention
from tests.support.processes import run_python

Q, K, V, DOUT = np.random.default_rng(0).standard_normal((4, 24, 2, 8), np.float32)
TABLE = np.random.default_rng(1).standard_normal((2, 5), np.float32)


def wrapped(table):
    return ScoreMod(lambda s, b, h, i, j, t, n: s + n * t[h, j % t.shape[1]], t=table, n=2)


def options(seed):
    random = np.random.default_rng(seed)
    return {
        "block_mask": BlockMask(random.random((3, 3)) < 0.7, 8),
        "score_mod": wrapped(TABLE * seed),
        "mask_mod": MaskMod(lambda b, h, i, j, n: j != n[h], n=np.int32([seed, 5])),
    }


def assert_right(out, **options):
    np.testing.assert_allclose(out, reference.attention(Q, K, V, **options), 0, 1e-5)


def test_new_arrays_and_equal_functions_trace_once():
    traces = []

    @jax.jit
    def attend(options):
        traces.append(options)
        return attention(Q, K, V, **options)

    for seed in (1, 2):
        assert_right(attend(options(seed)), **options(seed))
    assert len(traces) == 1
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(options(1))]
    assert paths == ["['block_mask'].blocks", "['mask_mod']['n']", "['score_mod']['t']"]


def test_a_stack_of_them_can_be_mapped():
    stack = jax.tree.map(lambda *x: jnp.stack(x), options(1), options(2))
    outs = jax.vmap(lambda options: attention(Q, K, V, **options))(stack)
    for seed, out in zip((1, 2), outs, strict=True):
        assert_right(out, **options(seed))


@pytest.mark.parametrize("closes", [False, True], ids=["keyword", "closure"])
def test_a_score_mod_is_its_own_parameters(closes):
    table = jnp.asarray(TABLE)
    mod = ScoreMod(lambda s, b, h, i, j: s + 2 * table[h, j % 5]) if closes else wrapped(table)
    gradient = jax.grad(lambda mod: (attention(Q, K, V, score_mod=mod) * DOUT).sum())(mod)
    exact = reference.attention_vjp(Q, K, V, score_mod=wrapped(TABLE))[1](DOUT, wrt=["t"]).dmod["t"]
    np.testing.assert_allclose(jax.tree.leaves(gradient)[0], exact, 0, 1e-4)
    stepped = jax.tree.map(jnp.subtract, mod, gradient)
    for each in (stepped, copy.deepcopy(stepped)):
        out = attention(Q, K, V, score_mod=each)
        assert_right(out, score_mod=wrapped(np.float32(TABLE - jax.tree.leaves(gradient)[0])))
        assert_right(out, score_mod=each)


def test_leaves_of_another_shape_never_meet_the_old_formula():
    def narrowed(mod):
        return jax.tree.map(lambda x: x[:, :3], mod)

    out = attention(Q, K, V, score_mod=narrowed(wrapped(TABLE)))
    assert_right(out, score_mod=wrapped(TABLE[:, :3]))
    table = jnp.asarray(TABLE)
    closing = ScoreMod(lambda s, b, h, i, j: s + table[h, j % table.shape[1]])
    with pytest.raises(ValueError, match=r"score_mod was traced on .*\(2, 5\).*\(2, 3\)"):
        attention(Q, K, V, score_mod=narrowed(closing))


def test_any_leaves_will_do():
    labels = jax.tree.map(lambda _: "frozen", options(1))
    assert jax.tree.structure(labels) == jax.tree.structure(options(1))
    assert "frozen" in repr(labels["score_mod"])
    assert "BlockMask" in repr(labels["block_mask"])
    assert "BlockMask" in repr(jax.tree.map(jnp.sum, BlockMask.from_indices([0], 8)))


def test_a_module_of_nnx_holds_them_as_data():
    nnx = pytest.importorskip("flax.nnx")

    class Layer(nnx.Module):
        def __init__(self):
            self.block_mask, self.score_mod, self.mask_mod = options(1).values()

        def __call__(self):
            return attention(Q, K, V, **{name: getattr(self, name) for name in options(1)})

    assert_right(nnx.jit(lambda layer: layer())(Layer()), **options(1))


def test_it_holds_those_that_were_made_before_flax_was_imported():
    pytest.importorskip("flax.nnx")
    code = """
        import jax, numpy as np, cuflash
        mask = cuflash.BlockMask.butterfly(256)
        mod = cuflash.ScoreMod(lambda s, b, h, i, j, t: s + t[h], t=np.ones(2, np.float32))
        import cuflash.jax
        from flax import nnx

        layer = nnx.Module()
        layer.mask, layer.mod = mask, mod
        print(len(jax.tree.leaves(layer)))
    """
    assert run_python(code).split() == ["2"]
