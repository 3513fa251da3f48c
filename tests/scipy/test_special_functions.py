"""The special functions against SciPy, on grids that reach every method of each kernel."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax.scipy import special

NAN, INF = math.nan, math.inf
LINE = [-30.3, -8.5, -2.2, -0.6, -1e-9, 1e-12, 0.3, 0.9, 1.7, 3.9, 4.1, 8.2, 19.5, 20.5, 45.1, 150.2, NAN]
POSITIVE, UNIT = [x for x in LINE if not x < 0], [1e-100, 1e-12, 0.05, 0.4, 0.6, 0.93, 1 - 1e-6, NAN]
SHAPES, ORDERS = [0.01, 0.5, 3, 25.5, 2500], [-7.3, -2, 0, 0.4, 1, 12.6, 60]

WITHOUT_LOOPS = {
    **dict.fromkeys("erf erfc erfcx ndtr log_ndtr dawsn fresnel expit entr digamma gamma gammasgn".split(), [LINE]),
    **dict.fromkeys("gammaln loggamma factorial zeta spence i0 i1 i0e i1e j0 j1 y0 y1".split(), [LINE]),
    **dict.fromkeys("erfinv ndtri logit".split(), [UNIT]),
    **dict.fromkeys("xlogy xlog1py rel_entr kl_div boxcox boxcox1p".split(), [[0, *LINE], [0, *LINE[2:9], NAN]]),
    "cosm1": [LINE],
    "erfcinv": [[0, 1, 1.5, 2, 2.5, *UNIT]],
    "ndtri_exp": [[-INF, -1e300, -1e6, -81, -79, -3, -0.69, -1e-3, -1e-30, 0, 1]],
    "owens_t": [[0, *LINE], [-2.2, 0, 0.3, 1, 30, INF]],
    **dict.fromkeys("beta betaln comb".split(), [[-7.3, -3, -0.2, 0.3, 2, 3, 4.5, 30, NAN]] * 2),
    "poch": [[-7.25, -3, -0.2, 0.25, 2, 3, 4.5, 30, NAN]] * 2,  # Sums that are poles are exact.
}
WITH_LOOPS = {
    "gammainc": [[0, *SHAPES], [0, *POSITIVE, 2400, 2600, 3000, INF]],
    "gammaincc": [[1e-12, *SHAPES], [*POSITIVE, 2400, 2600, 3000]],
    "gammaincinv": [SHAPES, [0, 1, *UNIT]],
    "gammainccinv": [SHAPES, [0, 1, *UNIT]],
    "betainc": [[0, *SHAPES, INF], [0, *SHAPES, INF], [0, 1, *UNIT]],
    "betaincinv": [SHAPES[1:], SHAPES[1:], [0, 1, *UNIT[1:]]],
    "expi": [[0, *LINE]],
    "expn": [[0, 1, 2, 19, 20], [0, *POSITIVE]],
    "sici": [[0, INF, *LINE]],
    "jv": [ORDERS, LINE],
    "yv": [[-7.5, *ORDERS], LINE],
    **dict.fromkeys("spherical_jn spherical_yn".split(), [[-1, 0, 1, 2, 9, 40, 300], [0, -INF, INF, *LINE]]),
    "ive": [ORDERS, LINE],
    "kv": [ORDERS, [0, *LINE]],
    "hyp1f1": [[-20.5, -3, 0.5, 12], [0.7, 9], [-400, -30, -1, 0, 2, 40, 300]],
    "hyp2f1": [[-3, 0.3, 2], [-1.5, 1], [0.6, 3, 5.5], [-1e4, -0.7, 0, 0.4, 0.999, 1]],
}


def grid(axes):
    return [axis.ravel().astype(float) for axis in np.meshgrid(*axes)]


def assert_like_scipy(got, name, args):
    has_nan = np.isnan(np.broadcast_arrays(*args)).any(0)  # SciPy turns some of these into numbers.
    assert_allclose(np.array(got), np.where(has_nan, NAN, getattr(scipy.special, name)(*args)), rtol=2e-10, atol=1e-290)


@pytest.mark.parametrize("name", WITHOUT_LOOPS)
def test_closed_forms(name, x64):
    args = grid(WITHOUT_LOOPS[name])
    if name in ("beta", "betaln"):
        args = [x[(args[0] != -3) | (args[1] != -3)] for x in args]  # A double pole has no sign.
    assert_like_scipy(getattr(special, name)(*args), name, args)


@pytest.mark.parametrize("name", [*WITHOUT_LOOPS, "gammainc"])
def test_large_arrays_agree_with_small_ones(name, x64):
    ends = [-INF, -1e300, -3, -0.0, 0, 1e-300, 0.5, 1, 2, 1e300, INF]
    args = grid([[*axis, *ends] for axis in (WITHOUT_LOOPS | WITH_LOOPS)[name]])
    fun = jax.jit(getattr(special, name))
    large = np.array(fun(*[np.resize(x, 5000) for x in args]))[..., : args[0].size]
    assert_allclose(large, np.array(fun(*args)), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "reference", "x", "tolerance"),
    [
        ("log", np.log, np.r_[np.geomspace(1e-307, 1e308, 999), np.linspace(0.5, 2, 999)], {"rtol": 3e-16}),
        ("log1p", np.log1p, np.r_[np.geomspace(1e-307, 1e308, 999), np.linspace(-1, 2, 999)], {"rtol": 5e-16}),
        ("lgamma", scipy.special.gammaln, np.linspace(-20, 200, 999), {"rtol": 2e-15, "atol": 1e-14}),
        ("erfc", scipy.special.erfc, np.arange(-6, 26, 1 / 32), {"rtol": 2e-15}),
    ],
)
def test_vectorised_forms(name, reference, x, tolerance, x64):
    x = np.resize(np.r_[x, 0, -0.0, 1, -1, -2, INF, NAN], 2**15)
    with np.errstate(all="ignore"):
        assert_allclose(jax.jit(getattr(jax.lax, name))(x), reference(x), **tolerance)


def test_a_large_formula_takes_no_temporary_memory():
    x = np.ones(2**16, np.float32)
    assert jax.jit(special.betaln).lower(x, x).compile().memory_analysis().temp_size_in_bytes < x.nbytes


def test_large_formulas_keep_their_sharding(explicit_mesh):
    x, spec = np.linspace(0.1, 1, 2**15, dtype=np.float32).reshape(8, -1), jax.P("x", "y")
    for wrap in (lambda f: f, jax.shard_map(out_specs=spec), jax.sharding.auto_axes(out_sharding=spec)):
        fun, placed = jax.jit(wrap(lambda x: special.betaln(x, 4.5))), jax.device_put(x, spec)
        assert "all-gather" not in fun.lower(placed).compile().as_text()
        assert_allclose(fun(placed), scipy.special.betaln(x.astype(float), 4.5), atol=1e-6)


def test_a_large_formula_is_exported_and_differentiated():
    x = np.linspace(-9, 9, 5000, dtype=np.float32)
    loaded = jax.export.deserialize(jax.export.export(jax.jit(special.ndtr))(x).serialize(vjp_order=1))
    slope = jax.grad(lambda x: loaded.call(x).sum())(x)
    assert_allclose(slope, np.exp(-(x.astype(float) ** 2) / 2) / math.sqrt(math.tau), rtol=1e-5)


@pytest.mark.parametrize("name", WITH_LOOPS)
def test_compiled_series(name, x64):
    args = grid(WITH_LOOPS[name])
    assert_like_scipy(jax.jit(getattr(special, name))(*args), name, args)


@pytest.mark.parametrize("name", ["gamma", "loggamma", "wofz", "erfcx", "lambertw"])
def test_complex_plane(name, x64):
    x, y = grid([[-12.3, -2.5, -0.36, 0.1, 0.7, 15], [-7, -1e-9, 0, 0.3, 11]])
    assert_like_scipy(getattr(special, name)(x + 1j * y), name, [x + 1j * y])


def test_hyp1f1_with_a_negative_denominator(x64):
    points = [(29.3, -0.027, -53.3), (26.3, -1.8, -14.4), (-46.3, -32.45, 11.9), (-193.6, -279.3, 284.8)]
    with mpmath.workdps(200):
        want = [float(mpmath.hyp1f1(*point)) for point in points]
    got = special.hyp1f1(*np.transpose([*points, (-INF, 1, 2)]))
    assert_allclose(got[:3], want[:3], rtol=1e-10)
    assert np.isnan(got[3]) or math.isclose(got[3], want[3], rel_tol=1e-5)  # Out of reach, but never wrong.
    assert np.isnan(got[4])


def test_spherical_bessel_in_the_plane(scale, x64):
    n, x, y = grid([[0, 1, 7, 50, 1000], [-50.5, 0.3, 7, 999], [-30, 0, 1e-9, 2.1, 600]])
    n, z = n.astype(int), x + 1j * y
    for name in "spherical_jn", "spherical_yn":
        for derivative in scale([False], [False, True]):
            got, want = (np.asarray(getattr(module, name)(n, z, derivative)) for module in (special, scipy.special))
            assert_allclose(got[np.isfinite(want)], want[np.isfinite(want)], rtol=1e-10, atol=1e-290)


def test_spherical_bessel_about_zero():
    def slopes(x):
        return jax.jacfwd(jax.grad(special.spherical_jn, 1), 1)(np.int32(0), x), special.spherical_jn(1, x, True)

    assert_allclose(jax.jit(slopes)(0.0), [-1 / 3, 1 / 3], rtol=1e-6)


def test_associated_legendre_functions(x64):
    z = np.array([-1, -0.7, 0, 0.3, 1])
    want = scipy.special.assoc_legendre_p_all(6, 4, z, diff_n=1)[:, :, :5].swapaxes(1, 2)
    assert_allclose(special.lpmn(4, 6, z), want, rtol=1e-12, atol=1e-12)
    want = scipy.special.sph_legendre_p_all(200, 200, np.arccos(z))[0, :, :201].swapaxes(0, 1)
    assert_allclose(special.lpmn_values(200, 200, z, True), want, atol=1e-11)
    with pytest.raises(ValueError, match="vector of points"):
        special.lpmn(1, 1, 0.5)


def test_lambertw_branches(x64):
    z, k = np.array([-3, -0.3678, -0.1, -1e-20, 1e-5, 2, 1e30])[:, None], np.arange(-2, 3)
    assert_like_scipy(special.lambertw(z, k), "lambertw", [z, k, 1e-15])


def test_polygamma_and_hurwitz_zeta(x64):
    n, x = np.arange(6)[:, None], np.array([-40.3, -2.2, 1e-3, 0.7, 30])
    assert_like_scipy(special.polygamma(n, x), "polygamma", [n, x])
    assert_like_scipy(special.zeta(n + 1.5, x), "zeta", [n + 1.5, x])


def test_spherical_harmonics_are_orthonormal():
    nodes, weights = np.polynomial.legendre.leggauss(12)
    n, m = np.array([(n, m) for n in range(5) for m in range(-n, n + 1)]).T[:, :, None, None]
    values = np.asarray(special.sph_harm_y(n, m, np.arccos(nodes)[:, None], np.arange(12) * math.tau / 12))
    assert_allclose(np.einsum("aij,bij,i", values, values.conj(), weights) * math.tau / 12, np.eye(25), atol=1e-5)
    assert_allclose(values[3, 0, 0], -math.sqrt(3 / (8 * math.pi) * (1 - nodes[0] ** 2)), rtol=1e-5)


def test_tables_and_sums(x64):
    assert_allclose(special.bernoulli(300)[:259], scipy.special.bernoulli(258), rtol=1e-11)
    assert_allclose(special.multigammaln(np.array([2.5, 9]), 3), scipy.special.multigammaln([2.5, 9], 3))
    assert_allclose(special.bessel_jn(np.array([0, 80.0]), v=2), scipy.special.jv([[0], [1], [2]], [0, 80.0]))
    assert special.factorial(np.arange(15)).tolist() == [math.factorial(n) for n in range(15)]
    assert special.comb(np.array([0, 4]), np.array([0, 2]), repetition=True).tolist() == [1, 10]


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("gammainc", [[0.2, 3, 3, 2000], [0.5, 2, 6, 2000]]),  # The continued fraction ends at a whole `a`.
        ("betainc", [[0.5, 2, 40], [3, 2, 50], [0.1, 0.7, 0.5]]),
        ("kve", [[0, 2.5], [0.3, 9]]),
        ("betaln", [[0.3, -1.4, 50], [2, 5, 50]]),
        ("owens_t", [[0, 1.5], [0.4, 3]]),
        ("poch", [[-2, 0.5, 20], [3.5, 0, 2]]),
        ("boxcox", [[0.5, 3], [0, 2]]),
    ],
)
def test_slopes_in_every_argument(name, args, x64):
    args, reference = np.array(args, float), getattr(scipy.special, name)
    slopes = jax.jit(jax.grad(lambda args: getattr(special, name)(*args).sum()))(args)
    for slope, step in zip(slopes, 1e-5 * np.eye(len(args))[:, :, None]):
        assert_allclose(slope, (reference(*(args + step)) - reference(*(args - step))) / 2e-5, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(
    ("fun", "x", "want"),
    [
        (jax.grad(jnp.i0), 0.0, 0.5),
        (special.i1e, 0.0, 0.5),
        (special.j1, 0.0, 0.5),
        (lambda x: special.jv(1, x), 0.0, 0.5),
        (special.spence, 1.0, -1),
        (jax.grad(special.ndtri), 0.5, 0),
        (jax.grad(lambda x: special.sici(x)[0]), 0.0, 0),
        (lambda x: special.gammainc(1, x), 0.0, 1),
        (lambda x: special.betainc(2, 1, x), 1.0, 2),
        (lambda x: special.gammaincinv(1, x), 0.5, 2),
        (lambda y: special.xlogy(0, y), 0.0, 0),
        (special.expit, 40.0, math.exp(-40)),
        (special.erfcx, 1e6, -1e-12 / math.sqrt(math.pi)),
        (special.log_ndtr, -1e15, 1e15),
        (special.i0e, 1e10, -0.5e-15 / math.sqrt(math.tau)),
    ],
)
def test_slopes_at_awkward_points(fun, x, want):
    assert_allclose(jax.grad(fun)(x), want, rtol=1e-5)


def test_sample_slope_keeps_the_quantile(x64):
    a, x = np.array([0.1, 3, 3]), np.array([1e-8, 2, 600])
    ahead, behind = (scipy.special.gammainccinv(a + h, scipy.special.gammaincc(a, x)) for h in (1e-6, -1e-6))
    assert_allclose(lax.random_gamma_grad(a, x), (ahead - behind) / 2e-6, rtol=1e-6)


def test_narrow_floats_are_rounded_once(tier):
    x = np.float32([-12.5, 0.001, 4])
    assert_allclose(special.ndtr(x), scipy.special.ndtr(x.astype(float)), rtol=1e-7)
    assert special.ndtr(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_gammaln_near_its_zeros(tier):
    x = np.float32([0.71, 1, 1.001, 1.29, 1.71, 1.964, 2, 2.29])
    assert_allclose(special.gammaln(x), scipy.special.gammaln(x.astype(float)), rtol=2e-6)


def test_kernels_work_in_float32_as_on_a_tpu():
    a, x = np.float32([0.5, 3, 30, 5000]), np.float32([0.1, 7, 25, 5050])
    got = jax.jit(lambda a, x: [lax.igamma_p.evaluate(a, x), lax.bessel_i0e_p.evaluate(x)])(a, x)
    assert_allclose(got, [scipy.special.gammainc(a, x), scipy.special.i0e(x)], rtol=2e-5)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: special.j0(1j), TypeError, "real numbers"),
        (lambda: jnp.i0(1j), ValueError, "real numbers"),
        (lambda: special.polygamma(1.5, 2.0), ValueError, "integer"),
        (lambda: special.lambertw(1.0, 0.5), TypeError, "integer"),
        (lambda: special.bernoulli(-1), ValueError, "not negative"),
        (lambda: special.factorial(3, exact=True), NotImplementedError, "math.factorial"),
        (lambda: lax.igamma(jnp.ones(2), jnp.ones(3)), TypeError, "igamma"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_compiled_kernel_keeps_its_constants_in_float64():
    x = np.linspace(4, 50, 20_000, dtype=np.float32)
    assert (jax.jit(special.sici)(x)[0] == scipy.special.sici(x.astype(np.float64))[0].astype(np.float32)).all()
