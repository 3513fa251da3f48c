"""NumPy's one special function."""

from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote
from mini_jax.lax._special_bessel import modified_bessel

__all__ = ["i0"]

_i0_p = modified_bessel("bessel_i0", 0, scaled=False)


def i0(x: ArrayLike) -> Array:
    """Returns the modified Bessel function of the first kind and order zero."""
    (x,) = promote("i0", x, at_least=INEXACT)
    if x.aval.kind == "c":
        raise ValueError(f"i0 takes real numbers, not {x.dtype}.")
    return _i0_p(x)
