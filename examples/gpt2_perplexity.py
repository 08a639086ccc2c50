"""GPT-2's perplexity on a text, with cuflash's attention and with XLA's, or with eight bits.

    python examples/gpt2_perplexity.py [FILE] [--model NAME_OR_FOLDER] [--windows N] [--eight-bits]

It needs the extra cuflash[examples]. The first run downloads about 550 MB of weights from Hugging
Face. Without a file it reads the language reference that comes with Python.
"""

import argparse
import functools
import json
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import cuflash.jax


def scaled_fp8_cache(q, k, v):
    (k, k_scale), (v, v_scale) = (cuflash.jax.quantize(x, axis=(0, 2)) for x in (k, v))
    scales = {"k_scale": k_scale.ravel(), "v_scale": v_scale.ravel()}
    return cuflash.jax.attention(q, k, v, causal=True, **scales)


def bare_fp8_cache(q, k, v):
    k, v = (x.clip(-448, 448).astype(jnp.float8_e4m3fn) for x in (k, v))
    return cuflash.jax.attention(q, k, v, causal=True)


ATTENTIONS = {
    "cuflash": functools.partial(cuflash.jax.dot_product_attention, is_causal=True),
    "xla": functools.partial(jax.nn.dot_product_attention, is_causal=True),
}
EIGHT_BITS = {
    "exact": functools.partial(cuflash.jax.attention, causal=True),
    "FP8 cache, a scale for each head": scaled_fp8_cache,
    "FP8 cache, no scales": bare_fp8_cache,
    'precision="8bit"': functools.partial(cuflash.jax.attention, causal=True, precision="8bit"),
}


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


def loss(weights, tokens, *, config, attention, dtype):
    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}" for number in range(config["n_layer"])):
        fused = linear(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)).astype(dtype)
        q, k, v = jnp.unstack(fused.reshape(len(x), 3, config["n_head"], -1), axis=1)
        x += linear(f"{layer}.attn.c_proj", attention(q, k, v).reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x)))
        x += linear(f"{layer}.mlp.c_proj", hidden)
    scores = jax.nn.log_softmax(norm("ln_f", x[:-1]) @ weights["wte.weight"].T)
    return -jnp.take_along_axis(scores, tokens[1:, None], axis=1).mean()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="any text; only its start is read")
    parser.add_argument("--model", default="openai-community/gpt2")
    dtypes = ("float32", "bfloat16")
    parser.add_argument("--dtype", choices=dtypes, default="float32", help="of q, k and v")
    parser.add_argument("--windows", type=int, default=1, help="the most whole contexts to read")
    parser.add_argument("--eight-bits", action="store_true", help="compare those with bfloat16")
    args = parser.parse_args(argv)
    attentions, dtype = (EIGHT_BITS, "bfloat16") if args.eight_bits else (ATTENTIONS, args.dtype)
    reference = topics["execmodel"] + topics["types"]
    try:
        text = args.file.read_text(errors="replace") if args.file else reference
        config, tokenizer, weights = load(args.model)
    except OSError as error:
        parser.error(str(error))
    tokens = tokenizer.encode(text).ids
    if len(tokens) < 2 or args.windows < 1:
        parser.error("the text needs at least 2 tokens, and --windows must be at least 1")
    width = min(len(tokens), config["n_positions"])
    windows = jnp.array(tokens[: len(tokens) // width * width]).reshape(-1, width)[: args.windows]

    results = {}
    for name, attention in attentions.items():
        run = jax.jit(functools.partial(loss, config=config, attention=attention, dtype=dtype))
        try:
            with jax.default_matmul_precision("highest"):  # on a GPU, XLA's default is TF32
                results[name] = math.exp(statistics.fmean(run(weights, each) for each in windows))
        except ValueError as refusal:  # "8bit" needs a Hopper GPU, or the CPU
            print(f"{name}: {refusal}")
        else:
            print(f"{name}: perplexity {results[name]:.4f} on {windows.size} tokens")
    return results


if __name__ == "__main__":
    main()
