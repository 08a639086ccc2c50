"""examples/generate.py, on a tiny checkpoint in Llama's format that needs no download."""

import json
import runpy

import numpy as np
import pytest

import cuflash
from tests.support import ROOT
from tests.support.backends import EMULATED_PORTABLE

LETTERS = "abcdefghijklmnop"
CONFIG = {
    "model_type": "llama",
    "attention_bias": False,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100,
    "eos_token_id": 0,
}


@pytest.fixture
def example():
    for package in ("huggingface_hub", "safetensors", "tokenizers"):
        pytest.importorskip(package)
    return runpy.run_path(str(ROOT / "examples" / "generate.py"))


@pytest.fixture
def model(example, tmp_path):
    from safetensors.numpy import save_file

    layer = {f"self_attn.{x}_proj": (16 if x in "kv" else 32, 32) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (len(LETTERS), 32), "norm": (32,)}
    normal = np.random.default_rng(0).standard_normal
    weights = {
        f"model.{name}.weight": (normal(shape) / len(shape) ** 2).astype("bfloat16")
        for name, shape in shapes.items()
    }
    save_file(weights, tmp_path / "model.safetensors")
    letters = {"type": "BPE", "vocab": {x: i for i, x in enumerate(LETTERS)}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": letters}))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(tmp_path)


def predictions(config, weights, tokens):
    """The likeliest successor of each token, from one dense pass in float64."""
    weights = {name: x.astype(np.float64) for name, x in weights.items()}

    def norm(name, x):
        return x * weights[name] / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])

    x = weights["embed_tokens"][tokens]
    for layer in (f"layers.{i}" for i in range(config["num_hidden_layers"])):
        y = norm(f"{layer}.input_layernorm", x)
        q, k, v = (
            (y @ weights[f"{layer}.self_attn.{name}_proj"].T).reshape(len(x), -1, 8)
            for name in "qkv"
        )
        q, k = (cuflash.reference.rope(y, range(len(x)), base=config["rope_theta"]) for y in (q, k))
        y = cuflash.reference.attention(q, k, v, causal=True).reshape(x.shape)
        x = x + y @ weights[f"{layer}.self_attn.o_proj"].T
        y = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (y @ weights[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (up * gate / (1 + np.exp(-gate))) @ weights[f"{layer}.mlp.down_proj"].T
    return (norm("norm", x) @ weights["embed_tokens"].T).argmax(axis=-1)


def check(example, model, lengths, new, *flags):
    random = np.random.default_rng(1)
    prompts = [random.integers(1, len(LETTERS), length).tolist() for length in lengths]
    texts = ["".join(LETTERS[i] for i in prompt) for prompt in prompts]
    results = example["main"]([*texts, f"--model={model}", f"--tokens={new}", *flags])
    config, _, weights = example["load"](model)
    assert len(results) == len(prompts)
    for prompt in prompts:
        (tokens,) = (x for x in results if x[: len(prompt)] == prompt)
        added = tokens[len(prompt) :]
        assert added == predictions(config, weights, tokens)[len(prompt) - 1 : -1].tolist()
        assert 0 not in added[:-1]
        assert len(added) == new or added[-1] == 0
    return results


@pytest.mark.parametrize("flags", [(), pytest.param(("--gpu",), marks=pytest.mark.gpu)])
def test_it_generates_what_one_dense_pass_predicts(example, model, flags, monkeypatch):
    """Prompts are cut into chunks, wait for a slot or for pages, and reuse others' pages."""
    monkeypatch.setitem(example["main"].__globals__, "POOL_PAGES", 12)
    results = check(example, model, [70, 3, 33, 5, 4, 6, 7, 90, 16], 12, *flags)
    assert len({tokens[-1] for tokens in results}) > 3


@pytest.mark.emulated
def test_its_steps_run_on_the_kernels(example, model):
    EMULATED_PORTABLE._call(lambda _: check(example, model, [35, 3], 2), {})


def test_it_refuses_a_prompt_that_is_empty_or_never_fits(example, model, capsys):
    for prompt in ("", "a" * 2048):
        with pytest.raises(SystemExit):
            example["main"]([prompt, f"--model={model}"])
        assert "needs at least 1 token" in capsys.readouterr().err
