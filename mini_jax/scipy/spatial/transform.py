"""Rotations in three dimensions."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax import random
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax.scipy.spatial import _quaternions as quaternions

__all__ = ["Rotation", "Slerp"]


def _floats(caller: str, data: Any, *trailing: int) -> Array:
    """Returns data as real floats, whose shape must end in `trailing`."""
    x = jnp.asarray(data)
    if x.aval.kind == "c" or x.shape[x.ndim - len(trailing) :] != trailing:
        raise ValueError(f"{caller} takes real numbers in a shape that ends in {trailing}, not {x.aval}.")
    return ops.convert(x, dtypes.to_inexact(x.dtype))


def _euler_axes(caller: str, seq: str, fewest: int) -> tuple[tuple[int, ...], bool]:
    """Returns the axes' numbers, and whether they turn with the body."""
    letters = "XYZ" if seq.isupper() else "xyz"
    if not (fewest <= len(seq) <= 3 and set(seq) <= set(letters)) or any(a == b for a, b in itertools.pairwise(seq)):
        raise ValueError(
            f"{caller}: {seq!r} must be {'three' if fewest == 3 else 'one to three'} letters, all from 'xyz' "
            "(fixed axes) or all from 'XYZ' (the body's axes), with no letter twice in a row."
        )
    return tuple(map(letters.index, seq)), seq.isupper()


class Rotation(NamedTuple):
    """One rotation or an array of them, held as unit quaternions `(x, y, z, w)`. It is a pytree.

    Make one with a `from_` method. `p * q` applies `q` and then `p`.
    """

    quat: Array

    @classmethod
    def from_quat(cls, quat: ArrayLike) -> "Rotation":
        """Returns the rotation of a quaternion `(x, y, z, w)` of any length but 0."""
        return cls(quaternions.normalised(_floats("from_quat", quat, 4)))

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> "Rotation":
        """Returns the rotation of a 3×3 matrix, which should be orthogonal."""
        return cls(quaternions.from_matrix(_floats("from_matrix", matrix, 3, 3)))

    @classmethod
    def from_rotvec(cls, rotvec: ArrayLike, degrees: bool = False) -> "Rotation":
        """Returns the rotation about a vector, by an angle that is its length."""
        rotvec = _floats("from_rotvec", rotvec, 3)
        return cls(quaternions.from_rotvec(jnp.deg2rad(rotvec) if degrees else rotvec))

    @classmethod
    def from_mrp(cls, mrp: ArrayLike) -> "Rotation":
        """Returns the rotation with these modified Rodrigues parameters."""
        return cls(quaternions.from_mrp(_floats("from_mrp", mrp, 3)))

    @classmethod
    def from_euler(cls, seq: str, angles: ArrayLike, degrees: bool = False) -> "Rotation":
        """Returns the turns by `angles` about the axes `seq`: fixed ones in lower case, the body's in upper case."""
        axes, intrinsic = _euler_axes("from_euler", seq, 1)
        angles = jnp.asarray(angles)
        if len(axes) == 1 and angles.ndim <= 1 and angles.shape != (1,):
            angles = angles[..., None]
        angles = _floats("from_euler", angles, len(axes))
        return cls(quaternions.from_euler(jnp.deg2rad(angles) if degrees else angles, axes, intrinsic))

    @classmethod
    def identity(cls, num: int | None = None, dtype: DTypeLike = float) -> "Rotation":
        """Returns the rotation that moves nothing, or `num` of them."""
        return cls(jnp.broadcast_to(jnp.array([0, 0, 0, 1], dtype), (4,) if num is None else (num, 4)))

    @classmethod
    def random(cls, random_key: Array, num: int | None = None) -> "Rotation":
        """Returns a rotation drawn uniformly, or `num` of them."""
        return cls.from_quat(random.normal(random_key, (4,) if num is None else (num, 4)))

    @classmethod
    def concatenate(cls, rotations: Sequence["Rotation"]) -> "Rotation":
        """Returns single rotations and arrays of them as one array."""
        return cls(jnp.concatenate([jnp.atleast_2d(rotation.quat) for rotation in rotations]))

    @property
    def single(self) -> bool:
        """Whether this is one rotation rather than an array of them."""
        return self.quat.ndim == 1

    def __len__(self) -> int:
        if self.single:
            raise TypeError("This is one rotation, not an array of them, so it has no length.")
        return len(self.quat)

    def __getitem__(self, indexer: Any) -> "Rotation":
        if self.single:
            raise TypeError("This is one rotation, not an array of them, so it cannot be indexed.")
        return Rotation(self.quat[(*indexer, slice(None)) if isinstance(indexer, tuple) else indexer])

    def __mul__(self, other: "Rotation") -> "Rotation":
        if not isinstance(other, Rotation):
            raise TypeError(f"A Rotation multiplies only another; use .apply() on a {type(other).__name__}.")
        return Rotation.from_quat(quaternions.compose(*promote_dtypes("Rotation", self.quat, other.quat)))

    def as_quat(self, canonical: bool = False, scalar_first: bool = False) -> Array:
        """Returns the quaternion `(x, y, z, w)`, or `(w, x, y, z)`. `canonical` fixes its sign, by `w >= 0`."""
        quat = quaternions.canonical(self.quat) if canonical else self.quat
        return jnp.roll(quat, 1, -1) if scalar_first else quat

    def as_matrix(self) -> Array:
        """Returns the 3×3 matrix that rotates column vectors."""
        return quaternions.to_matrix(self.quat)

    def as_rotvec(self, degrees: bool = False) -> Array:
        """Returns the axis times the angle, which is at most half a turn."""
        rotvec = quaternions.to_rotvec(self.quat)
        return jnp.rad2deg(rotvec) if degrees else rotvec

    def as_mrp(self) -> Array:
        """Returns the modified Rodrigues parameters, of length at most 1."""
        return quaternions.to_mrp(self.quat)

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """Returns the three angles that `from_euler` takes. In gimbal lock the last is 0, and there is no warning."""
        angles = quaternions.to_euler(self.quat, *_euler_axes("as_euler", seq, 3))
        return jnp.rad2deg(angles) if degrees else angles

    def apply(self, vectors: ArrayLike, inverse: bool = False) -> Array:
        """Returns the vectors rotated, or rotated back. Rotations and vectors broadcast against each other."""
        quat = self.inv().quat if inverse else self.quat
        return quaternions.rotate(*promote_dtypes("apply", quat, _floats("apply", vectors, 3)))

    def inv(self) -> "Rotation":
        """Returns the rotation that undoes this one."""
        return Rotation(quaternions.inverse(self.quat))

    def magnitude(self) -> Array:
        """Returns the angle in radians. At 0, where it has a corner, its derivative is taken as 0."""
        return quaternions.magnitude(self.quat)

    def mean(self, weights: ArrayLike | None = None) -> "Rotation":
        """Returns the rotation whose matrix is nearest to these rotations' matrices, by weighted least squares."""
        shape = self.quat.shape[:-1] or (1,)
        shares = jnp.ones(shape, self.quat.dtype) if weights is None else jnp.asarray(weights, self.quat.dtype)
        if shares.shape != shape or shares.size == 0:
            raise ValueError(f"mean takes one weight for each of one or more rotations: {shape}, not {shares.shape}.")
        return Rotation(quaternions.mean(self.quat.reshape(-1, 4), shares.ravel()))


