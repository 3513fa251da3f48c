"""The models of `model_workloads.py` in eager PyTorch, with its fused layers and optimizer, on the same numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import model_data as data
import numpy as np
import timing
import torch
from torch import Tensor
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Weights = list[Tensor]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def standardize(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def attend(*qkv: Tensor, is_causal: bool = True) -> Tensor:
    heads_first = [x.transpose(1, 2) for x in qkv]
    return functional.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)


def blocks(weights: Weights, x: Tensor, attend: Callable) -> Tensor:
    for mix, project, widen, narrow in zip(*[iter(weights)] * 4):
        qkv = (standardize(x) @ mix).unflatten(-1, (3, -1, data.HEAD)).unbind(2)
        x = x + attend(*qkv).reshape(x.shape) @ project
        x = x + functional.gelu(standardize(x) @ widen, approximate="tanh") @ narrow
    return x


def transformer(weights: Weights, tokens: Tensor, labels: Tensor) -> Tensor:
    x = blocks(weights[2:], functional.embedding(tokens, weights[0]), attend)
    return cross_entropy(standardize(x) @ weights[1], labels)


def decoder(weights: Weights, caches: Weights, x: Tensor) -> Tensor:
    layers = iter(caches)

    def attend_to_cache(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = next(layers), next(layers)
        keys[:, -1:], values[:, -1:] = k, v
        return attend(q, keys, values, is_causal=False)

    return blocks(weights, x, attend_to_cache)


def convolve(x: Tensor, kernel: Tensor, stride: int = 1) -> Tensor:
    return functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2, groups=x.shape[1] // kernel.shape[1])


def batch_norm(x: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, training=True)


def resnet(weights: Weights, x: Tensor, normalize: Callable = lambda x: x) -> Tensor:
    x = normalize(convolve(x.permute(0, 3, 1, 2), weights[0])).relu()
    for down, first, second in zip(*[iter(weights[1:-1])] * 3):
        x = normalize(convolve(x, down, 2)).relu()
        x = (x + normalize(convolve(normalize(convolve(x, first)).relu(), second))).relu()
    return x.mean((2, 3)) @ weights[-1]


def mobilenet(weights: Weights, x: Tensor, labels: Tensor) -> Tensor:
    x = convolve(x.permute(0, 3, 1, 2), weights[0], 2)
    for widen, depthwise, narrow in zip(*[iter(weights[1:-1])] * 3):
        x = x + convolve(batch_norm(convolve(convolve(x, widen).relu(), depthwise)).relu(), narrow)
    return cross_entropy(x.mean((2, 3)) @ weights[-1], labels)


def lstm(weights: Weights, tokens: Tensor, labels: Tensor) -> Tensor:
    embedding, from_input, from_state, classifier = weights
    start = torch.zeros(1, tokens.shape[1], len(from_state), device=DEVICE)
    matrices = [from_input.T.contiguous(), from_state.T.contiguous()]
    hidden = torch.lstm(embedding[tokens], (start, start), matrices, False, 1, 0.0, True, False, False)[0]
    return cross_entropy(hidden @ classifier, labels)


def graph(weights: Weights, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    for w in weights:
        x = (x + torch.zeros_like(x).index_add_(0, targets, (x @ w).index_select(0, sources)) / 8).tanh()
    return x.square().mean()


def bodies(positions: Weights) -> Tensor:
    (x,) = positions
    return ((x[:, None] - x).square().sum(-1) + 0.05).rsqrt().sum()


def waves(now: Tensor) -> Tensor:
    before = now
    for _ in range(60):
        around = now.roll(1, 0) + now.roll(-1, 0) + now.roll(1, 1) + now.roll(-1, 1)
        now, before = 2 * now - before + 0.2 * (around - 4 * now), now
    return now


def gaussian_process(lengths: Weights, x: Tensor, y: Tensor) -> Tensor:
    covariance = (-((x[:, None] - x) / lengths[0]).square().sum(-1)).exp() + torch.eye(len(x), device=DEVICE)
    return torch.distributions.MultivariateNormal(torch.zeros_like(y), covariance, validate_args=False).log_prob(y)


def tensors(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return list(map(tensors, value))
    return torch.from_numpy(value).to(DEVICE, torch.int64 if value.dtype.kind == "i" else None)


def measure(fun: Callable, make: Callable, mode: str = "") -> dict[str, float]:
    weights, *batch = tensors(make(1 if DEVICE == "cpu" else data.ACCELERATOR_SIZE))
    if make in (data.resnet, data.resnet_image, data.mobilenet):
        kernels = [w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) for w in weights[:-1]]
        weights = [*kernels, weights[-1]]
    if mode:
        weights = [w.requires_grad_() for w in weights]
        optimizer = torch.optim.Adam(weights, 0, fused=True)  # A rate of 0 is as much work, and repeats the result.

    def train() -> Any:
        optimizer.zero_grad()
        fun(weights, *batch).backward()
        optimizer.step()
        return weights[-1].grad

    def finish(result: Tensor) -> list:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return [result]

    runs = {"training": train, "gradient": lambda: torch.autograd.grad(fun(weights, *batch), weights)[0]}
    run = runs.get(mode, partial(fun, weights, *batch))
    return timing.warm(run, finish, lambda x: x.cpu().numpy()) | {"tolerance": 2e-2}


MODELS = {
    "transformer training": (transformer, data.transformer, "training"),
    "transformer decoding": (decoder, data.decoder),
    "long attention gradient": (lambda qkv: attend(*qkv).square().sum(), data.attention, "gradient"),
    "ResNet training": (lambda w, x, y: cross_entropy(resnet(w, x, batch_norm), y), data.resnet, "training"),
    "ResNet inference": (resnet, data.resnet_image),
    "MobileNet training": (mobilenet, data.mobilenet, "training"),
    "LSTM training": (lstm, data.lstm, "training"),
    "graph network training": (graph, data.graph, "training"),
    "n-body forces": (bodies, data.bodies, "gradient"),
    "wave equation": (waves, data.waves),
    "Gaussian process gradient": (gaussian_process, data.gaussian_process, "gradient"),
}

if __name__ == "__main__":
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # TensorFloat-32 is XLA's default.
    timing.main({f"model: {name}": partial(measure, *model) for name, model in MODELS.items()})
