"""The example's cached decoding, against full attention written in NumPy, on a tiny random model."""

import runpy
from pathlib import Path

import numpy as np
import scipy.special
from support import data

import mini_jax as jax

gpt2 = runpy.run_path(str(Path(__file__).parent.parent / "examples/gpt2.py"))
CONFIG = gpt2["Config"](n_layer=2, n_head=2, n_embd=8, n_positions=16, layer_norm_epsilon=1e-5, eos_token_id=-1)
LAYER = {
    "ln_1": (8,),
    "attn.c_attn": (8, 24),
    "attn.c_proj": (8, 8),
    "ln_2": (8,),
    "mlp.c_fc": (8, 32),
    "mlp.c_proj": (32, 8),
}
SHAPES = {"wte": (50, 8), "wpe": (16, 8), "ln_f": (8,)} | {f"h.{i}.{k}": v for i in range(2) for k, v in LAYER.items()}
WEIGHTS = {
    f"{name}.{part}": data(*size, seed=(name, part)) / scale
    for name, shape in SHAPES.items()
    for part, size, scale in (("weight", shape, 20 if name == "wte" else 1), ("bias", shape[-1:], 10))
}


def likeliest_by_full_attention(tokens):
    def dense(name, x):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    x = WEIGHTS["wte.weight"][tokens] + WEIGHTS["wpe.weight"][: len(tokens)]
    for layer in ("h.0", "h.1"):
        parts = np.split(dense(f"{layer}.attn.c_attn", norm(f"{layer}.ln_1", x)), 6, 1)
        heads = [
            scipy.special.softmax(np.where(np.tri(len(x)), q @ k.T / 2, -np.inf), 1) @ v
            for q, k, v in (parts[::2], parts[1::2])
        ]
        x = x + dense(f"{layer}.attn.c_proj", np.hstack(heads))
        h = dense(f"{layer}.mlp.c_fc", norm(f"{layer}.ln_2", x))
        x = x + dense(f"{layer}.mlp.c_proj", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))))
    return int((WEIGHTS["wte.weight"] @ norm("ln_f", x)[-1]).argmax())


def test_cached_decoding_equals_full_attention(caplog):
    tokens = [3, 41, 7]
    with jax.explain_cache_misses():
        generated = list(gpt2["generate"](CONFIG, jax.device_put(WEIGHTS), tokens, 10, 0.0, 0))
    assert "for exactly" not in caplog.text
    for _ in range(10):
        tokens = [*tokens, likeliest_by_full_attention(tokens)]
    assert generated == tokens[3:] and len(set(generated)) > 2
