"""Every elementwise function against NumPy, on each dtype's awkward values, on the host and compiled."""

import math
import warnings

import numpy as np
import pytest
from support import assert_close, check, data, edges

import mini_jax as jax
import mini_jax.numpy as jnp

SMOOTH = """exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh
    arctanh reciprocal"""
TESTS = "isnan isinf isfinite iscomplex isreal logical_not"
ANY_NUMBER = f"{TESTS} absolute negative positive sign square real imag conjugate round nan_to_num"
ORDER = "equal not_equal less less_equal greater greater_equal maximum minimum fmax fmin"
LOGIC = "logical_and logical_or logical_xor"
BITS = "bitwise_and bitwise_or bitwise_xor"
DIVISION = "remainder fmod floor_divide divmod"
UNARY = {
    "b": f"{TESTS} absolute invert",
    "i": f"{ANY_NUMBER} invert bitwise_count floor ceil trunc signbit isposinf isneginf",
    "f": f"{ANY_NUMBER} {SMOOTH} cbrt fabs floor ceil trunc rint modf frexp signbit spacing deg2rad rad2deg angle "
    "isposinf isneginf",
    "c": f"{ANY_NUMBER} {SMOOTH} rint angle sinc",
}
BINARY = {
    "b": f"{ORDER} {LOGIC} {BITS} add multiply",
    "i": f"{ORDER} {LOGIC} {BITS} add subtract multiply left_shift right_shift gcd remainder fmod",
    "f": f"{ORDER} {LOGIC} {DIVISION} add subtract multiply true_divide power arctan2 hypot logaddexp "
    "logaddexp2 copysign heaviside isclose",
    "c": f"{ORDER} {LOGIC} add subtract multiply true_divide power isclose",
}
KINDS = {"bool": "b", "int8": "i", "uint32": "i", "float16": "f", "float32": "f", "float64": "f", "complex64": "c"}


def numpy_result(name, *args):
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        result = getattr(np, name)(*args)
        if name in ("floor_divide", "divmod") and args[0].dtype.kind == "f":
            # At infinity the array API standard has the limit, where NumPy follows Python.
            quotient = np.where(np.isinf(args[0]) | np.isinf(args[1]), np.divide(*args), np.floor_divide(*args))
            return (quotient, result[1]) if name == "divmod" else quotient
        return result


def compare_all(names, *args, signed_zeros=()):
    """Checks the named functions eagerly, and then all of them in one compiled program."""

    def run(*arrays):
        return {name: getattr(jnp, name)(*arrays) for name in names}

    for tier, results in ("eager", run(*args)), ("jit", jax.jit(run)(*args)):
        for name, got in results.items():
            want = numpy_result(name, *args)
            try:
                assert_close(got, want)
                for x, y in zip(map(np.asarray, jax.tree.leaves(got)), jax.tree.leaves(want)):
                    assert x.dtype == y.dtype
                    if name in signed_zeros and x.dtype.kind == "f":
                        np.testing.assert_array_equal(np.signbit(x)[y == 0], np.signbit(y)[y == 0])
            except AssertionError as error:
                raise AssertionError(f"{name}, {tier}: {error}") from None


def awkward(dtype):
    return np.append(data(7, dtype=dtype), np.array([2, -3j], dtype)) if KINDS[dtype] == "c" else edges(dtype)


@pytest.mark.parametrize("dtype", KINDS)
def test_functions_of_one_array(dtype, x64):
    names = UNARY[KINDS[dtype]].split()
    compare_all(names, awkward(dtype), signed_zeros=set(names) - {"sign", "spacing"})


@pytest.mark.parametrize("dtype", KINDS)
def test_functions_of_two_arrays(dtype, x64):
    x = awkward(dtype)
    compare_all(BINARY[KINDS[dtype]].split(), x[:, None], x, signed_zeros=[*DIVISION.split(), "copysign", "heaviside"])


def test_empty_arrays():
    x = np.zeros((0, 3), np.float32)
    compare_all(UNARY["f"].split(), x)
    compare_all(["gcd", "lcm", "power"], x.astype(np.int32), np.int32([1, 2, 3]))


def test_bfloat16_keeps_its_dtype_and_rounds_once():
    x = data(9, dtype="bfloat16", low=1.1, high=3)
    names = "exp log2 log10 sinc arccosh spacing trunc".split()

    def run(x):
        return [getattr(jnp, name)(x) for name in names] + [jnp.hypot(x, 2), jnp.logaddexp(x, 1), jnp.frexp(x)[0]]

    def reference(x):
        x = x.astype(np.float32)
        return [getattr(np, name)(x) for name in names] + [np.hypot(x, 2), np.logaddexp(x, 1), np.frexp(x)[0]]

    assert {y.dtype for y in check(run, reference, x)} == {x.dtype}


