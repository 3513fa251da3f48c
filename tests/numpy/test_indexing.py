"""`x[...]` and `x.at[...]` against NumPy."""

import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._backend import eager
from mini_jax._base import config

X = data(3, 4, 5)
UFUNCS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "min": np.minimum, "max": np.maximum}


def random_index(rng, shape):
    """Returns an index that NumPy accepts, of any mixture of forms."""
    while True:
        items, axis = [], 0
        for form in rng.choice(["int", "slice", "all", "array", "mask", "new", "rest"], rng.integers(5)):
            dim = shape[min(axis, len(shape) - 1)]
            if form == "slice":
                start, stop = (None if rng.random() < 0.4 else int(rng.integers(-6, 7)) for _ in range(2))
                items.append(slice(start, stop, [None, 1, 2, -1, -2][rng.integers(5)]))
            elif form == "array":
                dims = [(), (2,), (1,), (3, 1), (1, 2)][rng.integers(5)]
                items.append(np.asarray(rng.integers(-dim, dim, dims), rng.choice(["int8", "int32"])))
            elif form == "mask":
                items.append(np.asarray(rng.random(shape[axis : axis + rng.integers(3)]) < 0.7))
            else:
                items.append({"int": int(rng.integers(-dim, dim)), "all": slice(None), "new": None, "rest": ...}[form])
            axis += items[-1].ndim if form == "mask" else form not in ("new", "rest")
        try:
            np.empty(shape)[tuple(items)]
        except IndexError:
            continue
        return tuple(items)


def random_indices(count, seed):
    rng = np.random.default_rng(seed)
    return [random_index(rng, X.shape) for _ in range(count)]


def ours(index):
    return tuple(jnp.asarray(item) if isinstance(item, np.ndarray) else item for item in index)


def updated(method, x, index, values):
    # Through flat positions, which fixes the order in which repeated indices are written.
    result, positions = x.copy(), np.arange(x.size).reshape(x.shape)[index]
    values = np.broadcast_to(values, positions.shape).ravel()
    if method == "set":
        result.reshape(-1)[positions.ravel()] = values
    else:
        UFUNCS[method].at(result.reshape(-1), positions.ravel(), values)
    return result


def test_random_reads():
    x = jnp.asarray(X)
    for index in random_indices(600, 0):
        assert_close(x[index], X[index], 0)
        assert_close(x.at[ours(index)].get(mode="fill"), X[index], 0)


@pytest.mark.parametrize("method", ["set", *UFUNCS])
def test_random_updates(method):
    x, rng = jnp.asarray(X), np.random.default_rng(1)
    for index in random_indices(150, len(method)):
        shape = X[index].shape
        values = data(*[dim if rng.random() < 0.6 else 1 for dim in shape[rng.integers(len(shape) + 1) :]])
        assert_close(getattr(x.at[ours(index)], method)(values), updated(method, X, index, values))


def test_random_indices_compiled():
    indices = random_indices(30, 2)
    values = [data(*X[index].shape) for index in indices]
    got = jax.jit(lambda x: [(x[index], x.at[index].add(v)) for index, v in zip(indices, values)])(X)
    assert_close(got, [(X[index], updated("add", X, index, v)) for index, v in zip(indices, values)])


def test_random_gradients_and_batches():
    stack = data(3, 2, 4, 5)
    for index in random_indices(60, 3):
        weights = data(*X[index].shape)
        assert_close(jax.vjp(lambda x, i=index: x[i], X)[1](weights)[0], updated("add", 0 * X, index, weights))
        assert_close(jax.vmap(lambda x, i=index: x[i], 1)(stack), np.stack([stack[:, k][index] for k in range(2)]))


def test_static_indices_use_no_gather_or_scatter():
    program = jax.make_jaxpr(lambda x: (x[1, ::-2, None, 1:], x.at[:, 2].add(1.0), x.at[1:].set(0)))(X)
    assert not {eqn.primitive.name for eqn in program.eqns} & {"gather", "scatter", "scatter-add"}


def test_a_loop_over_a_large_array_compiles_once(monkeypatch):
    big, programs, compile_ = data(200, 100), set(), eager.executable_for
    monkeypatch.setattr(
        eager, "executable_for", lambda program, *rest: programs.add(program) or compile_(program, *rest)
    )
    x = jnp.asarray(big)
    for i in range(0, 200, 20):
        assert_close(x[i : i + 20], big[i : i + 20])
    assert len(programs) == 1


