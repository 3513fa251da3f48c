"""Faults of some jaxlib versions that mini_jax works around."""

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp


def pool(size):
    return (
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (size, size), (size, size), "VALID"),
        lambda x: x.reshape(-1, size, x.shape[1] // size, size).max((1, 3)),
    )


LARGE_EXTREMES = {
    "all": (jnp.max, np.max),
    "rows": (lambda x: x.min(1), lambda x: x.min(1)),
    "columns": (lambda x: abs(x).max(0), lambda x: abs(x).max(0)),
    "inside a sum": (lambda x: jax.nn.relu(x).sum(1), lambda x: np.maximum(x, 0).sum(1)),
    "a scalar inside a sum": (lambda x: (x[-1] * jnp.minimum(x[0, 77], 1) * jnp.ones_like(x)).sum(), lambda x: np.nan),
    "general": (lambda x: lax.reduce(x, -np.inf, lambda a, b: lax.max(a, b), [1]), lambda x: x.max(1)),
    "small windows": pool(2),
    "large windows": pool(8),
    "running": (lambda x: lax.cummax(x.reshape(-1, 8), 1), lambda x: np.maximum.accumulate(x.reshape(-1, 8), 1)),
    "softmax": (lambda x: jnp.isnan(jax.nn.softmax(x)).all(1), lambda x: np.isnan(x).any(1)),
    "logsumexp": (lambda x: jnp.isnan(jax.nn.logsumexp(x, 1)), lambda x: np.isnan(x).any(1)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LARGE_EXTREMES)
def test_large_extremes_keep_nan(name, dtype, x64):
    (fun, reference), x = LARGE_EXTREMES[name], data(128, 128, dtype=dtype)
    x[0, 77] = x[50, 0] = np.nan
    x[9, 3], x[9, 4] = np.inf, -np.inf
    assert_close(jax.jit(fun)(x), reference(x), 1e-4)


def test_a_product_that_feeds_a_sum():
    points, matrix = data(40_000, 3), data(3, 3)
    got = jax.jit(jax.vmap(lambda p, m: jnp.sum((m @ p) ** 2), (0, None)))(points, matrix)
    assert_close(got, ((points.astype(np.float64) @ matrix.T) ** 2).sum(1), 1e-4)


def test_an_export_with_a_symbolic_size_has_the_workarounds():
    points, matrix = data(40_000, 3), data(3, 3)
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), "float32")
    exported = jax.export.export(jax.jit(lambda p: ((p @ matrix) ** 2).sum(1) / 41))(spec)
    assert_close(exported.call(points), ((points.astype(np.float64) @ matrix) ** 2).sum(1) / 41, 1e-4)


@pytest.mark.parametrize("shape", [(2, 1, 3, 2, 8, 8, 8), (2, 2, 3, 2, 4, 4, 4, 4)])
def test_a_sum_of_products_of_high_rank(shape):
    a, b = data(*shape), data(*shape, seed=1)
    assert_close(
        jax.jit(lambda a, b: [(a * b).sum(3), (a * b).reshape(-1, 64).sum(1)])(a, b),
        [(a * b).sum(3), (a * b).reshape(-1, 64).sum(1)],
        1e-4,
    )


