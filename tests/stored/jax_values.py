"""The values in `jax-*/values.pickle`. Called with the real JAX, `write` makes the file for its version."""

import collections
import dataclasses
import functools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import tree_util
from jax.experimental import sparse

GENERATORS = "threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"
Pair = collections.namedtuple("Pair", "first second")


@tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: float
    name: str = dataclasses.field(metadata={"static": True})


def values():
    mesh = jax.sharding.AbstractMesh((2,), ("x",))
    nodes = [Pair(1, None), Layer(1, "a"), collections.OrderedDict(b=1), collections.defaultdict(list, c=1)]
    return {
        "arrays": [jnp.asarray(1.5), jnp.arange(3, dtype=jnp.bfloat16), jnp.ones(2, jnp.int4), jnp.zeros((0, 2))],
        "keys": [jax.random.split(jax.random.key(7, impl=name)) for name in GENERATORS],
        "sparse": sparse.BCOO.fromdense(jnp.eye(2)),
        "partial": tree_util.Partial(functools.partial(max, 1), 2),
        "equal": [
            jax.tree.structure({"nodes": nodes, "partial": tree_util.Partial(abs, 1)}),
            jax.ShapeDtypeStruct((2,), jnp.bfloat16, weak_type=True),
            jax.ShapeDtypeStruct((2,), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("x"))),
            jax.eval_shape(jax.random.key, 0),
            jax.P("x", None, ("y", "z"), jax.P.UNCONSTRAINED),
            (tree_util.DictKey("a"), tree_util.SequenceKey(1), tree_util.GetAttrKey("b")),
            (jnp.float32, jnp.bfloat16, jnp.bool_, jax.dtypes.float0),
            (jax.lax.Precision.HIGHEST, jax.lax.GatherScatterMode.CLIP, jax.sharding.AxisType.Auto),
            (jax.nn.gelu, jax.lax.dot_general, jnp.mean, jax.random.normal, jax.nn.initializers.zeros),
            jax.checkpoint_policies.nothing_saveable,
            type(jnp.linalg.qr(jnp.eye(1))),
        ],
    }


def write():
    folder = Path(__file__).with_name(f"jax-{jax.__version__}")
    folder.mkdir(exist_ok=True)
    (folder / "values.pickle").write_bytes(pickle.dumps(values(), 4))


def check(path):
    """Runs under the alias."""
    loaded, fresh = pickle.loads(Path(path).read_bytes()), values()
    for got, want in zip(loaded["arrays"] + loaded["keys"], fresh["arrays"] + fresh["keys"], strict=True):
        assert type(got) is type(want) and jax.typeof(got) == jax.typeof(want) and (got == want).all()
    for got, want in zip(loaded["equal"], fresh["equal"], strict=True):
        assert got == want, (got, want)
    assert loaded["sparse"].todense().tolist() == [[1, 0], [0, 1]]
    assert loaded["partial"](0) == 2 and jax.tree.leaves(loaded["partial"]) == [2]
    assert pickle.loads(pickle.dumps(loaded))["equal"] == fresh["equal"]
