import functools
import pickle

import mpmath as mp
import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import nn
from mini_jax import numpy as jnp

INF = np.inf
SCALE, ALPHA = 1.0507009873554805, 1.6732632423543772


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def clip(x, low, high):
    return min(max(x, low), high)


# The definition, and then the limits of the value and of the slope at -inf and +inf.
RAMP = (0, INF), (0, 1)
ACTIVATIONS = {
    "relu": (lambda x: max(x, 0), *RAMP),
    "relu6": (lambda x: clip(x, 0, 6), (0, 6), (0, 0)),
    "leaky_relu": (lambda x: max(x, x / 100), (-INF, INF), (0.01, 1)),
    "elu": (lambda x: x if x > 0 else mp.expm1(x), (-1, INF), (0, 1)),
    "celu": (lambda x: x if x > 0 else mp.expm1(x), (-1, INF), (0, 1)),
    "selu": (lambda x: SCALE * (x if x > 0 else ALPHA * mp.expm1(x)), (-SCALE * ALPHA, INF), (0, SCALE)),
    "sigmoid": (sigmoid, (0, 1), (0, 0)),
    "tanh": (mp.tanh, (-1, 1), (0, 0)),
    "softplus": (softplus, *RAMP),
    "log_sigmoid": (lambda x: -softplus(-x), (-INF, 0), (1, 0)),
    "soft_sign": (lambda x: x / (abs(x) + 1), (-1, 1), (0, 0)),
    "squareplus": (lambda x: (x + mp.sqrt(x * x + 4)) / 2, *RAMP),
    "sparse_plus": (lambda x: x if x > 1 else (max(x, -1) + 1) ** 2 / 4, *RAMP),
    "sparse_sigmoid": (lambda x: clip((x + 1) / 2, 0, 1), (0, 1), (0, 0)),
    "hard_tanh": (lambda x: clip(x, -1, 1), (-1, 1), (0, 0)),
    "hard_sigmoid": (lambda x: clip(x + 3, 0, 6) / 6, (0, 1), (0, 0)),
    "hard_silu": (lambda x: x * clip(x + 3, 0, 6) / 6, *RAMP),
    "silu": (lambda x: x * sigmoid(x), *RAMP),
    "mish": (lambda x: x * mp.tanh(softplus(x)), *RAMP),
    "gelu": (lambda x: x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2, *RAMP),
    "exact_gelu": (lambda x: x * mp.ncdf(x), *RAMP),
}


def activation(name):
    return functools.partial(nn.gelu, approximate=False) if name == "exact_gelu" else getattr(nn, name)


def value_and_slope(name, x):
    value, pull = jax.vjp(activation(name), x)
    return value, pull(jnp.ones_like(x))[0]


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-5), ("float64", 1e-12)])
def test_values_and_derivatives_match_the_definition(name, dtype, tol):
    x = np.array([-1e4, -30, -6.5, -2.5, -0.25, 1e-4, 0.5, 2, 5, 30, 1e4], dtype)
    with mp.workdps(80):
        want = np.array([[float(mp.diff(ACTIVATIONS[name][0], mp.mpf(v), n)) for v in x.tolist()] for n in range(3)])
    with jax.enable_x64(dtype == "float64"):
        value, slope = value_and_slope(name, x)
        curvature = jax.vmap(jax.grad(jax.grad(activation(name))))(x)
    np.testing.assert_allclose(value, want[0], rtol=tol, atol=1e-37)
    assert_close((slope, curvature), (want[1], want[2]), tol)


def test_limits_at_huge_and_infinite_arguments(tier):
    x = np.float32([-INF, INF, -3e38, 3e38, -1e20, 1e20, np.nan])

    def everything(x):
        return {name: value_and_slope(name, x) for name in ACTIVATIONS}

    for name, (value, slope) in (jax.jit(everything) if tier == "xla" else everything)(x).items():
        _, limits, slopes = ACTIVATIONS[name]
        want = [slope * v if np.isinf(limit) else limit for limit, slope, v in zip(limits * 3, slopes * 3, x.tolist())]
        np.testing.assert_allclose(value, [*want, np.nan], rtol=1e-6, atol=1e-12, err_msg=name)
        np.testing.assert_allclose(slope[:6], slopes * 3, rtol=1e-6, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("name", "x", "slope"),
    [("relu", 0, 0), ("relu6", 6, 0), ("celu", 0, 1), ("softplus", 0, 0.5), ("squareplus", 0, 0.5), ("silu", 0, 0.5)],
)
def test_slopes_where_the_formula_changes(name, x, slope):
    assert jax.grad(activation(name))(float(x)) == slope


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_dtypes_are_kept_and_integers_accepted(name):
    fun, x = activation(name), np.arange(-3, 4, dtype=np.int32)
    assert_close(fun(x), fun(x.astype(np.float32)))
    assert fun(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert fun(1.0).weak_type == ("gelu" not in name)
    assert pickle.loads(pickle.dumps(fun))(2.0) == fun(2.0)
    with pytest.raises(TypeError, match="jnp.asarray"):
        fun([1.0])


def test_log1mexp_at_both_ends():
    x = np.float32([1e-30, 1e-3, 0.5, 1, 50])
    want = [float(mp.log(-mp.expm1(-v)) if v < 1 else mp.log1p(-mp.exp(-v))) for v in x.tolist()]
    np.testing.assert_allclose(value_and_slope("log1mexp", x), [want, 1 / np.expm1(x.astype(float))], rtol=1e-6)


def test_parameters_and_glu():
    x = data(3, 4)
    check(lambda x: nn.celu(x, 2.0), lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)), x, jit=False)
    check(lambda x: nn.squareplus(x, 0), lambda x: np.maximum(x, 0), np.float32([-1, 0, 2]), jit=False)
    check(nn.glu, lambda x: x[:, :2] / (1 + np.exp(-x[:, 2:])), x)
    with pytest.raises(ValueError, match="odd"):
        nn.glu(x, 0)
