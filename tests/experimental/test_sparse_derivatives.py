from functools import partial

import numpy as np
import pytest
import scipy.sparse
from support import data

import mini_jax as jax
import mini_jax.numpy as jnp
import mini_jax.scipy.signal
from mini_jax import lax
from mini_jax.experimental import sparse
from mini_jax.experimental.sparse._derivatives import colouring, patterns, products

pytestmark = pytest.mark.usefixtures("x64")

N = 12
RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 1.5, N)
PICKS, EDGES = RNG.integers(0, N, N), RNG.integers(0, N, (2, 15))
MATRIX = RNG.normal(size=(N, N)) * (RNG.random((N, N)) < 0.2)
MASK = np.arange(N) % 3 > 0
CROSS = np.array([[0.0, 1, 0], [2, -4, 3], [0, 5, 0]])


def is_sparse(x):
    return isinstance(x, sparse.BCOO)


def stored(matrix):
    found = np.zeros(matrix.shape, bool)
    found[tuple(np.asarray(matrix.indices).T)] = matrix.nse > 0
    return found


def to_numpy(matrix):
    found = np.zeros(matrix.shape, matrix.dtype)
    if matrix.nse:
        found[tuple(np.asarray(matrix.indices).T)] = np.asarray(matrix.data) if matrix.ndim else matrix.data[0]
    return found


def assert_same(found, expected):
    assert jax.tree.structure(found, is_sparse) == jax.tree.structure(expected)
    for ours, dense in zip(jax.tree.leaves(found, is_sparse), jax.tree.leaves(expected)):
        assert (ours.shape, ours.dtype) == (dense.shape, dense.dtype)
        tolerance = 1e-9 if dense.dtype.itemsize >= 8 else 1e-5
        np.testing.assert_allclose(to_numpy(ours), dense, tolerance, tolerance)


def on_grid(fun):
    return lambda x: fun(x.reshape(3, 4)).ravel()


def neighbours(x):
    return jnp.sin(x) + 0.3 * jnp.roll(x, 1)


def conv(x, kernel, **options):
    return lax.conv_general_dilated(x, kernel, **{"window_strides": (1,), "padding": "SAME"} | options)


@jax.custom_jvp
def shifted_slope(x):
    return x


shifted_slope.defjvp(lambda primals, tangents: (primals[0], jnp.roll(tangents[0], 2) * primals[0]))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent[::-1],))


def assembled(x):
    def element(i, total):
        return total.at[i].add(x[i] * x[i + 1]).at[i + 1].add(x[i] ** 2)

    return lax.fori_loop(0, N - 1, element, jnp.zeros_like(x))


def state_matrix(x):
    return jnp.zeros((N, N)).at[tuple(EDGES)].add(x[EDGES[0]] + 1) @ x


