"""Cases for the special functions. `Special` has one set of rules for all, so only a few are checked in float64."""

import numpy as np
from support import data, edges

from mini_jax import lax
from mini_jax.lax._special_series import negligible, sin_pi
from mini_jax.scipy import special, stats
from primitive_cases import case


def uniform(low, high, *shape, dtype="float32"):
    return data(*shape, dtype=dtype, low=low, high=high)


X = uniform(0.1, 0.9, 2, 3, dtype="float64")
CASES = [
    *(case(name, getattr(lax, name), X) for name in "erf erfc erf_inv lgamma digamma".split()),
    case("erf-edges", lambda x: [lax.erf(x), lax.erfc(x), lax.erf_inv(x)], edges()),
    case("gammaln", special.gammaln, X),
    case("lgamma-edges", lax.lgamma, edges()),
    case("erf_inv-tails", lax.erf_inv, 1 - np.float32([1e-2, 1e-3, 1e-7])),
    case("xlogy", lambda x, y: [special.xlogy(x, y), special.xlog1py(x, y)], X, X[0] + 1),
    case("logit", special.logit, uniform(0.1, 0.9, 5, dtype="float64")),
    case("sin_pi", sin_pi, X),
    case("one_minus_square", lax.one_minus_square, X),
    case("fma", lax.fma, X, X[::-1], uniform(1, 2, 1, 3, dtype="float64")),
    case("negligible", negligible, np.float32([1e-12, 1, 0]), np.float32([1, 1, 0])),
    case("two-operands", special.rel_entr, X, uniform(1, 2, 2, 1, dtype="float64")),
    case("complex", special.wofz, data(2, dtype="complex128")),
    case("logpdf", lambda x: [stats.logistic.logpdf(x), stats.gumbel_r.logpdf(x)], X),
]
