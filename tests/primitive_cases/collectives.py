"""Each collective over the axis of a `vmap` and over that of a mesh, and the primitives that state a layout."""

import numpy as np
from support import data

import mini_jax as jax
from mini_jax import lax
from primitive_cases import case

MESH = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
EXPLICIT = jax.make_mesh((2,), ("i",), devices=jax.devices("cpu")[:2])
BLOCKS = data(2, 4, 3, dtype="float64")

COLLECTIVES = {
    "psum": lambda x: lax.psum(x, "i") * x,
    "pmax": lambda x: lax.pmax(x, "i") * x,
    "pmin": lambda x: lax.pmin(x, "i") * x,
    "all_gather": lambda x: lax.all_gather(x, "i", axis=1, tiled=True),
    "psum_scatter": lambda x: lax.psum_scatter(x, "i", tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "i", 0, 1, tiled=True),
    "ppermute": lambda x: lax.ppermute(x, "i", [(0, 1)]),
    "axis_index": lambda x: x * (1 + lax.axis_index("i")),
    "pvary": lambda x: x * lax.pcast(lax.psum(x, "i"), "i", to="varying"),
    "pcast": lambda x: x * lax.psum(lax.pcast(x, "i", to="unreduced") + 1, "i"),
}


def over_lanes(fun):
    """Within a program of its own, the collective is an equation before `vmap` meets it."""
    return jax.vmap(jax.checkpoint(fun), axis_name="i")


def over_devices(fun):
    return jax.shard_map(lambda x: fun(x[0])[None], mesh=MESH, in_specs=jax.P("i"), out_specs=jax.P("i"))


def resharded(x):
    split, whole = (jax.NamedSharding(EXPLICIT, spec) for spec in (jax.P("i"), jax.P()))
    return jax.reshard(jax.reshard(x, split) ** 2, whole)


CASES = [
    *[
        case(f"{name}-lanes", over_lanes(fun), BLOCKS)
        for name, fun in COLLECTIVES.items()
        if name not in ("pvary", "pcast")
    ],
    *[case(f"{name}-devices", over_devices(fun), BLOCKS) for name, fun in COLLECTIVES.items()],
    case("psum-integers", over_devices(COLLECTIVES["psum"]), np.arange(8).reshape(2, 4)),
    case("reshard", resharded, BLOCKS),
    case("constraint", lambda x: lax.with_sharding_constraint(x, jax.NamedSharding(MESH, jax.P("i"))) ** 2, BLOCKS),
]
