"""Shapes whose dense arrays would not fit anywhere, and products with many entries."""

import numpy as np
import pytest
import scipy.sparse
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import sparse
from mini_jax.experimental.sparse import BCOO, BCSR, sparsify

SIZE = 10**6
PLACES = np.int32([0, 7, 46_341, SIZE - 2, SIZE - 1])


def scattered(nse, places, shape, seed=0):
    coordinates = np.random.default_rng(seed).choice(places, (2, nse)).astype("int32")
    return scipy.sparse.coo_array((data(nse, seed=seed), tuple(coordinates)), shape=shape)


def assert_same(found, wanted):
    assert found.shape == wanted.shape
    assert abs((found.to_scipy_sparse() - wanted).data).max(initial=0) < 1e-4


# Each has a function of one of our arrays, and the same of SciPy's if that is spelled otherwise.
HUGE = {
    "sum of products": (lambda a: a @ a.T - 2 * a * a.T,),
    "reshape": (lambda a: a.reshape(10**4, 10**8),),
    "slices": (lambda a: a[::-1, 5::2][1:],),
    "rows": (lambda a: a[PLACES[::-1]][:, PLACES],),
    "broadcast product": (lambda a: a * a[7:8] * a[:, 7:8],),
    "function": (sparsify(jnp.tanh), lambda a: a.tanh()),
    "joined": (sparsify(lambda a: jnp.hstack([a, a])), lambda a: scipy.sparse.hstack([a, a])),
    "four axes": (lambda a: sparsify(jnp.tensordot)(a, a, 0).sum_duplicates()[7, 0], lambda a: a[7, 0] * a),
    "convolution": (
        sparsify(lambda a: lax.conv(a[None, None], jnp.ones((1, 1, 2, 1)), (1, 1), "VALID")[0, 0]),
        lambda a: a[1:] + a[:-1],
    ),
}


@pytest.mark.parametrize("name", HUGE)
def test_memory_follows_the_entries(name):
    x = scattered(40, PLACES, (SIZE, SIZE))
    assert_same(HUGE[name][0](BCOO.from_scipy_sparse(x)), HUGE[name][-1](x.tocsr()))


def test_what_cannot_fit_is_refused():
    a = BCOO.from_scipy_sparse(scattered(40, PLACES, (SIZE, SIZE)))
    with pytest.raises(ValueError, match="jax_enable_x64"):
        a.reshape(-1)
    with pytest.raises(MemoryError, match="4 TB"):
        a.todense()
    with jax.enable_x64():
        assert_same(a.reshape(-1).reshape(a.shape), a.to_scipy_sparse())


def test_a_product_counts_its_terms_where_the_indices_are_known():
    x = scattered(300, np.arange(0, SIZE, 5000), (SIZE, SIZE))
    a, wanted = BCOO.from_scipy_sparse(x), x @ x
    staged = jax.eval_shape(lambda scale: (scale * a).T @ a.T, 1.0)
    assert (a @ a).nse == staged.nse == wanted.nnz
    assert_same(a @ a, wanted)


def test_a_product_under_jit_never_loses_terms():
    x = scattered(40, PLACES, (SIZE, SIZE))

    def squared(a, nse):
        return sparse.bcoo_dot_general(a, a, dimension_numbers=(((1,), (0,)), ((), ())), nse=nse)

    compiled, few = jax.jit(lambda a: squared(a, 100)), scattered(40, np.arange(50), x.shape)
    assert_same(compiled(BCOO.from_scipy_sparse(few)), few @ few)
    for fun in (compiled, lambda a: squared(a, 100)):
        with pytest.raises(Exception, match="has room for 100"):
            fun(BCOO.from_scipy_sparse(x)).block_until_ready()


def test_many_terms_of_a_small_product_are_added_part_by_part():
    x = scattered(2000, np.arange(3), (4, 4))
    a = BCOO.from_scipy_sparse(x)
    assert_close((a @ a).todense(), (x @ x).toarray(), 1e-3)


def rows_of(kind, height, nse):
    rows = np.random.default_rng(0).integers(-1, height + 1, nse, np.int32)
    if kind == "even":
        return np.arange(nse, dtype="int32") // -(-nse // height)
    if kind == "hub":
        rows = np.where(np.arange(nse) < nse // 2, 3, abs(rows))
    return rows if kind == "shuffled" else np.sort(rows)


# The format, the rows' mean length and the width. Each is one compilation.
PRODUCTS = [(BCSR, 5, 1), (BCOO, 10, 1), (BCOO, 2, 8)]
MORE_PRODUCTS = [(cls, mean, width) for cls in (BCSR, BCOO) for mean in (0.3, 1, 5, 40) for width in (1, 3, 8)]


def test_large_products_with_dense_arrays(scale):
    for cls, mean, width in scale(PRODUCTS, MORE_PRODUCTS):
        nse = 2**18 + 3
        height, strays = int(nse / mean), np.random.default_rng(1).integers(-50, 52, nse, np.int32)
        x, product = 1 + data(50, width, low=0, high=1), jax.jit(lambda a, x: a @ x)
        for kind in ("even", "sorted", "hub", *["shuffled"] * (cls is BCOO)):
            rows, columns = rows_of(kind, height, nse), strays if kind == "sorted" else strays % 50
            kept = (rows < height) & (columns < 50) & ((rows >= 0) | (cls is BCOO))
            values = np.where(kept, np.float32(0.1), np.nan)
            buffers = (
                [np.stack([rows, columns], 1)] if cls is BCOO else [columns, rows.searchsorted(np.arange(height + 1))]
            )
            found = product(cls((values, *buffers), shape=(height, 50)), x)
            exact = scipy.sparse.coo_array(
                (values[kept].astype(float), (rows[kept] % height, columns[kept] % 50)), (height, 50)
            )
            assert_close(found, exact @ x, 1e-5)


def test_an_export_calls_no_kernel_that_may_change():
    a = sparse.eye(2**13, sparse_format="bcsr")
    exported = jax.export.export(jax.jit(lambda x: a @ x))(jax.ShapeDtypeStruct((2**13, 32), "float32"))
    assert "custom_call" not in exported.mlir_module()
