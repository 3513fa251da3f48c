import warnings

import numpy as np
import pytest
from support import marked_line

import mini_jax as mj
import mini_jax.numpy as jnp
from mini_jax import lax

X = np.arange(12.0, dtype=np.float32).reshape(3, 4)
GATHER, SCATTER = lax.GatherDimensionNumbers((0,), (1,), (1,)), lax.ScatterDimensionNumbers((0,), (1,), (1,))
USES = {
    "read": lambda x, i: x[:, i],
    "read several": lambda x, i: x[jnp.arange(2), jnp.array([0, i])],
    "get": lambda x, i: x.at[1, i].get(),
    "set": lambda x, i: x.at[:, i].set(1),
    "add": lambda x, i: x.at[..., i].add(1),
    "divide": lambda x, i: x.at[0, i].divide(2),
    "apply": lambda x, i: x.at[0, i].apply(jnp.sin),
    "ds": lambda x, i: x[:, mj.ds(i, 1)],
    "take": lambda x, i: jnp.take(x, i, 1),
    "take_along_axis": lambda x, i: jnp.take_along_axis(x, jnp.full((3, 1), i), 1),
    "put_along_axis": lambda x, i: jnp.put_along_axis(x, jnp.full((3, 1), i), 0, 1, inplace=False),
    "dynamic_slice": lambda x, i: lax.dynamic_slice(x, (0, i), (2, 1)),
    "dynamic_update": lambda x, i: lax.dynamic_update_index_in_dim(x, x[:, 0], i, 1),
    "gather": lambda x, i: lax.gather(x, i[None], GATHER, (3, 1)),
    "scatter": lambda x, i: lax.scatter_add(x, i[None], x[:, 0], SCATTER),
    "ref": lambda x, i: mj.new_ref(x)[0, i],
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("wrap", [lambda f: f, mj.jit])
def test_an_index_out_of_range_raises(name, wrap):
    use, x = wrap(USES[name]), jnp.asarray(X)
    expected = USES[name](x, jnp.array(3))
    with mj.check_bounds(True):
        np.testing.assert_allclose(use(x, jnp.array(3)), expected, rtol=1e-6)
        for index in (4, -5):
            with pytest.raises(IndexError, match=f"index {index} is out of bounds for axis 1 with size 4") as caught:
                use(x, jnp.array(index))
            assert f"test_bounds.py:{USES[name].__code__.co_firstlineno} " in str(caught.value)


def pick(i):
    return jnp.arange(3.0)[i]  # here


MESH = mj.sharding.Mesh(mj.devices()[:2], "d")


@pytest.mark.parametrize(
    ("fun", "position"),
    [
        (mj.vmap(pick), "element 1 of a vmap"),
        (mj.jit(mj.vmap(pick)), "element 1 of a vmap"),
        (lambda i: lax.map(pick, i), "step 1 of a scan"),
        (mj.jit(lambda i: lax.fori_loop(0, i[1], lambda j, c: c + pick(j + 5), 0.0)), "step 0 of a while_loop"),
        (lambda i: mj.grad(mj.jit(lambda w: w * pick(i[1])))(1.0), ""),
        (lambda i: mj.jit(pick).lower(i).compile()(i), ""),
        (mj.shard_map(pick, mesh=MESH, in_specs=mj.P("d"), out_specs=mj.P("d")), "shard 1 of a shard_map"),
        (lambda i: pick(5), ""),
    ],
)
def test_through_transformations(fun, position):
    with mj.check_bounds(True), pytest.raises(IndexError, match="index 5 is out") as caught:
        fun(jnp.array([-3, 5]))
    assert marked_line(pick) in str(caught.value) and position in str(caught.value)


def test_lanes_that_do_not_take_a_branch_or_a_step_are_not_checked():
    guarded = mj.vmap(lambda i: lax.cond(i < 3, pick, lambda i: -1.0, i))
    total = mj.vmap(
        lambda start: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + pick(c[0])), (start, 0.0))
    )
    with mj.check_bounds(True):
        np.testing.assert_array_equal(guarded(jnp.array([2, 7])), [2, -1])
        np.testing.assert_array_equal(total(jnp.array([0, 2, 9]))[1], [3, 2, 0])
        with pytest.raises(IndexError, match="index -4"):
            guarded(jnp.array([7, -4]))


