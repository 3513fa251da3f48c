"""Working with pytrees: nested tuples, lists, dicts and registered classes whose leaves are arrays."""

from mini_jax._core.tree import all_true as all
from mini_jax._core.tree import (
    broadcast,
    flatten,
    flatten_with_path,
    leaves,
    leaves_with_path,
    map,
    map_with_path,
    reduce,
    reduce_associative,
    structure,
    transpose,
    unflatten,
)
from mini_jax._core.tree_nodes import static

__all__ = [
    "all", "broadcast", "flatten", "flatten_with_path", "leaves", "leaves_with_path", "map", "map_with_path", "reduce",
    "reduce_associative", "static", "structure", "transpose", "unflatten",
]  # fmt: skip
