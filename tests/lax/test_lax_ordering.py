import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import lax

X, BITS = data(3, 5), data(3, 5, dtype="uint8")


def test_reductions_and_folds(tier):
    reducers = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    for x, table in ((X, reducers), (BITS, bitwise)):
        for name, ufunc in table.items():
            assert_close(getattr(lax, f"reduce_{name}")(x, (1,)), ufunc.reduce(x, 1))
    for name, ufunc in (reducers | {"logsumexp": np.logaddexp}).items():
        assert_close(getattr(lax, f"cum{name}")(X, 1, reverse=True), ufunc.accumulate(X[:, ::-1], 1)[:, ::-1])
    assert_close([lax.argmax(X, 0, "int8"), lax.argmin(X, 1, "int8")], [X.argmax(0), X.argmin(1)])


def test_sort_moves_values_with_their_keys():
    order = np.argsort(BITS, 0, kind="stable")
    check(lambda k, v: lax.sort_key_val(k, v, 0), lambda *xs: [np.take_along_axis(x, order, 0) for x in xs], BITS, X)


@pytest.mark.parametrize("search, sign", [(lax.top_k, -1), (lax.approx_max_k, -1), (lax.approx_min_k, 1)])
def test_top_k(search, sign):
    order = np.argsort(sign * X)[:, :2]
    check(lambda x: search(x, 2), lambda x: [np.take_along_axis(x, order, 1), order], X)


@pytest.mark.parametrize("shape, k, count", [((2, 3000), 4, 256), ((100_000,), 10, 2048), ((2, 100), 3, 100)])
def test_number_of_candidates(shape, k, count):
    found = jax.eval_shape(lambda x: lax.approx_max_k(x, k, aggregate_to_topk=False), np.zeros(shape, "f4"))
    assert found[0].shape == found[1].shape == (*shape[:-1], count)


@pytest.mark.parametrize("reverse", [False, True])
def test_running_results_along_rows_whose_length_is_a_power_of_two(reverse):
    x, step = data(3, 23, 512), -1 if reverse else 1
    x[0, :3, 7] = np.nan, np.inf, -0.0
    for fun, ufunc in (lax.cumsum, np.add), (lax.cummax, np.maximum):
        assert_close(fun(x, 2, reverse), ufunc.accumulate(x[..., ::step], 2)[..., ::step], 1e-4)


def test_cumlogsumexp_has_a_gradient_after_minus_infinity():
    slopes = jax.grad(lambda x: lax.cumlogsumexp(x)[-1])(np.float32([-np.inf, -np.inf, 1, 1]))
    assert_close(slopes, np.array([0, 0, 0.5, 0.5]))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: lax.sort([]), TypeError, "empty list"),
        (lambda: lax.sort([X, X.T]), TypeError, "shapes differ"),
        (lambda: lax.sort(X, num_keys=2), ValueError, "cannot be keys"),
        (lambda: lax.top_k(X, 6), ValueError, "6 elements"),
        (lambda: lax.top_k(X + 1j, 1), ValueError, "no order"),
        (lambda: lax.approx_max_k(BITS, 1), ValueError, "takes floats"),
        (lambda: lax.approx_min_k(X, 1, recall_target=0), ValueError, "recall_target"),
        (lambda: lax.cumsum(X, 2), ValueError, "axis 2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
