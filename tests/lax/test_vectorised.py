"""The formulas that large arrays get on the CPU, against NumPy and SciPy in more digits."""

import itertools

import numpy as np
import pytest
import scipy.special

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.lax._vectorised.loops import LEAST_SIZE
from mini_jax.scipy import special

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
WIDER = {"float32": np.float64, "float64": np.longdouble}
# The float32 angles that come nearest to a multiple of π/2, and the ends of the reduction's ranges.
HARD = [16367173 * 2.0**72, 16367173 * 2.0**73, 252.89820861816406, 2.0**51, 2.0**77, 2.0**103, 2.0**26 - 4]


def samples(dtype, count, operands):
    """Returns every combination of awkward values, and then random bit patterns and everyday numbers."""
    rng, info = np.random.default_rng(operands), np.finfo(dtype)
    sizes = [0, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 2, 3, 2.5, 2**24 - 1, info.max, np.inf, np.nan, *HARD]
    awkward = np.array(list(itertools.product([*sizes, *np.negative(sizes)], repeat=operands)), dtype).T
    shape = operands, count // 4
    patterns = np.frombuffer(rng.bytes(operands * count // 4 * info.dtype.itemsize), dtype).reshape(shape)
    parts = [rng.uniform(-1, 1, shape), 10 * rng.standard_normal(shape), np.pi / 2 * rng.integers(1, 10**6, shape)]
    return list(np.hstack([awkward, np.where(np.abs(patterns) < info.tiny, 1, patterns), *parts]).astype(dtype))


def assert_within(got, want, args, ulps=0, rtol=0):
    got, tiny = np.asarray(got), np.finfo(got.dtype).tiny
    rounded = want.astype(got.dtype)
    allowed = ulps * np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max / 2)) + rtol * np.abs(want)
    is_near = np.where(np.abs(want) < 4 * tiny, np.abs(got) < 8 * tiny, np.abs(got - want) <= allowed)
    is_right = np.where(np.isfinite(rounded), is_near, (got == rounded) | (np.isnan(got) & np.isnan(want)))
    if not rtol:
        is_right &= np.isnan(want) | (np.signbit(got) == np.signbit(want))
    assert is_right.all(), [(*[x[i] for x in args], got[i], want[i]) for i in np.flatnonzero(~is_right)[:5]]


# The largest errors in float32 and in float64, in units of the last place.
ULPS = {
    "sin": (1, 2), "cos": (1, 2), "tan": (1, 3), "arctan2": (1, 2), "arctan": (1, 2), "arcsin": (1, 3),
    "arccos": (1, 3), "power": (1, None), "cbrt": (1, None), "fmod": (0, None), "log": (None, 1), "log1p": (2, 2),
    "log2": (2, 2), "log10": (2, 3), "arcsinh": (3, 3), "arccosh": (3, 3), "arctanh": (3, 3),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "dtype", "ulps"),
    [(name, dtype, ulps) for name, row in ULPS.items() for dtype, ulps in zip(WIDER, row) if ulps is not None],
)
def test_elementary_functions(name, dtype, ulps, scale):
    reference, fun = getattr(np, name), jax.jit(getattr(jnp, name))
    args = samples(dtype, scale(LEAST_SIZE, 2**21), reference.nin)
    slack = 0 if np.finfo(WIDER[dtype]).eps < np.finfo(dtype).eps else 1  # Some machines have no long double.
    is_branched = dtype == "float64" and name in ("sin", "cos", "tan")
    for xs in [args, [np.where(np.abs(x) >= 2**26, 1, x) for x in args]][: 1 + is_branched]:
        assert_within(fun(*xs), reference(*[x.astype(WIDER[dtype]) for x in xs]), xs, ulps + slack)


def test_powers_that_can_be_exact_are():
    base, power = (np.resize(x, LEAST_SIZE).astype(np.float32) for x in np.mgrid[-15:16, 0:7])
    np.testing.assert_array_equal(jax.jit(jnp.power)(base, power), base.astype(int) ** power.astype(int))


@pytest.mark.parametrize("dtype", WIDER)
def test_logarithms_of_whole_powers_are_whole(dtype):
    whole = np.resize(np.arange(-37, 39), LEAST_SIZE)
    tens, twos = np.array([f"1e{n}" for n in whole]).astype(dtype), (2.0**whole).astype(dtype)
    np.testing.assert_array_equal(jax.jit(lambda a, b: (jnp.log10(a), jnp.log2(b)))(tens, twos), [whole, whole])


def _bell(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def _slope_of_i0e(x):
    far = -(1 + 0.375 / np.abs(x)) / np.sqrt(8 * np.pi * np.abs(x) ** 3)
    return np.sign(x) * np.where(np.abs(x) > 1e4, far, scipy.special.i1e(np.abs(x)) - scipy.special.i0e(x))


def _kl_div_from_three(x):
    return np.where(np.abs(x - 3) < 1e-3, (x - 3) ** 2 / 6 * (1 - (x - 3) / 9), scipy.special.kl_div(x, 3))


SPECIAL = {name: (getattr(special, name), getattr(scipy.special, name)) for name in
           "ndtr log_ndtr erfcx ndtri erfinv i0e i1e i0 i1 gammaln".split()}  # fmt: skip
SPECIAL |= {
    "slope of i0e": (jax.vmap(jax.grad(special.i0e)), _slope_of_i0e),
    "rel_entr": (lambda x: special.rel_entr(x, 3), lambda x: scipy.special.rel_entr(x, 3)),
    "kl_div": (lambda x: special.kl_div(x, 3), _kl_div_from_three),
    "slope of ndtr": (jax.vmap(jax.grad(special.ndtr)), _bell),
    "slope of log_ndtr": (
        jax.vmap(jax.grad(special.log_ndtr)),
        lambda x: np.sqrt(2 / np.pi) / scipy.special.erfcx(-x / np.sqrt(2)),
    ),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_in_float32(name, scale):
    (fun, reference), (x,) = SPECIAL[name], samples("float32", scale(LEAST_SIZE, 2**21), 1)
    x = np.where((np.abs(x) > 1e37) & np.isfinite(x), 1, x)  # Reciprocals of these are flushed to zero.
    x = np.where(np.abs(np.abs(reference(x.astype(np.float64))) / np.finfo(x.dtype).max - 1) < 1e-5, 1, x)
    if name in ("i0", "i1", "gammaln"):  # SciPy does not give their limits.
        x = np.where(np.isinf(x), 1, x)
    if name == "gammaln":  # Its zeros on the negative axis are met only to an absolute error.
        x = np.where((x < 0) & (np.abs(reference(x)) < 0.5), 1, x)
    lowered = jax.jit(fun).lower(x)
    assert "f64" not in lowered.as_text()
    assert_within(lowered.compile()(x), reference(x.astype(np.float64)), [x], rtol=1e-5)
