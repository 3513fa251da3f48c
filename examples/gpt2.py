"""Streams text from a pretrained GPT-2, decoding one token a step with a cache of keys and values.

pip install ".[gpt2]"
python examples/gpt2.py "The meaning of life is" [--model NAME_OR_FOLDER]
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

FILES = ("config.json", "model.safetensors", "tokenizer.json")
Weights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]  # For each layer, keys and values of shape (heads, positions, head size).


class Config(NamedTuple):
    """The fields of config.json that matter here."""

    n_layer: int
    n_head: int
    n_embd: int
    n_positions: int
    layer_norm_epsilon: float
    eos_token_id: int


def empty_cache(config: Config, length: int) -> Cache:
    shape = (config.n_head, length, config.n_embd // config.n_head)
    return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(config.n_layer)]


def forward(config: Config, weights: Weights, cache: Cache, tokens: jax.Array, start: Any) -> tuple[jax.Array, Cache]:
    """Reads tokens that stand from position `start` on. Returns the logits of the next one, and the new cache."""

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        scaled = (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + config.layer_norm_epsilon)
        return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    positions, new_cache = start + jnp.arange(tokens.shape[0]), []
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for i, (keys, values) in enumerate(cache):
        projected = dense(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x))
        q, k, v = projected.reshape(x.shape[0], 3, config.n_head, -1).transpose(1, 2, 0, 3)
        keys, values = (lax.dynamic_update_slice_in_dim(old, new, start, 1) for old, new in ((keys, k), (values, v)))
        new_cache.append((keys, values))
        visible = jnp.arange(keys.shape[1]) <= positions[:, None]
        attention = jax.nn.softmax(jnp.where(visible, q @ keys.mT / q.shape[-1] ** 0.5, -jnp.inf))
        x += dense(f"h.{i}.attn.c_proj", (attention @ values).swapaxes(0, 1).reshape(x.shape))
        x += dense(f"h.{i}.mlp.c_proj", jax.nn.gelu(dense(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))))
    return weights["wte.weight"] @ norm("ln_f", x[-1]), new_cache


def next_token(
    config: Config, weights: Weights, cache: Cache, tokens: jax.Array, start: int, key: jax.Array, temperature: float
) -> tuple[jax.Array, Cache]:
    """Draws from the 40 likeliest next tokens, or at temperature 0 takes the likeliest."""
    logits, cache = forward(config, weights, cache, tokens, start)
    best, candidates = lax.top_k(logits, min(40, len(logits)))
    chosen = jax.random.categorical(jax.random.fold_in(key, start), best / temperature) if temperature else 0
    return candidates[chosen][None], cache


compiled = functools.partial(jax.jit, next_token, static_argnames=("config", "temperature"), donate_argnames="cache")
# Prompts of any length share a few executables. Each later step reads one token, and needs no padding.
read_prompt, read_token = compiled(polymorphic_shapes=(None, None, None, "t", None, None)), compiled()


def generate(
    config: Config, weights: Weights, prompt: Sequence[int], count: int, temperature: float, seed: int
) -> Iterator[int]:
    room = -(-(len(prompt) + count) // 128) * 128  # Few sizes of cache make few executables.
    cache, tokens, start, key = empty_cache(config, room), jnp.array(prompt), 0, jax.random.key(seed)
    for _ in range(count):
        read, step = len(tokens), read_token if start else read_prompt
        tokens, cache = step(config, weights, cache, tokens, start, key, temperature)
        start += read
        if (token := tokens.item()) == config.eos_token_id:
            return
        yield token


def load(model: str) -> tuple[Config, Weights, Any]:
    """Returns the configuration, weights and tokenizer from a folder, or from a repository on Hugging Face."""
    try:
        import huggingface_hub
        import safetensors.numpy
        import tokenizers
    except ImportError as error:
        sys.exit(f'This example needs {error.name}: run pip install ".[gpt2]"')
    if Path(model).is_dir():
        paths = [Path(model, name) for name in FILES]
        if missing := [path.name for path in paths if not path.exists()]:
            sys.exit(f"The folder {model} lacks {', '.join(missing)}.")
    else:
        try:
            paths = [Path(huggingface_hub.hf_hub_download(model, name)) for name in FILES]
        except (OSError, ValueError) as error:
            sys.exit(f"{model} is not a folder, and could not be downloaded: {error}")
    settings = json.loads(paths[0].read_bytes())
    if settings.get("model_type") != "gpt2":
        sys.exit(f"{model} is a model of type {settings.get('model_type')!r}, and this example runs only GPT-2.")
    stored = safetensors.numpy.load_file(paths[1])
    weights = {name.removeprefix("transformer."): jnp.asarray(x, jnp.float32) for name, x in stored.items()}
    tokenizer = tokenizers.Tokenizer.from_file(str(paths[2])).compile()
    return Config(*(settings[name] for name in Config._fields)), weights, tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The best thing about a small library is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a repository on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=60, help="the most tokens to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 1 or not args.temperature >= 0:
        parser.error("--tokens must be positive, and --temperature must not be negative")
    config, weights, tokenizer = load(args.model)
    prompt = tokenizer.encode(args.prompt).ids or [config.eos_token_id]
    if len(prompt) + args.tokens > config.n_positions:
        parser.error(f"the prompt's {len(prompt)} tokens and --tokens together exceed the model's {config.n_positions}")

    print(args.prompt, end="", flush=True)
    pending, times = [], []
    for token in generate(config, weights, prompt, args.tokens, args.temperature, args.seed):
        pending.append(token)
        times.append(time.perf_counter())
        if not (text := tokenizer.decode(pending)).endswith("\N{REPLACEMENT CHARACTER}"):  # A letter may span tokens.
            print(text, end="", flush=True)
            pending.clear()
    print(tokenizer.decode(pending))
    if len(times) > 2:  # The first two steps compile.
        print(f"[{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