@pytest.mark.filterwarnings("ignore:out-of-bounds indexing")
def test_out_of_bounds(tier):
    x, i = jnp.arange(5.0), np.array([-6, -1, 5, 2**40])
    assert_close(x[i], np.array([0, 4, 4, 4]))
    assert_close([x[7], x[-7], x[2**70]], [4, 0, 4])
    assert_close(x.at[i].get(mode="fill"), np.array([np.nan, 4, np.nan, np.nan]))
    assert_close(x.at[i].get(mode="fill", fill_value=jnp.array(9), wrap_negative_indices=False), np.full(4, 9))
    assert_close(x.at[i].add(10), np.array([0, 1, 2, 3, 14]))
    assert_close(x.at[i].add(10, mode="clip"), np.array([10, 1, 2, 3, 34]))
    assert_close([x.at[7].set(9), x.at[-1].set(9, wrap_negative_indices=False)], [x, x])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
@pytest.mark.filterwarnings("ignore:out-of-bounds indexing")
def test_narrow_and_unsigned_indices_do_not_wrap(dtype):
    table, top = np.arange(900).reshape(300, 3), np.iinfo(dtype).max
    i = np.array([top, 1], dtype)
    clipped = np.minimum(i.astype(int), 299)
    check(
        lambda x, i: (
            jnp.asarray(x)[i, 2],
            jnp.asarray(x)[299, i[1]],
            jnp.asarray(x)[i[0]],
            jnp.asarray(x)[-(i[1].astype("int8"))],
        ),
        lambda x, i: (x[clipped, 2], x[299, 1], x[clipped[0]], x[-1]),
        table,
        i,
    )


MASKED = {
    "whole": (lambda m: m, (3, 4, 5), ()),
    "rows": (lambda m: m, (3,), (4, 5)),
    "inner": (lambda m: (slice(1, None), m), (4,), (2, 1, 5)),
    "moved-to-front": (lambda m: (1, slice(None), m), (5,), (4,)),
    "after-new-axis": (lambda m: (..., None, m), (4, 5), (3, 1, 1)),
    "scalar": (lambda m: (1, m), (), (5,)),
}


@pytest.mark.parametrize("index, mask_shape, value_shape", MASKED.values(), ids=MASKED)
def test_traced_masks(index, mask_shape, value_shape):
    masks, values = np.stack([mask := data(*mask_shape, dtype=bool), ~mask]), data(*value_shape)
    for method in ("set", *UFUNCS):
        got = jax.vmap(lambda m, method=method: getattr(jnp.asarray(X).at[index(m)], method)(values))(masks)
        assert_close(got, np.stack([updated(method, X, index(m), values) for m in masks]))


def test_divide_power_and_apply_with_a_traced_mask():
    def changes(x):
        selected = jnp.asarray(x).at[x > 0]
        return selected.divide(2), selected.power(2), selected.apply(jnp.sqrt)

    check(changes, lambda x: tuple(np.where(x > 0, y, x) for y in (x / 2, x**2, np.sqrt(x))), X)


def test_repeated_indices():
    x, i = jnp.array([2.0, 3.0, 4.0]), jnp.array([0, 2, 0])
    assert_close(x.at[i].divide(2), np.array([0.5, 3, 2]))
    assert_close(x.at[i].power(2), np.array([16, 3, 16]))
    assert_close(jax.grad(lambda v: x.at[i].set(v).sum())(x), np.array([0, 1, 1]))
    assert_close(
        jax.grad(lambda x, v: x.at[i].max(v).sum(), (0, 1))(x, x.at[2].set(2)),
        ([1 / 3, 1, 1] * np.ones(3), np.array([1 / 3, 0, 1 / 3])),
    )


