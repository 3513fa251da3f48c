"""Timing a function and digesting its result, whichever library it is written for."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

RNG = np.random.default_rng(0)
Finish = Callable[[Any], Sequence[Any]]  # Waits for a result, and returns the arrays in it.


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return scale * RNG.standard_normal(shape, np.float32)


def timed(run: Callable[[], Any], finish: Finish, calls: int = 1) -> tuple[float, Sequence[Any]]:
    """Returns the seconds for each of some calls, of which only the last is waited for, and that one's arrays."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        run()
    arrays = finish(run())
    return (time.perf_counter() - start) / calls, arrays


def once(run: Callable[[], Any], finish: Finish, to_numpy: Callable = np.asarray) -> dict[str, float]:
    seconds, arrays = timed(run, finish)
    magnitudes = [np.abs(to_numpy(x)).astype(np.float64).ravel() for x in arrays]
    return {"seconds": seconds, "digest": float(sum(np.sum(x * np.linspace(1, 2, x.size)) for x in magnitudes))}


def warm(
    run: Callable[[], Any], finish: Finish, to_numpy: Callable = np.asarray, most: int = sys.maxsize
) -> dict[str, float]:
    """Times warm calls, in batches of about 50 ms, or of `most` calls if those are quicker."""
    timed(run, finish)
    found = once(run, finish, to_numpy)
    calls, batches = min(max(1, int(0.05 / found["seconds"])), most), 7 if found["seconds"] < 0.3 else 3
    return found | {"seconds": min(timed(run, finish, calls)[0] for _ in range(batches))}


def main(workloads: Mapping[str, Callable[[], dict[str, float]]]) -> None:
    """Prints the figures of the workloads that the command line names, or else all their names."""
    found, start = {}, RNG.bit_generator.state
    for name in sys.argv[1:]:
        RNG.bit_generator.state = start
        found[name] = workloads[name]()
    print(json.dumps(found or list(workloads)))
