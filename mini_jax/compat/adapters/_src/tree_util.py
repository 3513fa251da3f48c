"""For flax, which asks whether a class is a pytree node, and for orbax."""

from mini_jax._xla.trees import TREES
from mini_jax.tree_util import flatten_one_level


class _Registry:
    def __contains__(self, cls: type) -> bool:
        return cls in (tuple, list, dict, type(None)) or (not issubclass(cls, tuple) and TREES.is_node(cls))


_registry = _Registry()
