"""What needs no plugin. `tests/cuda` compiles for described devices."""

import pytest

import mini_jax as jax
from mini_jax._xla import discovery
from mini_jax.experimental import topologies


def test_a_mesh_of_the_attached_devices():
    mesh = topologies.make_mesh(topologies.get_attached_topology(), (2, 2), ("x", "y"))
    assert list(mesh.devices.flat) == jax.devices() and mesh.are_all_axes_auto


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        (["H100:8"], RuntimeError, "extra cuda13"),
        (["v5e:2x4", "tpu"], RuntimeError, "extra tpu"),
        (["H100x8"], ValueError, "'H100:8' for eight"),
        (["H100:0"], ValueError, "'H100:8' for eight"),
        (["H100:8", "tpu"], ValueError, "is 'cuda'"),
        (["A100"], NotImplementedError, "describes accelerators"),
    ],
)
def test_mistake(args, error, words, monkeypatch):
    monkeypatch.setattr(discovery, "plugins", dict)
    with pytest.raises(error, match=words):
        topologies.get_topology_desc(*args)
