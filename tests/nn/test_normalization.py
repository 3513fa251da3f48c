"""Softmax and its relatives, attention among them."""

import functools

import numpy as np
import pytest
from scipy import special
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import nn
from mini_jax import numpy as jnp
from mini_jax.test_util import check_grads

INF = np.inf
X, MASK = data(3, 4) * 30, np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]], bool)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("axis", [0, -1, None, (0, 1)])
def test_against_scipy(name, axis):
    check(*(functools.partial(getattr(module, name), axis=axis) for module in (nn, special)), X, jit=axis == -1)


@pytest.mark.parametrize(
    "fun",
    [
        nn.softmax,
        nn.log_softmax,
        nn.logsumexp,
        lambda x: nn.softmax(x, where=MASK),
        lambda x: jnp.exp(nn.log_softmax(x, where=MASK)),
        lambda x: nn.logmeanexp(x, 0, MASK),
        lambda x: nn.logsumexp(x, 1, b=x, return_sign=True)[0],
        nn.standardize,
    ],
)
def test_two_orders_of_derivatives(fun, x64):
    check_grads(fun, (data(3, 4, dtype="float64"),), order=2)


def test_masked_scores_count_for_nothing_even_if_nan():
    x = np.where(MASK, X, np.nan)
    kept = X[0, MASK[0]]
    probabilities = np.asarray(nn.softmax(x, where=MASK))
    assert_close(probabilities[0, MASK[0]], special.softmax(kept))
    assert not probabilities[~MASK].any() and (np.asarray(nn.log_softmax(x, where=MASK))[~MASK] == -INF).all()
    assert_close(nn.logsumexp(x, 1, where=MASK)[:2], [special.logsumexp(kept), -INF])
    assert_close(nn.logmeanexp(x, 1, MASK)[0], special.logsumexp(kept) - np.log(3))
    assert np.isfinite(jax.grad(lambda x: (nn.softmax(x, where=MASK) * X).sum())(x)).all()
    with pytest.raises(ValueError, match="boolean"):
        nn.softmax(X, where=X)


def test_infinite_and_empty_scores(tier):
    x = np.float32([[INF, 0], [-INF, 0], [-INF, -INF], [3e38, -3e38], [np.nan, 0]])
    assert_close(nn.softmax(x), [[1, 0], [0, 1], [np.nan] * 2, [1, 0], [np.nan] * 2])
    value, pull = jax.vjp(lambda x: nn.logsumexp(x, 1), x)
    assert_close(value, [INF, 0, -INF, 3e38, np.nan])
    assert_close(pull(np.ones(5, np.float32))[0], [[1, 0], [0, 1], [0, 0], [1, 0], [np.nan] * 2])
    assert nn.softmax(np.zeros((2, 0))).shape == (2, 0) and nn.logsumexp(np.zeros(0)) == -INF


def test_logsumexp_with_weights_and_complex_numbers():
    b = data(3, 4, seed=1)
    for a in (X, data(3, 4, dtype="complex64")):
        options = {"axis": 1, "b": b, "keepdims": True, "return_sign": True}
        assert_close(nn.logsumexp(a, **options), tuple(special.logsumexp(a, **options)))
    assert np.isnan(nn.logsumexp(0.0, b=-1.0))
    assert nn.logsumexp(np.float32([1, INF, np.nan, 1e4]), b=np.float32([1, 0, 0, 0])) == 1
    slope = jax.grad(lambda b: nn.logsumexp(np.float32([0, 1]), b=b))(np.float32([1, 0]))
    assert_close(slope, [1, np.e])


def test_standardize_is_not_spoilt_by_a_large_mean():
    x = np.float32([9999, 10000, 10001])
    assert_close(nn.standardize(x, epsilon=0), np.sqrt(1.5) * np.array([-1, 0, 1]))
    assert_close(nn.standardize(x, mean=9999, variance=4, epsilon=0), [0, 0.5, 1])
    assert_close(nn.standardize(X, where=MASK)[0, MASK[0]], nn.standardize(X[0, MASK[0]]))


def test_one_hot():
    assert nn.one_hot(np.array([2, -1, 3]), 3, dtype=int, axis=0).T.tolist() == [[0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert np.flatnonzero(nn.one_hot(np.uint8(4), 300)).tolist() == [4]
    mapped = jax.vmap(lambda _: nn.one_hot(1, 3, axis="classes"), axis_name="classes")(np.zeros(3))
    assert mapped.tolist() == [0, 1, 0]
    with pytest.warns(DeprecationWarning, match="integers"):
        nn.one_hot(1.0, 2)


Q, K, V = data(2, 5, 4, 3), data(2, 6, 2, 3), data(2, 6, 2, 3, seed=1)
ROW, COLUMN = np.ogrid[:5, :6]
BIAS, SEEN, LENGTHS = data(4, 5, 6), data(2, 1, 5, 6, dtype=bool) | (COLUMN == 0), np.int32([4, 2])


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, True),
        ({"bias": BIAS, "scale": 0.3}, True),
        ({"mask": SEEN}, SEEN),
        ({"is_causal": True}, COLUMN <= ROW),
        ({"local_window_size": (1, 2)}, (ROW - 1 <= COLUMN) & (COLUMN <= ROW + 2)),
        ({"local_window_size": 1, "is_causal": True}, (ROW - 1 <= COLUMN) & (COLUMN <= ROW)),
        ({"key_value_seq_lengths": LENGTHS}, COLUMN < LENGTHS.reshape(2, 1, 1, 1)),
    ],
)
def test_attention(options, seen):
    keys, values = np.repeat(K, 2, 2), np.repeat(V, 2, 2)
    scores = np.einsum("btnh,bsnh->bnts", Q, keys) * options.get("scale", 3**-0.5) + options.get("bias", 0)
    scores = np.where(seen, scores, -INF)
    want = np.einsum("bnts,bsnh->btnh", special.softmax(scores, -1), values), special.logsumexp(scores, -1).mT
    assert_close(nn.dot_product_attention(Q, K, V, **options, return_residual=True), want)


def test_attention_pads_queries_and_takes_one_sequence():
    whole = np.asarray(nn.dot_product_attention(Q, K, V))
    padded = jax.jit(nn.dot_product_attention)(Q, K, V, query_seq_lengths=LENGTHS)
    assert_close(padded, whole * (np.arange(5) < LENGTHS[:, None])[..., None, None])
    assert_close(nn.dot_product_attention(Q[1], K[1], V[1]), whole[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": Q[:, :, :3]}, "multiple of K"),
        ({"value": V.astype("float16")}, "one real dtype"),
        ({"mask": BIAS}, "must be boolean"),
        ({"bias": BIAS.T}, "must broadcast"),
        ({"query_seq_lengths": np.arange(3)}, "each of 2 sequences"),
    ],
)
def test_attention_explains_bad_operands(change, message):
    with pytest.raises(ValueError, match=message):
        nn.dot_product_attention(**{"query": Q, "key": K, "value": V} | change)
