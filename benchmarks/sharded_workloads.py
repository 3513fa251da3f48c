"""Training steps on a mesh of four devices, in the form of workloads.py. Each also counts its collectives."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import timing
from jax import NamedSharding, P, lax
from jax.sharding import AbstractMesh, AxisType

jax.config.update("jax_num_cpu_devices", 4)

LAYERS, WIDTH, ROWS = 4, 256, 512
AXES, ROWS_SPEC = ("data", "model"), P("data", None)
# How the two matrices of a layer are split.
REPLICATED = P(), P()
TENSOR_PARALLEL = P(None, "model"), P("model", None)
FULLY_SHARDED = P("data", "model"), P("model", "data")
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")


def finish(result: Any) -> list[Any]:
    return jax.block_until_ready(jax.tree.leaves(result))


warm = partial(timing.warm, finish=finish, most=24)  # With more than 32 calls queued, jaxlib can deadlock.


def plain_loss(weights: list, x: jax.Array, **where: Any) -> jax.Array:
    for up, down in weights:
        x += jnp.dot(jax.nn.gelu(x @ up), down, **where)
    return jnp.mean(x**2)


def explicit_loss(weights: list, x: jax.Array) -> jax.Array:
    return plain_loss([jax.reshard(layer, TENSOR_PARALLEL) for layer in weights], x, out_sharding=ROWS_SPEC)


def manual_loss(weights: list, x: jax.Array) -> jax.Array:
    @jax.shard_map(in_specs=([FULLY_SHARDED] * len(weights), ROWS_SPEC), out_specs=P())
    def on_each_device(weights: list, x: jax.Array) -> jax.Array:
        for up, down in weights:
            up, down = lax.all_gather(up, "data", tiled=True), lax.all_gather(down, "data", axis=1, tiled=True)
            x += lax.psum(jax.nn.gelu(x @ up) @ down, "model")
        return lax.pmean(jnp.mean(x**2), "data")

    return on_each_device(weights, x)


def descend(loss: Callable, weights: list, x: jax.Array) -> list:
    return jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss)(weights, x))


def step(loss: Callable, specs: tuple, axis_type: AxisType, width: int = WIDTH, on_host: bool = False) -> dict:
    jax.set_mesh(jax.make_mesh((2, 2), AXES, (axis_type,) * 2))
    shapes, x = [(width, 4 * width), (4 * width, width)], timing.normal(ROWS * width // WIDTH, width)
    layers = [tuple(timing.normal(*shape, scale=0.5 * shape[0] ** -0.5) for shape in shapes) for _ in range(LAYERS)]
    args = [jax.device_put(layer, specs) for layer in layers], x if on_host else jax.device_put(x, ROWS_SPEC)
    jitted = jax.jit(partial(descend, loss))
    count = len(COLLECTIVE.findall(jitted.lower(*args).compile().as_text()))
    return warm(lambda: jitted(*args)) | {"collectives": count}


def accumulation() -> dict:
    jax.set_mesh(jax.make_mesh((4,), ("data",)))
    shapes = [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    layers = [tuple(timing.normal(*shape, scale=0.5 * shape[0] ** -0.5) for shape in shapes) for _ in range(LAYERS)]
    args = jax.device_put(layers, P()), jax.device_put(timing.normal(4, ROWS // 4, WIDTH), P(None, "data"))

    @jax.jit
    def accumulate(weights: list, batches: jax.Array) -> list:
        marked = jax.reshard(weights, P(reduced={"data"}))

        def add(total: list, x: jax.Array) -> tuple:
            return jax.tree.map(jnp.add, total, jax.grad(plain_loss)(marked, x)), None

        zeros = jax.reshard(jax.tree.map(jnp.zeros_like, weights), P(unreduced={"data"}))
        return jax.reshard(lax.scan(add, zeros, batches)[0], P())

    count = len(COLLECTIVE.findall(accumulate.lower(*args).compile().as_text()))
    return warm(lambda: accumulate(*args)) | {"collectives": count}


def eager_shard_map() -> dict:
    jax.set_mesh(jax.make_mesh((2, 2), AXES))
    x = jax.device_put(timing.normal(64, 64), ROWS_SPEC)
    centre = jax.shard_map(lambda x: jnp.tanh(x - lax.pmean(x.mean(0), "data")), out_specs=ROWS_SPEC)
    return warm(lambda: centre(x))


def resharding() -> dict:
    mesh = jax.make_mesh((2, 2), AXES, (AxisType.Auto,) * 2)
    x = jax.device_put(timing.normal(1024, 1024), NamedSharding(mesh, P("data", "model")))
    fresh = jax.jit(jnp.negative)  # Neither side can then keep a copy from an earlier call.
    return warm(lambda: jax.device_put(fresh(x), NamedSharding(mesh, P(None, AXES))))


def lowering(sizes: tuple[int, int]) -> dict:
    mesh = AbstractMesh(sizes, AXES, (AxisType.Explicit,) * 2)

    def described(spec: P) -> Any:
        return jax.ShapeDtypeStruct((4096, 4096), jnp.float32, sharding=NamedSharding(mesh, spec))

    args = [tuple(map(described, FULLY_SHARDED))] * 32, described(ROWS_SPEC)
    with jax.sharding.use_abstract_mesh(mesh):
        trace = partial(jax.jit(partial(descend, manual_loss)).trace, *args)
        return timing.once(lambda: bool(trace().lower(lowering_platforms=("tpu",)).as_text()), finish)


WORKLOADS = {
    "sharded: data parallel": partial(step, plain_loss, REPLICATED, AxisType.Auto),
    "sharded: automatic": partial(step, plain_loss, FULLY_SHARDED, AxisType.Auto),
    "sharded: explicit": partial(step, explicit_loss, FULLY_SHARDED, AxisType.Explicit),
    "sharded: shard_map": partial(step, manual_loss, FULLY_SHARDED, AxisType.Auto),
    "sharded: small step, batch from NumPy": partial(step, plain_loss, TENSOR_PARALLEL, AxisType.Auto, 8, True),
    "sharded: microbatches, unreduced": accumulation,
    "sharded: eager shard_map": eager_shard_map,
    "sharded: resharding": resharding,
    "sharded: lowering for 8 devices": partial(lowering, (4, 2)),
    "sharded: lowering for 4096 devices": partial(lowering, (64, 64)),
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
