"""The larger examples, on models that are small enough for a CPU and need no download."""

import json
import runpy

import numpy as np
import pytest

from cuflash import reference
from tests.support import ROOT

_EXAMPLES = ROOT / "examples"


def main_of(name, *packages):
    for package in packages:
        pytest.importorskip(package)
    return runpy.run_path(str(_EXAMPLES / name))["main"]


@pytest.mark.slow
def test_training_follows_xlas_loss_curve(tmp_path):
    main, file = main_of("train_gpt.py", "flax", "optax"), tmp_path / "losses.json"
    small = ["--steps=12", "--tokens=32", "--layers=1", "--heads=1", f"--json={file}"]
    theirs, ours = (main([*small, f"--attention={name}"]) for name in ("xla", "cuflash"))
    assert ours[-1] < ours[0] - 1
    np.testing.assert_allclose(ours, theirs, rtol=2.0**-8)  # a GPU trains in bfloat16
    assert json.loads(file.read_text()) == ours


def test_training_refuses_a_text_that_is_missing_or_too_short(tmp_path, capsys):
    main, file = main_of("train_gpt.py", "flax", "optax"), tmp_path / "text"
    for message in ("No such file", "the text has 5 bytes"):
        with pytest.raises(SystemExit):
            main([str(file)])
        assert message in capsys.readouterr().err
        file.write_text("short")


@pytest.mark.slow
def test_moba_is_attention_to_the_best_blocks_and_trains(tmp_path):
    main, file = main_of("moba.py", "jax", "matplotlib"), tmp_path / "plot.png"
    losses = main(["--steps=60", "--longest=128", f"--plot={file}"])
    assert losses[-10:].mean() < 0.8 * losses[:10].mean()
    assert file.read_bytes().startswith(b"\x89PNG")

    q, k, v = np.random.default_rng(0).integers(-2, 3, (3, 1, 32, 2, 16)).astype(np.float32)
    merit = np.einsum("bthd,bshd->bhts", q, k).reshape(2, 32, 4, 8).mean(axis=-1)
    own = np.arange(32)[:, None] // 8
    best = np.where(np.arange(4) < own, merit, -np.inf).argmax(axis=-1, keepdims=True)
    exact = reference.attention(q, k, v, causal=True, mask=(own == own.T) | (best == own.T))
    np.testing.assert_allclose(main.__globals__["moba"](q, k, v, 8, 2), exact, 0, 1e-4)


def test_perplexity_is_xlas_on_a_checkpoint_in_gpt2s_format(tmp_path):
    main = main_of("gpt2_perplexity.py", "jax", "huggingface_hub", "safetensors", "tokenizers")
    from safetensors.numpy import save_file

    shapes = {"wte.weight": (3, 16), "wpe.weight": (40, 16)}
    layers = {"ln_f": (16,), "h.0.ln_1": (16,), "h.0.ln_2": (16,)}
    layers |= {"h.0.attn.c_attn": (16, 48), "h.0.attn.c_proj": (16, 16)}
    layers |= {"h.0.mlp.c_fc": (16, 64), "h.0.mlp.c_proj": (64, 16)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    normal = np.random.default_rng(0).standard_normal
    weights = {name: normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    save_file(weights, tmp_path / "model.safetensors")
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2}, "merges": []}
    config = {"n_layer": 1, "n_head": 2, "n_positions": 40, "layer_norm_epsilon": 1e-5}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "text").write_text("abacbbc" * 13)

    arguments = [str(tmp_path / "text"), f"--model={tmp_path}", "--windows=3"]
    results = main(arguments)
    assert results["cuflash"] == pytest.approx(results["xla"], rel=1e-5)
    exact, *rounded = main([*arguments, "--eight-bits"]).values()
    assert exact not in rounded
    assert [exact, *rounded] == pytest.approx([results["xla"]] * (1 + len(rounded)), rel=0.02)