def test_the_sign_of_a_zero_picks_the_side_of_a_branch_cut():
    on_cuts = [(-2, 0.0), (-2, -0.0), (2, 0.0), (2, -0.0), (0.0, 2), (-0.0, 2), (0.0, -2), (-0.0, -2)]
    z = np.array([complex(*parts) for parts in on_cuts], np.complex64)
    compare_all("sqrt log log1p arcsin arccos arctan arcsinh arccosh arctanh".split(), z)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_infinities_and_nan_follow_c99(dtype, x64):
    parts = [-np.inf, -2, -0.0, 0.0, 0.5, np.inf, np.nan]
    z = np.array([complex(a, b) for a in parts for b in parts], dtype)
    names = "abs exp sqrt log sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh".split()
    with np.errstate(all="ignore"):
        want = [getattr(np, name)(z) for name in names] + [np.exp(z) - 1, np.log(z - complex(-1))]

    def run(z):
        return [getattr(jnp, name)(z) for name in [*names, "expm1", "log1p"]]

    for results in run(z), jax.jit(run)(z):
        for got, expected in zip(map(np.asarray, results), want):
            # Beside a NaN, the sign of the other part is not specified.
            for part in np.real, np.imag:
                assert_close(*[np.where(np.isnan(expected), abs(part(x)), part(x)) for x in (got, expected)])


def test_complex_tanh_at_infinity_keeps_the_side():
    z = np.complex64([complex(np.inf, 2), complex(-np.inf, -2)])
    for got in jnp.tanh(z), jax.jit(jnp.tanh)(z):
        assert np.signbit(got.imag).tolist() == [False, True]


@pytest.mark.parametrize(("fun", "imag"), [(jnp.sign, -0.0), (jnp.expm1, 0.0)])
def test_complex_negative_zero_gives_positive_zero(fun, imag):
    z = np.complex64([complex(-0.0, imag)])
    for got in fun(z), jax.jit(fun)(z):
        assert not np.signbit([got.real, got.imag]).any()


def test_complex_functions_keep_small_and_zero_parts():
    z = np.complex64([1e-20 + 1e-20j, 200j, -1e-6j, 1e20 + 1e20j])
    for run in (lambda f, x: f(x)), (lambda f, x: jax.jit(f)(x)):
        np.testing.assert_allclose(run(jnp.sinh, z[:1]).real, 1e-20, rtol=1e-6)
        np.testing.assert_allclose(run(jnp.sin, z[2:3]).imag, -1e-6, rtol=1e-6)
        assert run(jnp.sin, z[1:2]).real == 0 == run(jnp.square, z[3:]).real


