import math

import mpmath as mp
import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax
from mini_jax._core.jaxpr import subprograms
from mini_jax.experimental.jet import fact, jet, zero_series
from mini_jax.scipy import special

pytestmark = pytest.mark.usefixtures("x64")


def coefficients(fun, x, order):
    """The Taylor coefficients of `fun` about `x`, along the direction of ones."""
    value, terms = jet(fun, [x], [[1.0] + [0.0] * (order - 1)], factorial_scaled=False)
    return np.array([value, *terms])


def nested(fun, x, series):
    """The same derivatives as `jet` gives, by repeated forward mode."""

    def along(t):
        return fun(x + sum(term * t**k / math.factorial(k) for k, term in enumerate(series, 1)))

    found = []
    for _ in series:
        along = (lambda f: lambda t: jax.jvp(f, [t], [1.0])[1])(along)
        found.append(along(0.0))
    return found


@jax.custom_jvp
def own_sin(x):
    return jnp.sin(lax.stop_gradient(x))


own_sin.defjvp(lambda x, t: (own_sin(*x), own_sin(x[0] + np.pi / 2) * t[0]))


@jax.custom_jvp
def own_tan(x):
    return jnp.tan(lax.stop_gradient(x))


own_tan.defjvp(lambda x, t: (own_tan(*x), (1 + own_tan(*x) * own_tan(*x)) * t[0]))


@jax.custom_vjp
def own_exp(x):
    return jnp.exp(lax.stop_gradient(x))


own_exp.defvjp(lambda x: (own_exp(x),) * 2, lambda y, ct: (y * ct,))


@jax.custom_vjp
def clipped_cos(x):
    return jnp.cos(x)


clipped_cos.defvjp(lambda x: (jnp.cos(x), x), lambda x, ct: (jnp.clip(-jnp.sin(x) * ct, -0.1, 0.1),))


def closing_over(x):
    times_x = jax.custom_jvp(lambda y: y * x)
    times_x.defjvp(lambda y, t: (times_x(*y), t[0] * x))
    return times_x(jnp.sin(x))


def newton_root(a):
    return lax.while_loop(lambda s: s[0] < 9, lambda s: (s[0] + 1, (s[1] + a / s[1]) / 2), (0, 1.0))[1]


SERIES = {
    "exp of sin": (lambda x: jnp.exp(jnp.sin(x)), lambda x: mp.exp(mp.sin(x))),
    "quotient": (lambda x: jnp.tanh(x) / jnp.log1p(x), lambda x: mp.tanh(x) / mp.log1p(x)),
    "inverses": (lambda x: jnp.arcsin(x) + jnp.arcsinh(x), lambda x: mp.asin(x) + mp.asinh(x)),
    "powers": (lambda x: x**x + x**-3 + jnp.cbrt(x), lambda x: x**x + x**-3 + mp.cbrt(x)),
    "softplus": (jax.nn.softplus, lambda x: mp.log1p(mp.exp(x))),
    "angle": (lambda x: jnp.angle(x * x + 1j * x + 1), lambda x: mp.atan(x / (x * x + 1))),
    "erf": (special.erf, mp.erf),
    "custom_jvp": (own_sin, mp.sin),
    "custom_jvp that calls itself twice": (own_tan, mp.tan),
    "custom_vjp": (own_exp, mp.exp),
    "custom_vjp that is not linear": (clipped_cos, mp.cos),
    "jet of grad": (jax.grad(lambda x: jnp.log(jnp.cos(x))), lambda x: -mp.tan(x)),
}


@pytest.mark.parametrize("name", SERIES)
def test_twenty_coefficients(name):
    fun, reference = SERIES[name]
    with mp.workdps(40):
        want = np.array(mp.taylor(reference, 0.625, 20), float)
    np.testing.assert_allclose(coefficients(fun, 0.625, 20), want, rtol=1e-6)


@pytest.mark.parametrize(
    ("fun", "reference"),
    [
        (special.gammaln, mp.loggamma),
        (lambda x: special.jv(1.5, x), lambda x: mp.besselj(1.5, x)),
        (newton_root, mp.sqrt),
    ],
)
def test_through_loops(fun, reference):
    np.testing.assert_allclose(coefficients(fun, 2.5, 4), np.array(mp.taylor(reference, 2.5, 4), float), rtol=1e-9)


