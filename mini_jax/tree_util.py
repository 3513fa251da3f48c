"""Registering pytree nodes, key paths, and the longer names of the functions in `mini_jax.tree`."""

import typing as _typing
from collections import abc as _abc

from mini_jax._core import tree as _tree
from mini_jax._core.tree import keystr
from mini_jax._core.tree_nodes import (
    Partial,
    register_dataclass,
    register_pytree_node,
    register_pytree_node_class,
    register_pytree_with_keys,
    register_pytree_with_keys_class,
    register_static,
)
from mini_jax._xla.trees import TREES as default_registry
from mini_jax._xla.trees import DictKey, FlattenedIndexKey, GetAttrKey, PyTreeDef, SequenceKey
from mini_jax._xla.trees import restore_treedef as _restore_treedef

KeyEntry = _typing.TypeVar("KeyEntry", bound=_abc.Hashable)
KeyPath = tuple[KeyEntry, ...]

tree_all, tree_broadcast, tree_transpose = _tree.all_true, _tree.broadcast, _tree.transpose
tree_flatten, tree_flatten_with_path, tree_unflatten = _tree.flatten, _tree.flatten_with_path, _tree.unflatten
tree_leaves, tree_leaves_with_path, tree_structure = _tree.leaves, _tree.leaves_with_path, _tree.structure
tree_map, tree_map_with_path, treedef_tuple = _tree.map, _tree.map_with_path, _tree.tuple_of
tree_reduce, tree_reduce_associative = _tree.reduce, _tree.reduce_associative


def treedef_children(treedef: _typing.Any) -> list[_typing.Any]:
    """Returns the structures of a tree's children."""
    return treedef.children()


def treedef_is_leaf(treedef: _typing.Any) -> bool:
    """Whether the structure has a single node: a leaf, or an empty container."""
    return treedef.num_nodes == 1


def is_tree_node(typ: type) -> bool:
    """Whether instances of a class are containers rather than leaves."""
    return default_registry.is_node(typ)


def all_leaves(iterable: _abc.Iterable[_typing.Any], is_leaf: _tree.IsLeaf = None) -> bool:
    """Whether no item is a container."""
    return all(_tree.structure(item, is_leaf).node_data() is None for item in iterable)


def _node(flattened: tuple | None, tree: _typing.Any) -> tuple:
    if flattened is None:
        raise ValueError(f"A {type(tree).__name__} is a leaf, so it has no level to flatten.")
    return flattened


def flatten_one_level(tree: _typing.Any) -> tuple:
    """Returns a container's children and its static data."""
    return _node(default_registry.flatten_one_level(tree), tree)


def flatten_one_level_with_keys(tree: _typing.Any) -> tuple:
    """Returns a container's `(key, child)` pairs and its static data."""
    return _node(default_registry.flatten_one_level_with_keys(tree), tree)
