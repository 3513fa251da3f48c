"""`shard_map`, `pmap` and the collectives."""

import functools

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, lax
from mini_jax.experimental import io_callback
from mini_jax.experimental.ode import odeint
from mini_jax.scipy.sparse.linalg import cg

X = data(4, 4, 8)  # Device i holds X[i].
XY, GROUPS = ("x", "y"), [[3, 0], [1, 2]]


def each(x):
    return jnp.stack([x] * 4)


# A function of one device's row, and the same as a function of all the rows.
COLLECTIVES = {
    "psum": (lambda x: lax.psum(x, XY), lambda x: each(x.sum(0))),
    "psum over one axis": (lambda x: lax.psum(x, "x"), lambda x: x + jnp.roll(x, 2, 0)),
    "psum in groups": (lambda x: lax.psum(x, XY, axis_index_groups=GROUPS), lambda x: x + x[::-1]),
    "pmean in uneven groups": (
        lambda x: lax.pmean(x, XY, axis_index_groups=[[0], [1, 2, 3]]),
        lambda x: each(x[1:].mean(0)).at[0].set(x[0]),
    ),
    "pmax": (lambda x: lax.pmax(x, XY), lambda x: each(x.max(0))),
    "pmin in groups": (lambda x: lax.pmin(x, XY, axis_index_groups=GROUPS), lambda x: jnp.minimum(x, x[::-1])),
    "all_gather": (lambda x: lax.all_gather(x, XY, axis=1), lambda x: each(x.swapaxes(0, 1))),
    "all_gather, minor first": (
        lambda x: lax.all_gather(x, ("y", "x"), tiled=True, to="invarying"),
        lambda x: each(x[np.array([0, 2, 1, 3])].reshape(16, 8)),
    ),
    "all_gather in groups": (
        lambda x: lax.all_gather(x, XY, axis_index_groups=GROUPS),
        lambda x: x[np.array([[3, 0], [1, 2], [1, 2], [3, 0]])],
    ),
    "psum_scatter": (lambda x: lax.psum_scatter(x, XY), lambda x: x.sum(0)),
    "psum_scatter, tiled": (
        lambda x: lax.psum_scatter(x, XY, scatter_dimension=1, tiled=True),
        lambda x: jnp.stack(jnp.split(x.sum(0), 4, 1)),
    ),
    "all_to_all": (lambda x: lax.all_to_all(x, XY, 0, 1), lambda x: x.transpose(1, 2, 0)),
    "all_to_all, tiled": (
        lambda x: lax.all_to_all(x, XY, 1, 0, tiled=True),
        lambda x: jnp.stack(jnp.split(x.reshape(16, 8), 4, 1)),
    ),
    "ragged_all_to_all": (  # Device i sends its row j to row i of device j, unless i is j.
        lambda x: lax.ragged_all_to_all(
            x, -x, np.arange(4), sizes := (np.arange(4) != (i := lax.axis_index(XY))) * 1, jnp.full(4, i), sizes,
            axis_name=XY,
        ),
        lambda x: x.swapaxes(0, 1) * (1 - 2 * np.eye(4))[..., None],
    ),
    "pswapaxes": (lambda x: lax.pswapaxes(x, XY, 0), lambda x: x.swapaxes(0, 1)),
    "ppermute": (lambda x: lax.ppermute(x, XY, [(0, 1), (1, 2), (2, 3)]), lambda x: jnp.roll(x, 1, 0).at[0].set(0)),
    "pshuffle": (lambda x: lax.pshuffle(x, XY, [1, 3, 0, 2]), lambda x: x[np.array([1, 3, 0, 2])]),
    "pbroadcast": (lambda x: lax.pbroadcast(x, XY, 2), lambda x: each(x[2])),
    "pcast": (lambda x: lax.pcast(lax.psum(x, XY), XY, to="varying") * x, lambda x: x.sum(0) * x),
    "axis_index": (
        lambda x: x * (lax.axis_index("y") + lax.axis_size(XY)),
        lambda x: x * np.array([4, 5, 4, 5])[:, None, None],
    ),
}  # fmt: skip


