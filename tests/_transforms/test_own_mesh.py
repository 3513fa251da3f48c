"""An abstract mesh gets the devices of the current mesh or of an operand, whatever other meshes exist."""

import functools

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P
from mini_jax.sharding import AxisType, Mesh, NamedSharding, reshard

ONES = np.ones(4, np.float32)
CALLS = {
    "reshard": lambda x: reshard(x, jax.typeof(x).sharding),
    "grad": jax.grad(jnp.sum),
    "unused": lambda x: 1 + jax.grad(lambda a, b: b.sum())(x, x),
    "jvp": lambda x: 1 + jax.jvp(jnp.floor, (x,), (x,))[1],
    "vjp": lambda x: jax.vjp(jnp.sum, x)[1](1.0)[0],
    "vmap": jax.vmap(lambda x: 1.0),
}


@pytest.fixture
def meshes():
    return [Mesh(devices, "own", (AxisType.Explicit,)) for devices in (jax.devices()[:2], jax.devices()[2:4])]


@pytest.mark.parametrize("name", CALLS)
def test_the_operands_mesh_is_used(name, meshes):
    for mesh in meshes:
        result = CALLS[name](jax.device_put(ONES, NamedSharding(mesh, P("own"))))
        assert result.sharding.mesh is mesh and result.tolist() == ONES.tolist()


@pytest.mark.parametrize("route", ["array", "sharding", "jit"])
def test_a_derivative_uses_the_mesh_that_its_function_closes_over(route, meshes):
    for mesh in meshes:
        rows = NamedSharding(mesh, P("own"))
        w, place = jax.device_put(ONES, rows), functools.partial(lambda rows, x: reshard(x, rows), rows)
        fun = {"array": w.__mul__, "sharding": place, "jit": jax.jit(place)}[route]
        assert jax.grad(lambda x: fun(x).sum())(ONES).tolist() == ONES.tolist()  # noqa: B023
        assert jax.vjp(fun, ONES)[1](ONES)[0].tolist() == ONES.tolist()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_otherwise_the_current_mesh_or_an_error(wrap, meshes):
    place = wrap(lambda x: reshard(x, NamedSharding(meshes[0].abstract_mesh, P("own"))))
    for mesh in meshes:
        with jax.set_mesh(mesh):
            assert place(ONES).sharding.mesh is mesh
    with pytest.raises(ValueError, match="has no devices"):
        place(ONES)
