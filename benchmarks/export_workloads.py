"""Calls of a stored and loaded export, beside calls of the jitted function that it came from.

`python -m mini_jax benchmarks/export_workloads.py --ratios` times both in one process, and prints loaded over jitted.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import timing
from workloads import best, floats, residual_network


def classifier() -> tuple[Callable, tuple]:
    hidden, last = floats(256, 256, scale=1 / 16), floats(256, 10, scale=1 / 16)
    return lambda x: jax.nn.softmax(jax.nn.gelu(x[1:] @ hidden) @ last), (floats(257, 256),)


def network_gradient() -> tuple[Callable, tuple]:
    gradient, weights = residual_network(4, 128, 128)
    return gradient, (weights,)


# For each: what makes the function and its arguments, and their symbolic shapes.
CASES: dict[str, tuple[Callable[[], tuple[Callable, tuple]], Any]] = {
    "dispatch": (lambda: (lambda x, y: jnp.sin(x) * y, (floats(8), floats(8))), None),
    "network gradient": (network_gradient, None),
    "classifier, symbolic batch": (classifier, "b + 1, _"),
}


def calls(case: str) -> dict[str, Callable[[], Any]]:
    make, shapes = CASES[case]
    fun, args = make()
    stored = jax.export.export(jitted := jax.jit(fun))(*jax.export.symbolic_args_specs(args, shapes)).serialize()
    return {"jitted": partial(jitted, *args), "loaded": partial(jax.export.deserialize(stored).call, *args)}


WORKLOADS = {f"export: {case}": lambda case=case: best(calls(case)["loaded"]) for case in CASES}

if __name__ == "__main__" and sys.argv[1:] == ["--ratios"]:
    for case in CASES:
        both = calls(case).values()
        jitted, loaded = map(min, zip(*[[best(call)["seconds"] for call in both] for _ in range(3)]))
        print(f"{case}: {loaded / jitted:.2f}")
elif __name__ == "__main__":
    timing.main(WORKLOADS)
