"""For `accuracy.py`: each function's definition in mpmath, and the ranges of its arguments."""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
import scipy.special


class Range(NamedTuple):
    text: str
    draw: Callable  # (generator, count, the arguments before this one) -> values
    smooth: bool = True  # Whether the function is differentiated in this argument.


def positive(low, high):
    """Log-uniform: half of the points over the whole range, and half from 0.1 to 50, where methods hand over."""

    def draw(rng, count, earlier):
        ends = np.where(rng.random((count, 1)) < 0.5, [low, high], [max(low, 0.1), min(high, 50)])
        return np.exp(rng.uniform(*np.log(ends).T))

    return Range(f"{low:g} to {high:g}", draw)


def signed(low, high):
    size = positive(low, high)
    return Range(
        f"±({size.text})", lambda rng, count, earlier: size.draw(rng, count, earlier) * rng.choice([-1, 1], count)
    )


def between(low, high):
    return Range(f"{low:g} to {high:g}", lambda rng, count, earlier: rng.uniform(low, high, count))


def whole(low, high):
    def draw(rng, count, earlier):
        return low + np.expm1(rng.uniform(0, np.log(high - low + 2), count)).astype(int)

    return Range(f"{low} to {high}, whole", draw, smooth=False)


def plane(low, high):
    size = positive(low, high)
    return Range(
        f"complex, size {size.text}", lambda rng, n, _: size.draw(rng, n, _) * np.exp(2j * np.pi * rng.random(n))
    )


def _draw_probability(rng, count, earlier):
    left, right = 10 ** rng.uniform(-30, 0, count), 1 - 10 ** rng.uniform(-7, 0, count)
    return np.choose(rng.integers(0, 4, count), [left, right, rng.random(count), rng.random(count)])


PROBABILITY, SHAPE = Range("1e-30 to 1 - 1e-7", _draw_probability), positive(1e-3, 1e4)


def derived(text, fun, smooth=True):
    """An argument that depends on those before it, given to `fun` after a generator."""
    return Range(text, lambda rng, count, earlier: fun(rng, *[x.astype(float) for x in earlier]), smooth)


def about_first(text="within 10 deviations of it, or a factor of 1000"):
    def draw(rng, a):
        near = np.abs(a + rng.uniform(-10, 10, a.shape) * np.sqrt(a))
        return np.where(rng.random(a.shape) < 0.7, near, a * 10 ** rng.uniform(-3, 3, a.shape))

    return derived(text, draw)


def log_of(function, complement=None):
    """The logarithm of a probability, taken through its complement when it is near 1."""

    def log(*args):
        value = function(*args)
        return mp.log1p(-complement(*args)) if complement and value > 0.5 else mp.log(value)

    return log


def gamma_p(a, x):
    return 1 - gamma_q(a, x) if x > a + 1 else gamma_pdf(x, a) * x / a * mp.hyp1f1(1, a + 1, x, maxterms=10**6)


def gamma_q(a, x):
    return mp.gammainc(a, x, regularized=True) if x > a + 1 else 1 - gamma_p(a, x)


def beta_p(a, b, x, y=None):
    y = 1 - x if y is None else y
    if x > (a + 1) / (a + b + 2):
        return 1 - beta_p(b, a, y, x)
    return x**a * y**b / (a * mp.beta(a, b)) * mp.mp.hypsum(2, 1, "RRR", [a + b, mp.mpf(1), a + 1], x, maxterms=10**7)


def beta_q(a, b, x):
    return beta_p(b, a, 1 - x, x)


def gamma_pdf(x, a):
    return x ** (a - 1) * mp.exp(-x) / mp.gamma(a)


def beta_pdf(x, a, b):
    return x ** (a - 1) * (1 - x) ** (b - 1) / mp.beta(a, b)


def t_pdf(x, df):
    return (1 + x * x / df) ** (-(df + 1) / 2) / mp.sqrt(df) / mp.beta(df / 2, 0.5)


def polished(estimate, cdf, pdf, p, high=mp.inf):
    """Newton's method from SciPy's quantile. NaN if that is at an end of the range of float64."""
    x = mp.mpf(estimate)
    if not (1e-290 < abs(x) < 1e150 and x < high - 1e-13):
        return mp.nan
    for _ in range(10):
        step = (cdf(x) - p) / pdf(x)
        x -= step
        if abs(step) < 1e-28 * min(abs(x), high - x):
            return x
    return mp.nan


def gamma_ppf(p, a):
    return polished(
        scipy.special.gammaincinv(float(a), float(p)), lambda x: gamma_p(a, x), lambda x: gamma_pdf(x, a), p
    )


