"""Polynomials, as vectors of coefficients with the highest power first."""

import functools
import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.tracing import concrete
from mini_jax._core.types import broadcast_shapes, canonicalize_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, in_32_bits, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax._length import yardstick
from mini_jax.numpy._mixed_integers import difference

__all__ = ["poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval", "roots"]

# A recurrence over more coefficients than this is a loop, so that it compiles quickly.
_LONGEST_UNROLLED = 16


def _recur(step: Any, state: Array, items: Array, unroll: int = 1) -> Array:
    """Returns the state after `state = step(state, item)` for each item."""
    if len(items) > max(unroll, _LONGEST_UNROLLED):
        return lax.scan(lambda state, item: (step(state, item), None), state, items, unroll=unroll)[0]
    for item in items:
        state = step(state, item)
    return state


def _vectors(caller: str, *args: ArrayLike) -> list[Array]:
    arrays = promote_dtypes(caller, *args, at_least=INEXACT)
    for p in arrays:
        if p.ndim > 1:
            raise ValueError(f"{caller} takes a vector of coefficients, not {p.aval}; vmap it over several.")
    return [jnp.ravel(ops.convert(p, p.dtype)) for p in arrays]


def _order(caller: str, m: Any) -> int:
    m = canonicalize_dim(concrete(m, f"{caller} needs its order or degree; make that static."), f"{caller}: the order")
    if m < 0:
        raise ValueError(f"{caller}: an order or degree cannot be {m}.")
    return m


def _padded(p: Array, before: int, after: int = 0) -> Array:
    return ops.pad(p, ops.full_like(p, 0, ()), [(before, after, 0)] + [(0, 0, 0)] * (p.ndim - 1))


def _trimmed(caller: str, p: Array, tolerance: Any = 0) -> Array:
    """Drops the leading coefficients that are no larger than `tolerance`."""
    why = f"The length of {caller}'s result depends on where the leading zeros end; turn off their removal."
    return p[int(np.cumprod(concrete(jnp.abs(p) <= tolerance, why)).sum()) :]


def _aligned(caller: str, a1: ArrayLike, a2: ArrayLike) -> list[Array]:
    arrays = [p if p.ndim else p[None] for p in promote_dtypes(caller, a1, a2)]
    longest = max(arrays, key=lambda p: p.shape[0])
    if any(p.ndim > longest.ndim for p in arrays):
        raise ValueError(f"{caller}: with more axes, the shorter polynomial does not fit into {longest.aval}.")
    size, *rest = longest.shape
    return [_padded(jnp.broadcast_to(p, (p.shape[0], *rest)), size - p.shape[0]) for p in arrays]


@fused()
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Returns the sum of two polynomials."""
    return jnp.add(*_aligned("polyadd", a1, a2))


@fused()
def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Returns the difference of two polynomials."""
    return jnp.subtract(*_aligned("polysub", a1, a2))


def polymul(a1: ArrayLike, a2: ArrayLike, *, trim_leading_zeros: bool = False) -> Array:
    """Returns the product of two polynomials. `trim_leading_zeros` does as NumPy does, but not under `jit`."""
    factors = [_trimmed("polymul", p) if trim_leading_zeros else p for p in _vectors("polymul", a1, a2)]
    first, second = (p if p.size else _padded(p, 1) for p in factors)
    return jnp.convolve(first, second)


@fused()
def _long_division(u: Array, v: Array) -> tuple[Array, Array]:
    count = u.size - v.size + 1
    if count <= 0:
        return ops.full_like(u, 0, (1,)), u

    def step(state: Array, _: Array) -> Array:
        """What is left of `u` moves to the front, and the quotient's next coefficient joins at the back."""
        term = state[:1] / v[:1]
        return ops.concatenate([state[1 : v.size] - term * v[1:], state[v.size :], term])

    remainder, quotient = ops.split(_recur(step, u, u[:count]), [v.size - 1, count])
    cancelled = ops.select(jnp.isfinite(quotient), ops.full_like(u, 0, ()), math.nan)
    return quotient, ops.concatenate([cancelled, remainder])


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Array, Array]:
    """Returns the quotient, and the remainder with the length of `u`.

    `trim_leading_zeros` drops the remainder's leading coefficients that are zero to rounding, but not under `jit`.
    """
    u, v = _vectors("polydiv", u, v)
    if v.size == 0:
        raise ValueError("polydiv: the divisor has no coefficients.")
    quotient, remainder = _long_division(u, v)
    if trim_leading_zeros:
        scale = jnp.minimum(jnp.max(jnp.abs(u), initial=0), 1)
        remainder = _trimmed("polydiv", remainder, math.sqrt(dtypes.finfo(u.dtype).eps) * scale)
    return quotient, remainder


