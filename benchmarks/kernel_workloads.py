"""Pallas kernels and refs, written for JAX. With a name it runs that workload; without, it lists them.

The blocked product should take no longer than JAX's, and at most three times "kernels: plain matmul".
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import timing
from jax.experimental import pallas as pl
from workloads import best, compiled, first, floats

SIZE, BLOCK = 1024, 128


def blocked_matmul(x: jax.Array, y: jax.Array) -> jax.Array:
    def kernel(x_ref: Any, y_ref: Any, out_ref: Any) -> None:
        @pl.when(pl.program_id(2) == 0)
        def start() -> None:
            out_ref[...] = jnp.zeros(out_ref.shape, out_ref.dtype)

        out_ref[...] += x_ref[...] @ y_ref[...]

    def block(index_map: Callable) -> pl.BlockSpec:
        return pl.BlockSpec((BLOCK, BLOCK), index_map)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((SIZE, SIZE), x.dtype),
        grid=(SIZE // BLOCK,) * 3,
        in_specs=[block(lambda i, j, k: (i, k)), block(lambda i, j, k: (k, j))],
        out_specs=block(lambda i, j, k: (i, j)),
        interpret=True,
    )(x, y)


def doubled_rows(x: jax.Array) -> jax.Array:
    def kernel(x_ref: Any, out_ref: Any) -> None:
        out_ref[...] = 2 * x_ref[...]

    row = pl.BlockSpec((None, x.shape[1]), lambda i: (i, 0))
    out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, out_shape, grid=len(x), in_specs=[row], out_specs=row, interpret=True)(x)


def compile_time() -> dict[str, float]:
    x = jax.ShapeDtypeStruct((100_000, 256), jnp.float32)
    return first(lambda: bool(jax.jit(doubled_rows).lower(x).compile()))


def row_update() -> dict[str, float]:
    table, row = jax.new_ref(floats(4096, 1024)), floats(1024)

    @jax.jit
    def update(ref: Any, i: jax.Array, new: jax.Array) -> jax.Array:
        ref[i] = new
        return ref[i + 1]

    return best(lambda: update(table, 7, row))


WORKLOADS: dict[str, Callable[[], dict[str, float]]] = {
    "kernels: blocked matmul": lambda: compiled(blocked_matmul, floats(SIZE, SIZE), floats(SIZE, SIZE)),
    "kernels: plain matmul": lambda: compiled(jnp.dot, floats(SIZE, SIZE), floats(SIZE, SIZE)),
    "kernels: 2,048 small steps": lambda: compiled(doubled_rows, floats(2048, 256)),
    "kernels: 2,048 small steps, bfloat16": lambda: compiled(doubled_rows, floats(2048, 256).astype(jnp.bfloat16)),
    "kernels: compile a large grid": compile_time,
    "refs: update a row under jit": row_update,
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
