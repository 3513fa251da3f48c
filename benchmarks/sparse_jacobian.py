"""What the sparse Jacobian of a five-point stencil on a 300x300 grid costs. Run it on an idle machine.

The targets are 20 times one JVP once compiled, and 10 seconds and 1 GB to prepare. Each spelling has its own process,
with no disk cache.
"""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import timing

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.experimental import sparse
from mini_jax.scipy.signal import convolve2d

SIDE = 300
CROSS = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)


def inner(u: jax.Array) -> jax.Array:
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


SPELLINGS: dict[str, Callable] = {
    "slices": lambda u: inner(u) + jnp.exp(u[1:-1, 1:-1]),
    "pad": lambda u: inner(jnp.pad(u, 1)) + jnp.exp(u),
    "roll": lambda u: sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u + jnp.exp(u),
    "convolve": lambda u: convolve2d(u, CROSS, "same") + jnp.exp(u),
    "at[].set": lambda u: u.at[1:-1, 1:-1].set(inner(u) + jnp.exp(u[1:-1, 1:-1])),
}


def measure(name: str) -> None:
    residual, (u, direction) = SPELLINGS[name], jnp.asarray(timing.normal(2, SIDE, SIDE))
    jacobian, jvp = jax.jit(sparse.sparse_jacobian(residual)), jax.jit(lambda u, v: jax.jvp(residual, (u,), (v,)))
    start = time.perf_counter()
    matrix = jax.block_until_ready(jacobian(u))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    rows, columns = (tuple(part) for part in np.split(np.asarray(matrix.indices).T, 2))
    product = np.zeros(matrix.shape[:2])
    np.add.at(product, rows, np.asarray(matrix.data) * np.asarray(direction)[columns])
    np.testing.assert_allclose(product, jvp(u, direction)[1], 1e-4, 1e-4)
    calls = [lambda: jacobian(u), lambda: jvp(u, direction)]
    rounds = [
        [timing.warm(call, lambda x: jax.block_until_ready(jax.tree.leaves(x)))["seconds"] for call in calls]
        for _ in range(2)
    ]
    whole, one = np.min(rounds, 0)
    figures = f"{1e3 * whole:.2f}", f"{1e3 * one:.3f}", f"{whole / one:.1f}", f"{seconds:.1f}", f"{peak / 1e6:.0f}"
    print(f"| {name} | {matrix.nse:,} | {' | '.join(figures)} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print(
            "| spelling | entries | Jacobian, ms | JVP, ms | ratio | first call, s | peak, MB |\n|---|" + "--:|" * 6,
            flush=True,
        )
        for spelling in SPELLINGS:
            subprocess.run(
                [sys.executable, __file__, spelling], env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}, check=True
            )
