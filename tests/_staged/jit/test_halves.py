import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._staged.jit import halves


def step(params, moments, count, x):
    def loss(params):
        h = x
        for w in params:
            h = jax.nn.gelu(h @ w)
        return jnp.mean(h**2), h.sum(0)

    (value, sums), grads = jax.value_and_grad(loss, has_aux=True)(params)
    length = jnp.sqrt(sum(jnp.sum(g * g) for g in grads))
    moments = [0.9 * m + jnp.where(length > 1, g / length, g) for m, g in zip(moments, grads)]
    params = [w - 0.1 * m for w, m in zip(params, moments)]
    return (
        params,
        moments,
        count + 1,
        {"loss": value, "sums": sums, "twice": sums, "grad": grads[0], "x": x, "one": jnp.ones(())},
    )


def arguments(dtype="float32", rows=64):
    params, moments = ([jnp.array(data(8, 8, dtype=dtype, seed=i + s) / 3, dtype) for i in range(3)] for s in (0, 5))
    return params, moments, jnp.int32(0), jnp.array(data(rows, 8, dtype=dtype))


@pytest.fixture
def made(monkeypatch):
    """Lets programs as short as `step` be cut, and lists those that are."""
    found, make = [], halves.CompiledHalves
    monkeypatch.setattr(halves, "SHORTEST_HALF", 10)
    monkeypatch.setattr(halves, "LEAST_BYTES_PER_ARRAY", 1000)
    monkeypatch.setattr(halves, "CompiledHalves", lambda *parts: found.append(make(*parts)) or found[-1])
    return found


def fresh(fun=step, **options):
    return jax.jit(lambda *args: fun(*args), **options)


@pytest.mark.parametrize("dtype, donated", [("float32", ()), ("float32", (0, 1, 2)), ("bfloat16", (0, 3))])
def test_halves_give_the_results_of_the_whole(made, dtype, donated):
    f, args, same = fresh(donate_argnums=donated), arguments(dtype), arguments(dtype)
    for _ in range(3):
        got, want = f(*args), step(*same)
        assert_close(got, want)
        assert [x.aval for x in jax.tree.leaves(got)] == [x.aval for x in jax.tree.leaves(want)]
        for i, arg in enumerate(args):
            assert {x.is_deleted() for x in jax.tree.leaves(arg)} == {i in donated}
        args, same = (*got[:3], got[3]["x"]), (*want[:3], same[3])
    assert len(made) == 1


def test_a_donation_that_only_the_other_half_could_use_leaves_it_whole(made):
    def with_zeros(params, moments, count, x):
        return step(params, moments, count, x)[0], jnp.zeros(x.shape) + count

    args = arguments()
    assert_close(fresh(with_zeros, donate_argnums=3)(*args), with_zeros(*arguments()))
    assert args[3].is_deleted() and not made


def test_little_work_effects_and_meshes_leave_it_whole(made, mesh):
    def printing(*args):
        jax.debug.callback(lambda: None)
        return step(*args)

    assert_close(fresh()(*arguments(rows=1)), step(*arguments(rows=1)))
    *state, x = arguments()
    assert_close(fresh(printing)(*state, x), step(*state, x))
    assert_close(fresh()(*state, jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))), step(*state, x))
    assert not made


@pytest.mark.parametrize("length, is_cut", [(halves.SHORTEST_HALF - 2, False), (halves.SHORTEST_HALF, True)])
def test_both_halves_must_be_long(length, is_cut):
    def chain(x):
        for _ in range(length):
            x = jax.lax.sin(x)
        return x

    program = jax.make_jaxpr(lambda x: chain(jax.lax.cumsum(chain(x))))(np.ones(1000, np.float32))
    assert bool(halves._cut(program)) == is_cut
