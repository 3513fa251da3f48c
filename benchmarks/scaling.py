"""Checks that time and memory grow in proportion, at ten times the size, for every CPU rewrite in every dtype.

    python benchmarks/scaling.py [NAME...]

The operations are those of `tests/fast_paths.py`. A NAME selects those that contain it. Run it on an idle machine.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

import mini_jax as jax

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from fast_paths import PATHS, operand

# Quadratic growth would be 100. Leaving a cache, or a logarithm, takes time beyond 10; memory has no such excuse.
MOST_TIME, MOST_MEMORY = 40, 15
LEAST_SECONDS = 2e-4  # A shorter run is mostly the call itself.
# Otherwise glibc maps fresh pages for each array above 32 MB, and only the larger size pays for that.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_ARENA_MAX": "1"}


def cost(path: Any, n: int, dtype: str) -> tuple[float, int]:
    """Returns the best time of a few calls, and the bytes of the operand, the result and the temporaries."""
    x = jax.device_put(operand(path, n, dtype))
    compiled, times = jax.jit(path.fun).lower(x).compile(), []
    while len(times) < 7 and sum(times) < 0.5:
        start = time.perf_counter()
        compiled(x).block_until_ready()
        times.append(time.perf_counter() - start)
    memory = compiled.memory_analysis()
    return min(times), x.nbytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def main() -> None:
    if not KEEP_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | KEEP_MEMORY)
    jax.config.update("jax_enable_x64", True)
    print("| operation | dtypes | worst growth of time | of memory |\n|---|--:|--:|--:|")
    failed = []
    for path in PATHS:
        if not any(name in path.name for name in sys.argv[1:] or [""]):
            continue
        growths = {}
        for dtype in path.dtypes:
            (seconds, size), (more_seconds, more_size) = (cost(path, k * path.thresholds[-1], dtype) for k in (4, 40))
            growths[dtype] = more_seconds / max(seconds, LEAST_SECONDS), more_size / size
        slowest, largest = (max(column) for column in zip(*growths.values()))
        print(f"| {path.name} | {len(growths)} | {slowest:.1f} | {largest:.1f} |", flush=True)
        failed += [f"{path.name} in {dtype}" for dtype, (t, m) in growths.items() if t > MOST_TIME or m > MOST_MEMORY]
    sys.exit(f"Out of proportion: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