# x, y and z are arrays, s is a scalar, c is a constant array, and `apart` is a call that is not inlined here.
AS_WRITTEN = """
    x / 41; x / s; x / c; x / y / z; x / (y / z); x / s / s; (x / y) / (z / y); x / xp.sqrt(y); x[:, None] / y
    xp.broadcast_to(x / y, (2, 64)) / z; x * 0.3 * 0.7; x * 0.3 / 0.7; (x * c) * (y * c); x * 0.3 * s; s * 0.3 * 0.7
    (x * 0.3).reshape(8, 8) * 0.7; x * (c * c) * (c + 1); x + 0.3 + 0.7; x + 1e8 - 1e8; (0.3 - x) + 0.7
    x + xp.sqrt(c) - xp.sqrt(c); apart(lambda v: v / y, x / z); apart(lambda v: v * 0.3, x * 0.7) * 0.9
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arithmetic_is_done_as_written(dtype, x64):
    def results(xp, x, y, z, s):
        def apart(fun, x):
            call = jax.jit(lambda v: lax.cond(s > 9, abs, abs, s) * 0 + fun(v)) if xp is jnp else fun
            return call(call(x))

        names = {"xp": xp, "x": x, "y": y, "z": z, "s": s, "c": data(64, dtype=dtype, low=1, high=2), "apart": apart}
        return {text.strip(): eval(text.strip(), names) for text in AS_WRITTEN.strip().replace("\n", ";").split(";")}

    args = [data(*shape, dtype=dtype, low=0.5, high=2, seed=i + 1) for i, shape in enumerate([(64,)] * 3 + [()])]
    got, want = jax.jit(lambda *args: results(jnp, *args))(*args), results(np, *args)
    assert [text for text in want if not np.array_equal(got[text], want[text])] == []


def test_a_quotient_in_a_loop_is_exact():
    multiples = 41 * np.arange(1, 200, dtype=np.float32)
    assert_close(lax.map(lambda x: jnp.floor(x / 41), multiples), np.arange(1, 200), 0)
    assert_close(jax.jit(lambda x, y: x / y / y * 1e20)(1e30, 1e25), 1.0)


SHIFTS = [
    lambda pad, v: (
        lax.concatenate([pad(v, -1, 0), pad(v, 0, -3)], 0) * lax.concatenate([pad(v, -3, 0), pad(v, 0, -1)], 0)
    ),
    lambda pad, v: pad(v, 0, 4)[5:],
    lambda pad, v: pad(v, 4, 0)[1:][:2],
    lambda pad, v: pad(pad(v, -3, 3), -2, 0),
    lambda pad, v: pad(pad(v[3:], 1, 2), 2, -4),
]


@pytest.mark.parametrize("shift", SHIFTS)
def test_padding_and_cutting_with_one_element_a_device(shift, mesh):
    def fun(v):
        return shift(lambda v, low, high: lax.pad(v, 7.0, [(low, high, 0)]), v)

    x = jnp.array([1.0, 2, 4, 8])
    assert_close(jax.jit(fun)(jax.device_put(x, jax.NamedSharding(mesh, jax.P(("x", "y"))))), fun(x))


@pytest.mark.parametrize("bins", [1, 300_000_000 // 64])
def test_a_long_scattered_sum_keeps_its_digits(bins):
    total = jax.ops.segment_sum(jnp.full(70_000, 0.1), jnp.zeros(70_000, int), bins)
    assert_close(total[0], 7000.0, 1e-6)


@pytest.mark.parametrize("length", [2**20, 1_000_003])
@pytest.mark.parametrize("subscripts", ["k,kn->n", "km,kn->mn", "mk,k->m", "kb,knb->bn"])
def test_a_long_thin_product_keeps_its_digits(subscripts, length):
    shapes = [[length if axis == "k" else 2 for axis in axes] for axes in subscripts.split("->")[0].split(",")]
    got = jax.jit(lambda x, y: jnp.einsum(subscripts, x, y))(jnp.full(shapes[0], 0.1), jnp.ones(shapes[1]))
    np.testing.assert_allclose(got, length / 10, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("divisor", [2.0**-14, 2.0**-13, -0.5, 3.0, 2.0**12, 2.0**13, 2.0**15])
def test_division_is_exact_with_or_without_a_barrier(divisor, dtype):
    x = np.linspace(2.5, 3.5, 101).astype(dtype)
    assert (jax.jit(lambda x: x / divisor)(x) == (x.astype(np.float64) / divisor).astype(dtype)).all()


def _window(x, i, size=6):
    return lax.dynamic_slice(x, [i], [size], allow_negative_indices=False)


def _padded_call(x, j):
    """It is long enough to stay a function, which only XLA inlines."""
    return sum(_window(x, j, 2) * k for k in range(20))


NESTED_WINDOWS = {
    "slice": lambda x, i, j: _window(_window(x, i), j, 2),
    "index": lambda x, i, j: _window(x, i).reshape(2, 3).ravel()[j],
    "gather": lambda x, i, j: jnp.take(_window(x, i), j[None], mode="clip"),
    "of a gather": lambda x, i, j: _window(jnp.take(x.reshape(4, 5), i[None], 0, mode="clip")[0], j, 2),
    "update": lambda x, i, j: lax.dynamic_update_slice(x, lax.dynamic_update_slice(_window(x, i), -x[:2], [j]), [i]),
    "across a call": lambda x, i, j: [jax.jit(_padded_call)(_window(x, k), j) for k in (i, j)],
}


@pytest.mark.parametrize("name", NESTED_WINDOWS)
def test_a_window_of_a_window_clamps_each_start(name):
    fun, x = NESTED_WINDOWS[name], jnp.arange(20.0)
    compiled = jax.jit(fun)
    for starts in [(3, 9), (17, 1), (-30, 1), (3, -30)]:
        with jax.disable_jit():
            want = fun(x, *map(jnp.int32, starts))
        assert_close(compiled(x, *map(jnp.int32, starts)), want)
