import gc
import resource
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._backend import workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux keeps a workspace.")


def chain(x, w):
    return jnp.tanh(jnp.tanh(jnp.tanh(x @ w) @ w.T) @ w).sum(0)


def reference(x, w):
    return np.tanh(np.tanh(np.tanh(x @ w.astype(float)) @ w.T) @ w).sum(0)


def fresh(**options):
    return jax.jit(lambda x, w: chain(x, w), **options)


X, W = data(2048, 32), data(32, 32) / 8


@pytest.fixture
def small(monkeypatch):
    """Gives a workspace to programs as small as `chain` of X, and starts with none kept."""
    monkeypatch.setattr(workspace, "LEAST_BYTES", 2**18)
    workspace._kept.clear()


@pytest.mark.parametrize(("rows", "has_one"), [(2**16, False), (2**17, True)])
def test_a_workspace_starts_at_32_mib_of_temporaries(rows, has_one):
    assert (
        bool(fresh().lower(jax.ShapeDtypeStruct((rows, 32), "float32"), W).compile()._executable.workspace) == has_one
    )


def test_warm_calls_touch_no_new_pages():
    f, x = fresh(), jnp.asarray(np.tile(X, (128, 1)))
    faults = []
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        f(x, W).block_until_ready()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert min(faults) < x.nbytes / resource.getpagesize() / 8


def test_calls_leave_earlier_results_alone_and_repeat_their_bits(small):
    f, inputs = fresh(), [data(2048, 32, seed=seed) for seed in (0, 1, 2, 0)]
    results = [f(x, W) for x in inputs]
    assert len(workspace._kept) == 1
    assert_close(results, [reference(x, W) for x in inputs], 1e-3)
    np.testing.assert_array_equal(results[0], results[3])


def test_threads_share_a_function(small):
    f, inputs = fresh(), [data(2048, 32, seed=seed) for seed in range(8)] * 8
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: np.asarray(f(x, W)), inputs))
    for x, got in zip(inputs, results):
        np.testing.assert_array_equal(got, f(x, W))


def test_memory_is_kept_from_the_second_call_until_the_function_goes(small):
    f, counts = fresh(), []
    for _ in range(2):
        f(X, W)
        counts.append(len(workspace._kept))
    del f
    gc.collect()
    assert [*counts, len(workspace._kept)] == [0, 1, 0]


def test_the_least_recently_used_goes_when_the_limit_is_reached(small, monkeypatch):
    functions = [fresh().lower(X, W).compile() for _ in range(3)]
    spaces = [f._executable.workspace for f in functions]
    monkeypatch.setattr(workspace, "_limit", lambda: 2.5 * spaces[0].size)
    for i in (0, 0, 1, 1, 0, 2, 2):
        assert_close(functions[i](X, W), reference(X, W), 1e-3)
    assert list(workspace._kept) == [spaces[0], spaces[2]]


def test_it_goes_with_donation_constants_and_ordered_effects(small):
    seen, w = [], jnp.asarray(W)

    def step(x):
        jax.debug.callback(seen.append, total := chain(x, w), ordered=True)
        return x + 0 * total, x

    f, x = jax.jit(step, donate_argnums=0), jnp.asarray(X)
    for _ in range(3):
        x, same = f(x)
    jax.effects_barrier()
    assert len(workspace._kept) == 1
    assert_close([x, same, *seen], [X, X, *[reference(X, W)] * 3], 1e-3)


def test_a_failed_call_does_not_fail_the_next(small):
    def checked(total):
        if np.isnan(total).any():
            raise ValueError("not a number")
        return total

    f = jax.jit(lambda x: jax.pure_callback(checked, jax.ShapeDtypeStruct((32,), "float32"), chain(x, W)))
    for _ in range(2):
        assert_close(f(X), reference(X, W), 1e-3)
        assert_close(f(X), reference(X, W), 1e-3)
        with pytest.raises(Exception, match="not a number"):
            f(X * np.nan).block_until_ready()


def test_analyses_describe_the_function_alone(small):
    # No jaxlib fuses a sort, so its operand is a temporary.
    compiled = jax.jit(lambda x, w: chain(jnp.sort(x @ w), w)).lower(X, W).compile()
    stats = compiled.memory_analysis()
    assert compiled._executable.workspace
    assert (stats.argument_size_in_bytes, stats.alias_size_in_bytes) == (X.nbytes + W.nbytes, 0)
    assert stats.temp_size_in_bytes >= X.nbytes
