"""Each operation, in each layout and format, against the same on the dense array."""

import numpy as np
import pytest
from sparse_support import densely, messy, with_data
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import sparse
from mini_jax.experimental.sparse import BCOO, BCSR, COO, CSC, CSR, sparsify

SHAPE, ROWS = (2, 3, 4), np.int32([2, 0, -1, 2])
LAYOUTS = [(n_batch, n_dense) for n_batch in range(4) for n_dense in range(4 - n_batch)]


def dot(numbers, *shape):
    return lambda a, b: lax.dot_general(a, data(*shape), numbers)


def convolved(a, kernel, **options):
    return lax.conv_general_dilated(a, kernel, (2,), [(2, 1)], (2,), (3,), **options)


# Functions of two arrays of one shape.
OPERATIONS = {
    "itself": lambda a, b: a,
    "transposed": lambda a, b: (a.T, a.transpose((1, 0, 2)), a.transpose((0, 2, 1))),
    "reshaped": lambda a, b: (a.reshape(6, 4), a.reshape(2, -1), a.reshape(4, 1, 3, 2), a.reshape(1, 24, 1)),
    "sums": lambda a, b: (a.sum(), a.sum(0), a.sum((0, 2), keepdims=True), a.sum(-1), a.sum((1, 0))),
    "scaled": lambda a, b: (-(2 * a) / 4 * data(3, 1), data(4) * a / data(2, 1, 4), a[:, :1] * data(5, 1, 3, 1)),
    "added": lambda a, b: (a + b, a - b[0], a + a, data(*SHAPE) - a, 0 - a),
    "multiplied": lambda a, b: (a * b, a * a, a * b[0, :, :1], a[:, :1] * b[:1]),
    "powers": lambda a, b: (a**2, abs(a) ** 1.5, a.astype("complex64")),
    "sliced": lambda a, b: (a[1], a[:, ::-2, 1:], a[..., None, -1], a[1, 2, 3], a[:, 2:2], a[jnp.int32(-1), ::2]),
    "picked": lambda a, b: (a[ROWS % 2], a[:, ROWS], a[ROWS % 2, 1:, ROWS[:, None]], a[1, ROWS, ::2]),
    "times dense": lambda a, b: (a @ data(4), a @ data(2, 4, 5), data(3) @ a, jnp.asarray(data(5, 3)) @ a),
    "times sparse": lambda a, b: (a @ b.transpose((0, 2, 1)), a @ b[0].T, a @ b[0, 0], b[0].T @ a),
}
FUNCTIONS = {
    "smooth": lambda a, b: (jnp.sin(a), jnp.tanh(a - b), jnp.maximum(a, b), jax.nn.relu(a)),
    "chosen": lambda a, b: (jnp.where(a > 0.5, a, b), jnp.where(data(4) > 0, a, 0), (3 * a).astype(int)),
    "joined": lambda a, b: [*[jnp.concatenate([a, b], i) for i in range(3)], jnp.stack([a, b, data(*SHAPE)], 2)],
    "parted": lambda a, b: (*jnp.split(a, [1], 2), *jnp.unstack(a), jnp.flip(a, (0, 2))),
    "broadcast": lambda a, b: (jnp.broadcast_to(a[:, None, :, :1], (2, 2, 2, 3, 2)), jnp.ones(SHAPE) * a),
    "window": lambda a, b: (
        lax.dynamic_slice(a, (5, -2, 1), (1, 2, 2)),
        jnp.take_along_axis(a, ROWS[None, None], 1, "clip"),
    ),
    "norms": lambda a, b: (jnp.linalg.norm(a), a.mean(1), jnp.trace(a[0]), jnp.einsum("bij,bik->jk", a, b)),
    "contracted": lambda a, b: [
        dot(*x)(a, b) for x in [((((0, 2), (1, 0)), ((), ())), 4, 2), ((((0,), (1,)), ((2, 1), (0, 2))), 4, 2, 3, 2)]
    ],
    "convolved": lambda a, b: (
        convolved(a, b[..., :2]),
        convolved(a, data(6, 1, 2), feature_group_count=3),
        convolved(data(2, 3, 5), b[..., :2], batch_group_count=2),
    ),
}
ALL = OPERATIONS | {name: sparsify(fun) for name, fun in FUNCTIONS.items()}