# Functions from a vector to one of the same size, whose patterns are found exactly.
EXACT = {
    "elementwise": lambda x: jnp.exp(x) * x / (1 + x**2),
    "roll": neighbours,
    "slices": lambda x: jnp.concatenate([x[::2] * x[1::2], x[:5:-1]]),
    "pad": lambda x: jnp.pad(x[2:] - x[:-2], 1, mode="reflect") * 2,
    "interior": on_grid(lambda u: u.at[1:-1, 1:-1].set(u[2:, 1:-1] * u[1:-1, :-2])),
    "transpose": on_grid(lambda u: u.T**2),
    "gather": lambda x: x[PICKS] * x,
    "fill": lambda x: x.at[PICKS + 3].get(mode="fill", fill_value=1.0) ** 2,
    "computed indices": lambda x: x[(5 * jnp.arange(N) + 1) % N] ** 2,
    "graph": lambda x: jax.ops.segment_sum(jnp.tanh(x[EDGES[0]] + x[EDGES[1]]), EDGES[1], N),
    "dropped updates": lambda x: x.at[np.array([1, 40, 5])].set(x[:3] ** 2, mode="drop"),
    "clipped updates": lambda x: x.at[np.array([1, 40])].multiply(x[2:4], mode="clip"),
    "dynamic slices": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, [20], [3]) ** 2, [1]),
    "constant mask": lambda x: jnp.where(MASK, x, x[::-1]) + MASK * jnp.roll(x, 3),
    "computed mask": lambda x: jnp.where(jnp.linspace(0, 1, N) < 0.5, x**2, 0),
    "constant matrix": lambda x: MATRIX @ jnp.sin(x) + x @ np.eye(N, k=2),
    "sparse matrix": lambda x: sparse.BCOO.from_scipy_sparse(scipy.sparse.coo_array(MATRIX)) @ x**2,
    "a matrix of the state": state_matrix,
    "diag": lambda x: jnp.diag(x) @ jnp.roll(x, 1),
    "kronecker": on_grid(lambda u: np.eye(3, k=1) @ u + u @ np.eye(4, k=-1)),
    "blocks": on_grid(lambda u: jnp.einsum("bi,bj,bj->bi", u, u, u)),
    "row sums": on_grid(lambda u: jax.nn.softmax(u) + u.prod(0)),
    "cumsum": on_grid(lambda u: jnp.cumsum(u, 1) + lax.cumsum(u, 0, reverse=True)),
    "convolve": lambda x: jnp.convolve(x**2, np.array([1.0, 0, 2]), "same"),
    "convolve2d": on_grid(lambda u: jax.scipy.signal.convolve2d(u, CROSS, "same")),
    "a varying kernel": lambda x: jnp.convolve(x, x[:2], "same"),
    "groups": lambda x: conv(x.reshape(1, 2, 6), CROSS[:2, None], feature_group_count=2, rhs_dilation=(2,)).ravel(),
    "batch groups": lambda x: conv(x.reshape(2, 1, 6), CROSS[:2, None], batch_group_count=2).ravel(),
    "strides": lambda x: conv(x.reshape(1, 1, N), CROSS[:2, None], window_strides=(2,)).ravel(),
    "window sums": lambda x: lax.reduce_window(x**2, 0.0, lax.add, (3,), (1,), "SAME"),
    "fft": on_grid(lambda u: jnp.abs(jnp.fft.ifft(jnp.fft.fft(u) * np.array([1, 2.3, 0.4, 7])))),
    "solves": lambda x: jnp.linalg.solve(x.reshape(3, 2, 2) + 2 * np.eye(2), np.ones((3, 2, 2))).cumsum(1).ravel(),
    "one system": on_grid(lambda u: jnp.linalg.solve(CROSS + MATRIX[:3, :3] + X[:3], u)),
    "a dense row": lambda x: neighbours(x).at[0].set(jnp.sum(x**2)),
    "a dense column": lambda x: neighbours(x) * x[3],
    "an arrow": lambda x: (x * x[0]).at[0].set(x @ x),
    "stop_gradient": lambda x: x * lax.stop_gradient(x.sum()),
    "calls": lambda x: jax.jit(neighbours)(jax.checkpoint(neighbours)(x)),
    "custom_jvp": shifted_slope,
    "custom_vjp": lambda x: reversed_gradient(x) ** 2,
    "a known branch": lambda x: lax.switch(1, [jnp.flip, neighbours, jnp.sort], x),
    "steps": lambda x: lax.fori_loop(0, 3, lambda i, y: neighbours(y) + x[::-1], x),
    "a delay": lambda x: lax.scan(lambda last, new: (new, last * new), 1.0, x, reverse=True)[1],
    "a recurrence": lambda x: lax.scan(lambda total, new: (total * new + 1,) * 2, x[0], x)[1],
    "assembly": assembled,
    "lax.map": lambda x: lax.map(lambda i: x[i] * x[0], PICKS),
    "constant rows": lambda x: lax.scan(lambda n, row: (n + 1, row @ x + x[n]), 0, MATRIX)[1],
    "a counted while": lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, neighbours(s[1])), (0, x))[1],
}
# And those with entries that other values would make non-zero, with the number of them.
COVERED = {
    "where": (lambda x: jnp.where(x > 1, x, jnp.roll(x, 1)), 2 * N),
    "cond": (lambda x: lax.cond(x[0] > 1, jnp.sin, jnp.flip, x), 2 * N),
    "sorted rows": (on_grid(jnp.sort), 4 * N),
    "medians": (on_grid(lambda u: u * jnp.median(u, 1, keepdims=True)), 4 * N),
    "row maxima": (on_grid(lambda u: u * u.max(1, keepdims=True)), 4 * N),
    "a traced row": (on_grid(lambda u: u * u[jnp.argmax(u[:, 0])]), 3 * N),
    "a traced update": (on_grid(lambda u: u.at[jnp.argmax(u[:, 0])].set(u[0] ** 2)), N + 8),
    "a traced scatter": (on_grid(lambda u: u.at[jnp.argsort(u[:2, 0])].add(u[1:] ** 2)), 2 * N + 4),
    "pooling": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "SAME"), 2 * N - 1),
    "repeated writes": (lambda x: jnp.zeros(N).at[np.array([1, 1])].set(x[:2]), 2),
    "a while": (lambda x: lax.while_loop(lambda y: y[0] < 5, lambda y: y + jnp.roll(y, 6) ** 2, x), 2 * N),
    "a rounded mask in a loop": (
        lambda x: lax.fori_loop(0, 2, lambda i, y: jnp.where(jnp.linspace(0, 1, N) < 0.5, y**2, 0), x),
        N,
    ),
    "no rule": (lambda x: lax.custom_linear_solve(lambda y: 2 * y, x, lambda _, b: b / 2, symmetric=True), N * N),
}
STEPS = {**EXACT, **{name: fun for name, (fun, _) in COVERED.items()}}