def beta_ppf(p, a, b):
    estimate = scipy.special.betaincinv(float(a), float(b), float(p))
    return polished(estimate, lambda x: beta_p(a, b, x), lambda x: beta_pdf(x, a, b), p, high=1)


def t_ppf(p, df):
    def cdf(x):
        tail = beta_p(df / 2, mp.mpf(0.5), df / (df + x * x), x * x / (df + x * x)) / 2
        return tail if x < 0 else 1 - tail

    return polished(scipy.special.stdtrit(float(df), float(p)), cdf, lambda x: t_pdf(x, df), p)


def norm_ppf(p):
    return polished(scipy.special.ndtri(float(p)), mp.ncdf, mp.npdf, p)


def owens_t(h, a):
    """By Owen's series, with the reflection for a slope above 1."""
    if abs(a) > 1:
        p, q = mp.ncdf(-abs(h)), mp.ncdf(-abs(a * h))
        return mp.sign(a) * ((p + q) / 2 - p * q) - owens_t(a * h, 1 / a)
    ratio, scale = a * a / (1 + a * a), h * h * (1 + a * a) / 2
    total, weight, poisson, below, k = 0, 1, 1, 1, 0
    while weight * below > total * mp.eps or k < scale:
        total, k = total + weight * below, k + 1
        weight, poisson = weight * ratio * 2 * k / (2 * k + 1), poisson * scale / k
        below += poisson
    return a / (1 + a * a) * mp.exp(-scale) * total / (2 * mp.pi)


def normal_mass(a, b):
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def poisson_entropy(mu):
    total, log_mass = 0, -mu
    for k in range(1, int(mu + 20 * mp.sqrt(mu)) + 60):
        total, log_mass = total - mp.exp(log_mass) * log_mass, log_mass + mp.log(mu / k)
    return total


def spherical(bessel):
    return lambda n, z: mp.sqrt(mp.pi / 2) / mp.sqrt(z) * bessel(n + mp.mpf(0.5), z)


def corner_of_logm(a, b, c, d):
    """The top right element of the logarithm of [[a, b], [-c, d]]: b times a divided difference."""
    mean, half_gap = (a + d) / 2, mp.sqrt((a - d) ** 2 / 4 - b * c)
    return mp.re(b * (mp.log(mean + half_gap) - mp.log(mean - half_gap)) / (2 * half_gap))


SIGNAL = np.array([1, 3, 4, 9, 11, 12, 17, 23], np.float32)


def blurred(sigma, height):
    """Element 2 of the reflected signal under a Gaussian of radius 20."""
    weights, wide = [mp.npdf(k, 0, sigma) for k in range(-20, 21)], np.pad(SIGNAL, 20, "symmetric").tolist()
    return height * mp.fdot(weights, wide[2:43]) / mp.fsum(weights)


def cubic_spline(x, height):
    """The mirrored signal, through the cardinal spline: B-splines with the weights √3 (√3 - 2)^|k|."""
    wide, pole = np.pad(SIGNAL, 200, "reflect").tolist(), mp.sqrt(3) - 2
    total = 0
    for knot in range(int(mp.floor(x)) - 1, int(mp.floor(x)) + 3):
        gap = abs(x - knot)
        weight = mp.sqrt(3) * mp.fsum(pole ** abs(k) * wide[200 + knot + k] for k in range(-60, 61))
        total += weight * ((2 - gap) ** 3 - 4 * max(1 - gap, 0) ** 3) / 6
    return height * total


FUNCTIONS = {}  # For each row of the table, `{name: (reference, ranges)}`.


def special(name, reference, *ranges):
    FUNCTIONS[name] = {name: (reference, ranges)}


def member(name, reference, *ranges):
    FUNCTIONS[f"stats.{name}"] = {name: (reference, ranges)}


def distribution(name, ranges, density, cdf=None, sf=None, ppf=None, *, also="cdf", kind="pdf"):
    """Adds the density, its logarithm, `ppf`, and the functions named in `also`."""
    entries = {kind: density, f"log{kind}": log_of(density)}
    optional = {"cdf": cdf, "sf": sf, "logcdf": log_of(cdf, sf), "logsf": log_of(sf, cdf)}
    entries |= {key: optional[key] for key in also.split()}
    members = {f"{name}.{key}": (reference, ranges) for key, reference in entries.items() if reference}
    FUNCTIONS[f"stats.{name}"] = members | ({f"{name}.ppf": (ppf, [PROBABILITY, *ranges[1:]])} if ppf else {})


