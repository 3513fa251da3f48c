"""Everyday operations on large arrays, for any module that is like NumPy. As a program it times them in NumPy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.signal
import scipy.special
import timing

LONG, SQUARE = (3_000_000,), (1600, 1600)
# Each is a function of NumPy, SciPy and normal samples of the shapes that follow it.
EVERYDAY: dict[str, tuple] = {
    "exp": (lambda np, sp, x: np.exp(x), LONG),
    "log10": (lambda np, sp, x: np.log10(abs(x) + 1), LONG),
    "cos": (lambda np, sp, x: np.cos(x), LONG),
    "arctan2": (lambda np, sp, x, y: np.arctan2(x, y), LONG, LONG),
    "power": (lambda np, sp, x, y: (abs(x) + 1) ** y, LONG, LONG),
    "ndtr": (lambda np, sp, x: sp.special.ndtr(x), LONG),
    "i1e": (lambda np, sp, x: sp.special.i1e(x), LONG),
    "gammainc": (lambda np, sp, x, y: sp.special.gammainc(abs(x) + 1, abs(y)), (100_000,), (100_000,)),
    "min": (lambda np, sp, x: x.min(), LONG),
    "sum of relu": (lambda np, sp, x: np.maximum(x, 0).sum(), LONG),
    "argmin of rows": (lambda np, sp, x: x.argmin(1), SQUARE),
    "std of rows": (lambda np, sp, x: x.std(1), SQUARE),
    "norm": (lambda np, sp, x: np.linalg.norm(x), LONG),
    "softmax": (lambda np, sp, x: sp.special.softmax(x, axis=1), SQUARE),
    "cumsum of rows": (lambda np, sp, x: x.cumsum(1), SQUARE),
    "sort": (lambda np, sp, x: np.sort(x), (200_000,)),
    "sort of short rows": (lambda np, sp, x: np.sort(x), (40_000, 12)),
    "argsort of rows": (lambda np, sp, x: np.argsort(x), (100, 1000)),
    "median of rows": (lambda np, sp, x: np.median(x, 1), (400, 800)),
    "pairwise distances": (lambda np, sp, x: np.sqrt(((x[:, None] - x) ** 2).sum(-1)), (1200, 2)),
    "3x3 filter": (lambda np, sp, x, w: sp.signal.correlate2d(x, w, "same"), (700, 700), (3, 3)),
    "matrix product": (lambda np, sp, x, y: x @ y, (900, 900), (900, 900)),
    "3x3 determinants": (lambda np, sp, x: np.linalg.det(x), (80_000, 3, 3)),
}


def workloads(measure: Callable) -> dict[str, Callable]:
    """Returns the workloads that call `measure` with a function and its inputs."""

    def run(fun: Callable, *shapes: tuple) -> Any:
        return measure(fun, *[timing.normal(*shape) for shape in shapes])

    return {f"array: {name}": partial(run, *entry) for name, entry in EVERYDAY.items()}


if __name__ == "__main__":
    timing.main(workloads(lambda fun, *args: timing.warm(partial(fun, np, scipy, *args), lambda result: [result])))