@pytest.mark.parametrize("name", STEPS)
def test_entries_and_patterns(name):
    found, expected = sparse.sparse_jacobian(STEPS[name])(X), jax.jacfwd(STEPS[name])(X)
    assert_same(found, expected)
    if name in EXACT:
        np.testing.assert_array_equal(stored(found), np.abs(expected) > 1e-13)
    assert found.nse == (stored(found).sum() if name in EXACT else COVERED[name][1])
    assert np.all(np.diff(np.ravel_multi_index(np.asarray(found.indices).T, found.shape)) > 0)


def random_program(rng):
    names = [name for name in STEPS if name != "a while"]
    steps = [
        (STEPS[rng.choice(names)], rng.integers(i + 1, size=2), rng.integers(4)) for i in range(rng.integers(1, 4))
    ]

    def program(x):
        values = [x]
        for step, (first, second), how in steps:
            new, other = 1 + 0.4 * jnp.sin(step(values[first])), values[second]
            values.append([new, new * other, jnp.where(MASK, new, other), (new + other[::-1]) / 2][how])
        return values[-1]

    return program


def cubes(fun, x):
    return jnp.sum(fun(x) ** 3)


def test_random_programs(scale):
    for seed in range(scale(6, 300)):
        rng = np.random.default_rng(seed)
        fun, x = random_program(rng), rng.uniform(0.5, 1.5, N)
        if seed % 2:
            assert_same(sparse.sparse_jacobian(fun)(x), jax.jacfwd(fun)(x))
        else:
            energy = partial(cubes, fun)
            assert_same(sparse.sparse_hessian(energy)(x), jax.hessian(energy)(x))


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize(
    "fun",
    [
        rosenbrock,
        lambda x: jnp.sum(jnp.sin(x * x[0])),
        lambda x: x @ MATRIX @ x,
        lambda x: jnp.sum((MATRIX != 0) * jnp.cos(x[:, None] - 2 * x)),
        lambda x: lax.fori_loop(0, N - 1, lambda i, total: total + (x[i] * x[i + 1]) ** 2, 0.0),
        lambda x: jnp.sum(reversed_gradient(x) ** 2 * x),
        lambda x: (x[:3] * x[1:4]) ** 2,
    ],
)
def test_hessians(fun):
    found, expected = sparse.sparse_hessian(fun)(X), jax.hessian(fun)(X)
    assert_same(found, expected)
    np.testing.assert_array_equal(stored(found), expected != 0)


@pytest.mark.parametrize("argnums", [0, -1, (2, 0)])
@pytest.mark.parametrize("order", [1, 2])
def test_pytrees_argnums_and_aux(argnums, order):
    def fun(params, mode, y, *, scale):
        total = jnp.sum(params["a"][:, 1] ** 2 * y) * params["b"] * scale
        return total if order == 2 else {"total": total, mode: [y.astype("float32") ** 2, y[:0], 1.0]}, ("note", y + 1)

    args = {"a": X.reshape(4, 3), "b": np.float32(2)}, "squares", X[:4]
    ours, dense = [(sparse.sparse_jacobian, jax.jacfwd), (sparse.sparse_hessian, jax.hessian)][order - 1]
    found, aux = ours(fun, argnums, has_aux=True)(*args, scale=X[0])
    expected = dense(fun, argnums, has_aux=True)(*args, scale=X[0])[0]
    assert jax.tree.structure(found, is_sparse) == jax.tree.structure(expected)
    for block, whole in zip(jax.tree.leaves(found, is_sparse), jax.tree.leaves(expected)):
        assert (block.shape, block.dtype) == (whole.shape, whole.dtype)
        np.testing.assert_allclose(to_numpy(block), whole, 1e-5)
    assert aux[0] == "note" and np.array_equal(aux[1], X[:4] + 1)


