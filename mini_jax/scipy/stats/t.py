"""Student's t distribution with `df` degrees of freedom."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax.lax._special_logs import log_beta
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import where
from mini_jax.scipy import special
from mini_jax.scipy.special._incomplete import beta_log_odds
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import log1p_square

__all__ = ["logpdf", "pdf", "ppf"]

_NORMAL = 1e20  # With more degrees of freedom than this, it is the normal distribution to full precision.


def _logpdf(z: Array, df: Array) -> Array:
    df = where(df == math.inf, _NORMAL, df)
    return -log_beta(df / 2, ops.full_like(df, 0.5)) - ops.log(df) / 2 - (df + 1) / 2 * log1p_square(z * ops.rsqrt(df))


def _ppf(q: Array, df: Array) -> Array:
    tail = 2 * ops.min(q, 1 - q)
    log_odds = beta_log_odds(df / 2, ops.full_like(df, 0.5), where(df > _NORMAL, 1, tail), 1 - tail)
    return where(df > _NORMAL, special.ndtri(q), ops.sign(q - 0.5) * ops.sqrt(df) * ops.exp(-log_odds / 2))


_logpdf_p = Special("t_logpdf", _logpdf)
_ppf_p: Special = Special(
    "t_ppf",
    _ppf,
    slopes={0: lambda q, df: ops.exp(-_logpdf_p(_ppf_p(q, df), df))},
    is_delicate=True,
)

_t = Family("t", "df")
logpdf, pdf = _t.density(_logpdf_p)
ppf = _t.quantile("ppf", _ppf_p)
