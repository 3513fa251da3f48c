"""How arrays lie on devices."""

from mini_jax._sharding.mesh import (
    AbstractDevice,
    AbstractMesh,
    AxisType,
    Mesh,
    get_abstract_mesh,
    get_mesh,
    set_mesh,
    use_abstract_mesh,
)
from mini_jax._sharding.mesh_types import ManualAxisType
from mini_jax._sharding.partition_spec import PartitionSpec, UnreducedKind
from mini_jax._sharding.shardings import NamedSharding, Sharding, SingleDeviceSharding, make_single_device_sharding
from mini_jax._staged.spmd.axis_types import auto_axes, explicit_axes, reshard


def is_single_device_sharding(sharding: object) -> bool:
    """Whether a sharding is one that `make_single_device_sharding` returns."""
    return isinstance(sharding, SingleDeviceSharding)
