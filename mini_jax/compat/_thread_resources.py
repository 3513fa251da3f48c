"""The older way to ask which mesh a `with` block has entered."""

import numpy as np

from mini_jax._sharding.mesh import Mesh, ambient


class _Resources:
    @property
    def env(self) -> "_Resources":
        return self

    @property
    def physical_mesh(self) -> Mesh:
        return ambient().entered or Mesh(np.empty((), object), ())


thread_resources = _Resources()
