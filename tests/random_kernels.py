"""Random kernels on integers, whose results are exact. Their steps may or may not be independent."""

import random

from pallas_kernels import like
from support import data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import pallas as pl
from mini_jax.experimental.pallas import triton

# XLA's CPU compiler in jaxlib 0.10.2 can crash on a loop whose counter is divided by zero.
DIVISIONS = [lambda x, y, divide=divide: divide(x, jnp.where(y == 0, 3, y)) for divide in (lax.div, lax.rem, jnp.mod)]
BINARY = [lax.add, lax.sub, lax.mul, lax.max, lax.min, *DIVISIONS, lax.bitwise_and, lax.shift_left]
TESTS = [lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne]
OF_BLOCKS = [
    lambda x: x.sum(0, keepdims=True) + x,
    lambda x: x.max(1, keepdims=True) - x,
    lambda x: x.argmin(1, keepdims=True).astype(x.dtype) * x,
    lambda x: lax.cumsum(x, 1, reverse=True),
    lambda x: x @ (x.T @ x),
    lambda x: jnp.roll(x[::-1], 1, 1),
    lambda x: x.astype("int8").astype(x.dtype),
]


def scalar(rng, known, depth=2):
    """Returns an expression of the step's indices and of loops' counters."""
    if not depth or rng.random() < 0.3:
        return rng.choice([*known, jnp.int32(rng.randint(-2, 4))])
    x, y = scalar(rng, known, depth - 1), scalar(rng, known, depth - 1)
    return rng.choice(BINARY)(x, y) if rng.random() < 0.8 else jnp.where(rng.choice(TESTS)(x, y), x, y + 1)


def block_spec(rng, grid, is_output):
    """Returns an array's shape and its spec. An output's blocks are mostly apart."""
    sizes = [rng.choice([1, 2, 3, 4, 5, 8]) for _ in grid]
    shape = [max(size * count + rng.choice([0, 0, -1, -2, 3]), 1) for size, count in zip(sizes, grid)]
    seed, is_plain = rng.random(), rng.random() < (0.85 if is_output else 0.4)
    dims = [pl.Element(size, (1, 2)) if not is_plain and rng.random() < 0.3 else size for size in sizes]

    def index_map(*ids):
        own = random.Random(seed)
        return ids if is_plain else tuple(scalar(own, ids) for _ in ids)

    return shape, pl.BlockSpec(dims, index_map)


def access(rng, ref, shape, known):
    """Returns an index for elements of a shape that fits the ref, none of them twice; and a mask or None."""
    starts = [scalar(rng, known, 1) if rng.random() < 0.6 else 0 for _ in shape]
    positions = [start + jnp.arange(size) for start, size in zip(starts, shape)]
    index = tuple(map(pl.ds, starts, shape))
    if rng.random() < 0.25:
        index = (jnp.abs(starts[0]) + jnp.arange(shape[0]), index[1])
    limits = [dim + rng.choice([0, 0, -1, 1]) for dim in ref.shape]
    masks = [None, None, (positions[0] < limits[0])[:, None] & (positions[1] < limits[1]), positions[1] >= starts[0]]
    return index, rng.choice(masks)


def statements(rng, refs, value, known, depth):
    """Does some things to the refs, of which the last is the output, and returns a new value."""
    out = refs[-1]
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["load", "load", "compute", "store", "store", "atomic", *["when", "loop"] * depth])
        ref = rng.choice(refs) if kind == "load" else out
        index, mask = access(rng, ref, value.shape, known)
        inner, known_here = random.Random(rng.random()), scalar(rng, known)
        if kind == "load":
            value = rng.choice(BINARY[:5])(value, pl.load(ref, index, mask=mask, other=None if mask is None else 7))
        elif kind == "compute":
            value = rng.choice(BINARY)(rng.choice(OF_BLOCKS)(value), known_here)
        elif kind == "store":
            pl.store(out, index, value, mask=mask)
        elif kind == "atomic":
            old = rng.choice([triton.atomic_add, triton.atomic_max, triton.atomic_xor])(out, index, value, mask=mask)
            value = value + old if rng.random() < 0.3 else value
        elif kind == "when":
            test = rng.choice(TESTS)(rng.choice([known_here, value.sum()]), scalar(rng, known))
            value = lax.cond(test, lambda x, own=inner: statements(own, refs, x, known, depth - 1), lambda x: x, value)
        else:
            stop = rng.choice([2, 3, jnp.clip(known_here, -1, 3)])
            step = lambda i, x, own=inner: statements(own, refs, x, [*known, jnp.int32(i)], depth - 1)  # noqa: E731
            value = lax.fori_loop(rng.choice([0, 1]), stop, step, value)
    return value


def random_kernel(seed, call):
    """Returns a function and its arguments, as the entries of `pallas_kernels.KERNELS` do."""
    rng = random.Random(seed)
    grid = rng.randint(1, 3), rng.randint(1, 3)
    (in_shape, in_spec), (out_shape, out_spec) = (block_spec(rng, grid, is_output) for is_output in (False, True))
    is_aliased, is_batched, body_seed = rng.random() < 0.3, rng.random() < 0.2, rng.random()

    def kernel(x, start, out):
        own, known = random.Random(body_seed), [pl.program_id(0), pl.program_id(1)]
        shape = [own.choice([min(dims), own.randint(1, min(dims))]) for dims in zip(x.shape, out.shape)]
        if own.random() < 0.4:
            out[...] = start[...] + known[0]
        value = statements(own, [x, start, out], x[: shape[0], : shape[1]] + known[1], known, 2)
        index, mask = access(own, out, shape, known)
        own.choice([pl.store, pl.store, triton.atomic_add])(out, index, value, mask=mask)

    layout = {"grid": grid, "in_specs": [in_spec, out_spec], "out_specs": out_spec}
    fun = call(kernel, like(*out_shape, dtype="int32"), input_output_aliases={1: 0} if is_aliased else {}, **layout)
    x, start = data(*[2] * is_batched, *in_shape, dtype="int32"), data(*out_shape, dtype="int32", seed=1)
    return jax.vmap(fun, (0, None)) if is_batched else fun, x, start