def test_logarithms_of_whole_powers_are_exact():
    twos, tens = np.arange(-126, 128), np.arange(0, 11)
    check(jnp.log2, lambda _: twos, np.ldexp(np.float32(1), twos), tol=0)
    check(jnp.log10, lambda _: tens, np.float32(10.0**tens), tol=0)
    with jax.enable_x64():
        check(jnp.log10, lambda _: np.arange(23), np.array([float(10**n) for n in range(23)]), tol=0)
    check(jnp.exp2, lambda n: 2.0 ** n.astype(float), twos.astype(np.float32), tol=0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_frexp_and_ldexp_are_exact_over_all_bit_patterns(dtype, x64):
    rng, width = np.random.default_rng(0), np.dtype(dtype).itemsize
    patterns = np.frombuffer(rng.bytes(2000 * width), f"u{width}")
    x = np.concatenate([patterns, patterns >> rng.integers(0, 8 * width, 2000).astype(patterns.dtype)]).view(dtype)
    reach = 3 * np.finfo(dtype).maxexp
    shifts = np.where(rng.random(x.size) < 0.5, rng.integers(-reach, reach, x.size), rng.integers(-30, 30, x.size))
    x = np.where(np.isnan(x), 1, x)
    check(
        lambda x, n: (*jnp.frexp(x), jnp.ldexp(x, n)),
        lambda x, n: (*np.frexp(x), np.ldexp(x, n)),
        x,
        shifts.astype(np.int32),
        tol=0,
    )


def test_no_intermediate_overflows():
    big, tiny = np.float32([3e30, -2e38]), np.float32([4e-30, 1e-25])
    for x in big, tiny:
        for got in jnp.hypot(x, x / 2), jax.jit(jnp.hypot)(x, x / 2):
            np.testing.assert_allclose(got, np.hypot(x.astype(float), x / 2), rtol=1e-6)
    check(jnp.logaddexp, np.logaddexp, big, big)
    check(lambda x: jnp.round(x, 20), lambda x: x, big)
    assert jnp.lcm(2**20, 2**21) == 2**21
    assert jnp.ldexp(1.0, np.uint32(2**32 - 1)) == np.inf


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_integer_division_and_powers_follow_python(dtype):
    x, limits = edges(dtype), np.iinfo(dtype)
    divisors, exponents = x[x != 0], x[x >= 0]

    def table(function, ys):
        span = 2**limits.bits
        return np.array([[(function(int(a), int(b)) - limits.min) % span + limits.min for b in ys] for a in x])

    check(
        lambda x, d, n: (*jnp.divmod(x, d), jnp.power(x, n), jnp.lcm(x % 10, d % 10)),
        lambda x, d, n: (
            table(lambda a, b: a // b, d),
            table(lambda a, b: a % b, d),
            table(lambda a, b: pow(a, b, 2**limits.bits), n),
            table(lambda a, b: math.lcm(a % 10, b % 10), d),
        ),
        x[:, None],
        divisors,
        exponents,
    )


def test_powers():
    check(jnp.power, lambda *_: np.int32([1, -1, 1, 0]), np.int32([1, -1, -1, 2]), np.int32([-5, -5, -4, -1]))
    # float32 cannot tell that the last exponent is odd.
    check(jnp.power, lambda *_: np.float32([-1, 1, -1]), np.float32(-1), np.int32([3, 2**24, 2**24 + 1]))
    assert jnp.float_power(2, np.int8([-1, 40])).tolist() == [0.5, 2.0**40]
    assert (jnp.int8(3) ** np.int32(2)).dtype == np.int8
    assert (jnp.bfloat16(-1) ** jnp.array([257])).item() == -1


@pytest.mark.parametrize("decimals", [-3, -2, -1, 0, 1, 2])
def test_round(decimals):
    integers = np.arange(-1550, 1551, 5, dtype=np.int32)
    floats = np.float32([-1234.567, -0.125, 0.5, 2.5, 149.99, np.inf, np.nan])
    arrays = integers, floats, np.complex64([1.256 - 37.5j]), np.int8([-124, -50, 15, 25, 124])
    check(lambda *xs: [jnp.round(x, decimals) for x in xs], lambda *xs: [np.round(x, decimals) for x in xs], *arrays)


def test_a_python_integer_out_of_range_does_not_wrap_in_a_comparison():
    x = np.uint8([0, 44, 255])
    for name in "equal not_equal less less_equal greater greater_equal".split():
        for bound in -1, 300, 2**70:
            assert_close(getattr(jnp, name)(x, bound), getattr(np, name)(x, bound))
            assert_close(getattr(jnp, name)(bound, x), getattr(np, name)(bound, x))
    assert (jnp.asarray(x) == 300).tolist() == [False] * 3


def test_a_python_integer_out_of_range_does_not_wrap_before_a_division_or_a_bound():
    x = np.uint8([0, 5, 200])

    def run(xp, x):
        return [xp.clip(x, -1, 300), xp.maximum(-1, x), xp.minimum(x, 256), *xp.divmod(x, 256), xp.fmod(x, 256)]

    assert {y.dtype for y in check(lambda x: run(jnp, x), lambda x: run(np, x.astype(int)), x)} == {x.dtype}


def test_closeness_and_equality():
    a, b = np.float32([1, np.nan, np.inf, 1e9]), np.float32([1.05, np.nan, np.inf, -np.inf])
    for options in {}, {"rtol": 0.1}, {"atol": np.float32([1, 0, 0, 0])}, {"equal_nan": True}:
        assert_close(jnp.isclose(a, b, **options), np.isclose(a, b, **options))
    assert jnp.isclose(2**30, 2**30 + 1, rtol=0, atol=0.5).item() is False
    assert jnp.isclose(np.int8(-128), np.int8(127), atol=2).item() is False
    assert jnp.allclose(a, a, equal_nan=True) and not jnp.allclose(a, a)
    assert jnp.array_equal(a, a, equal_nan=True) and not jnp.array_equal(a, a) and not jnp.array_equal(a, a[:2])
    assert jnp.array_equiv([1, 2], [[1, 2], [1, 2]]) and not jnp.array_equiv([1, 2], [1, 2, 3])


def test_choosing(tier):
    x, y = data(2, 3), data(3, seed=1)

    def run(xp):
        return lambda x, y: [
            xp.where(x > 0, x, y),
            xp.where(y, 1, x),
            xp.clip(x, -0.5, y),
            xp.clip(x, None, 0),
            xp.select([x > 1, y > 0], [x, y], -7),
            xp.piecewise(x, [x < 0, x < -1], [xp.negative, 5, lambda v: v * 2]),
            xp.piecewise(x, [x > 0], [lambda v, k: v + k], 3),
            xp.nan_to_num(edges(), nan=1, posinf=2, neginf=3),
        ]

    check(run(jnp), run(np), x, y, jit=tier == "xla")
    assert_close(jnp.piecewise(y, [False, True], [0, jnp.negative]), -y)
    assert_close(jnp.piecewise(y, y > 0, [1]), np.float32(y > 0))
    assert_close(jnp.where(x > 0), np.where(x > 0))


@pytest.mark.parametrize(
    ("call", "dtype", "weak"),
    [
        (lambda: jnp.sin(1), "float32", True),
        (lambda: jnp.sin(jnp.int8(1)), "float32", False),
        (lambda: jnp.bfloat16(1) * 2.5, "bfloat16", False),
        (lambda: jnp.int8(1) + 2.5, "float32", True),
        (lambda: jnp.uint8(1) - jnp.int8(1), "int16", False),
        (lambda: jnp.float16(1) * 1j, "complex64", False),
        (lambda: jnp.add(True, True), "bool", False),
        (lambda: jnp.square(True), "int32", False),
        (lambda: jnp.where(True, 1, 2.0), "float32", True),
        (lambda: 2.0 ** jnp.arange(2), "float32", False),
        (lambda: jnp.floor(jnp.int8(1)), "int8", False),
        (lambda: jnp.int4(1) + 1, "int4", False),
        (lambda: jnp.copysign(1.0, jnp.ones(2)), "float32", False),
        (lambda: jnp.hypot(jnp.arange(2), 0.5), "float32", False),
        (lambda: jnp.hypot(3, 4.0), "float32", True),
        (lambda: jnp.heaviside(jnp.arange(2), 0.5), "float32", False),
        (lambda: jnp.logaddexp2(0.5, jnp.arange(2)), "float32", False),
        (lambda: jnp.lcm(jnp.ones(2, bool), 2), "int32", False),
    ],
)
def test_result_types(call, dtype, weak):
    assert (call().dtype.name, call().weak_type) == (dtype, weak)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jnp.sin([1.0]), TypeError, "jnp.asarray"),
        (lambda: jnp.add(1, None), TypeError, "argument 2"),
        (lambda: jax.random.key(0) + 1, TypeError, "no common type"),
        (lambda: jnp.hypot(1j, 1), ValueError, "real numbers"),
        (lambda: jnp.remainder(1j, 1), TypeError, "complex"),
        (lambda: jnp.gcd(1.0, 2), ValueError, "integers"),
        (lambda: jnp.ldexp(1.0, 2.0), ValueError, "integer exponents"),
        (lambda: jnp.isposinf(1j), ValueError, "no sign"),
        (lambda: jnp.round(1.0, out=1), NotImplementedError, "immutable"),
        (lambda: jnp.arange(3) ** -1, TypeError, "convert it to float"),
        (lambda: jnp.where(True, 1), ValueError, "both"),
        (lambda: jnp.where(True, 1, 2, size=1), ValueError, "only a condition"),
        (lambda: jnp.clip(1j, 0, 1), ValueError, "real"),
        (lambda: jnp.select([True], [1, 2]), ValueError, "one choice for each"),
        (lambda: jnp.piecewise(1.0, [True], [1, 2, 3]), ValueError, "functions"),
        (lambda: jax.jit(jnp.round)(1.0, 2), jax.errors.ConcretizationTypeError, "decimals"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_zero_to_a_complex_power(tier):
    assert jnp.power(0j, np.complex64([2 + 1j, 0.5 - 3j, 0])).tolist() == [0, 0, 1]


def test_whole_powers_of_two_are_exact(tier):
    n = np.arange(-126, 128)
    assert jnp.exp2(np.float32(n)).tolist() == (2.0**n).tolist()
