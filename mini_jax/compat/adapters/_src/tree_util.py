"""The registry of pytree nodes as a table, and what JAX's pickles name."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mini_jax._core.tree_nodes import Partial, _Fixed
from mini_jax._xla.trees import TREES, make_node
from mini_jax.compat._private_modules import names_from_table

__getattr__ = names_from_table(__name__)


class _RegistryEntry(NamedTuple):
    to_iter: Callable
    from_iter: Callable


class _Registry:
    def __contains__(self, cls: type) -> bool:
        return cls in (tuple, list, dict, type(None)) or (not issubclass(cls, tuple) and TREES.is_node(cls))

    def __getitem__(self, cls: type) -> _RegistryEntry:
        if cls not in self:
            raise KeyError(cls)

        def from_iter(data: Any, children: Iterable[Any]) -> Any:
            leaves = list(children)
            node = make_node((cls, list(data) if cls is dict else data), [make_node(None, [])] * len(leaves))
            return node.unflatten(leaves)

        return _RegistryEntry(TREES.flatten_one_level, from_iter)

    def get(self, cls: type, default: Any = None) -> Any:
        return self[cls] if cls in self else default


_registry = _Registry()
default_registry, _HashableCallableShim = TREES, _Fixed