def test_complex_values():
    def wave(x):
        return jnp.exp(1j * x).at[0].set(x.sum() * 1j)

    assert_same(sparse.sparse_jacobian(wave)(X), jax.jacfwd(wave)(X))
    z, arrow = X + 1j * X[::-1], EXACT["an arrow"]
    assert_same(sparse.sparse_jacobian(arrow, holomorphic=True)(z), jax.jacfwd(arrow, holomorphic=True)(z))


def test_under_jit_vmap_and_grad():
    def fun(x, weights):
        return weights * EXACT["an arrow"](x) + MATRIX @ x**2

    ours, dense, xs = lambda x, w: sparse.sparse_jacobian(fun)(x, w).todense(), jax.jacfwd(fun), np.stack([X, X**2])
    for transform, args in [
        (jax.jit, (X, MASK * 1.0)),
        (jax.vmap, (xs, xs)),
        (lambda jacobian: jax.grad(lambda x, w: jnp.sum(jnp.sin(jacobian(x, w))), 1), (X, 0 * X)),
    ]:
        np.testing.assert_allclose(transform(ours)(*args), transform(dense)(*args), 1e-10, 1e-12)
    batch = jax.vmap(sparse.sparse_hessian(rosenbrock))(xs)
    np.testing.assert_allclose(batch.todense(), jax.vmap(jax.hessian(rosenbrock))(xs))


def test_the_pattern_holds_for_all_arguments():
    jacobian = sparse.sparse_jacobian(lambda x, weights, picks: weights * x + x[picks[0]])
    for weights, picks in [(0 * X, PICKS), (X, PICKS + 1)]:
        assert jacobian(X, weights, picks).nse == N * N


def test_a_constant_that_changes_is_read_again():
    picks = PICKS.copy()
    jacobian = sparse.sparse_jacobian(lambda x: x[picks])
    for _ in range(2):
        np.testing.assert_array_equal(to_numpy(jacobian(X)), np.eye(N)[picks])
        picks[:] = picks[::-1].copy()


def test_constants_of_an_enclosing_program_are_seen():
    def outer(x):
        picks = jnp.arange(N)[::-1]
        return sparse.sparse_jacobian(lambda y: y[picks] * x)(x)

    assert jax.eval_shape(outer, X).nse == N


@pytest.mark.parametrize("bad", [0.0, np.nan])
@pytest.mark.parametrize(
    "linear",
    [
        lambda y: y + jnp.roll(y, 1),
        lambda y: MATRIX @ y,
        lambda y: MASK * y + y[PICKS],
        lambda y: y.at[0].set(y.sum()),
        EXACT["convolve2d"],
        lambda y: sparse.BCOO((MATRIX.ravel(), np.argwhere(MATRIX < 9)), shape=(N, N)) @ y,
    ],
)
def test_what_is_not_finite_stays_in_its_column(linear, bad):
    x, matrix = np.where(np.arange(N) == 6, bad, X), np.asarray(jax.jacfwd(linear)(X))
    found = to_numpy(sparse.sparse_jacobian(lambda x: linear(jnp.sqrt(x)))(x))
    np.testing.assert_allclose(np.delete(found, 6, 1), np.delete(matrix / (2 * np.sqrt(X)), 6, 1))
    np.testing.assert_array_equal(np.isfinite(found[:, 6]), matrix[:, 6] == 0)


def test_a_derivative_without_a_reverse_mode():
    @jax.custom_jvp
    def doubled(x):
        return 2 * x

    doubled.defjvp(lambda x, t: (2 * x[0], jax.pure_callback(lambda t: 2 * t, t[0], t[0], vmap_method="expand_dims")))
    np.testing.assert_array_equal(to_numpy(sparse.sparse_jacobian(lambda x: doubled(x).sum())(X)), np.full(N, 2))


def test_a_derivative_without_a_forward_mode():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -2, 2),))

    def fun(x):
        return (x**3).at[:2].multiply(clipped(x[2:4]) ** 2)

    assert_same(found := sparse.sparse_jacobian(fun)(X), jax.jacrev(fun)(X))
    assert found.nse == N + 4


