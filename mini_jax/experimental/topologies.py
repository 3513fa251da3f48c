"""Compiling for accelerators that this machine does not have. Their plugin must be installed."""

import re
from collections.abc import Sequence
from typing import Any

from mini_jax._sharding import devices as _devices
from mini_jax._sharding.mesh import Mesh
from mini_jax._sharding.mesh_layout import create_device_mesh
from mini_jax._xla import described

__all__ = ["TopologyDescription", "get_attached_topology", "get_topology_desc", "make_mesh"]


class TopologyDescription:
    """A set of devices, which may be only described."""

    def __init__(self, devices: list[Any]) -> None:
        self.devices = devices


def get_attached_topology(platform: str | None = None) -> TopologyDescription:
    """Returns the devices that this job really has."""
    return TopologyDescription(_devices.devices(platform))


def get_topology_desc(topology_name: str = "", platform: str | None = None, **kwargs: Any) -> TopologyDescription:
    """Returns devices for which programs can be lowered, compiled and measured, but not run.

    "H100:8" is eight of NVIDIA's H100 SXM in one host, and "H100:4x8" is four such hosts. Any other name and the
    keywords go to the platform's plugin. CUDA's takes `target_config`, which is XLA's description of one GPU as text,
    and a `topology` such as "1x4x8"; libtpu takes a name such as "v5e:2x4".
    """
    if topology_name.upper().startswith("H100"):
        if not (counts := re.fullmatch(r"H100(?::(?:([1-9]\d*)x)?([1-9]\d*))?", topology_name, re.IGNORECASE)):
            raise ValueError(f"Write 'H100:8' for eight GPUs, or 'H100:4x8' for four hosts, not {topology_name!r}.")
        if platform not in (None, "cuda", "gpu"):
            raise ValueError(f"The platform of an H100 is 'cuda', not {platform!r}.")
        kwargs = {"target_config": described.h100(), "topology": "1x{}x{}".format(*counts.groups("1"))} | kwargs
        topology_name, platform = "", "cuda"
    platform = platform or _devices.default_backend()
    if platform == "cpu":
        raise NotImplementedError(
            "get_topology_desc describes accelerators. Name some, as in 'H100:8', or give platform='cuda' or 'tpu'."
        )
    return TopologyDescription(described.devices(platform, topology_name, kwargs))


def make_mesh(
    topo: TopologyDescription,
    mesh_shape: Sequence[int],
    axis_names: tuple[str, ...],
    *,
    contiguous_submeshes: bool = False,
) -> Mesh:
    """Returns a mesh of all the devices, with automatic axes. `mini_jax.make_mesh` also takes `topo.devices`."""
    return Mesh(create_device_mesh(mesh_shape, topo.devices, contiguous_submeshes=contiguous_submeshes), axis_names)
