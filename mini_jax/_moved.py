"""Where the modules that stored pickles name are now. A tree may hold a spec, a mesh or an error as a leaf."""

import sys

from mini_jax._base import errors
from mini_jax._ops.sizes import dimensions, polynomials
from mini_jax._sharding import devices, mesh, partition_spec, shardings

_SINCE_0_1_0 = {
    "mini_jax._core.devices": devices,
    "mini_jax._core.errors": errors,
    "mini_jax._core.mesh": mesh,
    "mini_jax._core.partition_spec": partition_spec,
    "mini_jax._core.shardings": shardings,
    "mini_jax.export._bounds": polynomials,
    "mini_jax.export._dimensions": dimensions,
}

sys.modules.update(_SINCE_0_1_0)
