"""The pytree registries: users' view, where an array is a leaf, and the dispatcher's."""

import copyreg
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib import _jax

MODULE = _jax.pytree
PyTreeDef = _jax.pytree.PyTreeDef
DictKey = _jax.pytree.DictKey
SequenceKey = _jax.pytree.SequenceKey
GetAttrKey = _jax.pytree.GetAttrKey
FlattenedIndexKey = _jax.pytree.FlattenedIndexKey

TREES = _jax.pytree.PyTreeRegistry()
DISPATCH = _jax.pytree.PyTreeRegistry()
DISPATCH_TO_DONATE = _jax.pytree.PyTreeRegistry()  # For functions that donate, which must tell shared buffers apart.

# Where jaxlib pickles a treedef, it refers to the registry by this name, so the name may never change.
TREES.__module__, TREES.__name__ = "mini_jax.tree_util", "default_registry"


def register_node(cls: type, flatten: Callable, unflatten: Callable, flatten_with_keys: Callable | None) -> None:
    for registry in (TREES, DISPATCH, DISPATCH_TO_DONATE):
        registry.register_node(cls, flatten, unflatten, flatten_with_keys)


def register_dataclass(cls: type, data_fields: Sequence[str], meta_fields: Sequence[str]) -> None:
    for registry in (TREES, DISPATCH, DISPATCH_TO_DONATE):
        registry.register_dataclass_node(cls, list(data_fields), list(meta_fields))


def make_node(node_data: Any, children: Sequence[Any], registry: Any = TREES) -> Any:
    """Returns the treedef with the given root (`None` for a leaf) and subtrees."""
    return PyTreeDef.from_node_data_and_children(registry, node_data, children)


def restore_treedef(nodes: Sequence[tuple[Any, int]]) -> Any:
    """Rebuilds a pickled treedef from each node's data and number of children, parents first."""
    stack: list[Any] = []
    for data, count in reversed(nodes):
        stack.append(make_node(data, [stack.pop() for _ in range(count)]))
    return stack.pop()


def _reduce_treedef(treedef: Any) -> Any:
    """jaxlib's own pickle names its private modules, which have moved before."""
    if treedef.__getstate__()[0] is TREES:  # Otherwise it is the real JAX's.
        nodes, pending = [], [treedef]
        while pending:
            node = pending.pop()
            nodes.append((node.node_data(), len(children := node.children())))
            pending += reversed(children)
        if restore_treedef(nodes) == treedef:  # Only jaxlib can rebuild a named tuple that has its own flattening.
            return restore_treedef, (nodes,)
    return treedef.__reduce_ex__(2)


restore_treedef.__module__, restore_treedef.__qualname__ = "mini_jax.tree_util", "_restore_treedef"  # For ever.
copyreg.pickle(PyTreeDef, _reduce_treedef)
