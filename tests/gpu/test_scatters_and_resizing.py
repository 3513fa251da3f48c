"""Scatters, resizing and sampling in the forms that GPUs get. Without a GPU, the CPU runs those same programs."""

import numpy as np
import pytest
from support import assert_close, data, run_as_on_gpu

import mini_jax as jax
import mini_jax.numpy as jnp


@pytest.mark.parametrize(("count", "method"), [(300, "add"), (300, "subtract"), (3000, "add")])
def test_a_large_table_is_not_widened_and_keeps_its_digits(count, method):
    table, updates = data(8000, 2, 4, dtype="bfloat16"), np.ones((count, 4), jnp.bfloat16)
    rows, columns = np.resize([5, 5, 5, 9000, 7, 5], count), np.arange(count) % 7 // 6
    updates[4], want = np.inf, table.astype(np.float64)
    getattr(np, method).at(want, (rows[rows < 8000], columns[rows < 8000]), updates[rows < 8000].astype(np.float64))

    def update(table, rows, columns, updates):
        return getattr(table.at[rows, columns], method)(updates)

    text = jax.jit(update).trace(table, rows, columns, updates).lower(lowering_platforms=("cuda",)).as_text()
    assert "8000x2x4xf32" not in text and ("stablehlo.sort" in text) == (count == 3000)
    assert_close(run_as_on_gpu(update, table, rows, columns, updates), want, 2**-7)


@pytest.mark.parametrize(("dtype", "count"), [("complex128", 9), ("complex64", 5000)])
def test_complex_sums_are_scattered_by_parts(dtype, count, x64):
    updates, rows, want = data(count, dtype=dtype), np.arange(count) % 3, np.zeros(3, complex)
    np.add.at(want, rows, updates)
    add = jax.jit(lambda rows, updates: jnp.zeros(3, dtype).at[rows].add(updates))
    assert add.trace(rows, updates).lower(lowering_platforms=("cuda",)).as_text().count('"stablehlo.scatter"') == 2
    assert_close(run_as_on_gpu(add, rows, updates), want)


@pytest.mark.parametrize(
    ("method", "shape", "antialias"),
    [("linear", (23, 5), True), ("cubic", (4, 26), True), ("lanczos3", (7, 13), False), ("area", (3, 20), True),
     ("cubic-pytorch", (25, 6), False), ("linear", (11, 1), True)],
)  # fmt: skip
def test_resizing_by_bands_is_the_matrix_product(method, shape, antialias, scale):
    if scale(method != "area", False):
        pytest.skip("needs --full-size")
    image, cotangent = data(11, 13 if shape[1] > 1 else 40, 2), data(*shape, 2)
    image[5, 6, 0] = np.nan

    def both_ways(image):
        result, pull_back = jax.vjp(lambda x: jax.image.resize(x, (*shape, 2), method, antialias), image)
        return jnp.concatenate([result.ravel(), pull_back(cotangent)[0].ravel()])

    with jax.default_device(jax.devices("cpu")[0]):
        want = np.asarray(both_ways(image))
    assert_close(run_as_on_gpu(both_ways, image), want)


def test_categorical_draws_alike_without_the_cpus_second_pass():
    def draw(logits):
        return jax.random.categorical(jax.random.key(0), logits)

    with jax.default_device(jax.devices("cpu")[0]):
        want = np.asarray(jax.jit(draw)(logits := data(8, 1024)))
    assert_close(run_as_on_gpu(draw, logits), want)
