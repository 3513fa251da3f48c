import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp


@pytest.mark.parametrize(
    ("function", "signature", "shapes"),
    [
        (lambda a, b: a * b + a.size, None, [(2, 1), (3,)]),
        (lambda a, b: a - b, None, [(1, 1), ()]),
        (lambda a: (a, -a), None, [(2,)]),
        (lambda a, b: a @ b, "(m,n),(n)->(m)", [(4, 1, 2, 3), (5, 3)]),
        (lambda a, b: a @ b, "(n), (n) -> ()", [(3,), (3,)]),
        (lambda a: (a.mean(), a - a.mean()), "(n)->(),(n)", [(2, 3)]),
    ],
)
def test_vectorize_broadcasts_like_numpy(function, signature, shapes):
    def reference(*args):
        return np.vectorize(lambda *xs: function(*map(np.asarray, xs)), signature=signature)(*args)

    check(jnp.vectorize(function, signature=signature), reference, *[data(*shape) for shape in shapes])


def test_some_arguments_pass_through():
    def scale(name, x, nothing, *, by):
        assert (name, nothing, x.ndim) == ("name", None, 0)
        return x * len(by)

    vectorized = jnp.vectorize(scale, excluded={0})
    assert vectorized("name", [1, 2], None, by="abc").tolist() == [3, 6]
    assert vectorized.__name__ == "scale"
    assert jnp.vectorize(jnp.multiply)(np.ones((0, 1)), np.ones(3)).shape == (0, 3)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("function", [lambda v, k: v.sum() + k, lambda v, k: v[:, None] * v[:2] + k])
def test_apply_along_axis(function, axis):
    x = data(2, 3, 4, 5)
    assert_close(jnp.apply_along_axis(function, axis, x, k=2), np.apply_along_axis(function, axis, x, k=2))


def test_apply_over_axes():
    x = data(2, 3, 4)
    assert_close(jnp.apply_over_axes(jnp.sum, x, [0, -1]), x.sum((0, 2), keepdims=True))
    assert_close(jnp.apply_over_axes(jnp.cumsum, x, 1), x.cumsum(1))
    with pytest.raises(ValueError, match="keep or remove one axis"):
        jnp.apply_over_axes(lambda a, axis: a.sum(), x, [0])


@pytest.mark.parametrize(
    ("signature", "shapes", "error", "words"),
    [
        ("n->n", [(2,)], ValueError, "not a signature"),
        ("(n),(n)->()", [(2,)], TypeError, "2 positional"),
        ("(n),(n)->(n)", [(2,), (3,)], ValueError, "'n' has size 2"),
        ("(m,n)->(m,n)", [(2,)], ValueError, r"end in the axes \(m,n\)"),
        ("(n)->()", [(2,)], ValueError, "result should have"),
        ("(n)->(n),(n)", [(2,)], TypeError, "2 results"),
        (None, [(2,), (3,)], ValueError, "cannot be broadcast"),
    ],
)
def test_bad_signatures_and_shapes(signature, shapes, error, words):
    with pytest.raises(error, match=words):
        jnp.vectorize(lambda x, *rest: x, signature=signature)(*map(np.ones, shapes))


def test_rank_promotion_counts_only_the_broadcast_axes():
    product = jnp.vectorize(jnp.dot, signature="(m,n),(n)->(m)")
    with jax.numpy_rank_promotion("raise"):
        assert product(np.ones((4, 2, 3)), np.ones((4, 3))).shape == (4, 2)
        with pytest.raises(ValueError, match="differ in rank"):
            product(np.ones((5, 4, 2, 3)), np.ones((4, 3)))
