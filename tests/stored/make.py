"""Writes this release's files into a folder named for its version. Never replace or delete an earlier release's."""

import collections
import pickle
from pathlib import Path

import numpy as np

import mini_jax as jax
from mini_jax import numpy as jnp

VALUES = {
    "array": lambda: [jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3), jnp.asarray(1.5)],
    "key": lambda: [jax.random.key(7), jax.random.split(jax.random.key(7, impl="rbg"))],
    "treedef": lambda: jax.tree.structure(
        {"a": (0, [None, 0]), "b": collections.OrderedDict(z=0, y=0), "c": jax.tree_util.Partial(abs, 0)}
    ),
}


def layouts():
    """A tree of what a checkpoint may keep beside its arrays."""
    mesh = jax.sharding.AbstractMesh((2,), "x", (jax.sharding.AxisType.Explicit,))
    return {
        "specs": [jax.P("x", None), jax.P(jax.P.UNCONSTRAINED)],
        "target": jax.ShapeDtypeStruct((4,), np.float32, sharding=jax.NamedSharding(mesh, jax.P("x"))),
        "type": jax.typeof(jnp.ones(2)),
        "varying": jax.sharding.ManualAxisType(varying={"x"}),
        "settings": [
            jax.lax.Precision.HIGHEST,
            jax.checkpoint_policies.dots_saveable,
            jax.nn.relu,
            jax.jit,
            jax.ds(0, 1),
        ],
    }


def model(params, x, *, key):
    """For `x` of shape (b, 2*d) with b >= 2."""
    y = jnp.tanh(x[1:].reshape(-1, 2) @ params["w"] + np.float32([1, 2]))
    return {"mean": y.mean(), "rest": (jnp.linalg.cholesky(params["w"] @ params["w"].T), jax.random.fold_in(key, 1))}


def exports():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2*d", constraints=["b >= 2"]), np.float32)
    exporter = jax.export.export(jax.jit(model), platforms=["cpu", "tpu"])
    yield "model", exporter({"w": np.eye(2, dtype=np.float32)}, x, key=jax.random.key(0)).serialize(vjp_order=1)
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((2,), "x", (jax.sharding.AxisType.Explicit,)), jax.P("x"))
    exporter = jax.export.export(jax.jit(lambda x: x - x.mean(0)), platforms=["cpu"])
    yield "sharded", exporter(jax.ShapeDtypeStruct((4, 2), np.float32, sharding=rows)).serialize()


if __name__ == "__main__":
    (folder := Path(__file__).parent / jax.version.__version__).mkdir()
    for name, make in (VALUES | {"layouts": layouts}).items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make(), 4))
    for name, blob in exports():
        (folder / f"{name}.export").write_bytes(blob)
