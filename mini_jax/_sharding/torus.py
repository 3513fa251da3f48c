"""Laying a mesh over a TPU slice, whose chips are wired to their neighbours along two or three axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def physical_grid(devices: Sequence[Any]) -> np.ndarray | None:
    """Returns the devices by their chip's coordinates and then their core, if they fill such a box exactly."""
    if not all(device.platform == "tpu" and hasattr(device, "coords") for device in devices):
        return None
    places = np.array([(*device.coords, getattr(device, "core_on_chip", 0)) for device in devices])
    places -= places.min(0)
    if not len(devices) == len(np.unique(places, axis=0)) == math.prod(shape := places.max(0) + 1):
        return None
    grid = np.empty(shape, object)
    grid[tuple(places.T)] = devices
    return grid


def _whole_shares(physical: Sequence[int], shape: Sequence[int]) -> np.ndarray | None:
    """Gives each physical axis to one mesh axis. Later mesh axes carry more traffic, so they get the most links.

    The entry [i, j] of the result is the factor of physical axis j that mesh axis i takes.
    """
    shares = [
        np.where(np.arange(len(shape))[:, None] == owners, physical, 1)
        for owners in itertools.product(range(len(shape)), repeat=len(physical))
    ]
    fitting = [share for share in shares if tuple(share.prod(1)) == tuple(shape)]
    return max(fitting, key=lambda share: [(row[-1], sum(row > 1)) for row in share[::-1]], default=None)


def _split_shares(physical: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    """From the last, each mesh axis takes what it can: a chip's cores, then whole axes, then parts of axes."""
    left, shares = list(physical), np.ones((len(shape), len(physical)), int)
    for i, size in reversed(list(enumerate(shape))):
        for j in sorted(range(len(left)), key=lambda j: (j != len(left) - 1, size % left[j] != 0, -left[j])):
            shares[i, j] = math.gcd(size // shares[i].prod(), left[j])
            left[j] //= shares[i, j]
    return shares


def _snake(sizes: Sequence[int]) -> np.ndarray:
    """Returns the flat positions of a box, in an order in which each is next to the one before."""
    path = np.zeros(1, int)
    for size in reversed(sizes):
        path = np.concatenate([i * len(path) + (path[::-1] if i % 2 else path) for i in range(size)])
    return path


def _along_snake(grid: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Joins the leading axes of a grid, which are the physical ones, into one that comes last."""
    # With the shortest axis of chips outermost, the path ends beside its start if that has two chips or wraps around.
    order = [*sorted(axes[:-1], key=grid.shape.__getitem__), axes[-1]]
    joined = grid.transpose([*range(len(axes), grid.ndim), *order]).reshape(*grid.shape[len(axes) :], -1)
    return joined[..., _snake([grid.shape[axis] for axis in order])]


def arrange(grid: np.ndarray, shape: Sequence[int], may_split: bool) -> np.ndarray:
    """Returns a `physical_grid` in the shape of a mesh, with neighbours along each axis wired together if possible."""
    axes, shares = range(grid.ndim), _whole_shares(grid.shape, shape)
    if shares is None and not may_split:
        return _along_snake(grid, axes).reshape(shape)
    shares = _split_shares(grid.shape, shape) if shares is None else shares
    count = len(shape)
    mesh = grid.reshape(shares.T.ravel()).transpose([j * count + i for i in range(count) for j in axes])
    for _ in shape:
        mesh = _along_snake(mesh, axes)
    return mesh
