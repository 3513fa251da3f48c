"""For flax, which asks whether a class is a pytree node."""

from mini_jax._xla.trees import TREES


class _Registry:
    def __contains__(self, cls: type) -> bool:
        return cls in (tuple, list, dict, type(None)) or (not issubclass(cls, tuple) and TREES.is_node(cls))


_registry = _Registry()
