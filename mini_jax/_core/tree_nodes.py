"""Registering classes as pytree nodes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mini_jax._xla import trees
from mini_jax._xla.trees import DictKey, GetAttrKey

T = TypeVar("T", bound=type)


def register_pytree_node(
    nodetype: type, flatten_func: Callable, unflatten_func: Callable, flatten_with_keys_func: Callable | None = None
) -> None:
    """Makes a class a node, given `node -> (children, static_data)` and `(static_data, children) -> node`."""
    trees.register_node(nodetype, flatten_func, unflatten_func, flatten_with_keys_func)


def register_pytree_node_class(cls: T) -> T:
    """Decorates a class that has a `tree_flatten` method and a `tree_unflatten` class method."""
    register_pytree_node(cls, lambda node: node.tree_flatten(), cls.tree_unflatten)  # type: ignore[attr-defined]
    return cls


def register_pytree_with_keys(
    nodetype: type, flatten_with_keys: Callable, unflatten_func: Callable, flatten_func: Callable | None = None
) -> None:
    """Like `register_pytree_node`, with children given as `(key, child)` pairs so that paths can name them."""

    def drop_keys(node: Any) -> tuple[list[Any], Any]:
        pairs, static_data = flatten_with_keys(node)
        return [child for _, child in pairs], static_data

    register_pytree_node(nodetype, flatten_func or drop_keys, unflatten_func, flatten_with_keys)


def register_pytree_with_keys_class(cls: Any) -> Any:
    """Decorates a class that has a `tree_flatten_with_keys` method and a `tree_unflatten` class method."""
    plain = (lambda node: node.tree_flatten()) if hasattr(cls, "tree_flatten") else None
    register_pytree_with_keys(cls, lambda node: node.tree_flatten_with_keys(), cls.tree_unflatten, plain)
    return cls


def register_static(cls: T) -> T:
    """Makes a hashable class a node without leaves, so that `jit` specialises on its instances."""
    register_pytree_with_keys(cls, lambda node: ((), node), lambda node, _: node)
    return cls


def static(**kwargs: Any) -> Any:
    """`dataclasses.field`, marking the field as static data for `register_dataclass`."""
    metadata = {"static": True, **(kwargs.pop("metadata", None) or {})}
    return dataclasses.field(metadata=metadata, **kwargs)


def register_dataclass(
    nodetype: T,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
    drop_fields: Sequence[str] = (),
) -> T:
    """Makes a class a node whose children are `data_fields` and whose static data are `meta_fields`.

    For a dataclass both may be left out: fields made with `tree.static()` are then the static ones.
    """
    name = nodetype.__name__
    is_dataclass = dataclasses.is_dataclass(nodetype)
    fields = [field for field in dataclasses.fields(nodetype) if field.init] if is_dataclass else []  # type: ignore[arg-type]
    fields = [field for field in fields if field.name not in drop_fields]
    if data_fields is None or meta_fields is None:
        if data_fields is not None or meta_fields is not None:
            raise TypeError(f"register_dataclass({name}) takes both data_fields and meta_fields, or neither.")
        if not is_dataclass:
            raise TypeError(f"{name} is not a dataclass, so register_dataclass needs data_fields and meta_fields.")
        meta_fields = [field.name for field in fields if field.metadata.get("static")]
        data_fields = [field.name for field in fields if field.name not in meta_fields]
    if both := set(data_fields) & set(meta_fields):
        raise ValueError(f"register_dataclass({name}): {sorted(both)} cannot be both data and static.")
    given, expected = {*data_fields, *meta_fields}, {field.name for field in fields}
    if is_dataclass and given != expected:
        raise ValueError(
            f"register_dataclass({name}) must list exactly the fields of __init__ that are not dropped. "
            f"Missing: {sorted(expected - given)}. Unknown: {sorted(given - expected)}."
        )
    trees.register_dataclass(nodetype, data_fields, meta_fields)
    return nodetype


class _Fixed:
    """Hides a `functools.partial` from `Partial`, which would otherwise take its arguments as leaves."""

    def __init__(self, fun: functools.partial) -> None:
        self.fun, self.func, self.args, self.keywords = fun, fun.func, fun.args, fun.keywords

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fun(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.fun)

    def __eq__(self, other: object) -> bool:
        return self.fun == (other.fun if isinstance(other, _Fixed) else other)

    def __repr__(self) -> str:
        return repr(self.fun)


class Partial(functools.partial):
    """`functools.partial` as a pytree: the function is static, and the bound arguments are leaves."""

    __module__ = "mini_jax.tree_util"

    def __new__(cls, func: Callable, /, *args: Any, **kw: Any) -> "Partial":
        if not isinstance(func, functools.partial):
            return super().__new__(cls, func, *args, **kw)
        return super().__new__(cls, _Fixed(func), *args, **kw)


def _dict_items(mapping: Any, keys: Sequence[Any]) -> list[tuple[Any, Any]]:
    return [(DictKey(key), mapping[key]) for key in keys]


def register_partial(cls: Any) -> Any:
    register_pytree_with_keys(
        cls,
        lambda p: (((GetAttrKey("args"), p.args), (GetAttrKey("keywords"), p.keywords)), p.func),
        lambda func, parts: cls(func, *parts[0], **parts[1]),
    )
    return cls


register_partial(Partial)
register_pytree_with_keys(
    collections.OrderedDict,
    lambda d: (_dict_items(d, list(d)), tuple(d)),
    lambda keys, values: collections.OrderedDict(zip(keys, values)),
)
register_pytree_with_keys(
    collections.defaultdict,
    lambda d: (_dict_items(d, sorted(d)), (d.default_factory, tuple(sorted(d)))),
    lambda data, values: collections.defaultdict(data[0], zip(data[1], values)),
)
