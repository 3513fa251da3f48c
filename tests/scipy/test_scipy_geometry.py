"""Rotations, grid interpolation and vector quantisation against SciPy."""

import itertools

import numpy as np
import pytest
import scipy.cluster.vq
import scipy.interpolate
import scipy.spatial.transform as reference
from support import assert_close, check, data

import mini_jax as jax
from mini_jax.scipy.cluster.vq import vq
from mini_jax.scipy.integrate import trapezoid
from mini_jax.scipy.interpolate import RegularGridInterpolator
from mini_jax.scipy.spatial.transform import Rotation, Slerp

pytestmark = pytest.mark.usefixtures("x64")

QUATS, VECTORS = data(6, 4, dtype="f8"), data(6, 3, dtype="f8")
SEQUENCES = ["".join(s) for s in itertools.product("xyz", repeat=3) if s[0] != s[1] != s[2]]


def test_conversions():
    def use(kind, q, v):
        r = kind.from_quat(q)
        made = [
            kind.from_rotvec(v * np.logspace(-9, 0.5, 6)[:, None]),
            kind.from_mrp(v),
            kind.from_matrix(r.as_matrix()),
        ]
        made += [r * r[0], r.inv(), kind.concatenate([r[1], r]), r.mean(abs(v[:, 0])), kind.identity(2)]
        views = [r.as_matrix(), r.as_mrp(), r.as_quat(True), r.magnitude(), r.apply(v), r[0].apply(v, inverse=True)]
        return views + [each.as_rotvec(degrees=True) for each in made]

    check(lambda *xs: use(Rotation, *xs), lambda *xs: use(reference.Rotation, *xs), QUATS, VECTORS, jit=False)


@pytest.mark.parametrize("seq", SEQUENCES + [seq.upper() for seq in SEQUENCES])
def test_euler_angles(seq):
    angles = VECTORS * 40
    angles[:2, 1] = (0, 180) if seq[0] == seq[2] else (-90, 90)  # Gimbal lock.

    def use(kind):
        return lambda x: [(r := kind.from_euler(seq, x, True)).as_matrix(), r.as_euler(seq)]

    check(use(Rotation), use(reference.Rotation), angles, jit=seq == "xyz")


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_derivatives_at_no_rotation(jacobian):
    def round_trips(w):
        r = Rotation.from_rotvec(w)
        halfway = Slerp.init(np.arange(2.0), Rotation.concatenate([Rotation.identity(), r]))(0.5)
        others = [r, Rotation.from_matrix(r.as_matrix()), Rotation.from_mrp(r.as_mrp()), halfway * halfway, r.mean()]
        return [each.as_rotvec() for each in (*others, Rotation.from_euler("ZYX", r.as_euler("ZYX")))]

    assert_close(jacobian(round_trips)(np.zeros(3)), [np.eye(3)] * 6)
    assert_close(jacobian(jacobian(lambda w: Rotation.from_rotvec(w).quat[3]))(np.zeros(3)), -np.eye(3) / 4)
    assert_close(jacobian(lambda w: Rotation.from_rotvec(w).magnitude())(np.zeros(3)), np.zeros(3))


def test_slerp():
    times = np.array([0, 1, 1.5, 4, 5, 9])
    path = Slerp.init(times, Rotation.from_quat(QUATS))
    expected = reference.Slerp(times, reference.Rotation.from_quat(QUATS))
    check(lambda t: path(t).as_matrix(), lambda t: expected(t).as_matrix(), np.linspace(0, 9, 10))


def test_random_rotations_are_uniform():
    assert_close(Rotation.random(jax.random.key(0), 1000).as_matrix().mean(0), np.zeros((3, 3)), 0.08)


@pytest.mark.parametrize("method, fill", [("linear", np.nan), ("linear", None), ("nearest", 7.0)])
def test_grid_interpolation(method, fill):
    arguments = (np.array([-1, 0, 0.4, 1]), np.array([2.0, 0, -1.5])), data(4, 3, 2, dtype="f8"), method, False, fill
    ours, theirs = RegularGridInterpolator(*arguments), scipy.interpolate.RegularGridInterpolator(*arguments)
    points = data(5, 3, 2, dtype="f8")
    assert_close(jax.jit(lambda f, x: f(x))(ours, points), theirs(points))
    for xi in (points[0, 0], (points[..., 0], 0.25)):
        assert_close(ours(xi), theirs(xi))


def test_vq_and_trapezoid():
    check(vq, scipy.cluster.vq.vq, QUATS, QUATS[:3] / 2)
    check(vq, scipy.cluster.vq.vq, QUATS[0], VECTORS[0], jit=False)
    assert trapezoid(np.arange(3.0), dx=2) == 4


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: Rotation.from_quat(VECTORS), ValueError, r"ends in \(4,\)"),
        (lambda: Rotation.from_euler("xYz", VECTORS), ValueError, "all from"),
        (lambda: Rotation.identity().as_euler("xy"), ValueError, "three letters"),
        (lambda: len(Rotation.identity()), TypeError, "one rotation"),
        (lambda: Rotation.identity() * 2, TypeError, "apply"),
        (lambda: Slerp.init(np.arange(3), Rotation.identity(2)), ValueError, "as many rotations"),
        (lambda: RegularGridInterpolator([np.arange(3)], np.ones(4)), ValueError, "do not span"),
        (lambda: RegularGridInterpolator([np.arange(3)], np.ones(3), bounds_error=True)(5), ValueError, "outside"),
        (lambda: vq(QUATS, VECTORS), ValueError, "one width"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
