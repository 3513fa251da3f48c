"""Splitting a short last axis, and reducing a block of rows at a time, change no result."""

import itertools

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._base import config
from mini_jax._passes.cpu import row_blocks, short_axes

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def small_limits(monkeypatch):
    """Gives a few points the forms of thousands, with blocks of three rows."""
    monkeypatch.setattr(short_axes, "_LEAST_SIZE", 100)
    monkeypatch.setattr(row_blocks, "_LEAST_SIZE", 100)
    monkeypatch.setattr(row_blocks, "_BLOCK_SIZE", 45)
    with config.enable_checks(True):
        yield
    jax.clear_caches()


def points(count, size, dtype="float64"):
    return np.random.default_rng(0).standard_normal((count, size)).astype(jnp.dtype(dtype))


def pairs(x):
    return x[:, None] - x[None]


def energy(xp, x):
    d = pairs(x) - 2 * xp.round(pairs(x) / 2)
    return xp.where(xp.eye(len(x), dtype=bool), 0, 1 / ((d * d).sum(-1) + 0.5)).sum()


def forces(xp, x):
    if xp is jnp:
        return jax.grad(lambda x: energy(jnp, x))(x)
    d = pairs(x) - 2 * np.round(pairs(x) / 2)
    return (-4 * d / ((d * d).sum(-1, keepdims=True) + 0.5) ** 2).sum(1)


def weighted(xp, x):
    weights = xp.exp(-xp.einsum("ijk,ijk->ij", pairs(x), pairs(x)))
    return xp.einsum("ji,ijk->ik", weights / weights.sum(1, keepdims=True), pairs(x))


def padded(xp, x):
    d = xp.pad(xp.concatenate([pairs(x)[..., 1:2], pairs(x)[..., :1]], -1), [(0, 0), (0, 0), (1, 1)])
    return (d.transpose(1, 0, 2) * xp.arange(4)).max((0, 2))


EXPRESSIONS = {
    "forces": forces,
    "weighted": weighted,
    "padded": padded,
    "lengths": lambda xp, x: xp.linalg.norm(pairs(x), axis=-1).max(0),
    "nearest": lambda xp, x: abs(x[:, None] - x[::-1] / 2).max(-1).argmin(1),
    "swirl": lambda xp, x: (xp.cross(pairs(x), x[None]) * (pairs(x) > 0).all(-1, keepdims=True)).sum(0),
}


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions_over_pairs(name, scale):
    sampled = [(12 + len(name) % 2, "float64")]  # Thirteen rows leave some over.
    for count, dtype in scale(sampled, itertools.product((12, 13), ("float32", "float64"))):
        x = points(count, 3, dtype)
        compiled = jax.jit(lambda x: EXPRESSIONS[name](jnp, x)).lower(x)
        assert "stablehlo.while" in compiled.as_text() or name == "padded"  # A transposition needs all rows.
        assert f"{count}x{count}x3x" not in compiled.as_text()
        tolerance = 100 * np.finfo(dtype).eps
        np.testing.assert_allclose(compiled.compile()(x), EXPRESSIONS[name](np, x), tolerance, tolerance)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "complex64"])
def test_other_dtypes(dtype):
    x = (3 * points(13, 2)).round().astype(jnp.dtype(dtype))
    want = pairs(x.astype("complex128"))
    for got, exact in zip(
        jax.jit(lambda x: (pairs(x).sum(0), pairs(x).sum((1, 2))))(x), (want.sum(0), want.sum((1, 2)))
    ):
        np.testing.assert_array_equal(np.asarray(got).astype("complex128"), exact)


@pytest.mark.usefixtures("small_limits")
def test_nan_and_infinity_stay_where_they_are():
    x = points(12, 4, "float32")
    x[1, 1], x[2, 3] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        want = abs(pairs(x)).max(-1), pairs(x).min(1)
    for got, exact in zip(jax.jit(lambda x: (abs(pairs(x)).max(-1), pairs(x).min(1)))(x), want):
        np.testing.assert_array_equal(got, exact)


@pytest.mark.usefixtures("small_limits")
def test_the_gradient_of_a_maximum_finds_every_winner():
    x, weights = points(13, 3), points(13, 13)

    def total(x, weights):
        return (weights * pairs(x)[..., 0] + (x[:, None] * x).prod(-1)).max(1).sum()

    for got, want in zip(jax.jit(jax.grad(total, (0, 1)))(x, weights), jax.grad(total, (0, 1))(x, weights)):
        np.testing.assert_allclose(got, want, 1e-12, 1e-12)


@pytest.mark.usefixtures("small_limits")
def test_in_a_loop_with_effects():
    seen, x = [], points(12, 2)

    def step(x, _):
        jax.debug.callback(lambda e: seen.append(float(e)), (pairs(x) ** 2).sum(-1).max(), ordered=True)
        jax.debug.callback(lambda v: seen.append(float(v)), x[0, 0], ordered=True)
        return 2 * x, None

    jax.jit(lambda x: lax.scan(step, x, length=2)[0])(x)
    jax.effects_barrier()
    widest = (pairs(x) ** 2).sum(-1).max()
    np.testing.assert_allclose(seen, [widest, x[0, 0], 4 * widest, 2 * x[0, 0]])


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("devices", [1, 2])
def test_on_a_mesh(devices):
    x = points(24, 2)
    with jax.set_mesh(jax.make_mesh((devices,), ("i",), (jax.sharding.AxisType.Explicit,))):

        def pull(x, y):
            return ((x[:, None] - y) ** 2).sum(0)

        placed = jax.device_put(x, jax.P("i"))
        mapped = jax.shard_map(
            lambda u, v: lax.psum(pull(u, v), "i"), in_specs=(jax.P("i"), jax.P()), out_specs=jax.P()
        )
        for fun in (pull, mapped):
            np.testing.assert_allclose(jax.jit(fun)(placed, x), pull(x, x))


@pytest.mark.parametrize(
    ("count", "is_split", "is_looped"), [(147, False, False), (148, True, False), (1449, True, True)]
)
def test_thresholds(count, is_split, is_looped):
    x = points(count, 3, "float32")
    lowered = jax.jit(lambda x: abs(pairs(x)).sum(1)).lower(x)
    assert (
        f"x{count}x3x" not in lowered.as_text().replace(f"1x{count}x3x", ""),
        "stablehlo.while" in lowered.as_text(),
    ) == (is_split, is_looped)
    np.testing.assert_allclose(lowered.compile()(x), abs(pairs(x.astype(float))).sum(1), 1e-5)