@fused("unroll")
def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """Returns the polynomial's values at `x`, by Horner's rule. A long one is a loop of `unroll` steps at a time."""
    p, x = promote_dtypes("polyval", p, x, at_least=dtypes.NUMBER)
    if p.ndim == 0:
        raise ValueError("polyval takes a vector of coefficients, not one number.")
    p, x = ops.convert(p if len(p) else _padded(p, 1), p.dtype), ops.convert(x, x.dtype)

    def horner(p: Array, x: Array) -> Array:
        start = ops.broadcast_to(p[0], broadcast_shapes([p.shape[1:], x.shape], "polyval"))
        return _recur(lambda value, coefficient: ops.add(ops.mul(value, x), coefficient), start, p[1:], unroll)

    return in_32_bits(horner, p, x)


def _powers(p: Array, highest: int) -> Array:
    """Returns `highest, highest - 1, ...`, one for each coefficient of `p`."""
    return from_numpy((highest - np.arange(len(p))).reshape((len(p),) + (1,) * (p.ndim - 1)), p.dtype)


@fused("m")
def polyder(p: ArrayLike, m: int = 1) -> Array:
    """Returns the polynomial's `m`-th derivative."""
    (p,) = promote_dtypes("polyder", p, at_least=INEXACT)
    for _ in range(min(_order("polyder", m), len(p))):
        p = p[:-1] * _powers(p[:-1], len(p) - 1)
    return p


@fused("m")
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Array:
    """Returns the polynomial's `m`-th antiderivative. `k` is one constant for every integration, or one for each."""
    m = _order("polyint", m)
    p, constants = _vectors("polyint", p, 0 if k is None else jnp.asarray(k))
    if constants.size not in (1, m):
        raise ValueError(f"polyint: {m} integrations take one constant or {m}, not {constants.size}.")
    for constant in jnp.broadcast_to(constants, (m,)):
        p = ops.concatenate([p / _powers(p, len(p)), constant[None]])
    return p


@fused()
def poly(seq_of_zeros: ArrayLike) -> Array:
    """Returns the polynomial with these roots and leading coefficient 1; for a square matrix, the characteristic one.

    It is complex if the roots are, and always for a matrix.
    """
    (zeros,) = promote_dtypes("poly", seq_of_zeros, at_least=INEXACT)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] != 0:
        zeros = jnp.linalg.eigvals(zeros)
    if zeros.ndim > 1:
        raise ValueError(f"poly takes a vector of roots or a square matrix, not {zeros.aval}.")
    if zeros.size == 0:
        return ops.scalar(1, zeros.dtype)
    start = _padded(ops.full((1,), 1, zeros.dtype), 0, zeros.size)
    return _recur(lambda p, zero: p - zero * _padded(p, 1, -1), start, jnp.ravel(zeros))


@fused()
def _roots(p: Array) -> Array:
    """Leading zeros are rolled to the end, where they add roots at 0, which are then replaced by NaN."""
    degree = p.size - 1
    missing = ops.select(jnp.any(p != 0), jnp.argmax(p != 0), degree)
    p = ops.select(jnp.any(p != 0), jnp.roll(p, -missing), 1)
    found = jnp.linalg.eigvals(ops.concatenate([-p[None, 1:] / p[0], jnp.eye(degree - 1, degree, dtype=p.dtype)]))
    found = ops.select(missing > 0, ops.sort([found == 0, found], 0)[1], found)
    return ops.select(jnp.arange(degree) < degree - missing, found, complex(math.nan, math.nan))


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """Returns the polynomial's roots, always as complex numbers.

    Under `jit`, turn off `strip_zeros`; each leading zero then adds a NaN at the end.
    """
    (p,) = _vectors("roots", p)
    p = _trimmed("roots", p) if strip_zeros else p
    return _roots(ops.convert(p, ops.accumulator(p.dtype))) if p.size > 1 else jnp.zeros(0, dtypes.to_complex(p.dtype))


