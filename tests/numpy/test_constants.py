"""Inside `jit`, `jnp.array` of host data is a tracer, whose value can be used all the same."""

import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax


@pytest.mark.parametrize("data", [0, [0], np.ones(3), np.float32(2), []], ids=repr)
@pytest.mark.parametrize("make", [jnp.array, jnp.asarray, jnp.float32])
def test_it_is_a_tracer_only_where_a_program_is_recorded(make, data):
    seen = []

    def look(x):
        seen.append(isinstance(made := make(data), jax.core.Tracer) and not jax.core.is_concrete(made))
        with jax.ensure_compile_time_eval():
            assert not isinstance(make(data), jax.core.Tracer)
        return x

    look(1.0), jax.grad(look)(1.0), jax.vmap(look)(np.ones(2))
    assert not jax.make_jaxpr(look)(1.0).eqns
    jax.make_jaxpr(jax.grad(look))(1.0)
    assert seen == [False, False, False, True, True]


USES = {
    "mask": lambda x: x[jnp.array([True, False, True, True])],
    "slice": lambda x: x[jnp.array(1) : jnp.array(3)],
    "list index": lambda x: x[[jnp.array(1), 0],],
    "shape": lambda x: x.reshape(jnp.array([2, 2])) + jnp.zeros(jnp.array(2)),
    "range": lambda x: x + jnp.arange(jnp.array(4)),
    "repeats": lambda x: jnp.repeat(x, jnp.array([1, 0, 2, 1])),
    "sections": lambda x: jnp.split(x, jnp.array([1, 3]))[1],
    "padding": lambda x: jnp.pad(x, jnp.array([1, 2])),
    "axis": lambda x: x.sum(jnp.array(0)),
    "python": lambda x: x * float(jnp.array(2.0)) + jnp.array([1, 2]).tolist()[1] if jnp.array(True) else None,
    "numpy": lambda x: x * np.sum(np.asarray(jnp.array([1.0, 2.0]))),
    "power": lambda x: (-x) ** jnp.array(3),
    "nested": lambda x: x + jnp.array([jnp.array(1.0), 2, jnp.float32(3), 4]),
    "window": lambda x: jax.grad(lambda x: lax.reduce_window(x, jnp.array(0.0), lax.add, (2,), (1,), "VALID").sum())(x),
    "closure": lambda x: (lambda c: lax.fori_loop(0, jnp.array(2), lambda i, y: y * c, x))(jnp.array([2.0])),
}


@pytest.mark.parametrize("name", USES)
def test_its_value_can_be_used(name):
    x = jnp.arange(4.0)
    assert_close(jax.jit(USES[name])(x), USES[name](x))


def test_it_may_be_kept():
    kept = []
    jax.eval_shape(lambda: kept.append(jnp.array([1.0, 2.0])))
    (table,) = kept
    for result in (
        table * 2,
        jax.jit(lambda x: x * 2)(table),
        jax.jit(lambda: table * 2)(),
        jnp.cumsum(table) * 0 + table * 2,
    ):
        assert result.tolist() == [2, 4] and not isinstance(result, jax.core.Tracer)
