"""Greedy text from a small Llama, with continuous batching over a paged cache.

    python examples/generate.py [PROMPT ...] [--model NAME_OR_FOLDER] [--gpu]

It needs the extra cuflash[examples]. The first run downloads about 270 MB of weights from Hugging
Face. Each step packs the newest token of some sequences with chunks of the others' prompts. Its
arrays always have the same shapes, so on a GPU one captured graph serves every step.
"""

import argparse
import importlib
import json
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import cuflash

SEQUENCES, TOKENS = 4, 32  # the most in one step
PAGE_SIZE, POOL_PAGES = 16, 128
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time,",
    "Water boils at",
    "A graphics processor is fast because",
]


def load(model):
    """The configuration, tokenizer and weights, from a folder or from Hugging Face."""

    def find(name):
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    config = json.loads(find("config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling") or config["attention_bias"]:
        raise ValueError(f"{model} is not a Llama with plain rotary embeddings and no biases")
    weights = load_file(find("model.safetensors"))
    tokenizer = Tokenizer.from_file(str(find("tokenizer.json")))
    return (
        config,
        tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer,  # from tokenizers 1.0
        {name.removeprefix("model.").removesuffix(".weight"): x for name, x in weights.items()},
    )


class Llama:
    """The weights, and two pools of pages for each layer, in `xp`: NumPy or CuPy."""

    def __init__(self, xp, config, weights, dtype):
        self.xp, self.config, self.dtype = xp, config, np.dtype(dtype)
        self.weights = {
            name: xp.asarray(x.astype(dtype if name.endswith(("proj", "head")) else np.float32))
            for name, x in ({"lm_head": weights["embed_tokens"]} | weights).items()
        }
        self.head_dim = len(weights["layers.0.self_attn.q_proj"]) // config["num_attention_heads"]
        pool = (POOL_PAGES, PAGE_SIZE, config["num_key_value_heads"], self.head_dim)
        self.pools = xp.empty((config["num_hidden_layers"], 2, *pool), self.dtype)

    def linear(self, name, x, dtype=np.float32):
        """CuPy cannot capture a call of cuBLAS, so this is not `@`."""
        x = x.astype(self.dtype, copy=False)
        return cuflash.matmul(x, self.weights[name].T, out_dtype=dtype)

    def norm(self, name, x):
        mean_square = (x * x).mean(axis=-1, keepdims=True)
        return x * self.weights[name] / self.xp.sqrt(mean_square + self.config["rms_norm_eps"])

    def attend(self, name, x, pools, positions, indices):
        q, k, v = (
            self.linear(f"{name}.{each}_proj", x, self.dtype).reshape(len(x), -1, self.head_dim)
            for each in "qkv"
        )
        for each in (q, k):
            cuflash.rope(each, positions, base=self.config["rope_theta"], out=each)
        cuflash.append_kv(*pools, k, v, **indices)
        out = cuflash.attention(q, *pools, causal=True, **indices)
        return self.linear(f"{name}.o_proj", out.reshape(len(x), -1))

    def feed_forward(self, name, x):
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        sigmoid = (1 + self.xp.tanh(gate / 2)) / 2
        return self.linear(f"{name}.down_proj", up * gate * sigmoid)

    def step(self, tokens, positions, **indices):
        """Caches the packed tokens, and gives the likeliest successor of each sequence's last."""
        x = self.weights["embed_tokens"][tokens]
        for number, pools in enumerate(self.pools):
            layer = f"layers.{number}"
            normed = self.norm(f"{layer}.input_layernorm", x)
            x += self.attend(f"{layer}.self_attn", normed, pools, positions, indices)
            normed = self.norm(f"{layer}.post_attention_layernorm", x)
            x += self.feed_forward(f"{layer}.mlp", normed)
        last = x[indices["cu_seqlens"][1:] - 1]
        return self.linear("lm_head", self.norm("norm", last)).argmax(axis=-1)


@dataclass(eq=False)
class Sequence:
    tokens: list  # the prompt, and what has been generated
    longest: int
    pages: list
    cached: int = 0


def pack(sequences):
    """A step's inputs, for as many of the tokens not yet cached as fit. Counts those as cached."""
    tokens, positions = np.zeros((2, TOKENS), np.int32)
    offsets, lengths = np.zeros(SEQUENCES + 1, np.int32), np.zeros(SEQUENCES, np.int32)
    table = np.full((SEQUENCES, POOL_PAGES), -1, np.int32)
    for slot, each in enumerate(sequences):
        chunk = each.tokens[each.cached :][: TOKENS - offsets[slot]]
        offsets[slot + 1 :] += len(chunk)
        rows = slice(offsets[slot], offsets[slot + 1])
        tokens[rows], positions[rows] = chunk, each.cached + np.arange(len(chunk))
        lengths[slot] = each.cached = each.cached + len(chunk)
        table[slot, : len(each.pages)] = each.pages
    indices = {"cu_seqlens": offsets, "kv_lengths": lengths, "page_table": table}
    return {"tokens": tokens, "positions": positions, **indices}


def captured(cp, step):
    """`step` as a CUDA graph, which reads its inputs from arrays of its own."""
    inputs = {name: cp.asarray(x, blocking=True) for name, x in pack([]).items()}
    memory = cp.cuda.MemoryPool()  # so that nothing else reuses the step's temporaries
    with cp.cuda.Stream(non_blocking=True) as stream, cp.cuda.using_allocator(memory.malloc):
        step(**inputs)  # compiles
        stream.synchronize()
        stream.begin_capture()
        result = step(**inputs)
        graph = stream.end_capture()

    def replay(kept=memory, **values):
        for name, value in values.items():
            inputs[name].set(value)
        graph.launch()
        return result

    return replay


def generate(step, prompts, new_tokens, ends):
    """Yields each prompt with its continuation, as it finishes. A waiting one takes its place."""
    waiting, running, free = deque(prompts), [], list(range(POOL_PAGES))
    while waiting or running:
        while waiting and len(running) < SEQUENCES:
            longest = len(waiting[0]) + new_tokens
            if (pages := -(-longest // PAGE_SIZE)) > len(free):
                break
            running.append(Sequence([*waiting.popleft()], longest, free[:pages]))
            del free[:pages]
        # The oldest come first, so no prompt holds up a sequence that is already generating.
        successors = step(**pack(running)).tolist()
        for each, token in zip([*running], successors, strict=False):
            if each.cached == len(each.tokens):
                each.tokens.append(token)
                if token in ends or len(each.tokens) == each.longest:
                    running.remove(each)
                    free += each.pages
                    yield each.tokens


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=24, help="the most to add to each prompt")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--gpu", action="store_true", help="run on CuPy arrays")
    args = parser.parse_args(argv)
    try:
        config, tokenizer, weights = load(args.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    prompts, room = [tokenizer.encode(text).ids for text in args.prompts], POOL_PAGES * PAGE_SIZE
    if args.tokens < 1 or not all(0 < len(prompt) <= room - args.tokens for prompt in prompts):
        parser.error(f"each prompt, and --tokens, needs at least 1 token, and both at most {room}")

    xp = importlib.import_module("cupy" if args.gpu else "numpy")
    model = Llama(xp, config, weights, args.dtype)
    step, results = captured(xp, model.step) if args.gpu else model.step, []
    for tokens in generate(step, prompts, args.tokens, np.ravel(config["eos_token_id"])):
        print(tokenizer.decode(tokens), end="\n\n")
        results.append(tokens)
    return results


if __name__ == "__main__":
    main()