def operands(i):
    """Returns two arrays in different layouts, each followed by its dense form."""
    return *messy(SHAPE, *LAYOUTS[i], shared=i % 2), *messy(SHAPE, *LAYOUTS[i * 3 % 10], seed=1)


@pytest.mark.parametrize("name", ALL)
def test_operations_match_dense_ones_in_every_layout(name, scale):
    for i in scale([len(name) % 7], range(len(LAYOUTS))):
        a, x, b, y = operands(i)
        assert_close(densely(ALL[name](a, b)), (OPERATIONS | FUNCTIONS)[name](jnp.asarray(x), jnp.asarray(y)), 1e-5)


@pytest.mark.parametrize("name", ALL)
def test_gradients_match_dense_ones_despite_nan_in_the_padding(name, scale):
    for i in scale([len(name) % 7], range(len(LAYOUTS))):
        a, b = operands(i)[::2]

        def gradient(fun, a=a, b=b):
            def total(x, y):
                return sum(
                    jnp.sin(z).real.sum() for z in jax.tree.leaves(densely(fun(with_data(a, x), with_data(b, y))))
                )

            return jax.grad(total, (0, 1))(a.data, b.data)

        assert_close(gradient(ALL[name]), gradient(lambda *xs: (OPERATIONS | FUNCTIONS)[name](*densely(xs))), 1e-4)


@pytest.mark.parametrize("name", ALL)
def test_operations_under_vmap_and_jit(name, scale):
    (a, x), (b, y) = messy((2, *SHAPE), 1, shared=True), messy((2, *SHAPE), 1, seed=1)
    mapped = jax.vmap(ALL[name])
    found = scale(mapped, jax.jit(mapped))(a, b)
    assert_close(densely(found), jax.vmap((OPERATIONS | FUNCTIONS)[name])(x, y), 1e-5)


@pytest.mark.parametrize("cls", [BCSR, COO, CSR, CSC])
def test_other_formats_compute_and_keep_their_class(cls):
    a, x = messy((3, 4))
    mat = cls.from_bcoo(a)

    def kept(a):
        return a * data(4), a + a[::-1], a**2, a[1:], a @ a.reshape(4, 3), -a

    def others(a):
        return a @ data(4), data(2, 3) @ a, a.T @ data(3, 2), a.sum(0), a[0]

    assert {type(y) for y in kept(mat)} == {cls}
    assert_close(densely([kept(mat), others(mat)]), [kept(x), others(x)], 1e-5)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "complex64"])
def test_dtypes(dtype):
    (a, x), (b, y) = messy((3, 4), dtype=dtype), messy((3, 4), dtype=dtype, seed=1)

    def fun(a, b):
        return a + b, a * b, a @ b.T, a @ data(4, dtype=dtype), a.sum(0), a.sum(), a.astype("complex64")

    found, wanted = densely(fun(a, b)), fun(jnp.asarray(x), jnp.asarray(y))
    assert_close(found, wanted)
    assert [z.dtype for z in found] == [z.dtype for z in wanted]


@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (3, 0)])
def test_arrays_without_entries(shape):
    def fun(a):
        return a.T @ a, a @ jnp.ones(shape[1]), a * a[::-1], a.sum(0), a.reshape(-1), a**2, a[:, :2] * 2

    assert_close(densely(fun(BCOO.fromdense(np.zeros(shape)))), fun(jnp.zeros(shape)))
    assert_close(densely(fun(BCSR.fromdense(np.zeros(shape), nse=2))), fun(jnp.zeros(shape)))


@pytest.mark.parametrize("cls", [BCOO, BCSR, COO, CSR, CSC])
def test_padding_does_not_meet_infinities(cls):
    a, v = cls.fromdense(np.float32([[0, 0, 0], [0, 2, 0]]), nse=4), np.float32([np.inf, 1, np.nan])
    assert_close(
        [a @ v, v[:2] @ a, (a * v).todense(), (a / 0).sum()],
        [np.float32([0, 2]), np.float32([0, 2, 0]), a.todense(), np.inf],
    )
    assert_close(sparse.grad(lambda a: (a @ v).sum())(a).data, np.float32([1, 0, 0, 0]))


