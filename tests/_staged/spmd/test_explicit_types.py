"""What explicit axes put into types, and the communication that follows from them."""

import re

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax
from mini_jax.sharding import AbstractMesh, AxisType, use_abstract_mesh

X, W = data(8, 4), data(4, 6)


def collectives(fun, *args):
    text = jax.jit(fun).lower(*args).compile().as_text()
    return sorted(re.findall(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(", text))


TYPES = {
    "broadcast_arrays": (lambda x: jnp.broadcast_arrays(x, W[:, 0])[1], "[8@x,4@y]"),
    "diag": (lambda x: jnp.diag(x.sum(1)), "[8@x,8]"),
    "tangent": (lambda x: jax.jvp(lambda b: x + b, (1.0,), (1.0,))[1], "[8@x,4@y]"),
    "longer spec": (lambda x: x.at[0].get(out_sharding=P("y", None)), "[4@y]"),
}


@pytest.mark.parametrize("fun, want", TYPES.values(), ids=TYPES.keys())
def test_types(explicit_mesh, fun, want):
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=P("x", "y"))
    assert str(jax.typeof(jax.eval_shape(fun, x))) == f"float32{want}"


def test_axes_of_size_one_can_be_left_out():
    with jax.set_mesh(jax.make_mesh((4, 1), ("x", "y"))):
        assert jax.typeof(jax.device_put(X, P("x", "y"))).sharding.spec == P("x", "y")
        with jax.remove_size_one_mesh_axis_from_type(True):
            x = jax.device_put(X, P("x", "y"))
            assert jax.typeof(x).sharding.spec == P("x", None)
            total = jax.shard_map(lambda block: lax.psum(block, "x"), in_specs=P("x", "y"), out_specs=P())
            assert_close(total(x), X.reshape(4, 2, 4).sum(0))


def test_automatic_axes_stay_free_beside_explicit_ones():
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit, AxisType.Auto))):
        args = jax.device_put(X, P("x")), jax.device_put(W, P(None, "y"))
        assert collectives(lambda x, w: jnp.dot(x, jax.reshard(w, P()), out_sharding=P("x")), *args) == []


def test_a_gathered_weight_takes_two_collectives(explicit_mesh):
    gradient = jax.grad(lambda w, x: jnp.tanh(x @ jax.reshard(w, P())).sum())
    assert collectives(gradient, *jax.device_put((W, X), P("x"))) == ["all-gather", "all-reduce"]


def test_masks_and_norms_share_the_all_reduce_of_other_sums(mesh):
    def sums(x):
        return x.sum(0), jnp.linalg.norm(x, axis=0), (x > 1).any(0)

    with jax.set_mesh(mesh):
        x = jax.device_put(X, P("x"))
        assert collectives(sums, x) == ["all-reduce"]
        assert_close(jax.jit(sums)(x), (X.sum(0), np.linalg.norm(X, axis=0), (X > 1).any(0)))


def test_lowering_for_the_current_abstract_mesh():
    with use_abstract_mesh(AbstractMesh((8,), ("x",), (AxisType.Explicit,))):
        traced = jax.jit(jnp.sin).trace(jax.ShapeDtypeStruct((8,), np.float32))
        assert "num_partitions = 8" in traced.lower(lowering_platforms=("tpu",)).as_text()


TREE, ODD = {"w": data(6, 3)}, P(None, "x")
MISFITS = {
    r"in_shardings for params\['w'\].*'z'": lambda: jax.jit(lambda params: 0, in_shardings=P("z"))(TREE),
    r"(?s)reshard.*does not divide.*tree\['w'\]": lambda: jax.reshard(TREE, ODD),
    r"(?s)device_put.*twice.*tree\['w'\]": lambda: jax.device_put(TREE, P("x", "x")),
    r"(?s)constraint.*does not divide": lambda: lax.with_sharding_constraint(TREE, ODD),
    r"ShapeDtypeStruct.*does not divide": lambda: jax.typeof(jax.ShapeDtypeStruct((6, 3), "f4", sharding=ODD)),
    r"in out_specs.*twice": lambda: jax.shard_map(jnp.sin, out_specs=P("x", "x"))(X),
    r"spmd_axis_name is 'y'": lambda: jax.vmap(jnp.sin, spmd_axis_name="y")(jax.device_put(X, P("x"))),
    r"only rearrange the 4 devices": lambda: use_abstract_mesh(AbstractMesh((8,), ("x",))),
}


@pytest.mark.parametrize("message", MISFITS)
def test_what_does_not_fit_is_named(explicit_mesh, message):
    with pytest.raises(ValueError, match=message):
        MISFITS[message]()