def _fit(x: Array, y: Array, weights: Array, terms: int, rcond: float) -> list[Array]:
    """Returns the coefficients for each column of `y`, their unscaled covariance, the residuals, rank and spectrum."""
    design = jnp.vander(x, terms) * weights[:, None]
    scales = ops.convert(jnp.linalg.norm(design, axis=0), x.dtype)
    scales = ops.select(scales == 0, 1, scales)
    design = design / scales[None]
    solution, *diagnostics = jnp.linalg.lstsq(design, y * weights[:, None], rcond)
    inverse = jnp.linalg.inv(jnp.matmul(design.T, design, precision="highest")) / jnp.outer(scales, scales)
    return [solution / scales[:, None], inverse, *diagnostics]


def _fit_about_the_middle(x: Array, y: Array, weights: Array, terms: int) -> list[Array]:
    """`_fit` in powers of the distance from the mean of `x`, which stay distinct when `x` is far from zero."""
    shares = ops.convert(ops.stop_gradient(jnp.abs(weights)), y.dtype)
    origin, level = (ops.stop_gradient(jnp.average(ops.convert(z, y.dtype), 0, shares)) for z in (x, y))
    middle = ops.convert(origin, x.dtype if x.aval.kind in dtypes.INTEGER else y.dtype)
    x, origin = difference(x, middle, y.dtype), ops.convert(middle, y.dtype)
    unit = ops.convert(yardstick(jnp.max(jnp.abs(x))), x.dtype)
    rcond = min(x.size, 64) * float(dtypes.finfo(x.dtype).eps)
    p, inverse, *diagnostics = _fit(x / unit, y - level[None], weights, terms, rcond)
    powers = [_padded(ops.full((1,), 1, x.dtype), terms - 1)]  # Each power of that distance, as a polynomial in x.
    for _ in range(terms - 1):
        powers.append((_padded(powers[-1], -1, 1) - origin * powers[-1]) / unit)
    basis, product = ops.stack(powers[::-1], 1), functools.partial(jnp.matmul, precision="highest")
    return [product(basis, p).at[-1].add(level), product(product(basis, inverse), basis.T), *diagnostics]


@fused("deg", "rcond", "full", "cov")
def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Any:
    """Returns the polynomial of degree `deg` that fits the points, or each column of `y`, by least squares.

    `full` adds the residuals, rank, singular values and `rcond`; otherwise `cov` adds the coefficients' covariance.
    A badly conditioned fit gives no warning.
    """
    dtype = promote_dtypes("polyfit", x, y, at_least=INEXACT)[0].dtype
    points = as_array(x, "polyfit")
    x, y = (ops.convert(z, ops.accumulator(dtype)) for z in as_arrays("polyfit", x, y))
    terms = _order("polyfit", deg) + 1
    weights = ops.full_like(x, 1) if w is None else ops.convert(as_array(w, "polyfit"), x.dtype)
    if x.ndim != 1 or x.size == 0 or y.ndim > 2 or not y.shape[:1] == weights.shape == x.shape:
        raise TypeError(
            f"polyfit: each point of the vector x needs a row of y and a weight; got {x.aval} and {y.aval}."
        )
    given = None if rcond is None else float(concrete(rcond, "polyfit needs rcond."))
    rcond = x.size * float(dtypes.finfo(x.dtype).eps) if given is None else given
    columns = y[:, None] if y.ndim == 1 else y
    *found, singular_values = _fit(x, columns, weights, terms, rcond)
    if given is None:  # Where many polynomials fit equally well, NumPy's choice among them stands.
        *better, _ = _fit_about_the_middle(points, columns, weights, terms)
        found = [ops.select(better[-1] == terms, *pair) for pair in zip(better, found)]
    p, inverse, residuals, rank = found
    p = ops.convert(p[:, 0] if y.ndim == 1 else p, dtype)
    if full:
        return p, residuals, rank, singular_values, jnp.asarray(rcond)
    if not cov:
        return p
    if cov != "unscaled" and x.size <= terms:
        raise ValueError(f"polyfit: {x.size} points leave no residual to scale the covariance of {terms} coefficients.")
    noise = 1 if cov == "unscaled" else ops.convert(residuals, x.dtype) / (x.size - terms)
    covariance = ops.convert(ops.mul(inverse[..., None], noise), dtype)
    return p, covariance[..., 0] if y.ndim == 1 else covariance
