"""The primitives that hold programs or Python functions."""

import numpy as np
from support import data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax.custom_derivatives import linear_call
from mini_jax.experimental import io_callback
from mini_jax.experimental.custom_partitioning import custom_partitioning
from mini_jax.experimental.xla_metadata import set_xla_metadata
from primitive_cases import case

X, Y, SQUARE = data(4, dtype="float64"), data(4, dtype="float64", seed=1), data(4, 4, dtype="float64") + 4 * np.eye(4)
SINGLE = jax.ShapeDtypeStruct((4,), np.float32)


def pair(x, y):
    return jnp.sin(x) * y, y + 1


def branches(index, x, y):
    return lax.switch(index[0], [pair, lambda x, y: (y, x * x), lambda x, y: (jnp.zeros_like(x), y)], x, y)


def loop(counts, x, y):
    return lax.while_loop(lambda c: c[0] < counts[0], lambda c: (c[0] + 1, jnp.sin(c[1]) * y), (0, x))[1]


def loop_in_a_branch(counts, x, y):
    return lax.cond(counts[0] > 1, loop, lambda counts, x, y: x * y, counts, x, y)


product = jax.custom_jvp(lambda x, y: x * y)
product.defjvps(lambda t, out, x, y: t * y, lambda t, out, x, y: x * t)

sine = jax.custom_vjp(jnp.sin)
sine.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, cotangent: (slope * cotangent,))

mapped = jax.custom_batching.custom_vmap(lambda x: jnp.cos(x))
mapped.def_vmap(lambda size, batched, x: (jnp.cos(x), batched[0]))


def solve(a, b):
    return lax.custom_linear_solve(
        lambda x: a @ x, b, lambda _, b: jnp.linalg.solve(a, b), lambda _, b: jnp.linalg.solve(a.T, b)
    )


def with_effect(x):
    jax.debug.callback(lambda x: None, x)
    return x * 2


divided = custom_partitioning(pair)
divided.def_partition(lambda mesh, arguments, result: None, sharding_rule="i, i -> i, i")

CASES = [
    case("marked block", set_xla_metadata(part="pair")(pair), X, Y),
    case("marked value", lambda x: set_xla_metadata(jnp.sin(x), part="sine"), X),
    case("custom partitioning", divided, X, Y),
    case("jit", jax.jit(pair), X, Y),
    case("checkpoint", jax.checkpoint(pair), X, Y),
    case("composite", lax.composite(lambda x, y: pair(x, y), "test.pair"), X.astype("f4"), Y.astype("f4")),
    case("cond", branches, np.array([0, 1]), X, Y),
    case("cond-constant", branches, np.array([2, 0]), X, Y),
    case("scan", lambda c, xs, w: lax.scan(lambda c, x: pair(c * w, x), c, xs), X, SQUARE, Y),
    case("scan-unrolled", lambda c, xs: lax.scan(pair, c, xs, reverse=True, unroll=3), X, SQUARE),
    case("while", loop, np.array([3, 1]), X, Y),
    case("while-in-cond", loop_in_a_branch, np.array([3, 0]), X, Y),
    case("reduce", lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (0,)), SQUARE),
    case("reduce_window", lambda x: lax.reduce_window(x, 0.0, lambda a, b: a + b + a * b, (2,), (1,), "VALID"), X),
    case("custom_jvp", product, X, Y),
    case("custom_vjp", sine, X),
    case("custom_vmap", mapped, X),
    case("linear_call", lambda a, x: linear_call(lambda _, x: SQUARE @ x, lambda _, y: y @ SQUARE, (), a * x), X, Y),
    case("custom_linear_solve", solve, SQUARE, X),
    case(
        "pure_callback", lambda x: jax.pure_callback(np.negative, SINGLE, x, vmap_method="sequential"), X.astype("f4")
    ),
    case("io_callback", lambda x: io_callback(np.negative, SINGLE, x), X.astype("f4")),
    case("debug_callback", with_effect, X),
]