ANY, POSITIVE, TAILS = signed(1e-30, 1e30), positive(1e-30, 1e30), "cdf sf logcdf logsf"
ORDER, ARGUMENT = signed(1e-3, 200), positive(1e-8, 1e3)
# fmt: off
special("erf", mp.erf, signed(1e-30, 30))
special("erfc", mp.erfc, signed(1e-30, 30))
special("erfcx", lambda x: mp.exp(x * x) * mp.erfc(x), signed(1e-30, 1e8))
special("erfinv", mp.erfinv, PROBABILITY)
special("ndtr", mp.ncdf, signed(1e-30, 40))
special("log_ndtr", log_of(mp.ncdf, lambda x: mp.ncdf(-x)), signed(1e-30, 1e15))
special("ndtri", norm_ppf, PROBABILITY)
special("wofz", lambda z: mp.exp(-z * z) * mp.erfc(-1j * z), plane(1e-8, 1e6))
special("dawsn", lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(-x * x) * mp.erfi(x), signed(1e-30, 1e8))
special("fresnel[0]", mp.fresnels, signed(1e-10, 100))
special("fresnel[1]", mp.fresnelc, signed(1e-10, 100))
special("owens_t", owens_t, signed(1e-8, 30), signed(1e-8, 5))
special("gamma", mp.gamma, signed(1e-30, 170))
special("gamma (complex)", mp.gamma, plane(1e-8, 100))
special("gammaln", lambda x: mp.log(abs(mp.gamma(x))), signed(1e-30, 1e5))
special("loggamma (complex)", mp.loggamma, plane(1e-8, 1e8))
special("multigammaln", lambda a: mp.log(mp.pi**1.5 * mp.gamma(a) * mp.gamma(a - 0.5) * mp.gamma(a - 1)),
        positive(1.001, 1e5))
special("factorial", mp.factorial, positive(1e-3, 170))
special("digamma", mp.digamma, signed(1e-30, 1e5))
special("polygamma", lambda n, x: mp.psi(int(n), x), whole(0, 20), signed(1e-8, 200))
special("zeta", mp.extradps(160)(mp.zeta), positive(1.001, 50), positive(1e-4, 1e3))
special("zeta (Riemann)", mp.zeta, signed(1e-3, 200))
special("beta", mp.beta, signed(1e-8, 100), positive(1e-8, 1e15))
special("betaln", log_of(mp.beta), positive(1e-8, 1e15), positive(1e-8, 1e15))
special("poch", mp.rf, signed(1e-8, 1e4), signed(1e-3, 50))
special("comb", mp.binomial, positive(1, 1e6), derived("0 to the first", lambda rng, n: n * rng.random(n.shape) ** 4))
special("gammainc", gamma_p, positive(1e-8, 1e4), about_first())
special("gammaincc", gamma_q, positive(1e-8, 1e4), about_first())
special("gammaincinv", lambda a, p: gamma_ppf(p, a), SHAPE, PROBABILITY)
special("betainc", beta_p, SHAPE, SHAPE, PROBABILITY)
special("betaincinv", lambda a, b, p: beta_ppf(p, a, b), SHAPE, SHAPE, PROBABILITY)
special("exp1", mp.e1, positive(1e-30, 700))
special("expi", mp.ei, signed(1e-30, 700))
special("expn", lambda n, x: mp.expint(int(n), x), whole(0, 100), positive(1e-30, 700))
special("sici[0]", mp.si, signed(1e-30, 1e12))
special("sici[1]", mp.ci, positive(1e-30, 1e12))
special("spence", lambda x: mp.re(mp.polylog(2, 1 - x)), positive(1e-10, 1e30))
special("i0", lambda x: mp.besseli(0, x), signed(1e-10, 713))
special("i1", lambda x: mp.besseli(1, x), signed(1e-30, 713))
special("i0e", lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), signed(1e-10, 1e20))
special("i1e", lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), signed(1e-30, 1e20))
special("j0", mp.j0, signed(1e-10, 1e8))
special("j1", mp.j1, signed(1e-30, 1e8))
special("y0", lambda x: mp.bessely(0, x), positive(1e-30, 1e8))
special("y1", lambda x: mp.bessely(1, x), positive(1e-30, 1e8))
special("jv", mp.besselj, ORDER, ARGUMENT)
special("yv", mp.bessely, ORDER, ARGUMENT)
special("iv", mp.besseli, ORDER, ARGUMENT)
special("ive", lambda v, x: mp.besseli(v, x) * mp.exp(-x), ORDER, ARGUMENT)
special("kv", mp.besselk, ORDER, ARGUMENT)
special("kve", lambda v, x: mp.besselk(v, x) * mp.exp(x), ORDER, ARGUMENT)
special("spherical_jn", spherical(mp.besselj), whole(0, 1000), positive(1e-30, 1e4))
special("spherical_jn (complex)", spherical(mp.besselj), whole(0, 1000), plane(1e-8, 600))
special("spherical_yn", spherical(mp.bessely), whole(0, 1000), positive(1e-30, 1e4))
special("spherical_yn (complex)", spherical(mp.bessely), whole(0, 1000), plane(1e-8, 600))
special("hyp1f1", mp.hyp1f1, signed(1e-3, 50), signed(1e-3, 50), signed(1e-8, 1e4))
special("hyp2f1", mp.hyp2f1, signed(1e-3, 20), signed(1e-3, 20), signed(1e-3, 20),
        derived("-1e6 to 1 - 1e-6", lambda rng, a, b, c: 1 - 10 ** (6 * rng.uniform(-1, 1, a.shape) ** 3)))
