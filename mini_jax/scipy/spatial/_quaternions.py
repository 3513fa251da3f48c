"""Unit quaternions `(x, y, z, w)` along a last axis, and the other ways to write a rotation.

No branch, taken or not, divides by zero or takes the root of it, so derivatives of any order are right at no rotation.
"""

import math

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._staged.fused import fused

# Series, highest power first: sin(t) / t and cos(t) in t², for t² < 1/16; and atan(t) / t in t², for t² < 1/100.
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6, -1, -1)]
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(6, -1, -1)]
_ATANC = [(-1) ** k / (2 * k + 1) for k in range(8, -1, -1)]


def _series(coefficients: list[float], x: Array) -> Array:
    return jnp.polyval(jnp.array(coefficients, x.dtype), x)


def _square(v: Array) -> Array:
    return jnp.sum(v * v, -1, keepdims=True)


def _root(square: Array) -> Array:
    """`sqrt`, with slope 0 at 0."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


@fused()
def normalised(q: Array) -> Array:
    q = q / ops.stop_gradient(jnp.max(jnp.abs(q), -1, keepdims=True))  # Or the squares could overflow.
    return q / jnp.sqrt(_square(q))


@fused()
def canonical(q: Array) -> Array:
    """Of `q` and `-q`, which are one rotation, returns that whose first non-zero among w, x, y, z is positive."""
    x, y, z, w = jnp.unstack(q, axis=-1)
    leading = jnp.where(w != 0, w, jnp.where(x != 0, x, jnp.where(y != 0, y, z)))
    return jnp.where(leading[..., None] < 0, -q, q)


@fused()
def inverse(q: Array) -> Array:
    return jnp.concatenate([-q[..., :3], q[..., 3:]], -1)


@fused()
def compose(p: Array, q: Array) -> Array:
    """Returns the rotation that applies `q` and then `p`."""
    (u, a), (v, b) = (jnp.split(x, [3], -1) for x in jnp.broadcast_arrays(p, q))
    return jnp.concatenate([a * v + b * u + jnp.cross(u, v), a * b - jnp.sum(u * v, -1, keepdims=True)], -1)


@fused()
def from_rotvec(rotvec: Array) -> Array:
    square = _square(rotvec / 2)
    small = square < 1 / 16
    near, angle = jnp.where(small, square, 0), jnp.sqrt(jnp.where(small, 1, square))
    sinc = jnp.where(small, _series(_SINC, near), jnp.sin(angle) / angle)
    return jnp.concatenate([sinc * rotvec / 2, jnp.where(small, _series(_COS, near), jnp.cos(angle))], -1)


@fused()
def to_rotvec(q: Array) -> Array:
    v, w = jnp.split(canonical(q), [3], -1)
    square = _square(v)
    small = square < w * w / 100
    cosine, sine = jnp.where(small, w, 1), jnp.sqrt(jnp.where(small, 1, square))
    near = _series(_ATANC, jnp.where(small, square, 0) / cosine**2) / cosine
    return 2 * v * jnp.where(small, near, jnp.arctan2(sine, w) / sine)


@fused()
def magnitude(q: Array) -> Array:
    return 2 * jnp.arctan2(_root(_square(q[..., :3]))[..., 0], jnp.abs(q[..., 3]))


@fused()
def from_mrp(mrp: Array) -> Array:
    return jnp.concatenate([2 * mrp, 1 - _square(mrp)], -1) / (1 + _square(mrp))


@fused()
def to_mrp(q: Array) -> Array:
    v, w = jnp.split(canonical(q), [3], -1)
    return v / (1 + w)


def _matrix(rows: list[list[Array]]) -> Array:
    return jnp.stack([jnp.stack(row, -1) for row in rows], -2)


@fused()
def from_matrix(m: Array) -> Array:
    """The table is 4 q qᵀ, so each row is a multiple of q. That with the largest diagonal entry is most exact."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (jnp.unstack(row, axis=-1) for row in jnp.unstack(m, axis=-2))
    table = _matrix(
        [
            [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
            [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
            [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
            [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
        ]
    )
    best = jnp.argmax(jnp.diagonal(table, 0, -2, -1), -1)
    return normalised(jnp.take_along_axis(table, best[..., None, None], -2)[..., 0, :])


@fused()
def to_matrix(q: Array) -> Array:
    x, y, z, w = jnp.unstack(q, axis=-1)
    return _matrix(
        [
            [w * w + x * x - y * y - z * z, 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), w * w - x * x + y * y - z * z, 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), w * w - x * x - y * y + z * z],
        ]
    )


@fused()
def rotate(q: Array, vectors: Array) -> Array:
    return jnp.sum(ops.mul(to_matrix(q), vectors[..., None, :]), -1)


@fused("axes", "intrinsic")
def from_euler(angles: Array, axes: tuple[int, ...], intrinsic: bool) -> Array:
    turns = [
        jnp.stack([jnp.sin(half) if i == axis else jnp.zeros_like(half) for i in range(3)] + [jnp.cos(half)], -1)
        for axis, half in zip(axes, jnp.unstack(angles / 2, axis=-1))
    ]
    q = turns[0]
    for turn in turns[1:]:
        q = compose(q, turn) if intrinsic else compose(turn, q)
    return q


@fused("axes", "intrinsic")
def to_euler(q: Array, axes: tuple[int, ...], intrinsic: bool) -> Array:
    """The method of Bernardes and Viollet (2022). In gimbal lock the last angle is 0."""
    i, j, k = axes[::-1] if intrinsic else axes
    is_proper, k = i == k, 3 - i - j
    sign = (i - j) * (j - k) * (k - i) // 2
    a, b, c, d = q[..., 3], q[..., i], q[..., j], sign * q[..., k]
    if not is_proper:
        a, b, c, d = a - c, b + d, c + a, d - b
    cosine, sine = _root(a * a + b * b), _root(c * c + d * d)
    tolerance = max(5e-8, 4 * float(dtypes.finfo(q.dtype).eps))
    lacks_sum, lacks_gap = cosine <= tolerance, sine <= tolerance
    half_sum, half_gap = jnp.arctan2(b, jnp.where(lacks_sum, 1, a)), jnp.arctan2(d, jnp.where(lacks_gap, 1, c))
    mirror = 1 if intrinsic else -1
    half_sum = jnp.where(lacks_sum, mirror * half_gap, half_sum)
    half_gap = jnp.where(lacks_gap, mirror * half_sum, half_gap)
    first, second, third = half_sum - half_gap, 2 * jnp.arctan2(sine, cosine), half_sum + half_gap
    if not is_proper:
        second, third = second - math.pi / 2, sign * third
    angles = jnp.stack([third, second, first] if intrinsic else [first, second, third], -1)
    return jnp.where(jnp.abs(angles) > math.pi, angles - 2 * math.pi * jnp.sign(angles), angles)


@fused()
def mean(q: Array, weights: Array) -> Array:
    """Returns the leading eigenvector of the weighted sum of `q qᵀ`.

    The other eigenvalues often coincide, where `eigh` has no derivative. So it is held constant, and Newton steps,
    which move the result only by rounding, supply the derivatives: one order each.
    """
    moments = jnp.sum(weights[:, None, None] * q[:, :, None] * q[:, None, :], 0)
    values, vectors = jnp.linalg.eigh(ops.stop_gradient(moments))
    others, best, gaps = vectors[:, :3], vectors[:, 3], values[3] - values[:3]
    gaps = jnp.where(gaps > 16 * float(dtypes.finfo(q.dtype).eps) * values[3], gaps, math.inf)
    for _ in range(3):
        image = moments @ best
        best = normalised(best + others @ ((image - (best @ image) * best) @ others / gaps))
    return best