def test_functions_take_the_arguments_of_lax():
    (a, x), (b, y) = messy((2, 1, 4), 1), messy((2, 1, 4), seed=1)
    numbers, starts = lax.GatherDimensionNumbers((1, 2), (1,), (2, 0)), np.int32([[1, 0], [3, 1], [0, -1]])
    window = {"start_indices": (0, 0, 1), "limit_indices": (2, 1, 4), "strides": (1, 1, 2)}
    kernel = {"window_strides": (1,), "padding": "SAME"}
    pairs = [
        (sparse.bcoo_slice(a, **window), lax.slice(x, **window)),
        (sparse.bcoo_dynamic_slice(a, (1, 0, -3), (1, 1, 2)), x[1:, :, 1:3]),
        (sparse.bcoo_gather(a, starts, numbers, (1, 1, 2)), lax.gather(x, starts, numbers, (1, 1, 2), mode="clip")),
        (
            sparse.bcoo_gather(a, starts, numbers, (1, 1, 2), mode="fill", fill_value=0),
            lax.gather(x, starts, numbers, (1, 1, 2), mode="fill", fill_value=0),
        ),
        (sparse.bcoo_reshape(a, new_sizes=(8,), dimensions=(2, 0, 1)), x.transpose(2, 0, 1).ravel()),
        (sparse.bcoo_squeeze(a, dimensions=[1]), x[:, 0]),
        (sparse.bcoo_multiply_sparse(a, b), x * y),
        (with_data(a, sparse.bcoo_multiply_dense(a, y)), x * y),
        (sparse.bcoo_conv_general_dilated(a, y, **kernel), lax.conv_general_dilated(x, y, **kernel)),
        (sparse.bcoo_extract(a, y + 1), np.where(x, y + 1, 0)),
        (sparse.bcsr_concatenate([BCSR.from_bcoo(a)] * 2, dimension=2), np.concatenate([x, x], 2)),
        (sparse.csr_matvec(CSR.fromdense(x[:, 0]), data(2), transpose=True), data(2) @ x[:, 0]),
        (sparse.coo_matmat(COO.fromdense(x[:, 0]), data(4, 2)), x[:, 0] @ data(4, 2)),
    ]
    assert_close(*zip(*densely(pairs)), 1e-5)


@pytest.mark.parametrize("layout", [(0, 0), (1, 0), (1, 1)])
def test_a_sampled_product_has_the_elements_of_the_whole(layout):
    a, left, right = messy(SHAPE, *layout)[0], data(2, 3, 5), data(2, 5, 4)
    found = sparse.bcoo_dot_general_sampled(left, right, a.indices, dimension_numbers=(((2,), (1,)), ((0,), (0,))))
    assert_close(found, sparse.bcoo_extract(a, left @ right, assume_unique=True).data, 1e-5)


A = BCOO.fromdense(np.eye(3, 4, dtype="float32"))
MISTAKES = [
    (lambda: A @ data(3), TypeError, "do not fit"),
    (lambda: A @ A, TypeError, "do not fit"),
    (lambda: A + A.T, TypeError, "broadcast"),
    (lambda: A + 1, NotImplementedError, "todense"),
    (lambda: 1 / A, NotImplementedError, "todense"),
    (lambda: A**0, NotImplementedError, "todense"),
    (lambda: sparsify(jnp.cos)(A), NotImplementedError, "zeros zero"),
    (lambda: sparsify(jnp.sort)(A), NotImplementedError, "no rule"),
    (lambda: sparsify(jnp.take)(A, ROWS), NotImplementedError, "fill_value=0"),
    (lambda: A[3], IndexError, "out of bounds"),
    (lambda: A.reshape(5, 2), TypeError, "12"),
    (lambda: np.asarray(A), TypeError, "todense"),
    (lambda: sparse.bcoo_extract(A, data(4, 3)), ValueError, "another shape"),
    (lambda: sparse.bcoo_todense(BCSR.from_bcoo(A)), TypeError, "takes a BCOO"),
    (lambda: sparse.coo_matvec(COO.from_bcoo(A), data(4, 1)), ValueError, "vector"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