special("lambertw", lambda z, k: mp.lambertw(z, int(k)), plane(1e-30, 1e30), whole(-1, 5))
special("sph_harm_y", lambda n, m, theta, phi: mp.spherharm(int(n), int(m), theta, phi), whole(0, 60),
        derived("-n to n, whole", lambda rng, n: rng.integers(-n, n + 1), False), between(0, 3.14), between(-3, 3))
special("expit", mp.sigmoid, signed(1e-10, 700))
special("logit", lambda p: mp.log(p / (1 - p)), PROBABILITY)
special("entr", lambda x: -x * mp.log(x), POSITIVE)
special("xlogy", lambda x, y: x * mp.log(y), ANY, POSITIVE)
special("xlog1py", lambda x, y: x * mp.log1p(y), ANY, POSITIVE)
special("rel_entr", lambda p, q: p * mp.log(p / q), POSITIVE, POSITIVE)
special("kl_div", lambda p, q: p * mp.log(p / q) - p + q, positive(1e-8, 1e8), about_first())
special("boxcox", lambda x, power: mp.expm1(power * mp.log(x)) / power, POSITIVE, signed(1e-10, 10))
special("boxcox1p", lambda x, power: mp.expm1(power * mp.log1p(x)) / power, POSITIVE, signed(1e-10, 10))

distribution("norm", [signed(1e-8, 1e8)], mp.npdf, mp.ncdf, lambda x: mp.ncdf(-x), norm_ppf, also=TAILS)
distribution("cauchy", [ANY], lambda x: 1 / (mp.pi * (1 + x * x)), lambda x: mp.atan2(1, -x) / mp.pi,
             lambda x: mp.atan2(1, x) / mp.pi, lambda p: -mp.cot(mp.pi * p), also=TAILS)
distribution("expon", [positive(1e-30, 1e8)], lambda x: mp.exp(-x), lambda x: -mp.expm1(-x), lambda x: mp.exp(-x),
             lambda p: -mp.log1p(-p), also=TAILS)
distribution("laplace", [signed(1e-8, 1e8)], lambda x: mp.exp(-abs(x)) / 2,
             lambda x: mp.exp(x) / 2 if x < 0 else 1 - mp.exp(-x) / 2)
distribution("logistic", [signed(1e-8, 1e8)], lambda x: mp.sigmoid(x) * mp.sigmoid(-x), mp.sigmoid,
             lambda x: mp.sigmoid(-x), lambda p: mp.log(p / (1 - p)), also="cdf sf")
distribution("gumbel_r", [signed(1e-8, 500)], lambda x: mp.exp(-x - mp.exp(-x)), lambda x: mp.exp(-mp.exp(-x)),
             lambda x: -mp.expm1(-mp.exp(-x)), lambda p: -mp.log(-mp.log(p)), also=TAILS)
distribution("gumbel_l", [signed(1e-8, 500)], lambda x: mp.exp(x - mp.exp(x)), lambda x: -mp.expm1(-mp.exp(x)),
             lambda x: mp.exp(-mp.exp(x)), lambda p: mp.log(-mp.log1p(-p)), also=TAILS)
distribution("uniform", [PROBABILITY], lambda x: mp.mpf(1), lambda x: x, ppf=lambda p: p)
distribution("pareto", [positive(1.001, 1e30), positive(0.01, 100)], lambda x, b: b * x ** (-b - 1),
             lambda x, b: 1 - x**-b, lambda x, b: x**-b, lambda p, b: (1 - p) ** (-1 / b), also=TAILS)
