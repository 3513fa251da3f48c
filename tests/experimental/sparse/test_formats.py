"""Making sparse arrays, and turning them into one another."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sparse_support import densely, messy
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.experimental import sparse
from mini_jax.experimental.sparse import BCOO, BCSR, COO, CSC, CSR

FORMATS = {BCOO: "coo", BCSR: "csr", COO: "coo", CSR: "csr", CSC: "csc"}
LAYOUTS = [(n_batch, n_dense) for n_batch in range(4) for n_dense in range(4 - n_batch)]


@pytest.mark.parametrize("cls", FORMATS)
def test_scipy_and_pickles_both_ways(cls):
    a, x = messy((3, 4))
    for kind in (scipy.sparse.csc_matrix, scipy.sparse.coo_array, scipy.sparse.dia_array, scipy.sparse.lil_matrix):
        assert_close(cls.from_scipy_sparse(kind(x)).todense(), x)
    mat = pickle.loads(pickle.dumps(a if cls is BCOO else cls.from_bcoo(a)))
    assert (type(mat), mat.to_scipy_sparse().format) == (cls, FORMATS[cls])
    assert_close([mat.to_scipy_sparse().toarray(), jax.jit(lambda a: a)(mat).todense()], [x, x])


@pytest.mark.parametrize(("n_batch", "n_dense"), LAYOUTS)
def test_every_layout_holds_the_same_array(n_batch, n_dense):
    (a, x), wanted = messy((2, 3, 4), *LAYOUTS[(3 * n_batch + n_dense) % 10]), {"n_batch": n_batch, "n_dense": n_dense}
    found = [a.update_layout(**wanted, on_inefficient=None), BCOO.fromdense(x, **wanted)]
    found += [found[0].sum_duplicates(), found[1].sort_indices(), found[1].sum_duplicates(nse=30)]
    assert {(mat.n_batch, mat.n_dense) for mat in found} == {(n_batch, n_dense)}
    assert found[1].nse == found[2].nse
    assert_close(densely(found), [x] * 5)


@pytest.mark.parametrize("cls", FORMATS)
def test_buffers_may_be_on_the_host(cls):
    x = messy((3, 4))[1]
    a = jax.device_get(cls.fromdense(x))
    assert_close(densely([a, a @ x.T, a + a, a[1], a.T]), [x, x @ x.T, 2 * x, x[1], x.T])
    assert_close(a.to_scipy_sparse().toarray(), x)


def test_entries_are_sorted_and_summed():
    a = BCOO((np.float32([1, 9, 2, -1, 4]), np.int8([[1, 0], [2, 0], [0, -1], [1, 0], [0, 1]])), shape=(2, 2))
    assert a.sort_indices().indices.tolist() == [[0, 1], [0, 1], [1, 0], [1, 0], [2, 2]]
    assert [x.tolist() for x in jax.tree.leaves(a.sum_duplicates())] == [[6], [[0, 1]]]
    assert [x.tolist() for x in jax.tree.leaves(sparse.bcoo_sum_duplicates(a, 3))] == [
        [6, 0, 0],
        [[0, 1], [1, 0], [2, 2]],
    ]
    assert [x.tolist() for x in jax.tree.leaves(BCSR.from_bcoo(a).sum_duplicates())] == [[6], [1], [0, 1, 1]]


def test_narrow_indices_grow_and_wide_ones_stay_outside():
    a = sparse.eye(100, index_dtype="int8")
    assert_close(a.reshape(-1).todense(), np.eye(100).ravel())
    assert_close(sparse.bcoo_concatenate([a, a], dimension=0).sum(0).todense(), np.full(100, 2.0))
    assert BCOO((np.ones(2), np.array([[1], [2**32 + 1]])), shape=(3,)).todense().tolist() == [0, 1, 0]


def test_a_batch_with_compressed_rows_and_dense_axes():
    a, x = messy((2, 3, 4, 2), 1, 1)
    mat, weights = BCSR.from_bcoo(a), data(2, 4, 2)
    numbers = ((2, 3), (1, 2)), ((0,), (0,))
    assert_close(
        sparse.bcsr_dot_general(mat, weights, dimension_numbers=numbers), np.einsum("bijk,bjk->bi", x, weights)
    )
    assert_close([jax.vmap(BCSR.todense)(mat), BCSR.fromdense(x, n_batch=1, n_dense=1).todense()], [x, x])
    plain = BCSR.fromdense(x[0], n_dense=1)
    assert_close(sparse.bcsr_extract(plain.indices, plain.indptr, x[0]), plain.data)


def test_batch_axes_come_and_go_with_the_buffers():
    a, x = messy((2, 3, 4), 1)
    rows = jax.vmap(lambda x: BCOO.fromdense(x, nse=12))(x)
    by_leaf = jax.tree.map(lambda _: 0, a)  # As libraries make their axes.
    found = jax.lax.map(BCOO.todense, a), jax.vmap(BCOO.todense, (by_leaf,))(a), rows.todense()
    assert_close(found, [x] * 3)
    assert repr(rows) == "BCOO(float32[2, 3, 4], nse=12, n_batch=1)"
    assert_close(BCOO((a.data[:1], a.indices[:1]), shape=a.shape).todense(), x[[0, 0]])


@pytest.mark.parametrize("sparse_format", ["bcoo", "bcsr", "coo", "csr", "csc"])
def test_eye_and_empty(sparse_format):
    found = [sparse.eye(3, 4, k, sparse_format=sparse_format) for k in (-5, -1, 2)]
    found.append(sparse.empty((2, 3), sparse_format=sparse_format, nse=2))
    assert [(type(mat).__name__.lower(), mat.nse) for mat in found] == [(sparse_format, n) for n in (0, 2, 2, 2)]
    assert_close(densely(found), [*[np.eye(3, 4, k) for k in (-5, -1, 2)], np.zeros((2, 3))])


def test_random_arrays_follow_the_stream_of_jax():
    mat = sparse.random_bcoo(jax.random.key(0), (2, 30, 40), nse=4, n_batch=1)
    assert mat.indices[1].tolist() == [[5, 14], [4, 12], [12, 36], [17, 7]]
    assert_close(mat.data[0, 0], np.float32(0.8423141))


def test_random_positions_are_distinct_and_even_in_a_large_shape():
    indices = np.asarray(sparse.random_bcoo(jax.random.key(0), (1100, 1000), nse=5000).indices)
    assert len(np.unique(indices, axis=0)) == 5000
    assert_close(indices.mean(0), np.array([550.0, 500.0]), 0.03)


A, ONES = BCOO.fromdense(np.eye(3, 4, dtype="float32")), np.ones(2, "float32")
MISTAKES = [
    (lambda: jax.jit(BCOO.fromdense)(ONES), jax.errors.ConcretizationTypeError, "nse="),
    (lambda: jax.jit(BCOO.sum_duplicates)(A), jax.errors.ConcretizationTypeError, "nse="),
    (lambda: BCOO((ONES, np.zeros((3, 1), int)), shape=(5,)), ValueError, "do not describe"),
    (lambda: BCOO((ONES, np.zeros((2, 1))), shape=(5,)), ValueError, "integers"),
    (lambda: COO((ONES, [0, 1], [0]), shape=(2, 2)), ValueError, "do not describe"),
    (lambda: BCSR((ONES, [0, 1], [0, 2]), shape=(2, 2)), ValueError, "do not describe"),
    (lambda: CSR((ONES, [0, 1], [0, 2, 1]), shape=(2, 2)), ValueError, "must not decrease"),
    (lambda: CSC((ONES, [0, 1], [0, 2, 3]), shape=(2, 2)), ValueError, "the 2 entries"),
    (lambda: BCSR.fromdense(np.ones((2, 2, 2))), ValueError, "two sparse axes"),
    (lambda: BCOO.fromdense(np.ones(300), index_dtype="int8"), ValueError, "do not fit"),
    (lambda: BCOO.from_scipy_sparse(np.eye(2)), TypeError, "SciPy"),
    (lambda: sparse.empty((2**31,)), ValueError, "jax_enable_x64"),
    (lambda: sparse.eye(2, sparse_format="dia"), ValueError, "sparse_format"),
    (lambda: sparse.random_bcoo(jax.random.key(0), (2, 2), nse=5), ValueError, "too many"),
    (lambda: A.update_layout(n_batch=1), sparse.SparseEfficiencyError, "3 times"),
    (lambda: jax.vmap(BCOO.todense)(A), ValueError, "not a batch axis"),
    (lambda: jax.vmap(lambda x: x * A, out_axes=1)(ONES), ValueError, "in front"),
    (lambda: jax.vmap(lambda a, _: a)(A[None], jnp.ones(2)), ValueError, "one size"),
    (lambda: jax.lax.map(BCOO.todense, A), ValueError, "not a batch axis"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
