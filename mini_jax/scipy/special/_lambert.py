"""Lambert's W function."""

import math

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import epsilon, iterate, polynomial, where
from mini_jax.scipy.special._arguments import inexact

__all__ = ["lambertw"]

# W about its branch point, in powers of ±√(2ez + 2).
_BRANCH_SERIES = [-1, 1, -1 / 3, 11 / 72, -43 / 540, 769 / 17280, -221 / 8505]


def _lambertw(z: Array, branch: Array) -> Array:
    k, x, y = ops.real(branch), ops.real(z), ops.imag(z)
    z = ops.complex(x, where(y == 0, 0, y))  # The cut belongs to the upper side.
    root = ops.sqrt(2 * math.e * z + 2)
    touches = (k == 0) | (k == where(y < 0, 1, ops.full_like(k, -1)))
    logarithm = ops.log(z) + 2j * math.pi * k
    asymptotic = logarithm - ops.log(logarithm)
    guess = where((k == -1) & (y == 0) & (x < 0) & (x > -1 / math.e), ops.complex(ops.log(-x) - 1, 0), asymptotic)
    # Winitzki's approximation (2003) is within a percent on all of the principal branch.
    rise = 2 * ops.log(1 + 0.8842 * root)
    principal = (rise - ops.log(1 + 0.9294 * ops.log(1 + 0.5106 * root)) - 1.213) / (1 + 1 / (rise + 4.688))
    guess = where((k == 0) & (abs(z) < 1e10), where(abs(z) < 0.1, z, principal), guess)
    guess = where(touches & (abs(root) < 1), polynomial(where(k == 0, root, -root), _BRANCH_SERIES), guess)

    def halley(n: Array, w: Array) -> tuple:
        half = ops.exp(-w / 2)
        residual = w - z * half * half
        change = residual / (w + 1 - (w + 2) * residual / (2 * w + 2))
        return ~(abs(change) > abs(w) * epsilon(x) ** 0.5), w - change

    regular = (z != 0) & ops.is_finite(abs(z))
    (w,) = iterate(halley, [guess], regular & ~(touches & (abs(root) < 0.01)), 50)
    singular = where(z == 0, where(k == 0, z, -math.inf), ops.complex(abs(z), ops.atan2(y, x) + math.tau * k))
    return where(regular, w, singular)


def _slope(z: Array, branch: Array) -> Array:
    return 1 / (z + ops.exp(_lambertw_p(z, branch)))


_lambertw_p = Special("lambertw", _lambertw, slopes={0: _slope, 1: None}, kinds=dtypes.COMPLEX)


def lambertw(z: ArrayLike, k: ArrayLike = 0, tol: float = 1e-8) -> Array:
    """Returns the `w` with `w * exp(w) = z` on branch `k`, to full precision whatever `tol` is.

    As in SciPy the result is complex; take `.real` for a real `z` above -1/e on branch 0.
    """
    (z,), k = inexact("lambertw", z), as_array(k, "lambertw", 1)
    if k.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"lambertw: the branch k must be an integer, not {k.dtype}.")
    return _lambertw_p(*[ops.convert(x, dtypes.to_complex(z.dtype)) for x in (z, k)])
