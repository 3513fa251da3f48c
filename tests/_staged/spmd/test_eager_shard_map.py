"""Outside `jit`, Python can look at the blocks of a `shard_map`."""

import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax
from mini_jax._xla import compiler
from mini_jax.experimental import io_callback

X = np.arange(1.0, 5.0, dtype=np.float32)


def over_x(fun, mesh, **how):
    return jax.shard_map(fun, mesh=mesh, in_specs=P("x"), out_specs=P("x"), **how)


@pytest.mark.parametrize("how", [{}, {"check_vma": False}, {"axis_names": {"x"}}])
def test_print_shows_each_block(mesh, how):
    shown = []

    def body(x):
        shown.append(str(x))
        y = x * 10
        shown.append(str(y.sum()))
        return y + x

    assert_close(over_x(body, mesh, **how)(X), 11 * X)
    assert shown[0].index("x=0") < shown[0].index("[1. 2.]") < shown[0].index("x=1") < shown[0].index("[3. 4.]")
    assert "30.0" in shown[1] and "70.0" in shown[1]


def halve_until_small(x):
    while lax.psum(x.sum(), "x") > 1:
        x = x * 0.5
    return x**2


def test_python_branches_on_what_all_devices_share(mesh, monkeypatch):
    run = over_x(halve_until_small, mesh)
    assert_close(run(X), (X / 16) ** 2)
    assert_close(jax.grad(lambda x: run(x).sum())(X), X / 128)
    monkeypatch.setattr(compiler, "compile_text", None)  # A longer loop repeats the same pieces.
    assert_close(run(8 * X), (X / 16) ** 2)


def test_python_cannot_branch_on_what_differs(mesh):
    with pytest.raises(jax.errors.TracerBoolConversionError, match="may differ between devices"):
        over_x(lambda x: x if x.sum() > 0 else -x, mesh)(X)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(over_x(halve_until_small, mesh))(X)


def test_effects_happen_once_and_at_once(mesh):
    calls, counter = [], jax.new_ref(jnp.zeros(4))

    def note(x):
        calls.append(x)
        return 2 * x

    def body(x, counter):
        counter[...] += x
        y = io_callback(note, jax.typeof(x), x)
        jax.effects_barrier()
        assert len(calls) == 4 and "[2. 4.]" in str(y)
        counter[...] += y
        return y

    assert_close(over_x(body, mesh)(X, counter), 2 * X)
    assert len(calls) == 4
    assert_close(counter[...], 3 * X)


def test_transformations_inside_and_around(mesh):
    def scaled(x):
        return (x**2).sum() * int(lax.pmax(jnp.argmax(x) + 1, "x"))

    assert_close(over_x(jax.grad(scaled), mesh)(X), 4 * X)
    assert_close(jax.vmap(over_x(lambda x: (str(x), x + 1)[1], mesh))(np.stack([X, X])), np.stack([X, X]) + 1)