def with_gradient(fun):
    def run(*args):
        y, pull = jax.vjp(fun, *args)
        return y, *pull(jnp.asarray(data(*y.shape)))

    return run


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("local", "whole"), COLLECTIVES.values(), ids=COLLECTIVES)
def test_collective_and_its_transpose(mesh, local, whole, check_vma):
    mapped = jax.shard_map(lambda x: local(x[0])[None], mesh=mesh, in_specs=P(XY), out_specs=P(XY), check_vma=check_vma)
    assert_close(jax.jit(with_gradient(mapped))(X), with_gradient(whole)(X))


A, B = data(8, 4), data(4, 6)


def product(a, b):
    return jnp.tanh(lax.psum(a @ b, "y"))


def in_a_loop(a, b):
    return lax.scan(lambda total, scale: (total + product(a * scale, b), None), jnp.zeros((4, 6)), jnp.ones(1))[0]


def in_a_while_loop(a, b):
    return lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, product(a, b)), (0, jnp.zeros((4, 6))))[1]


INSIDE = {
    "plain": product,
    "jit": jax.jit(product),
    "checkpoint": jax.checkpoint(product),
    "vmap": jax.vmap(product, (0, None)),
    "scan": in_a_loop,
    "while_loop": in_a_while_loop,
    "cond": lambda a, b: lax.cond(lax.psum(b.sum(), "y") < 99, product, lambda a, b: jnp.zeros((4, 6)), a, b),
}
OUTSIDE = {
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda a, b: jax.vmap(f, (1, None))(jnp.stack([-a, a], 1), b)[1],
    "scan": lambda f: lambda a, b: lax.map(lambda a: f(a, b), a[None])[0],
    "jvp": lambda f: lambda a, b: jax.jvp(lambda s: s * f(a, b), [1.0], [1.0])[1],
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("inner", "outer"), [*[(name, "") for name in INSIDE], *[("plain", name) for name in OUTSIDE]])
def test_transformations_inside_and_outside(mesh, inner, outer, check_vma):
    mapped = jax.shard_map(
        INSIDE[inner], mesh=mesh, in_specs=(P("x", "y"), P("y")), out_specs=P("x"), check_vma=check_vma
    )
    got = jax.jit(with_gradient(OUTSIDE[outer](mapped) if outer else mapped))(A, B)
    assert_close(got, with_gradient(lambda a, b: jnp.tanh(a @ b))(A, B))


def solved(a, b):
    matrix = a @ a.T + jnp.eye(4)
    return cg(lambda v: matrix @ v, b)[0]


# Each combines a matrix that differs between devices with a vector that they share.
WITH_OWN_RULES = {
    "linear solve": solved,
    "odeint": lambda a, b: odeint(lambda y, t: -b * y, a[0], jnp.array([0.0, 0.5]))[1],
    "steps that differ": lambda a, b: lax.while_loop(lambda c: c @ c < 9 * a[0] @ a[0], lambda c: c * 2, b),
    "branches that differ": lambda a, b: lax.cond(a[0, 0] > A[:, 0].mean(), jnp.sin, jnp.cos, b),
}


