"""GPT-2's perplexity on a text, with cuflash's attention and with XLA's.

    python examples/gpt2_perplexity.py [FILE] [--model NAME_OR_FOLDER]

It needs the extra cuflash[examples]. The first run downloads about 550 MB of weights from Hugging
Face. Without a file it reads the language reference that comes with Python.
"""

import argparse
import functools
import json
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import cuflash.jax

ATTENTIONS = {"cuflash": cuflash.jax.dot_product_attention, "xla": jax.nn.dot_product_attention}


def load(model):
    """The configuration, tokenizer and weights, from a folder or from Hugging Face."""

    def find(name):
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    weights = load_file(find("model.safetensors"))
    tokenizer = Tokenizer.from_file(str(find("tokenizer.json")))
    return (
        json.loads(find("config.json").read_text()),
        tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer,  # from tokenizers 1.0
        {name.removeprefix("transformer."): array for name, array in weights.items()},
    )


def perplexity(weights, tokens, *, config, attention, dtype):
    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}" for number in range(config["n_layer"])):
        fused = linear(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)).astype(dtype)
        q, k, v = jnp.unstack(fused.reshape(len(x), 3, config["n_head"], -1), axis=1)
        x += linear(f"{layer}.attn.c_proj", attention(q, k, v, is_causal=True).reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
        x += linear(f"{layer}.mlp.c_proj", hidden)
    scores = jax.nn.log_softmax(norm("ln_f", x[:-1]) @ weights["wte.weight"].T)
    return jnp.exp(-jnp.take_along_axis(scores, tokens[1:, None], axis=1).mean())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="any text; only its start is read")
    parser.add_argument("--model", default="openai-community/gpt2")
    dtypes = ("float32", "bfloat16")
    parser.add_argument("--dtype", choices=dtypes, default="float32", help="of q, k and v")
    args = parser.parse_args(argv)
    try:
        text = args.file.read_text(errors="replace") if args.file else topics["execmodel"]
        config, tokenizer, weights = load(args.model)
    except OSError as error:
        parser.error(str(error))
    tokens = jnp.array(tokenizer.encode(text).ids[: config["n_positions"]])
    if len(tokens) < 2:
        parser.error("the text needs at least 2 tokens")

    results = {}
    for name, attention in ATTENTIONS.items():
        run = functools.partial(perplexity, config=config, attention=attention, dtype=args.dtype)
        with jax.default_matmul_precision("highest"):  # on a GPU, XLA's default is TF32
            results[name] = float(jax.jit(run)(weights, tokens))
        print(f"{name}: perplexity {results[name]:.4f} on {len(tokens)} tokens")
    return results


if __name__ == "__main__":
    main()
