"""Each fast path agrees with NumPy in 64 bits: on both sides of its thresholds, in every dtype, and sharded."""

import itertools
import re

import numpy as np
import pytest
from fast_paths import PATHS, operand

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._base import config
from mini_jax._passes import cpu, driver

pytestmark = pytest.mark.usefixtures("x64")
each_path = pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)


def assert_right(path, got, x):
    want = np.asarray(path.reference(x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)))
    if not jnp.issubdtype(got.dtype, jnp.inexact):
        return np.testing.assert_array_equal(got, want)
    # The compiler chooses the order of a sum, which costs a few roundings in the types that it is done in.
    tolerance = path.slack * float(jnp.finfo(got.dtype).eps) * (2 if got.dtype.itemsize < 4 else 32)
    got = np.asarray(got).astype(want.dtype if want.dtype.kind in "fc" else np.float64)
    np.testing.assert_allclose(
        got, want, tolerance, tolerance * np.abs(want).max() / 100, err_msg=f"{x.dtype}{x.shape}"
    )


@each_path
def test_both_sides_of_each_threshold(path, scale):
    sizes = [threshold + step for threshold in path.thresholds for step in (-1, 1)]
    sampled = itertools.islice(
        zip(itertools.cycle(sizes[::-1]), itertools.cycle(path.dtypes)), max(len(sizes), len(path.dtypes))
    )
    for n, dtype in scale(sampled, itertools.product([*sizes, *path.thresholds], path.dtypes)):
        x = operand(path, n, dtype)
        for run in [jax.jit(path.fun), path.fun][: 2 if scale(dtype == "float32" and n == sizes[-1], True) else 1]:
            assert_right(path, run(jnp.asarray(x)), x)


@each_path
def test_sharded_rows_stay_on_their_devices(path, scale):
    automatic, explicit = (
        jax.make_mesh((4,), ("i",), (kind,)) for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    )
    n = path.thresholds[-1] + 1
    for mesh, dtype in scale([(automatic, "float32")], itertools.product([automatic, explicit], path.dtypes)):
        x = operand(path, n, dtype)
        with jax.set_mesh(mesh):
            placed = jax.device_put(x, jax.P("i"))
            compiled = jax.jit(path.fun).lower(placed).compile()
            got = compiled(placed)
        assert_right(path, got, x)
        moved = re.findall(
            r"\[([\d,]+)\]\S* (?:all-gather|all-to-all|all-reduce|collective-permute)", compiled.as_text()
        )
        assert (moved, got.addressable_shards[0].data.size) == ([], got.size // 4), dtype


def test_every_rule_for_the_cpu_has_a_path(monkeypatch):
    followed, replace = set(), driver.Rewriter._replace
    monkeypatch.setattr(driver.Rewriter, "_replace", lambda *args: followed.add(args[-1][-1]) or replace(*args))
    for path in PATHS:
        for dtype in {"float32", "bfloat16", path.dtypes[0]}.intersection(path.dtypes):
            jax.jit(lambda x: path.fun(x)).lower(operand(path, path.thresholds[-1] + 1, dtype))  # noqa: B023
    with config.optional_passes(False):  # A faster form may leave a workaround nothing to do.
        for path in PATHS:
            jax.jit(lambda x: path.fun(x)).lower(operand(path, path.thresholds[-1] + 1, path.dtypes[0]))  # noqa: B023
    assert {rule for table in (cpu.PATTERNS, cpu.FASTER_FORMS, cpu.WORKAROUNDS) for _, rule in table._rules} <= followed