def band(size, width):
    return sum(np.eye(size, k=k) for k in range(-width, width + 1))


def with_dense(matrix, rows=0, columns=0):
    matrix[:rows], matrix[:, :columns] = 1, 1
    return matrix


GRID = np.kron(band(20, 1), np.eye(20)) + np.kron(np.eye(20), band(20, 1))


@pytest.mark.parametrize(
    ("matrix", "counts", "symmetric"),
    [
        (band(50, 0), (1, 0), 1),
        (band(50, 2), (5, 0), 5),
        (GRID, (7, 0), 7),
        (np.ones((2, 50)), (0, 2), None),
        (with_dense(band(50, 1), rows=2), (3, 2), None),
        (with_dense(band(50, 1), columns=2), (5, 0), None),
        (with_dense(band(50, 0), 1, 1), (2, 1), 2),
        (with_dense(band(50, 1), 3, 3), (6, 3), 6),
    ],
)
def test_few_products(matrix, counts, symmetric):
    pattern = scipy.sparse.csr_array(matrix != 0)
    assert sum(colouring.colour(pattern).counts) <= sum(counts)
    assert symmetric is None or colouring.colour_symmetric(pattern).counts <= (symmetric, 0)


def test_every_entry_can_be_read_from_its_product():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        values = with_dense(rng.random((25, 25)) < rng.uniform(0, 0.3), *rng.integers(3, size=2)) * data(
            25, 25, seed=seed
        )
        values = values + values.T if seed % 2 else values
        pattern = scipy.sparse.csr_array(values != 0)
        found = colouring.colour_symmetric(pattern) if seed % 2 else colouring.colour(pattern)
        forward, reverse = (
            values @ (found.columns[:, None] == found.columns),
            (found.rows[:, None] == found.rows) @ values,
        )
        np.testing.assert_array_equal(
            np.where(found.by_row, reverse[pattern.nonzero()], forward[pattern.nonzero()]), values[pattern.nonzero()]
        )


def test_a_dense_product_of_patterns_equals_the_sparse_one(monkeypatch):
    a = scipy.sparse.csr_array(RNG.random((30, 30)) < 0.3)
    monkeypatch.setattr(patterns, "most_entries", lambda: 900)
    assert (patterns.product(a, a) != a @ a).nnz == 0


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("largest_stored", [0, 2**22])
def test_seeds_that_are_stored_and_made(monkeypatch, largest_stored, dtype):
    monkeypatch.setattr(products, "_LARGEST_STORED", largest_stored)
    x = np.arange(N, dtype=dtype)
    assert_same(sparse.sparse_jacobian(EXACT["an arrow"])(x), jax.jacfwd(EXACT["an arrow"])(x))


def test_long_loops_are_not_unrolled():
    x = jax.ShapeDtypeStruct((20_000,), float)

    def pointwise(x):
        return lax.fori_loop(0, 10**9, lambda i, y: jnp.sin(y) * i, x)

    assert jax.eval_shape(sparse.sparse_jacobian(pointwise), x).nse == 20_000
    assert jax.eval_shape(sparse.sparse_jacobian(EXACT["a delay"]), x).nse == 39_999


@pytest.mark.parametrize(
    "fun",
    [lambda x: x - x.mean(), jnp.cumsum, jnp.sort, lambda x: lax.fori_loop(0, 10**5, lambda i, y: neighbours(y), x)],
)
def test_a_huge_pattern_is_refused(fun):
    with pytest.raises(ValueError, match="the pattern has about .* entries.*limit"):
        jax.eval_shape(sparse.sparse_jacobian(fun), jax.ShapeDtypeStruct((200_000,), float))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparse.sparse_jacobian(jnp.sin)(PICKS), "floating"),
        (lambda: sparse.sparse_jacobian(jnp.argmax)(X), "floating-point result"),
        (lambda: sparse.sparse_jacobian(jnp.sin, has_aux=True)(X), "pair"),
        (lambda: sparse.sparse_hessian(jnp.sum, 1)(X), "argnums"),
        (lambda: sparse.sparse_jacobian(lambda x, a: x if a > 0 else -x)(X, 1.0), "argument a of sparse_jacobian"),
    ],
)
def test_bad_calls_are_explained(call, message):
    with pytest.raises(TypeError, match=message):
        call()
