"""Pallas kernels at sizes that fill an H100. They are timed only on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import timing
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from workloads import compiled


def normal(count: int, shape: tuple[int, ...], dtype: Any = jnp.float32) -> tuple:
    return tuple(jax.random.normal(jax.random.key(seed), shape, dtype) for seed in range(count))


def call(kernel: Callable, out: Any, warps: int = 4, stages: int = 3, **layout: Any) -> Callable:
    params = triton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(out.shape, out.dtype), compiler_params=params, **layout)


def product(x: Any, y: Any) -> Any:
    return jnp.dot(x, y, preferred_element_type=jnp.float32)


def elementwise() -> tuple[Callable, tuple]:
    def swish(x: Any, y: Any, out: Any) -> None:
        out[...] = x[...] * jax.nn.sigmoid(y[...])

    args, spec = normal(2, (2**27,)), pl.BlockSpec((1024,), lambda i: (i,))
    return call(swish, args[0], grid=(2**17,), in_specs=[spec, spec], out_specs=spec), args


def softmax() -> tuple[Callable, tuple]:
    def softmax_of_row(x: Any, out: Any) -> None:
        place, inside = (pl.program_id(0), pl.ds(0, 4096)), jnp.arange(4096) < 4000
        row = triton.load(x.at[place], mask=inside, other=-jnp.inf)
        terms = jnp.exp(row - row.max())
        triton.store(out.at[place], terms / terms.sum(), mask=inside)

    args = normal(1, (2**15, 4000))
    return call(softmax_of_row, args[0], warps=8, grid=(2**15,)), args


def matmul() -> tuple[Callable, tuple]:
    size, height, width, depth = 8192, 128, 256, 64

    def multiply(x: Any, y: Any, out: Any) -> None:
        def add_block(k: Any, total: Any) -> Any:
            return total + product(x[:, pl.ds(depth * k, depth)], y[pl.ds(depth * k, depth), :])

        out[...] = lax.fori_loop(0, size // depth, add_block, jnp.zeros(out.shape, jnp.float32)).astype(out.dtype)

    args, grid = normal(2, (size, size), jnp.bfloat16), (size // height, size // width)
    specs = [pl.BlockSpec((height, size), lambda i, j: (i, 0)), pl.BlockSpec((size, width), lambda i, j: (0, j))]
    tile = pl.BlockSpec((height, width), lambda i, j: (i, j))
    return call(multiply, args[0], warps=8, grid=grid, in_specs=specs, out_specs=tile), args


def attention() -> tuple[Callable, tuple]:
    heads, length, width, queries, keys = 64, 4096, 64, 128, 64

    def attend(q: Any, k: Any, v: Any, out: Any) -> None:
        block, own = pl.program_id(0), q[...]

        def visit(j: Any, state: tuple) -> tuple:
            total, peak, weight = state
            seen = (queries * block + jnp.arange(queries))[:, None] >= (keys * j + jnp.arange(keys))[None]
            scores = jnp.where(seen, product(own, k[pl.ds(keys * j, keys), :].T) * width**-0.5, -1e30)
            higher = jnp.maximum(peak, scores.max(1))
            terms, shrink = jnp.exp(scores - higher[:, None]), jnp.exp(peak - higher)
            total = total * shrink[:, None] + product(terms.astype(v.dtype), v[pl.ds(keys * j, keys), :])
            return total, higher, weight * shrink + terms.sum(1)

        start = jnp.zeros((queries, width)), jnp.full(queries, -1e30), jnp.zeros(queries)
        total, _, weight = lax.fori_loop(0, (block + 1) * (queries // keys), visit, start)
        out[...] = (total / weight[:, None]).astype(out.dtype)

    part, whole = pl.BlockSpec((queries, width), lambda i: (i, 0)), pl.BlockSpec((length, width), lambda i: (0, 0))
    head = jax.ShapeDtypeStruct((length, width), jnp.bfloat16)
    fun = call(attend, head, grid=(length // queries,), in_specs=[part, whole, whole], out_specs=part)
    return jax.vmap(fun), normal(3, (heads, length, width), jnp.bfloat16)


def measure(kernel: Callable[[], tuple[Callable, tuple]]) -> dict[str, float]:
    fun, args = kernel()
    return compiled(fun, *args)


if __name__ == "__main__":
    kernels = (elementwise, softmax, matmul, attention) if jax.default_backend() == "gpu" else ()
    timing.main({f"triton: {kernel.__name__}": partial(measure, kernel) for kernel in kernels})
