import dataclasses
import random

import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.numpy._vectorize import _parse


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


def read_signature(text):
    """The reference: a signature's arrays by splitting alone, or None if the text is not one."""
    sides = [side.strip() for side in text.split("->")]
    if len(sides) != 2 or not all(side.endswith(")") for side in sides):
        return None
    parsed = []
    for side in sides:
        parsed.append([])
        for position, piece in enumerate(side.split(")")[:-1]):
            before, bracket, inside = piece.partition("(")
            names = tuple(name.strip() for name in inside.split(",")) if inside.strip() else ()
            if not bracket or before.strip() != "," * bool(position):
                return None
            if not all(name.replace("_", "a").isalnum() for name in names):
                return None
            parsed[-1].append(names)
    return parsed


def test_fuzzed_signatures_are_read_rightly_or_refused(scale):
    rng, accepted = random.Random(0), 0
    pieces = [*"(((),,)))-> \t\nmn_3?é\\\0", "->", "(n)", "(),", "dim"]
    for _ in range(count := scale(5000, 3_000_000)):
        text = list(rng.choice(["(m,n),(n)->(m)", "()->()", " ( a , b ) -> (a), (b) ", "(i1),(),(j_2,k)->(k,k)"]))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.randrange(3)] = rng.choices(pieces, k=rng.randrange(3))
        if (expected := read_signature(text := "".join(text))) is None:
            with pytest.raises(ValueError, match="not a signature"):
                jnp.vectorize(abs, signature=text)
        else:
            assert _parse(text) == expected
            accepted += 1
    assert count / 10 < accepted < count / 2


@pytest.mark.parametrize(
    "signature",
    ["(" + "a," * 10**5, "(a)," * 10**5 + "->", " " * 10**5 + "(" + " " * 10**5, 3, b"()->()"],
    ids=range(5),
)
def test_a_huge_or_untyped_signature_is_refused_briefly(signature):
    with pytest.raises(ValueError, match="not a signature") as caught:
        jnp.vectorize(abs, signature=signature)
    assert len(str(caught.value)) < 300


def test_a_result_may_be_a_pytree_with_a_shape():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Column:
        data: object
        shape = property(lambda self: self.data.shape)

    out = jnp.vectorize(lambda x: Column(x * jnp.arange(2)), signature="()->(n)")(jnp.arange(3))
    assert out.data.tolist() == [[0, 0], [0, 1], [0, 2]]
