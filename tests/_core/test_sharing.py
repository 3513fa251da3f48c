"""What survives the donation of an array, and what is freed without the cycle collector."""

import gc

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

SIZES = pytest.mark.parametrize("size", [100, 20_000], ids=["host", "device"])
increment = jax.jit(lambda x: x + 1, donate_argnums=0)
ENDS = pytest.mark.parametrize("end", [increment, lambda x: x.delete()], ids=["donated", "deleted"])

NOTHING_TO_DO = """x.flatten(); x.ravel(); x.squeeze(); +x; x**1; x.real; x.conj(); x[:]; x[...]; x.sum(()); x.clip();
    x.copy(); jnp.reshape(x, -1, copy=True); jnp.roll(x, 0); jnp.pad(x, 0); jnp.tile(x, 1); jnp.hstack([x]);
    jnp.atleast_1d(x); jnp.broadcast_arrays(x, 0)[0]; jnp.meshgrid(x)[0]; jnp.diff(x, 0); jnp.swapaxes(x, 0, 0);
    lax.rev(x, ()); lax.slice_in_dim(x, None, None); jax.nn.identity(x); jax.jit(lambda x: x)(x);
    jax.vmap(jnp.positive)(x); jax.jvp(lambda x: x + 1, (x,), (x,))[1]; lax.with_sharding_constraint(x, x.sharding)"""


@SIZES
@ENDS
def test_results_outlive_their_argument(size, end):
    for call in map(str.strip, NOTHING_TO_DO.split(";")):
        x = jnp.ones(size)
        result = eval(call, {"jax": jax, "jnp": jnp, "lax": lax, "x": x})
        end(x)
        assert x.is_deleted() and (result == 1).all(), call
        x = jnp.ones(size)
        end(eval(call, {"jax": jax, "jnp": jnp, "lax": lax, "x": x}))
        assert (x == 1).all(), call


def test_conversions_return_the_array_itself():
    x = jnp.ones(3)
    assert jnp.asarray(x) is x.astype(x.dtype) is x.reshape(3) is x.T is x


def test_gradients_are_separate_arrays():
    first, second = jax.grad(lambda a, b: (a + b).sum(), (0, 1))(jnp.ones(3), jnp.ones(3))
    increment(first)
    assert second.tolist() == [1, 1, 1]


def test_a_constant_that_a_branch_returns_can_be_donated():
    w = jnp.ones(100)
    increment(result := lax.cond(True, lambda: w, lambda: w))
    assert result.is_deleted() and w.sum() == 100


def weighing(w):
    return lambda s: (s * w).sum()


def scanning(f):
    return lambda s: lax.scan(lambda c, _: (f(c), None), s, length=1)[0]


HOLDERS = {
    "jit": lambda w: jax.jit(weighing(w)),
    "nested": lambda w: jax.jit(scanning(jax.jit(weighing(w)))),
    "compiled": lambda w: jax.jit(weighing(w)).lower(1.0).compile(),
    "exported": lambda w: jax.export.export(jax.jit(weighing(w)))(1.0).call,
    "linearize": lambda w: jax.linearize(weighing(w), 1.0)[1],
    "vjp": lambda w: lambda s, pull=jax.vjp(weighing(w), 1.0)[1]: pull(s)[0],  # noqa: B008
}


@SIZES
@ENDS
@pytest.mark.parametrize("name", HOLDERS)
def test_functions_outlive_what_they_close_over(name, size, end):
    for _ in range(2):  # The dispatcher now donates without entering Python.
        increment(jnp.ones(size))
    w = jnp.ones(size)
    fun = HOLDERS[name](w)
    assert fun(1.0) == fun(1.0) == size
    end(w)
    assert w.is_deleted() and fun(1.0) == size


def test_sharded_weights(mesh):
    w = jax.device_put(np.ones((4, 100), np.float32), jax.NamedSharding(mesh, jax.P("x", "y")))
    fun, same = jax.jit(weighing(w)), +w
    assert fun(1.0) == 400 and (increment(w) == 2).all() and w.is_deleted()
    assert fun(1.0) == same.sum() == 400


def test_nothing_is_copied_unless_it_is_still_needed():
    w = jnp.ones(20_000) + 1
    address, fun = w.unsafe_buffer_pointer(), jax.jit(weighing(w))
    assert fun.trace(1.0).jaxpr.consts[0].unsafe_buffer_pointer() == w.flatten().unsafe_buffer_pointer() == address
    fun(1.0).block_until_ready()
    del fun
    assert increment(w).unsafe_buffer_pointer() == address


def test_deleting_an_array_that_dlpack_has_exported():
    x = jnp.ones(20_000)
    view = np.from_dlpack(x)
    x.delete()
    assert x.is_deleted() and view.sum() == 20_000


STEPS = {
    "jit": lambda f: f,
    "grad": lambda f: jax.jit(jax.grad(f)),
    "compiled": lambda f: f.lower(1.0).compile(),
    "scan": scanning,
    "cond": lambda f: lambda s: lax.cond(s > 0, f, jnp.sin, s),  # The other branch lives on.
    "while": lambda f: lambda s: jax.vmap(lambda s: lax.while_loop(lambda c: c < 0, f, s))(jnp.full(1, s)),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "exported": lambda f: jax.export.export(f)(1.0).call,
}


@pytest.mark.parametrize("name", STEPS)
def test_weights_are_freed_with_their_function(name):
    gc.disable()
    try:
        jax.block_until_ready(STEPS[name](jax.jit(weighing(jnp.ones(17_001))))(1.0))
        assert not [x for x in jax.live_arrays() if x.shape == (17_001,)]
    finally:
        gc.enable()


@SIZES
@ENDS
def test_a_constant_that_a_jitted_function_returns_outlives_each_result(size, end):
    table = jnp.arange(size)
    fun = jax.jit(lambda x: {"table": table, "x": x + 1, "y": table})
    for x in range(3):
        result = fun(x)
        end(result["table"])
        assert result["x"] == x + 1 and np.array_equal(result["y"], np.arange(size))
    first, second = (fun(0)["table"] for _ in range(2))
    assert (first.unsafe_buffer_pointer() == second.unsafe_buffer_pointer()) == (size > 100)
