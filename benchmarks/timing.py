"""Timing a function and digesting its result, whichever library it is written for."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

RNG = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return scale * RNG.standard_normal(shape, np.float32)


def once(run: Callable[[], Any], finish: Callable[[Any], Sequence[Any]]) -> dict[str, float]:
    """Times one call. `finish` waits for its result, and returns the arrays in it."""
    start = time.perf_counter()
    arrays = finish(run())
    seconds = time.perf_counter() - start
    magnitudes = [np.abs(np.asarray(x)).astype(np.float64).ravel() for x in arrays]
    return {"seconds": seconds, "digest": float(sum(np.sum(x * np.linspace(1, 2, x.size)) for x in magnitudes))}


def warm(run: Callable[[], Any], finish: Callable[[Any], Sequence[Any]]) -> dict[str, float]:
    """Times warm calls, in batches of about 50 ms."""
    once(run, finish)
    seconds = once(run, finish)["seconds"]
    calls = max(1, int(0.05 / seconds))

    def batch() -> Any:
        for _ in range(calls - 1):
            run()
        return run()

    found = min((once(batch, finish) for _ in range(7 if seconds < 0.3 else 2)), key=lambda result: result["seconds"])
    return found | {"seconds": found["seconds"] / calls}
