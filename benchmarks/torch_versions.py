"""Some of the workloads in eager PyTorch, on the same numbers. With a name it runs one; without, it lists them."""

import json
import sys
from collections.abc import Callable
from typing import Any

import timing
import torch
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def floats(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.from_numpy(timing.normal(*shape, scale=scale)).to(DEVICE)


def gradient(loss: Callable[[], torch.Tensor], weights: list[torch.Tensor]) -> dict[str, float]:
    for weight in weights:
        weight.requires_grad_()
    return timing.warm(lambda: torch.autograd.grad(loss(), weights), lambda result: [x.cpu() for x in result])


def standardize(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-5)


def dense() -> dict[str, float]:
    x, weights = floats(512, 256), [floats(256, 256, scale=1 / 16) for _ in range(4)]

    def loss() -> torch.Tensor:
        h = x
        for w in weights:
            h = h + functional.gelu(standardize(h) @ w, approximate="tanh")
        return h.square().mean()

    return gradient(loss, weights)


def convolutional() -> dict[str, float]:
    kernels, images = [floats(3, 3, 3, 16), floats(3, 3, 16, 32)], floats(32, 32, 32, 3)

    def loss() -> torch.Tensor:
        x = images.permute(0, 3, 1, 2)
        for kernel in kernels:
            x = functional.max_pool2d(functional.conv2d(x, kernel.permute(3, 2, 0, 1), padding=1).relu(), 2)
        return x.square().mean()

    return gradient(loss, kernels)


def lstm(width: int = 128) -> dict[str, float]:
    w, xs = floats(2 * width, 4 * width, scale=width**-0.5), floats(100, width // 4, width)

    def loss() -> Any:
        hidden, memory, total = torch.zeros_like(xs[0]), torch.zeros_like(xs[0]), 0
        for x in xs:
            enter, keep, show, new = (torch.cat([hidden, x], -1) @ w).chunk(4, -1)
            memory = keep.sigmoid() * memory + enter.sigmoid() * new.tanh()
            hidden = show.sigmoid() * memory.tanh()
            total = total + hidden.square().mean()
        return total

    return gradient(loss, [w])


def transformer(batch: int = 6, length: int = 96, width: int = 192, heads: int = 6) -> dict[str, float]:
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * 3
    weights, inputs = [floats(*shape, scale=0.04) for shape in shapes], floats(batch, length, width)

    def loss() -> torch.Tensor:
        x = inputs
        for mix, project, widen, narrow in zip(*[iter(weights)] * 4):
            q, k, v = (standardize(x) @ mix).reshape(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + attended.transpose(1, 2).reshape(x.shape) @ project
            x = x + functional.gelu(standardize(x) @ widen, approximate="tanh") @ narrow
        return -x.log_softmax(-1)[..., 0].mean()

    return gradient(loss, weights)


WORKLOADS = {
    "network gradient: dense": dense,
    "network gradient: convolutional": convolutional,
    "network gradient: transformer": transformer,
    "scan gradient: LSTM": lstm,
}

if __name__ == "__main__":
    print(json.dumps(WORKLOADS[sys.argv[1]]() if sys.argv[1:] else list(WORKLOADS)))
