"""Custom rules reach tracers by any route, and forward mode refuses a backward rule that is not linear."""

import functools
import types

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

GLOBALS = {}


class Box:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value


def read_global():
    return GLOBALS["value"]


def through_global(value):
    GLOBALS["value"] = value
    return read_global


ROUTES = {
    "closure": lambda value: lambda: value,
    "attribute": lambda value: (lambda box: lambda: box.value)(types.SimpleNamespace(value=value)),
    "method": lambda value: Box(value).get,
    "partial": lambda value: functools.partial(lambda deep: deep["a"][0][0][0].value, {"a": [[[Box(value)]]]}),
    "global": through_global,
}


def in_backward(get):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g * get(),))
    return f


def in_residual(get):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, get()), lambda slope, g: (g * slope,))
    return f


def in_tangent(get):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * get()))
    return f


A = np.float32([3, 4])
# Each gives the slope in x for each a, which the rule makes a.
WAYS = {
    "grad of jit": lambda f: [jax.grad(jax.jit(f))(1.0, a) for a in A],
    "jit of grad": lambda f: [jax.jit(jax.grad(f))(1.0, a) for a in A],
    "both perturbed": lambda f: [jax.grad(f, (0, 1))(1.0, a)[0] for a in A],
    "both under jit": lambda f: [jax.jit(jax.grad(f, (0, 1)))(1.0, a)[0] for a in A],
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (None, 0))(1.0, A),
    "grad of vmap": lambda f: jax.jacrev(jax.vmap(f, (None, 0)))(1.0, A),
    "scan": lambda f: jax.jacrev(lambda x: lax.map(lambda a: f(x, a), A))(1.0),
    "forward": lambda f: [jax.jvp(jax.checkpoint(f), (1.0, a), (1.0, a))[1] for a in A],
    "pullback out of jit": lambda f: [jax.jit(lambda a: jax.vjp(f, 1.0, a)[1])(a)(1.0)[0] for a in A],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [in_backward, in_residual, in_tangent])
def test_rule_reads_a_tracer(make, way):
    for route in ROUTES.values():
        np.testing.assert_array_equal(WAYS[way](lambda x, a, route=route: make(route(a))(x)), A)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("argnums", [1, (0, 1)])
def test_function_reads_what_is_differentiated(wrap, argnums):
    def loss(x, a):
        box = Box(a)
        f = jax.custom_vjp(lambda x: x * box.value)
        f.defvjp(lambda x: (f(x), None), lambda _, g: (g * box.value,))
        return f(x)

    assert wrap(jax.grad(loss, argnums))(2.0, 3.0) == (2 if argnums == 1 else (3, 2))


def test_eager_gradient_runs_each_rule_once_on_values():
    seen = []
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (seen.append(float(x)) or x, None), lambda _, g: (seen.append(float(g)) or g,))
    jax.grad(lambda x: 2 * f(x))(5.0)
    assert seen == [5, 2]


X = np.float32([2, -3])
NOT_LINEAR = {
    "affine": lambda x, g: g + 0.1 * x,
    "constant": lambda x, g: jnp.ones_like(g),
    "residual": lambda x, g: x,
    "clip": lambda x, g: jnp.clip(g, -0.5, 0.5),
    "sign": lambda x, g: jnp.sign(g),
    "normalised": lambda x, g: g / jnp.linalg.norm(g),
    "square": lambda x, g: g * g,
    "dot": lambda x, g: (g @ g) * x,
    "by its value": lambda x, g: jnp.where(g > 0, g, 0),
    "nan_to_num": lambda x, g: jnp.nan_to_num(g),
    "truncated": lambda x, g: g.astype(int).astype(g.dtype),
    "where": lambda x, g: jnp.where(x > 0, g, 1),
    "set": lambda x, g: g.at[0].set(1),
    "pad": lambda x, g: jnp.pad(g[1:], (0, 1), constant_values=1),
    "concatenate": lambda x, g: jnp.concatenate([g[:1], x[1:]]),
    "jit": lambda x, g: jax.jit(jnp.add)(g, x),
    "cond": lambda x, g: lax.cond(x[0] > 0, lambda: x, lambda: g),
    "cond on it": lambda x, g: lax.cond(g[0] > 0, lambda: 2 * g, lambda: g),
    "scan": lambda x, g: lax.scan(lambda c, _: (c + g, None), x, length=2)[0],
    "while": lambda x, g: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + 1), (0, g))[1],
    "relu": lambda x, g: jax.nn.relu(g),
    "solve": lambda x, g: jnp.linalg.solve(jnp.diag(x), g + 1),
    "sorted": lambda x, g: jnp.sort(g),
}
LINEAR = {
    "scaled": lambda x, g: g * jnp.cos(x) / x,
    "zero": lambda x, g: jnp.zeros_like(g),
    "zero times": lambda x, g: g + 0 * x,
    "where": lambda x, g: jnp.where(x > 0, g, 0),
    "moved": lambda x, g: jnp.pad(g[1:], (0, 1)) + jnp.zeros(2).at[jnp.argmin(x)].add(g[0]) + np.zeros(2, "f"),
    "products": lambda x, g: jnp.outer(x, x) @ g - g.mean(),
    "cond": lambda x, g: lax.cond(x[0] > 0, lambda: 2 * g, lambda: jnp.zeros(2)),
    "scan": lambda x, g: lax.scan(lambda c, row: (c + row * g, None), jnp.zeros(2), x)[0],
    "while": lambda x, g: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, g))[1],
    "solve": lambda x, g: jnp.linalg.solve(jnp.diag(x), g),
    "fft": lambda x, g: jnp.fft.ifft(jnp.fft.fft(g) * x).real,
    "vjp": lambda x, g: jax.vjp(lambda x: jax.nn.softmax(jnp.cumsum(jnp.sqrt(x * x))[::-1] / 9), x)[1](g)[0],
    "vjp of a loop": lambda x, g: jax.vjp(lambda x: lax.while_loop(lambda v: v[0] < 9, lambda v: v * x, x), x)[1](g)[0],
}


def with_backward(rule):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return f


@pytest.mark.parametrize("name", NOT_LINEAR)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_mode_refuses(name, wrap):
    with pytest.raises(TypeError, match="linear in its cotangent"):
        wrap(jax.jacfwd(with_backward(NOT_LINEAR[name])))(X)


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_forward_mode_agrees_with_reverse(name, wrap):
    f = with_backward(LINEAR[name])
    np.testing.assert_allclose(wrap(jax.jacfwd(f))(X), jax.jacrev(f)(X), rtol=1e-5, atol=1e-6)
