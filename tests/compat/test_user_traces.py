"""A user's own `Trace` and `Tracer`, on either side of the built-in transformations."""

import numpy as np
import pytest
from interpreters import Boxed, DeepRecorder, Recorder, recorded
from mini_jax.extend import core, linear_util
from mini_jax.extend.core import primitives
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax, nn
from mini_jax.custom_derivatives import SymbolicZero

X = np.array([[0.9, 0.2, 0.3], [0.1, 0.8, 0.25]], np.float32)


@jax.custom_jvp
def steep(x, y):
    return x * y


steep.defjvp(lambda xs, ts: (steep(*xs), sum([7 * t for t in ts if type(t) is not SymbolicZero])), symbolic_zeros=True)


@jax.custom_vjp
def clipped(x, n):
    return x * n


clipped.defvjp(lambda x, n: (x * n, x), lambda x, ct: (jnp.minimum(ct, x), None))


def model(x):
    y = steep(x, jnp.ones_like(x)) + clipped(x, jnp.int32(2)) * x[0] + nn.softmax(x) + jnp.logaddexp(x, x[1])
    (y,) = primitives.call_p.bind(y, subfuns=(linear_util.wrap_init(lambda y: [jnp.cos(y)]),))
    return lax.fori_loop(0, 2, lambda _, y: jnp.linalg.norm(y) * x, y).sum()


def first(fun):
    return lambda *args: fun(*args)[0]


TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": jax.grad,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x + 1])),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(jnp.stack([x, x + 1])).sum()),
}


@pytest.mark.parametrize("name, kind", [("grad of jit", Recorder), *[(name, DeepRecorder) for name in TRANSFORMATIONS]])
def test_a_trace_composes_on_either_side(name, kind):
    transform = TRANSFORMATIONS[name]
    inside, outside = transform(first(recorded(model, kind=kind))), first(recorded(transform(model), kind=kind))
    found = jax.jit(lambda x: [transform(model)(x), inside(x), outside(x)])(X)
    assert_close(found[1:], found[:1] * 2, 1e-4)


def test_traces_nest_and_run_eagerly():
    inner, outer = [], []

    def fun(x):
        return clipped(steep(x, x), 3).sum()

    assert_close(jax.grad(first(recorded(first(recorded(fun, inner)), outer)))(X), jax.grad(fun)(X))
    assert [p.name for p, *_ in inner[:2]] == [p.name for p, *_ in outer[:2]] == ["custom_jvp_call"] * 2


def test_a_trace_sees_jaxs_operations():
    seen = []
    recorded(lambda x: jnp.linalg.norm(x * x[0]), seen)(jnp.asarray(X))
    assert [p.name for p, *_ in seen] == "slice squeeze broadcast_in_dim mul mul reduce_sum sqrt".split()
    assert [aval.shape for aval in seen[3][1]] == [(2, 3), (1, 3)] and seen[3][2] == {"out_dtype": None}


def test_a_warm_jit_reaches_the_trace():
    fun, seen = jax.jit(jnp.sin), []
    x = fun(fun(X))
    recorded(lambda: fun(x), seen, Recorder)()
    assert [(p, params["name"]) for p, _, params in seen] == [(primitives.jit_p, "sin")]


def test_mistakes_are_reported():
    class Empty(jax.core.Trace):
        pass

    with core.set_current_trace(Empty()), pytest.raises(NotImplementedError, match="Empty must define process_prim"):
        jnp.sin(X)
    with core.take_current_trace() as parent, core.set_current_trace(Recorder(parent, None, []), check_leaks=True):
        leaked = jnp.sin(X)
    assert isinstance(leaked, Boxed) and not leaked._trace.is_valid()
    for use in (jnp.cos, jax.jit(lambda _: leaked)):
        with pytest.raises(jax.errors.UnexpectedTracerError):
            use(leaked)