@pytest.mark.parametrize("fun", WITH_OWN_RULES.values(), ids=WITH_OWN_RULES)
def test_a_shared_operand_is_summed_over_once(mesh, fun):
    mapped = jax.shard_map(fun, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    want = with_gradient(lambda a, b: lax.map(lambda a: fun(a, b), a.reshape(2, 4, 4)).ravel())
    assert_close(jax.jit(with_gradient(mapped))(A, B[:, 0]), jax.jit(want)(A, B[:, 0]), 1e-3)


def test_a_backward_rule_must_sum_for_a_shared_argument(mesh):
    times = jax.custom_vjp(jnp.multiply)
    times.defvjp(lambda a, b: (a * b, a), lambda a, g: (None, g * a))
    mapped = jax.shard_map(times, mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    with pytest.raises(ValueError, match=r"differs along the mesh axes \['x'\]"):
        jax.grad(lambda b: mapped(A, b).sum())(A[:4])


def test_nested_and_over_some_axes(mesh):
    @jax.shard_map(in_specs=(P("x"), P()), out_specs=P("x"), axis_names={"x"})
    def outer(a, b):
        assert a.shape == (4, 4)
        inner = jax.shard_map(product, in_specs=(P(None, "y"), P("y")), out_specs=P(), axis_names={"y"})
        return inner(a, b) + lax.axis_index("x")

    with jax.set_mesh(mesh):
        got = jax.jit(with_gradient(outer))(A, B)
        assert_close(
            jax.smap(lambda a: a - a.mean(0), in_axes=0, out_axes=0, axis_name="x")(A)[:4], A[:4] - A[:4].mean(0)
        )
    assert_close(got, with_gradient(lambda a, b: jnp.tanh(a @ b) + np.arange(8)[:, None] // 4)(A, B))


def test_a_closed_over_value_gets_the_sum_of_its_gradients(mesh):
    def loss(b):
        return jax.shard_map(lambda a: lax.pmean((a @ b).sum(), XY), mesh=mesh, in_specs=P(XY), out_specs=P())(A)

    assert_close(jax.grad(loss)(B), np.outer(A.sum(0) / 4, np.ones(6)))


def test_each_device_runs_its_own_callbacks_in_order(mesh):
    seen = []

    @jax.shard_map(mesh=mesh, in_specs=P(XY), out_specs=P(XY))
    def log(x):
        for step in range(3):
            io_callback(lambda *pair: seen.append(tuple(map(int, pair))), None, lax.axis_index(XY), step, ordered=True)
        return jax.pure_callback(lambda x: (-x, x), (x, x), x)[0]

    assert_close(log(A), -A)
    jax.effects_barrier()
    assert sorted(seen, key=lambda pair: pair[0]) == list(np.ndindex(4, 3))


MISTAKES = {
    "claimed replicated": (lambda x: x, P("x"), P(), ValueError, r"may differ along the axes \['x'\]"),
    "reduced over too few": (lambda x: lax.psum(x, "x"), P(XY), P(), ValueError, r"\['y'\]"),
    "varying branch": (lambda x: lax.cond(x.sum() > 0, lambda: 1, lambda: 0), P("y"), P(), ValueError, "may differ"),
    "not dividing": (lambda x: x, P(None, XY), P(), ValueError, "does not divide 6"),
    "long in_specs": (lambda x: x, P(None, None, "x"), P(), ValueError, "fewer dimensions"),
    "long out_specs": (jnp.sum, P("x"), P("x"), ValueError, "fewer dimensions"),
    "unknown axis": (lambda x: x, P("z"), P(), ValueError, "may name only"),
    "unknown axis inside": (lambda x: lax.psum(x, "z"), P(), P(), NameError, "No axis is named 'z'"),
    "bad groups": (lambda x: lax.psum(x, "x", axis_index_groups=[[0], [0]]), P(), P(), ValueError, "must divide"),
    "bad permutation": (lambda x: lax.ppermute(x, "x", [(0, 1), (1, 1)]), P(), P("x"), ValueError, "distinct"),
}


@pytest.mark.parametrize(("fun", "in_specs", "out_specs", "error", "words"), MISTAKES.values(), ids=MISTAKES)
def test_mistake(mesh, fun, in_specs, out_specs, error, words):
    with pytest.raises(error, match=words):
        jax.shard_map(fun, mesh=mesh, in_specs=in_specs, out_specs=out_specs)(B)


def test_pmap():
    @functools.partial(jax.pmap, axis_name="i", in_axes=(0, None), out_axes=(1, None), static_broadcasted_argnums=2)
    def shares(x, b, power):
        return (x @ b) ** power / lax.psum(1, "i"), x

    got, first = shares(A.reshape(4, 2, 4), B, 2)
    assert isinstance(got.sharding, NamedSharding) and len(got.devices()) == 4
    assert_close((got, first), ((A @ B).reshape(4, 2, 6).swapaxes(0, 1) ** 2 / 4, A[:2]))
    with pytest.raises(ValueError, match="8"):
        jax.pmap(abs)(A)


def test_without_auto_pcast_each_cast_is_written(mesh):
    def scaled(cast):
        return jax.shard_map(lambda x, w: 2 * x * cast(w), mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))

    with jax.auto_pcast(False):
        assert_close(scaled(lambda w: lax.pcast(w, "x", to="varying"))(np.ones(2), 3.0), np.full(2, 6.0))
        with pytest.raises(ValueError, match="mul at .* varies over {'x'}"):
            scaled(lambda w: w)(np.ones(2), 3.0)
