"""Meshes on fake TPU slices."""

import itertools
import math
import random

import numpy as np
import pytest

from mini_jax.experimental.mesh_utils import create_device_mesh


class Core:
    platform, device_kind = "tpu", "fake"

    def __init__(self, x, y, z, core):
        self.coords, self.core_on_chip, self.process_index = [x, y, z], core, (x // 2 * 8 + y // 2) * 8 + z


def slice_of(*sizes):
    cores = list(itertools.starmap(Core, np.ndindex(*sizes)))
    random.Random(0).shuffle(cores)
    return cores


def hops(mesh, axis, closed=False):
    """The most wires between two neighbours along an axis, without any that wrap around."""
    coords = np.array([core.coords for core in mesh.flat]).reshape(*mesh.shape, 3)
    ends = {"append": coords.take([0], axis)} if closed else {}
    return np.abs(np.diff(coords, axis=axis, **ends)).sum(-1).max(initial=0)


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [((4, 4, 4, 1), (4, 16)), ((4, 4, 8, 1), (8, 16)), ((4, 4, 8, 1), (4, 8, 4)), ((2, 2, 1, 2), (4, 2)),
     ((4, 2, 1, 2), (1, 4, 4)), ((8, 16, 1, 1), (16, 8)), ((3, 2, 5, 1), (30,))],
)  # fmt: skip
def test_neighbours_in_the_mesh_are_wired_together(sizes, shape):
    mesh = create_device_mesh(shape, cores := slice_of(*sizes))
    assert mesh.shape == shape and set(mesh.flat) == set(cores)
    assert max(hops(mesh, axis) for axis in range(len(shape))) == 1


@pytest.mark.parametrize("sizes", [(2, 2, 1, 1), (4, 2, 1, 1), (2, 4, 1, 1), (2, 2, 1, 2)])
def test_one_hosts_chips_form_a_ring(sizes):
    assert hops(create_device_mesh((math.prod(sizes),), slice_of(*sizes)), 0, closed=True) == 1


def test_the_last_axis_gets_the_cores_of_one_chip():
    assert hops(create_device_mesh((2, 2, 2), slice_of(2, 2, 1, 2)), 2) == 0


@pytest.mark.parametrize(("may_split", "expected"), [(True, [2, 1]), (False, [2, 1])])
def test_a_shape_that_cuts_an_axis(may_split, expected):
    mesh = create_device_mesh((2, 8), cores := slice_of(4, 4, 1, 1), allow_split_physical_axes=may_split)
    assert set(mesh.flat) == set(cores)
    assert [hops(mesh, 0), hops(mesh, 1)] == expected


@pytest.mark.parametrize("shape", [(64,), (4, 16), (8, 8), (2, 32), (16, 2, 2)])
def test_a_process_can_be_kept_in_one_box(shape):
    mesh = create_device_mesh(shape, slice_of(4, 4, 4, 1), contiguous_submeshes=True)
    owners = np.vectorize(lambda core: core.process_index)(mesh)
    assert {math.prod(np.ptp(np.argwhere(owners == process), axis=0) + 1) for process in owners.flat} == {4}


def test_devices_that_fill_no_box_keep_their_order():
    cores = slice_of(2, 2, 1, 1) + slice_of(2, 2, 1, 1)
    assert list(create_device_mesh((2, 4), cores).flat) == cores