def test_apply_batches_and_differentiates():
    x, i, scales = data(2, 5), np.array([[0, 3, 0], [4, 9, -1]]), np.float32([2, 3])
    times = np.array([[2, 0, 0, 1, 0], [0, 0, 0, 0, 2]])
    scaled = jax.vmap(lambda x, i, scale: x.at[i].apply(lambda v: v * scale))
    assert_close(scaled(x, i, scales), x * scales[:, None] ** times)
    assert_close(jax.grad(lambda x: scaled(x, i, scales).sum())(x), scales[:, None] ** times)
    assert_close(jnp.zeros(2, int).at[np.array([1, 1, 0, 1])].apply(lambda v: v + 1), np.array([1, 3]))


def test_dynamic_slices():
    x = jnp.arange(10)
    assert_close(
        jax.jit(lambda i: (x[jax.ds(i, 2, 3)], x.at[jax.ds(i, 2)].set(0)))(4), (np.array([4, 7]), x.at[4:6].set(0))
    )
    assert_close(jax.vmap(lambda index: x[index])(jax.ds(jnp.array([1, 9]), 2)), np.array([[1, 2], [8, 9]]))


def test_updates_keep_the_type():
    assert jnp.full(3, 1.0).at[0].add(jnp.float32(1)).weak_type
    assert jnp.zeros(1, "uint32").at[0].set(2**32 - 1)[0] == np.uint32(2**32 - 1)
    with pytest.warns(FutureWarning, match="keeps the dtype int32"):
        assert_close(jnp.array([2**24 + 1, 3]).at[1].multiply(1.5), np.array([2**24 + 1, 4]))


def test_keys(tier):
    keys, i = jax.random.split(jax.random.key(0), 4), np.array([3, 0])
    bits = np.asarray(jax.random.key_data(keys))
    got = [keys[1], keys[i], keys[::-1], keys.at[i].set(keys[1]), keys.at[np.arange(4) < 2].set(keys[3])]
    want = [bits[1], bits[i], bits[::-1], bits[[1, 1, 2, 1]], bits[[3, 3, 2, 3]]]
    assert_close(list(map(jax.random.key_data, got)), want)


def test_the_unselected_side_of_where_stays_out_of_gathered_gradients():
    x, i = jnp.array([0.0, 4.0]), jnp.array([1, 0, 1])
    assert_close(jax.grad(lambda x: jnp.where(x[i] > 0, jnp.sqrt(x)[i], 0).sum())(x), np.array([0, 0.5]))


BAD = {
    "too-many": (lambda x: x[0, 0, 0, 0], IndexError, "Too many"),
    "two-ellipses": (lambda x: x[..., 0, ...], IndexError, "only once"),
    "float": (lambda x: x[1.0], TypeError, "integer or a boolean"),
    "string": (lambda x: x["a"], TypeError, "named fields"),
    "list": (lambda x: x[[0, 1]], TypeError, "jnp.array"),
    "object": (lambda x: x[{}], IndexError, "is made of"),
    "mask-shape": (lambda x: x[np.ones(2, bool)], IndexError, "mask of shape"),
    "mismatch": (lambda x: x[np.arange(2), np.arange(3)], ValueError, "broadcast"),
    "empty-axis": (lambda x: x[:0][0], IndexError, "size 0"),
    "values": (lambda x: x.at[0].set(np.ones(3, "f4")), ValueError, "cannot be broadcast"),
    "mode": (lambda x: x.at[0].set(1, mode="wrap"), ValueError, "mode must be"),
    "fill": (lambda x: x.at[9].get(mode="fill", fill_value=x), ValueError, "scalar"),
    "apply": (lambda x: x.at[0].apply(jnp.isnan), TypeError, "must keep the type"),
    "iterate": (lambda x: list(x.at), TypeError, "not iterable"),
    "traced-step": (lambda x: jax.jit(lambda i: x[::i])(1), TypeError, "step of a slice must be known"),
    "traced-float-bound": (lambda x: jax.jit(lambda i: x[i:])(1.0), TypeError, "integer"),
    "traced-mask-values": (jax.jit(lambda x: x.at[x > 0].set(x[0, 0])), ValueError, "cannot be broadcast"),
}


@pytest.mark.parametrize("fun, error, message", BAD.values(), ids=BAD)
def test_bad_indices(fun, error, message):
    with pytest.raises(error, match=message):
        fun(jnp.asarray(X))


def test_checked_static_indices():
    with config.check_static_indices(True), pytest.raises(IndexError, match="out of bounds for axis 1"):
        jnp.asarray(X)[0, 4]
