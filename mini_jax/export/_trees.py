"""The structure of an export's arguments and results, as JSON."""

import base64
import collections
import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mini_jax._core import tree
from mini_jax._xla.trees import TREES, make_node

T = TypeVar("T", bound=type)


class UnregisteredError(ValueError):
    """A stored export is whole, but names a class that this process has not registered."""


class _Registration(NamedTuple):
    nodetype: type
    name: str
    serialize: Callable[[Any], bytes]
    deserialize: Callable[[bytes], Any]
    from_children: Callable | None


_BUILT_IN: dict[str, type] = {"tuple": tuple, "list": list, "none": type(None)}
_by_type: dict[type, _Registration] = {}
_by_name: dict[str, _Registration] = {}


def register_pytree_node_serialization(
    nodetype: T,
    *,
    serialized_name: str,
    serialize_auxdata: Callable[[Any], bytes],
    deserialize_auxdata: Callable[[bytes], Any],
    from_children: Callable | None = None,
) -> T:
    """Lets a pytree class be among a stored export's arguments and results. Register it wherever that is loaded too.

    The file holds `serialized_name` and the node's static data as bytes. `from_children(static_data, children)`,
    if given, builds a node in place of the class's own unflattening.
    """
    if from_children is None and not TREES.is_node(nodetype):
        raise ValueError(f"{nodetype} needs from_children, or to be given to tree_util.register_pytree_node first.")
    for taken in (_by_type.get(nodetype), _by_name.get(serialized_name)):
        if taken is not None:
            raise ValueError(f"{taken.nodetype} is already registered for serialization, as {taken.name!r}.")
    entry = _Registration(nodetype, serialized_name, serialize_auxdata, deserialize_auxdata, from_children)
    _by_type[nodetype] = _by_name[serialized_name] = entry
    return nodetype


def register_namedtuple_serialization(nodetype: T, *, serialized_name: str) -> T:
    """`register_pytree_node_serialization` for a named tuple."""
    if not (issubclass(nodetype, tuple) and hasattr(nodetype, "_fields")):
        raise ValueError(f"{nodetype} is not a named tuple; use register_pytree_node_serialization.")
    return register_pytree_node_serialization(
        nodetype,
        serialized_name=serialized_name,
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: None,
        from_children=lambda _, children: nodetype(*children),
    )


def checked_names(names: Any, what: str = "The keys of a dictionary") -> list[Any]:
    if not all(type(name) in (str, int) for name in names):
        raise TypeError(f"{what} must be strings or integers to be stored in an export, not {list(names)}.")
    return list(names)


register_pytree_node_serialization(
    collections.OrderedDict,
    serialized_name="collections.OrderedDict",
    serialize_auxdata=lambda keys: json.dumps(checked_names(keys)).encode(),
    deserialize_auxdata=lambda data: tuple(checked_names(json.loads(data))),
)


def encode(treedef: Any) -> dict[str, Any]:
    if (node := treedef.node_data()) is None:
        return {"kind": "leaf"}
    (cls, data), children = node, list(map(encode, treedef.children()))
    if cls is dict:
        return {"kind": "dict", "keys": checked_names(data), "children": children}
    for kind, built_in in _BUILT_IN.items():
        if cls is built_in:
            return {"kind": kind, "children": children}
    if cls not in _by_type:
        how = "namedtuple" if hasattr(cls, "_fields") else "pytree_node"
        raise ValueError(
            f"{cls} cannot be stored in an export until it is given to export.register_{how}_serialization."
        )
    stored = base64.b64encode(_by_type[cls].serialize(data)).decode()
    return {"kind": "registered", "name": _by_type[cls].name, "data": stored, "children": children}


def decode(node: dict[str, Any]) -> Any:
    if node["kind"] == "leaf":
        return make_node(None, [])
    children = list(map(decode, node["children"]))
    if node["kind"] == "dict":
        if (keys := checked_names(node["keys"])) != sorted(set(keys)) or len(keys) != len(children):
            raise ValueError("a dictionary needs one key for each child, in order")
        return make_node((dict, keys), children)
    if node["kind"] != "registered":
        return make_node((_BUILT_IN[node["kind"]], None), children)
    if (entry := _by_name.get(node["name"])) is None:
        raise UnregisteredError(
            f"The export holds a {node['name']!r}. Register that name with export.register_pytree_node_serialization "
            "or export.register_namedtuple_serialization before loading it."
        )
    data = entry.deserialize(base64.b64decode(node["data"]))
    if entry.from_children is None:
        return make_node((entry.nodetype, data), children)
    return tree.flatten(entry.from_children(data, [child.unflatten([0] * child.num_leaves) for child in children]))[1]