def test_a_mode_and_the_librarys_own_indices_are_respected():
    x, i = jnp.arange(3.0), jnp.array([1, 7])
    with mj.check_bounds(True):
        assert x.at[7].get(mode="clip") == 2 and x.at[i].set(9, mode="drop").tolist() == [0, 9, 2]
        assert jnp.take(x, i, mode="wrap").tolist() == [1, 1] and jnp.take(x, i, fill_value=5).tolist() == [1, 5]
        assert jnp.bincount(i, length=3).tolist() == [0, 1, 0] and x[1:9].tolist() == [1, 2]
        assert jnp.place(x, x > 1, 5.0, inplace=False).tolist() == [0, 1, 5]
        assert mj.ops.segment_sum(x[:2], i, 2).tolist() == [0, 0]
        with pytest.raises(IndexError):
            mj.vmap(jnp.take, (None, 0))(x, i)


def test_when_off_nothing_is_added():
    f = mj.jit(pick)
    with mj.check_bounds(True):
        assert f(1) == 1 and "check" in str(mj.make_jaxpr(pick)(1))
    assert f(7) == 2 and "check" not in str(mj.make_jaxpr(pick)(1))


def warned(fun):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        for i in (5, 6, -9):
            fun(i)
    (warning,) = found
    assert (warning.filename, warning.lineno) == (__file__, fun.__code__.co_firstlineno)
    return str(warning.message)


@pytest.mark.parametrize(
    "fun",
    [
        lambda i: jnp.ones(3)[i],
        lambda i: jnp.ones(3).at[np.int64(i)].add(1),
        lambda i: mj.jit(lambda x: x.at[i].get())(jnp.ones(3)),
    ],
)
def test_a_python_integer_out_of_range_warns_once_for_each_line(fun):
    assert "index 5 is out of bounds for axis 0 with size 3" in warned(fun)


DOUBLE = mj.jit(lambda x: 2 * x)


@pytest.mark.parametrize(
    "fun",
    [
        lambda i: jnp.asarray(np.array([1, i << 40])),
        lambda i: jnp.array(np.array([1, i << 40]), int),
        lambda i: jnp.array([np.array([i << 40])]),
        lambda i: jnp.ones(1, int) + np.uint64(abs(i) << 40),
        lambda i: mj.device_put(np.array([i << 40]), mj.devices()[0]),
        lambda i: [DOUBLE(x) for x in np.array([1, 2, i << 40])],
    ],
)
def test_integers_that_do_not_fit_warn_once_for_each_line(fun):
    assert f"value {5 << 40} does not fit" in warned(fun)


def test_integers_that_fit_or_are_converted_on_request_do_not_warn():
    assert jnp.asarray(np.array([-(2**31), 2**31 - 1])).tolist() == [-(2**31), 2**31 - 1]
    assert jnp.asarray(np.array([2**32 + 1]), jnp.int32).tolist() == [1]
    with mj.enable_x64():
        assert jnp.asarray(np.array([2**40])).tolist() == [2**40]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: mj.tree.map(jnp.take, [x], [i]),
        lambda x, i: jnp.vectorize(jnp.take, signature="(n),()->()")(x, i),
        lambda x, i: jnp.apply_along_axis(jnp.take, 0, x, i),
        lambda x, i: mj.named_call(jnp.take)(x, i),
        lambda x, i: mj.custom_batching.sequential_vmap(jnp.take)(x, i),
        lambda x, i: x.take(i),
    ],
)
def test_the_caller_does_not_matter(call):
    with mj.check_bounds(True), pytest.raises(IndexError):
        call(jnp.ones(3), jnp.array(9))
