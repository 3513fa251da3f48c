import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._backend.lowering import Lowering

X, Y = data(3, 4), data(4, 2)


def precision_of(fun):
    return jax.make_jaxpr(lambda x, y: fun(x, y))(X, Y).eqns[0].params["precision"]


def test_precision_comes_from_the_argument_and_then_the_option():
    high, highest = lax.Precision.HIGH, lax.Precision("float32")
    assert precision_of(lax.dot) is None
    assert precision_of(lambda x, y: lax.dot(x, y, precision=["high", highest])) == (high, highest)
    with jax.default_matmul_precision("tensorfloat32"):
        assert precision_of(jnp.matmul) == precision_of(lambda x, y: jnp.einsum("ij,jk", x, y)) == (high, high)
        assert precision_of(lambda x, y: jnp.dot(x, y, precision="F32_F32_F32")) is lax.DotAlgorithmPreset.F32_F32_F32


def test_every_algorithm_runs_and_keeps_the_dtype():
    presets = [preset for preset in lax.DotAlgorithmPreset if "F8" not in preset.name]
    algorithms = [*presets, lax.DotAlgorithm(np.float16, np.float16, np.float32)]
    results = jax.jit(lambda x, y: [lax.dot(x, y, precision=algorithm) for algorithm in algorithms])(X, Y)
    assert_close(results, [X @ Y] * len(algorithms), 3e-2)
    assert {out.dtype.name for out in results} == {"float32"}
    assert_close(results[-1], X.astype("f2").astype("f4") @ Y.astype("f2").astype("f4"), 1e-6)
    x, y = X.astype(jnp.float8_e4m3fn), Y.astype(jnp.float8_e5m2)
    got = lax.dot(x, y, precision="ANY_F8_ANY_F8_F32", preferred_element_type="float32")
    assert_close(got, x.astype("f4") @ y.astype("f4"))


def test_an_accelerator_is_told_the_algorithm():
    program = jax.make_jaxpr(lambda x, y: lax.dot(x, y, precision="TF32_TF32_F32_X3"))(X, Y)
    text = Lowering(program, "product", "cuda").text
    assert "lhs_precision_type = tf32" in text and "num_primitive_operations = 3" in text


def test_batch_matmul():
    check(lax.batch_matmul, np.matmul, data(2, 3, 4), data(2, 4, 5))


def ragged(lhs_sum, rhs_sum, lhs_batch, rhs_batch, axis, *group):
    return lax.RaggedDotDimensionNumbers((([lhs_sum], [rhs_sum]), (lhs_batch, rhs_batch)), [axis], group)


def test_ragged_products():
    x, weights, sizes = data(2, 5, 3), data(3, 2, 3, 4), np.uint8([[2, 0, 2], [1, 3, 1]])
    member = np.float32(
        [[[1, 1, 0, 0, 0], [0] * 5, [0, 0, 1, 1, 0]], [[1, 0, 0, 0, 0], [0, 1, 1, 1, 0], [0, 0, 0, 0, 1]]]
    )
    assert_close(
        lax.ragged_dot(x[0], weights[:, 0], sizes[0]), np.einsum("gm,mk,gkn->mn", member[0], x[0], weights[:, 0])
    )
    got = lax.ragged_dot_general(x, weights, sizes, ragged(2, 2, [0], [1], 1, 0))
    assert_close(got, np.einsum("bgm,bmk,gbkn->bmn", member, x, weights))
    got = lax.ragged_dot_general(x, x, sizes, ragged(1, 1, [0], [0], 1))
    assert_close(got, np.einsum("bgk,bkm,bkn->gbmn", member, x, x))
    assert_close(lax.ragged_dot_general(x, weights[0], np.int32([1, 1]), ragged(2, 1, [0], [0], 0)), x @ weights[0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lax.dot(X[None], Y), ValueError, "needs dimension_numbers"),
        (lambda: lax.dot_general(X, Y, ((1, 0), ((), ()))), TypeError, "each a sequence of axes"),
        (lambda: lax.dot_general(X, Y, (((0,), (0,)), ((), ()))), TypeError, "equal sizes"),
        (lambda: lax.dot(np.int32([1]), np.int32([1]), preferred_element_type="int8"), TypeError, "too narrow"),
        (lambda: lax.dot(X, Y, precision="ANY_F8_ANY_F8_F32"), ValueError, "needs float8"),
        (lambda: lax.batch_matmul(X[None], Y), ValueError, "of one rank"),
        (lambda: lax.ragged_dot(X, Y[None], np.int32([1, 2])), TypeError, "has 1 groups, not 2"),
        (lambda: lax.ragged_dot(X, Y[None], np.float32([3])), TypeError, "vector of integers"),
        (lambda: lax.ragged_dot(X, Y[None], np.int32([3]), group_offset=np.int32([0])), NotImplementedError, "Slice"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("bij,bjk->bik", [(1024, 2, 3), (1024, 3, 4)]),
        ("jbi,kbj->bik", [(3, 1024, 2), (4, 1024, 3)]),
        ("abij,abkj->abik", [(32, 32, 2, 1), (32, 32, 3, 1)]),
        ("bqhd,bkhd->bhqk", [(2, 5, 3, 4), (2, 6, 3, 4)]),
        ("ijbk,kbjl->bil", [(2, 3, 4, 5), (5, 4, 3, 6)]),
    ],
)
def test_the_cpus_batched_forms(formula, shapes):
    x, y = (data(*shape) for shape in shapes)
    x.flat[:3] = np.nan, np.inf, -0.0
    check(lambda x, y: jax.numpy.einsum(formula, x, y), lambda x, y: np.einsum(formula, x, y), x, y)
