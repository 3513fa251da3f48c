"""What a kernel's accesses to one array show: whether its steps can meet there, and whether they fill it.

The grid leaves out the axes that `vmap` added. It is None if it is too large to analyse, and then nothing is shown.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax._core.types import Shape
from mini_jax.experimental.pallas._triton.addresses import Access

_COMMUTING = ("add", "max", "min", "and", "or", "xor")


def _at_each_step(values: Any, grid: Shape, steps: np.ndarray) -> np.ndarray:
    return np.broadcast_to(values, grid)[steps]


def _clusters(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Numbers some intervals so that those with different numbers do not overlap."""
    order, numbers = np.argsort(low, kind="stable"), np.zeros(low.size, np.int64)
    numbers[order[1:]] = np.cumsum(low[order][1:] > np.maximum.accumulate(high[order])[:-1])
    return numbers


def _all_differ(columns: Sequence[np.ndarray], count: int) -> bool:
    if count < 2 or not columns:
        return count < 2
    rows = np.stack(columns)[:, np.lexsort(columns)]
    return bool((rows[:, 1:] != rows[:, :-1]).any(0).all())


def are_apart(accesses: Sequence[Access], grid: Shape | None) -> bool:
    """Whether no two steps can touch the same element."""
    if grid is None:
        return False
    steps = np.broadcast_to(functools.reduce(np.maximum, [x.reach.high for x in accesses]) > 0, grid)
    columns = []
    for boxes in zip(*[x.box for x in accesses]):
        lows = [np.where(x.reach.high, box.low, np.inf) for x, box in zip(accesses, boxes)]
        highs = [np.where(x.reach.high, box.high, -np.inf) for x, box in zip(accesses, boxes)]
        ends = functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)
        columns.append(_clusters(*[_at_each_step(end, grid, steps) for end in ends]))
    return _all_differ(columns, int(steps.sum()))


def commute(accesses: Sequence[Access]) -> bool:
    """Whether all are the same atomic operation, of which only the combined effect is used."""
    return accesses[0].kind in _COMMUTING and all(x.kind == accesses[0].kind and not x.returns for x in accesses)


def surely_meet(accesses: Sequence[Access], grid: Shape | None) -> bool:
    """Whether two steps are certain to store to the same elements."""
    for access in accesses:
        if grid is not None and access.kind == "write" and access.is_dense:
            steps = np.broadcast_to(access.reach.low > 0, grid)
            if not _all_differ([_at_each_step(box.low, grid, steps) for box in access.box], int(steps.sum())):
                return True
    return False


def fill(accesses: Sequence[Access], grid: Shape | None, shape: Shape) -> bool:
    """Whether every element is stored to, before anything else is done with it."""
    if grid is None or not accesses or (first := accesses[0]).kind != "write" or not first.is_dense:
        return False
    if first.loops and any(x.loops[:1] == first.loops[:1] for x in accesses[1:]):
        return False
    lengths = [np.minimum(high + 1, dim) - np.maximum(low, 0) for (low, high), dim in zip(first.box, shape)]
    volumes = first.reach.low * math.prod([np.maximum(length, 0) for length in lengths])
    return np.broadcast_to(volumes, grid).sum() == math.prod(shape) and are_apart(accesses, grid)
