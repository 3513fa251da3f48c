"""The weights and inputs of the models, which are the same in every library. `size` is 1 on a CPU."""

import numpy as np
from timing import RNG, normal

ACCELERATOR_SIZE = 8  # How much larger the inputs are on anything but a CPU.
HEAD = 64  # The width of a head of attention.


def weight(*shape: int) -> np.ndarray:
    return normal(*shape, scale=float(np.prod(shape[:-1])) ** -0.5)


def integers(limit: int, *shape: int) -> np.ndarray:
    return RNG.integers(0, limit, shape, np.int32)


def _blocks(layers: int, width: int) -> list[np.ndarray]:
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [weight(*shape) for shape in shapes * layers]


def transformer(size: int) -> tuple:
    """Five layers of width 320, on 6 texts of 160 tokens."""
    weights = [normal(1500, 320), weight(320, 1500), *_blocks(5, 320)]
    return weights, integers(1500, 6 * size, 160), integers(1500, 6 * size, 160)


def decoder(size: int) -> tuple:
    """Eight layers of width 640, with 384 tokens in their caches."""
    return _blocks(8, 640), [normal(size, 384, 640 // HEAD, HEAD) for _ in range(16)], normal(size, 1, 640)


def attention(size: int) -> tuple:
    return ([normal(size, 3072, 4, HEAD) for _ in range(3)],)


def _residual_kernels(widths: list[int]) -> list[np.ndarray]:
    """A stem, then for each width a strided convolution and a residual pair, then a classifier."""
    kernels = [weight(3, 3, 3, widths[0])]
    for before, width in zip(widths, widths[1:]):
        kernels += [weight(3, 3, before, width), weight(3, 3, width, width), weight(3, 3, width, width)]
    return [*kernels, weight(widths[-1], 10)]


def resnet(size: int) -> tuple:
    return _residual_kernels([32, 64, 128, 256]), normal(24 * size, 40, 40, 3), integers(10, 24 * size)


def resnet_image(size: int) -> tuple:
    return _residual_kernels([32, 64, 128, 256, 512]), normal(size, 192, 192, 3)


def mobilenet(size: int) -> tuple:
    """Four inverted residual blocks."""
    block = [(1, 1, 32, 128), (5, 5, 1, 128), (1, 1, 128, 32)]
    kernels = [weight(3, 3, 3, 32), *[weight(*shape) for shape in block * 4], weight(32, 10)]
    return kernels, normal(12 * size, 48, 48, 3), integers(10, 12 * size)


def lstm(size: int) -> tuple:
    """One layer of 320 units, on 24 texts of 80 characters."""
    weights = [normal(96, 96), weight(96, 4 * 320), weight(320, 4 * 320), weight(320, 96)]
    return weights, integers(96, 80, 24 * size), integers(96, 80, 24 * size)


def graph(size: int) -> tuple:
    nodes, edges = 12_000 * size, 90_000 * size
    return [weight(48, 48) for _ in range(4)], normal(nodes, 48), integers(nodes, edges), integers(nodes, edges)


def bodies(size: int) -> tuple:
    return ([normal(1800 * size, 3)],)


def waves(size: int) -> tuple:
    return (normal(448 * size, 448),)


def gaussian_process(size: int) -> tuple:
    points = int(900 * size**0.5)
    return [np.float32([1, 1.5, 2])], normal(points, 3), normal(points)