W = data(3, 3, dtype="float64")
MESH = jax.make_mesh((3,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:3])
PROGRAMS = {
    "layers": lambda x: jax.nn.softmax(jax.nn.gelu(x @ W) @ W) * jax.nn.relu(x),
    "pieces": lambda x: jnp.sort(x)[::-1] * x.max() + jnp.floor(x) * abs(x) + jnp.cumprod(x),
    "scatter": lambda x: jnp.sin(x).at[np.array([0, 0, 2])].add(x * x),
    "where": lambda x: jnp.where(x > 0, jnp.sqrt(x), x**2),
    "scan": lambda x: lax.scan(lambda c, row: ((c[1], jnp.sin(c[0]) * row), c[0]), (1.0, 2.0), x)[1],
    "cond": lambda x: lax.cond(x[0] < 9, lambda: x * x, lambda: W[0]) + lax.cond(x[0] > 9, lambda: x, lambda: W[0]),
    "calls": jax.jit(jax.checkpoint(jax.vmap(own_tan))),
    "closure": closing_over,
    "solve": lambda x: jnp.linalg.solve(W + jnp.diag(x), x),
    "shard_map": jax.shard_map(lambda x: x * lax.psum(x * x, "i"), mesh=MESH, in_specs=P("i"), out_specs=P("i")),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_repeated_jvp(name):
    x, *series = data(3, 3, dtype="float64", seed=2)
    value, terms = jet(PROGRAMS[name], [x], [series])
    assert_close([value, *terms], [PROGRAMS[name](x), *nested(PROGRAMS[name], x, series)], 1e-9)


def count(program):
    return sum(1 + sum(map(count, subprograms(eqn.params))) for eqn in program.eqns)


@pytest.mark.parametrize(
    "fun",
    [jnp.tanh, own_tan, jax.jit(jax.vmap(own_tan)), PROGRAMS["scan"], PROGRAMS["solve"], lambda x: special.jv(W[0], x)],
)
def test_size_is_polynomial_in_the_order(fun):
    low, high = (count(jax.make_jaxpr(lambda x, k=k: jet(fun, [x], [[x] * k]))(W[0])) for k in (5, 10))
    assert high < 8 * low


def test_under_jit_grad_vmap_and_itself():
    def third(x):
        return jet(jnp.sin, [x], [[1.0, 0.0, 0.0]])[1][2]

    assert_close(jax.jit(jax.vmap(jax.grad(third)))(W[0]), np.sin(W[0]))
    assert_close(jet(third, [0.5], [[1.0, 0.0]])[1], [np.sin(0.5), np.cos(0.5)])


def test_structures_and_constants():
    def fun(p, scale, n):
        return {"y": p["a"] * p["b"] * scale, "n": n + 1}

    series = [[{"a": 1.0, "b": 1.0}, {"a": 0.0, "b": 0.0}], zero_series, [0, 0]]
    value, terms = jet(fun, [{"a": np.float32(2), "b": np.float32(3)}, 10.0, 4], series)
    assert jax.tree.map(float, (value, terms)) == ({"y": 60, "n": 5}, {"y": [50, 20], "n": [0, 0]})
    assert terms["y"][1].dtype == np.float32
    assert_close(fact(5), 120.0)


def test_powers_of_zero():
    assert coefficients(lambda x: x**2 + x**3.0, 0.0, 5).tolist() == [0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("primals", "series", "message"),
    [
        (1.0, [[1.0]], "tuple of arguments"),
        ([1.0], [1.0], "sequence of terms"),
        ([1.0, 1.0], [[1.0], [1.0, 0.0]], "same number of terms"),
        ([1], [[1]], "integers do not vary"),
        ([W], [[W[0]]], "term 1 of its series"),
        ([1.0], [[1j]], "term 1 of its series"),
        ([(1.0, 2.0)], [[1.0]], "a term"),
        ([np.float32(1)], [[1.0] * 40], "factorial of 40"),
    ],
)
def test_errors(primals, series, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jet(lambda *xs: xs, primals, series)
