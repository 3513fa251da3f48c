import numpy as np
import pytest
from support import assert_close, check, data, edges

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

SAME_NAME = "abs sign square reciprocal floor ceil exp exp2 expm1 log log1p sqrt cbrt sin cos tan sinh cosh tanh"
UNARY = {
    **{name: getattr(np, name) for name in f"{SAME_NAME} asin acos atan asinh acosh atanh".split()},
    **{"neg": np.negative, "is_finite": np.isfinite},
    **{"rsqrt": lambda x: 1 / np.sqrt(x), "logistic": lambda x: 1 / (1 + np.exp(-x))},
}
BINARY = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod, "pow": np.power},
    **{"max": np.maximum, "min": np.minimum, "atan2": np.atan2, "nextafter": np.nextafter},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal},
}
ON_INTEGERS = {
    **{"bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or, "bitwise_xor": np.bitwise_xor},
    **{"shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
    "shift_right_logical": lambda x, y: (x.view(np.uint8) >> y.view(np.uint8)).view(np.int8),
}


@pytest.mark.parametrize(
    ("table", "args"),
    [
        (UNARY, [edges()]),
        (BINARY, [edges()[:, None], edges()[None]]),
        (ON_INTEGERS, [edges("int8")[:, None], edges("int8")[None]]),
    ],
)
def test_wrappers_match_numpy(table, args):
    check(
        lambda *xs: {name: getattr(lax, name)(*xs) for name in table},
        lambda *xs: {name: reference(*xs) for name, reference in table.items()},
        *args,
    )


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64", "uint64"])
def test_mulhi(dtype, x64):
    limits = np.iinfo(dtype)
    x = np.append(edges(dtype), np.random.default_rng(0).integers(limits.min, limits.max, 9, dtype))
    want = np.array([[int(a) * int(b) >> limits.bits for b in x] for a in x], dtype)
    check(lax.mulhi, lambda *_: want, x[:, None], x[None])


def test_small_operations():
    halves, x = np.float32([-2.5, -0.5, 0.5, 1.5]), np.int8([100, -128, 3])
    assert lax.round(halves).tolist() == [-3, -1, 1, 2]
    assert lax.round(halves, lax.RoundingMethod.TO_NEAREST_EVEN).tolist() == [-2, 0, 0, 2]
    assert lax.mul(x, x, out_dtype="int32").tolist() == [10000, 16384, 9]
    assert lax.div(x, np.int8(-7)).tolist() == [-14, 18, 0]
    assert (lax.clz(x).tolist(), lax.population_count(x).tolist()) == ([1, 0, 6], [3, 1, 2])
    assert lax.pow(halves, np.int32(2)).tolist() == lax.integer_pow(halves, 2).tolist() == (halves**2).tolist()
    assert lax.clamp(-1.0, halves, 1.0).tolist() == [-1, -0.5, 0.5, 1]
    assert lax.select(x > 0, x, -x // 2).tolist() == [100, -64, 3]
    assert lax.select_n(np.int32([2, 0, 1]), x, x * 0, x * 0 + 1).tolist() == [1, -128, 0]
    assert lax.conj(lax.complex(1.0, 2.0)) == 1 - 2j and lax.conj(1.0).dtype == np.complex64
    assert lax.bitcast_convert_type(1.0, "int32") == 0x3F800000 and lax.dtype(np.ones(1)) == np.float32


def test_convert_element_type():
    assert lax.convert_element_type(np.float32([np.nan, 1e9, -1.9]), "int8").tolist() == [0, 127, -1]
    assert lax.convert_element_type(2**40, "float32") == 2.0**40 and lax.convert_element_type(300, "uint8") == 44
    assert not lax.convert_element_type(1.0, float).weak_type
    with pytest.warns(np.exceptions.ComplexWarning):
        assert lax.convert_element_type(1 + 2j, "float32") == 1


def test_stop_gradient_takes_a_tree():
    def loss(x):
        held = lax.stop_gradient({"x": x, "n": 2})
        return held["x"] * held["n"] * x

    assert jax.grad(loss)(3.0) == 6


@pytest.mark.parametrize(
    ("accuracy", "text"), [(lax.AccuracyMode.HIGHEST, "HIGHEST"), (lax.Tolerance(rtol=1e-3, ulps=2), "ulps = 2")]
)
def test_accuracy_reaches_the_compiler(accuracy, text):
    x = data(3, low=1, high=2)
    names = "exp exp2 log logistic sqrt tanh".split()
    run = jax.vmap(lambda x: [getattr(lax, name)(x, accuracy=accuracy) for name in names])
    check(run, lambda x: [UNARY[name](x) for name in names], x)
    assert text in jax.jit(run).lower(x).as_text()
    assert_close(jax.grad(lambda x: lax.exp(x, accuracy=accuracy))(1.0), np.float32(np.e))


def test_programs_hold_the_named_primitives():
    program = jax.make_jaxpr(lambda x: jnp.rint(jnp.sin(x) * x) > 0)(1.0)
    assert [eqn.primitive for eqn in program.eqns] == [lax.sin_p, lax.mul_p, lax.round_p, lax.gt_p]


V, M = np.ones(3, np.float32), np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lax.add(V, M), TypeError, "differ in rank"),
        (lambda: lax.add(V, V[:2]), TypeError, "cannot be broadcast"),
        (lambda: lax.add(V, V.astype("int32")), TypeError, "one dtype"),
        (lambda: lax.sin(1), TypeError, "floating-point"),
        (lambda: lax.pow(2, 3), TypeError, "floating-point"),
        (lambda: lax.select(True, V, 1.0), TypeError, "one shape"),
        (lambda: lax.select(V > 0, M, M), TypeError, "scalar or have shape"),
        (lambda: lax.select_n(0), ValueError, "at least one"),
        (lambda: lax.clamp(V, M, 1.0), TypeError, "min must be"),
        (lambda: lax.exp(V, accuracy=0.1), TypeError, "Tolerance"),
        (lambda: lax.Tolerance(), ValueError, "positive bound"),
        (lambda: lax.convert_element_type(V, None), ValueError, "needs a dtype"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
