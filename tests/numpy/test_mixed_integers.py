"""Integers that promotion would wrap around, against NumPy, whose common type is wide enough."""

import numpy as np
import pytest
from support import agree, assert_close, check

import mini_jax as jax
import mini_jax.numpy as jnp

UNSIGNED = np.uint32([0, 5, 12, 2**31 - 1, 2**31, 3_000_000_000, 2**32 - 1])
SIGNED = np.int32([-(2**31), -9, -1, 0, 5, 7, 2**31 - 1])
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


def both_ways(name, xp, u, s):
    return getattr(xp, name)(u[:, None], s), getattr(xp, name)(s, u[:, None])


@pytest.mark.parametrize("name", [*COMPARISONS, "isclose", "minimum", "fmin", "isin"])
def test_unsigned_beside_signed(name):
    agree(lambda xp, u, s: both_ways(name, xp, u, s), UNSIGNED, SIGNED)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod", "gcd"])
def test_division_is_right_wherever_int32_holds_it(name):
    u, s = UNSIGNED[1:], SIGNED[SIGNED != 0]
    for found in (both_ways(name, jnp, u, s), jax.jit(lambda u, s: both_ways(name, jnp, u, s))(u, s)):
        for got, want in zip(found, both_ways(name, np, u, s)):
            assert got.dtype == np.int32
            assert_close(got, want.astype(np.int32))


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, u, s: [xp.searchsorted(a, v, side) for a, v in ((u, s), (s, u)) for side in ("left", "right")],
        lambda xp, u, s: [xp.digitize(u, s), xp.digitize(s, u[::-1])],
        lambda xp, u, s: xp.isin(xp.tile(u, 6), xp.tile(s, 6)),
        lambda xp, u, s: [xp.array_equal(u[-1], s[2]), xp.allclose(u[-1], s[2])],
        lambda xp, u, s: [xp.clip(u, s[1], s[5]), xp.right_shift(u, s[4]), xp.divide(u, s[5]), xp.divmod(u, s[5])],
        lambda xp, u, s: xp.histogram2d(u, s, [np.float32([0, 100, 5e9]), np.float32([-3e9, 3e9])])[0],
    ],
)
def test_other_functions_of_unsigned_and_signed(use):
    agree(use, UNSIGNED, SIGNED)


def test_sets():
    assert_close(jnp.intersect1d(UNSIGNED, SIGNED, return_indices=True), np.intersect1d(UNSIGNED, SIGNED, False, True))
    assert_close(jnp.setdiff1d(UNSIGNED, SIGNED), np.setdiff1d(UNSIGNED, SIGNED))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint32"])
@pytest.mark.parametrize("number", [-300, -1, 300])
def test_a_python_integer_keeps_its_value_when_traced(dtype, number):
    def use(xp, x, n):
        return [x < n, x == n, xp.searchsorted(x, n), xp.isin(x, n), (xp.maximum if number < 0 else xp.minimum)(x, n)]

    x = np.array([0, 44, 100, np.iinfo(dtype).max], dtype)
    check(lambda x, n: use(jnp, jnp.asarray(x), n), lambda x, n: use(np, x.astype(np.int64), n), x, number)
    assert jnp.max(x, initial=-300) == x.max()


def test_64_bits_are_compared_exactly(x64):
    u, s = np.uint64([0, 2**62 + 1, 2**63, 2**64 - 1]), np.int64([-1, 2**62, 2**63 - 1])
    agree(lambda xp, u, s: [both_ways(name, xp, u, s) for name in COMPARISONS], u, s)


def test_strict_promotion_still_refuses():
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="less: int32 and uint32"):
        jnp.less(UNSIGNED, SIGNED)