class Slerp(NamedTuple):
    """A function of time that turns steadily from each of several rotations to the next. Make one with `init`."""

    times: Array
    timedelta: Array
    rotations: Rotation
    rotvecs: Array

    @classmethod
    def init(cls, times: ArrayLike, rotations: Rotation) -> "Slerp":
        """Returns the path through `rotations` at the rising `times`."""
        if not isinstance(rotations, Rotation):
            raise TypeError(f"Slerp takes a Rotation that holds several, not a {type(rotations).__name__}.")
        quats = rotations.quat
        times = jnp.asarray(times, quats.dtype)
        if times.ndim != 1 or times.size < 2 or quats.shape != (times.size, 4):
            raise ValueError(
                f"Slerp takes two or more times and as many rotations, not {times.shape} and {quats.shape[:-1]}."
            )
        starts, ends = Rotation(quats[:-1]), Rotation(quats[1:])
        return cls(times, jnp.diff(times), starts, (starts.inv() * ends).as_rotvec())

    def __call__(self, times: ArrayLike) -> Rotation:
        """Returns the rotations at these times. Before the first and after the last, the turning goes on."""
        times = jnp.asarray(times, self.times.dtype)
        leg = jnp.clip(jnp.searchsorted(self.times, times) - 1, 0, self.timedelta.size - 1)
        share = (times - self.times[leg]) / self.timedelta[leg]
        return Rotation(self.rotations.quat[leg]) * Rotation.from_rotvec(share[..., None] * self.rotvecs[leg])
