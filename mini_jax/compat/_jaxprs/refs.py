"""Reading and writing refs. JAX's parameter `tree` puts an index together from the last operands."""

from collections.abc import Sequence
from typing import Any

from mini_jax._core import tree as trees
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._core.refs import Ref
from mini_jax._core.tree_nodes import register_pytree_node
from mini_jax._ops import ref_access
from mini_jax._ops.ref_paths import Path
from mini_jax._staged.refs import TransformedRef, view
from mini_jax.compat._jaxprs.table import SPELLINGS, JaxOnly, Spelled


class _Index:
    """A path into a ref, as a pytree whose leaves are its positions."""

    def __init__(self, path: Path, starts: Sequence[Any]) -> None:
        self.path, self.starts = path, starts


register_pytree_node(_Index, lambda index: (index.starts, index.path), _Index)


def _part(ref: Ref, leaves: Sequence[Array], tree: Any) -> TransformedRef:
    part = view(ref)
    for index in tree.unflatten(leaves):
        part = TransformedRef(ref, index.path, index.starts) if type(index) is _Index else view(part, index)
    return part


def _swap(ref: Ref, value: Array, *leaves: Array, tree: Any) -> Array:
    part = _part(ref, leaves, tree)
    old = part._read()
    part._write(value)
    return old


def _addupdate(ref: Ref, value: Array, *leaves: Array, tree: Any) -> list[Array]:
    _part(ref, leaves, tree)._write(value, accumulate=True)
    return []


get_p = JaxOnly("get", lambda ref, *leaves, tree: _part(ref, leaves, tree)._read())
swap_p, addupdate_p = JaxOnly("swap", _swap), JaxOnly("addupdate", _addupdate, multiple_results=True)


@SPELLINGS(ref_access.get_p, ref_access.set_p, ref_access.addupdate_p)
def _access(primitive: Primitive, *args: Any, path: Path) -> Spelled:
    starts = args[1 if primitive is ref_access.get_p else 2 :]
    params = {"tree": trees.flatten((_Index(path, [0] * len(starts)),) if path else ())[1]}
    if primitive is ref_access.set_p:
        return Spelled(swap_p, args, params, unread=[args[1].aval])
    return Spelled(get_p if primitive is ref_access.get_p else addupdate_p, args, params)
