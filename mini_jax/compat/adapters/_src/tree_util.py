"""For flax, which asks whether a class is a pytree node, for orbax, and for JAX's pickles."""

from mini_jax._core.tree_nodes import Partial, _Fixed
from mini_jax._xla.trees import TREES
from mini_jax.compat._private_modules import names_from_table

__getattr__ = names_from_table(__name__)


class _Registry:
    def __contains__(self, cls: type) -> bool:
        return cls in (tuple, list, dict, type(None)) or (not issubclass(cls, tuple) and TREES.is_node(cls))


_registry = _Registry()
default_registry, _HashableCallableShim = TREES, _Fixed
