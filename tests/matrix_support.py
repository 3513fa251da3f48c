"""What the tests of linear algebra share."""

import functools

import numpy as np
from support import assert_close, data

import mini_jax as jax

# These programs are long and run once, so optimising them would take most of the tests' time.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def positive(*shape, dtype="float64"):
    """Returns positive definite matrices."""
    x = data(*shape, dtype=dtype)
    return x @ adjoint(x) + np.eye(shape[-1], dtype=dtype)


def check_table(rows, tol=1e-10):
    """Compares `{name: (thunk, expected)}`, compiling all of the thunks as one program."""
    results = quick_jit(lambda: {name: thunk() for name, (thunk, _) in rows.items()})()
    for name, (_, want) in rows.items():
        try:
            assert_close(results[name], want, tol)
        except AssertionError as error:
            raise AssertionError(name) from error


def check_slope(fun, x, tol=1e-6):
    """Compares the forward and reverse derivatives along one direction with a central difference."""
    v = data(*x.shape, dtype=x.dtype, seed=5)

    @quick_jit
    def derivatives(x):
        y, push = jax.linearize(fun, x)
        weights = data(*y.shape, dtype=y.dtype, seed=6)
        return y, push(v), (weights * push(v)).sum().real, (jax.linear_transpose(push, x)(weights)[0] * v).sum().real

    _, slope, forward, backward = derivatives(x)
    ahead, behind = (np.asarray(derivatives(x + step * v)[0]) for step in (1e-6, -1e-6))
    assert_close(slope, (ahead - behind) / 2e-6, tol)
    assert_close(backward, forward, 1e-9)
