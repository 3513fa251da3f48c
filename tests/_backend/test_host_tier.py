import numpy as np
import pytest
from support import assert_close, run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._backend import executable
from mini_jax._base import config


@pytest.fixture
def compiles(monkeypatch):
    jax.clear_caches()
    calls, compile_program = [], executable.machine_code
    monkeypatch.setattr(executable, "machine_code", lambda *args: calls.append(args) or compile_program(*args))
    with config.eager_on_host(True):
        yield calls


def notebook_cell():
    x = jax.random.normal(jax.random.key(0), (6, 6))
    y = jnp.tanh(x @ x.T / 9).at[1].add(jnp.arange(6))[::2, 1:]
    gradient = jax.vmap(jax.grad(lambda row: jax.nn.log_softmax(row)[0]))(y)
    return gradient, jnp.sort(y).cumsum(0), y.std(), y.argmax(1)


def test_small_eager_work_compiles_nothing_and_equals_xla(compiles):
    on_host = notebook_cell()
    assert not compiles
    with config.eager_on_host(False):
        assert_close(notebook_cell(), on_host)
    assert compiles


def test_large_arrays_and_jit_compile_one_program_each(compiles):
    jax.nn.softmax(np.ones(20_000, "f4"))
    jax.jit(lambda x: x + 1)(1)
    assert len(compiles) == 2


def test_import_is_light():
    done = run_python(
        code="""
        import sys, mini_jax
        print(mini_jax._xla.clients.any_started())
        mini_jax.random.normal(mini_jax.random.key(0), (3,)).sum() + mini_jax.nn.gelu(1.0)
        print(sorted({"jax", "scipy", "ml_dtypes", "opt_einsum", "jaxlib.mlir"} & sys.modules.keys()))
        """,
        JAX_EAGER_ON_HOST=None,
    )
    assert done.stdout == "False\n[]\n", done.stderr