distribution("gamma", [positive(1e-3, 1e4), about_first()], gamma_pdf, lambda x, a: gamma_p(a, x),
             lambda x, a: gamma_q(a, x), also="logsf")
distribution("chi2", [positive(1e-3, 1e4), about_first()], lambda x, df: gamma_pdf(x / 2, df / 2) / 2)
distribution("beta", [PROBABILITY, SHAPE, SHAPE], beta_pdf, lambda x, a, b: beta_p(a, b, x),
             lambda x, a, b: beta_q(a, b, x), also="logcdf")
distribution("t", [signed(1e-8, 1e30), positive(0.1, 1e3)], t_pdf, ppf=t_ppf)
distribution("gennorm", [signed(1e-8, 100), positive(0.1, 20)],
             lambda x, b: b * mp.exp(-abs(x) ** b) / (2 * mp.gamma(1 / b)),
             lambda x, b: gamma_q(1 / b, abs(x) ** b) / 2 if x < 0 else 1 - gamma_q(1 / b, x**b) / 2)
distribution("vonmises", [signed(1e-4, 10), positive(1e-8, 1e6)],
             lambda x, kappa: mp.exp(kappa * mp.cos(x)) / (2 * mp.pi * mp.besseli(0, kappa)))
distribution("wrapcauchy", [between(0, 6.28), PROBABILITY],
             lambda x, c: (1 - c * c) / (2 * mp.pi * (1 + c * c - 2 * c * mp.cos(x))))
distribution("truncnorm", [signed(1e-3, 30),
                           derived("1e-3 to 10 less", lambda rng, x: x - 10 ** rng.uniform(-3, 1, x.shape)),
                           derived("1e-3 to 10 more", lambda rng, x, a: x + 10 ** rng.uniform(-3, 1, x.shape))],
             lambda x, a, b: mp.npdf(x) / normal_mass(a, b), lambda x, a, b: normal_mass(a, x) / normal_mass(a, b),
             lambda x, a, b: normal_mass(x, b) / normal_mass(a, b), also="cdf logsf")
COUNT = whole(0, 10**5)
TRIALS = derived("up to 1e5 more", lambda rng, k: k.astype(int) + COUNT.draw(rng, k.size, []), False)
distribution("bernoulli", [whole(0, 1), PROBABILITY], lambda k, p: p if k else 1 - p, kind="pmf")
distribution("geom", [whole(1, 10**5), PROBABILITY], lambda k, p: p * (1 - p) ** (k - 1), kind="pmf")
distribution("binom", [COUNT, TRIALS, PROBABILITY],
             lambda k, n, p: mp.binomial(n, k) * p**k * (1 - p) ** (n - k), kind="pmf")
distribution("nbinom", [COUNT, SHAPE, PROBABILITY],
             lambda k, n, p: mp.binomial(k + n - 1, k) * p**n * (1 - p) ** k, kind="pmf")
distribution("betabinom", [COUNT, TRIALS, SHAPE, SHAPE],
             lambda k, n, a, b: mp.binomial(n, k) * mp.beta(k + a, n - k + b) / mp.beta(a, b), kind="pmf")
distribution("poisson", [whole(1, 10**4), about_first()], lambda k, mu: gamma_pdf(mu, k + 1), kind="pmf")
member("poisson.entropy", poisson_entropy, positive(1e-8, 500))
member("dirichlet.logpdf", lambda x, y, a, b, c: mp.log(beta_pdf(x, a, b + c) * beta_pdf(y / (1 - x), b, c) / (1 - x)),
       positive(1e-8, 0.45), positive(1e-8, 0.45), SHAPE, SHAPE, SHAPE)
member("multinomial.logpmf", lambda i, j, p: mp.log(mp.binomial(i + j, i) * p**i * (1 - p) ** j),
       whole(1, 10**5), whole(1, 10**5), between(0, 1))
member("multivariate_normal.logpdf",
       lambda x, y, r: -(x * x - 2 * r * x * y + y * y) / (2 - 2 * r * r) - mp.log(2 * mp.pi * mp.sqrt(1 - r * r)),
       signed(1e-8, 1e8), signed(1e-8, 1e8), between(-0.95, 0.95))
special("linalg.logm", corner_of_logm, *[positive(0.1, 50)] * 4)
special("ndimage.gaussian_filter", blurred, positive(0.3, 5), ANY)
special("ndimage.map_coordinates", cubic_spline, between(-20, 30), ANY)
# fmt: on
