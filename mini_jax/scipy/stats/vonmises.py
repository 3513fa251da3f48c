"""Von Mises's distribution on the circle, about the angle zero."""

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax.lax._special_logs import LOG_TAU
from mini_jax.lax._special_series import where
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family

__all__ = ["logpdf", "pdf"]


def _logpdf(x: Array, kappa: Array) -> Array:
    log_scaled_norm = where(kappa < 1, ops.log(special.i0(kappa)) - kappa, ops.log(special.i0e(kappa)))
    return -2 * kappa * ops.sin(x / 2) ** 2 - log_scaled_norm - LOG_TAU


logpdf, pdf = Family("vonmises", "kappa", valid=lambda kappa: kappa >= 0, placement=()).density(_logpdf)
