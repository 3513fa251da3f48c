import numpy as np
import pytest
import scipy.sparse
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.experimental.sparse import BCOO

DENSE = np.where(data(2, 3, 4, dtype=bool), data(2, 3, 4), 0)
OPERATIONS = {
    "itself": lambda a: a,
    "transposed": lambda a: a.transpose((*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)),
    "scaled": lambda a: -(2 * a) / 4 * data(3, 1),
    "scaled from the left": lambda a: data(4) * a,
    "total": lambda a: a.sum(),
    "first sum": lambda a: a.sum(0),
    "last sum": lambda a: a.sum(-1),
    "times vector": lambda a: a @ data(4),
    "times matrix": lambda a: a @ data(4, 5),
    "vector times": lambda a: data(3) @ a,
    "matrix times": lambda a: jnp.asarray(data(5, 3)) @ a,
}


def densely(x):
    return x.todense() if isinstance(x, BCOO) else x


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("n_batch", [0, 1])
def test_operations_match_dense_ones_with_their_gradients(name, n_batch):
    operation, dense = OPERATIONS[name], DENSE if n_batch else DENSE[0]

    def sparsely(x):
        return densely(operation(BCOO.fromdense(x, nse=12, n_batch=n_batch)))

    def gradient(f):
        return jax.grad(lambda x: jnp.sin(f(x)).sum())(dense)

    assert_close([sparsely(dense), jax.jit(sparsely)(dense)], [operation(dense)] * 2)
    assert_close(gradient(sparsely), np.where(dense != 0, gradient(operation), 0))


def test_vmap_adds_and_removes_a_batch_axis():
    batch = jax.vmap(lambda x: BCOO.fromdense(x, nse=12))(DENSE)
    assert (batch.shape, batch.n_batch) == (DENSE.shape, 1)
    assert_close(
        [jax.vmap(lambda a, v: a @ v)(batch, data(2, 4)), batch @ data(2, 4, 1)],
        [np.einsum("bij,bj->bi", DENSE, data(2, 4)), DENSE @ data(2, 4, 1)],
    )


def test_duplicates_add_and_padding_counts_for_nothing():
    a = BCOO((np.float32([1, 2, np.nan]), np.int32([[0, 1], [0, 1], [1, 2]])), shape=(2, 2))
    assert_close([a.todense(), a @ np.float32([5, 1]), a.sum()], [np.float32([[0, 3], [0, 0]]), np.float32([3, 0]), 3])


def test_memory_follows_the_entries():
    size = 100_000
    a = BCOO.from_scipy_sparse(scipy.sparse.eye(size, k=1))
    product = jax.jit(lambda a, v: (2 * a.T) @ v).lower(a, jnp.ones(size)).compile()
    assert (
        product.memory_analysis().temp_size_in_bytes < 100 * size and product(a, jnp.ones(size)).sum() == 2 * size - 2
    )


def test_mistakes():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="nse="):
        jax.jit(BCOO.fromdense)(DENSE)
    with pytest.raises(TypeError, match="equal sizes"):
        BCOO.fromdense(DENSE[0]) @ data(3)
    with pytest.raises(ValueError, match="do not describe"):
        BCOO((data(2), np.zeros((3, 1), int)), shape=(5,))
