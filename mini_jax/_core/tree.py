"""Pytrees: nested containers taken apart into leaves and put back together."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mini_jax._xla.trees import TREES, DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey, make_node

IsLeaf = Callable[..., bool] | None
_MISSING: Any = object()
# Comparing these two takes more levels of recursion than a run of nodes and a user's flattening function do.
_PROBES, _RUN = [functools.reduce(lambda inner, _: [inner], range(64), list[Any]()) for _ in range(2)], (False,) * 32


def _stops(overflowed: list[bool]) -> Iterator[bool]:
    """Yields, for each node that jaxlib visits, whether to go no deeper.

    An exception that unwinds its flattening never gives back the levels of recursion that it had taken, so an overflow
    would leave the thread with none.
    """
    while not overflowed:
        yield from _RUN
        try:
            _ = _PROBES[0] == _PROBES[1]
        except RecursionError:
            overflowed.append(True)
    while True:
        yield True


def _too_deep() -> RecursionError:
    return RecursionError("This pytree contains itself, or is nested more deeply than Python's recursion limit.")


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Any]:
    """Returns the leaves, left to right with dictionaries in key order, and the structure around them."""
    overflowed: list[bool] = []
    stop = functools.partial(next, _stops(overflowed))
    found = TREES.flatten(tree, stop if is_leaf is None else lambda node: stop() or is_leaf(node))
    if overflowed:
        raise _too_deep()
    return found


def unflatten(treedef: Any, leaves: Iterable[Any]) -> Any:
    """Returns the tree with the given structure and leaves."""
    return treedef.unflatten(leaves)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Returns the leaves of a tree."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> Any:
    """Returns the `PyTreeDef` of a tree."""
    return flatten(tree, is_leaf)[1]


def flatten_with_path(tree: Any, is_leaf: IsLeaf = None, is_leaf_takes_path: bool = False) -> tuple[list, Any]:
    """Like `flatten`, with each leaf paired with the tuple of keys that leads to it."""
    overflowed: list[bool] = []
    stops = _stops(overflowed)

    def test(path: tuple, node: Any) -> bool:
        return next(stops) or (is_leaf is not None and (is_leaf(path, node) if is_leaf_takes_path else is_leaf(node)))

    found = TREES.flatten_with_path(tree, test)
    if overflowed:
        raise _too_deep()
    return found


def leaves_with_path(tree: Any, is_leaf: IsLeaf = None, is_leaf_takes_path: bool = False) -> list[tuple]:
    """Returns a `(path, leaf)` pair for each leaf."""
    return flatten_with_path(tree, is_leaf, is_leaf_takes_path)[0]


def _matching(treedef: Any, other: Any) -> list[Any]:
    try:
        return treedef.flatten_up_to(other)
    except ValueError as error:
        detail = difference(treedef, structure(other), "the first", "another", prefix=True)
        raise ValueError(f"The trees to map over do not match: {detail or error}.") from None


def map(f: Callable, tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Returns the tree of `f` applied to each leaf, along with the same position of each of `rest`."""
    found, treedef = flatten(tree, is_leaf)
    return treedef.unflatten([f(*xs) for xs in zip(found, *[_matching(treedef, other) for other in rest])])


def map_with_path(f: Callable, tree: Any, *rest: Any, is_leaf: IsLeaf = None, is_leaf_takes_path: bool = False) -> Any:
    """Like `map`, with each leaf's path as the first argument of `f`."""
    pairs, treedef = flatten_with_path(tree, is_leaf, is_leaf_takes_path)
    others = [_matching(treedef, other) for other in rest]
    return treedef.unflatten([f(*pair, *xs) for pair, *xs in zip(pairs, *others)])


def reduce(function: Callable, tree: Any, initializer: Any = _MISSING, is_leaf: IsLeaf = None) -> Any:
    """Folds `function` over the leaves from the left."""
    return functools.reduce(function, leaves(tree, is_leaf), *([] if initializer is _MISSING else [initializer]))


def reduce_associative(operation: Callable, tree: Any, *, identity: Any = _MISSING, is_leaf: IsLeaf = None) -> Any:
    """Combines the leaves as a balanced tree, so that the work can run in parallel."""

    def combine(items: list[Any]) -> Any:
        half = len(items) // 2
        return operation(combine(items[:half]), combine(items[half:])) if half else items[0]

    if found := leaves(tree, is_leaf):
        return combine(found)
    if identity is _MISSING:
        raise TypeError("reduce_associative needs an identity for a tree without leaves.")
    return identity


def all_true(tree: Any, *, is_leaf: IsLeaf = None) -> bool:
    """Whether every leaf is true."""
    return all(leaves(tree, is_leaf))


def transpose(outer_treedef: Any, inner_treedef: Any, pytree_to_transpose: Any) -> Any:
    """Turns an outer tree of inner trees inside out. `inner_treedef` may be None, to infer it."""
    found, treedef = flatten(pytree_to_transpose)
    if inner_treedef is None:
        inner_treedef = structure(outer_treedef.flatten_up_to(pytree_to_transpose)[0])
    width = inner_treedef.num_leaves
    if len(found) != width * outer_treedef.num_leaves:
        raise TypeError(f"tree.transpose expected {outer_treedef.compose(inner_treedef)}, but got {treedef}.")
    return inner_treedef.unflatten([outer_treedef.unflatten(found[i::width]) for i in range(width)])


def broadcast_prefix(
    prefix: Any, treedef: Any, is_leaf: IsLeaf = None, names: tuple[str, str] = ("the prefix", "the tree")
) -> list:
    """Returns, for each leaf of `treedef`, the leaf of `prefix` that stands above it."""
    values, prefix_def = flatten(prefix, is_leaf)
    counts: list[int] = []

    def walk(short: Any, full: Any) -> bool:
        if short.node_data() is None:
            counts.append(full.num_leaves)
            return True
        shorts, fulls = short.children(), full.children()
        return (
            short.node_data() == full.node_data()
            and len(shorts) == len(fulls)
            and all(walk(*pair) for pair in zip(shorts, fulls))
        )

    if not walk(prefix_def, treedef):
        raise ValueError(f"{names[0]} does not fit {names[1]}: {difference(prefix_def, treedef, *names, prefix=True)}.")
    return [value for value, count in zip(values, counts) for _ in range(count)]


def broadcast(prefix_tree: Any, full_tree: Any, is_leaf: IsLeaf = None) -> Any:
    """Returns a tree shaped like `full_tree`, whose leaves are those of `prefix_tree` above them."""
    treedef = structure(full_tree, is_leaf)
    return treedef.unflatten(broadcast_prefix(prefix_tree, treedef, is_leaf))


def keystr(keys: Sequence[Any], *, simple: bool = False, separator: str = "") -> str:
    """Returns a path as text, such as `['layers'][0].bias`; with `simple`, without brackets and dots."""
    fields = {SequenceKey: "idx", DictKey: "key", GetAttrKey: "name", FlattenedIndexKey: "key"}
    return separator.join(str(getattr(k, fields[type(k)]) if simple and type(k) in fields else k) for k in keys)


def tuple_of(treedefs: Iterable[Any]) -> Any:
    """Returns the structure of a tuple whose items have the given structures."""
    return make_node((tuple, None), list(treedefs))


def _child_keys(treedef: Any) -> list[str]:
    """Names a node's children from its structure alone, since user nodes may refuse placeholder leaves."""
    kind, data = treedef.node_data()
    count = len(treedef.children())
    if kind is dict:
        return [f"[{key!r}]" for key in data]
    if issubclass(kind, tuple | list):
        return [f".{name}" for name in kind._fields] if hasattr(kind, "_fields") else [f"[{i}]" for i in range(count)]
    try:
        node = make_node((kind, data), [structure(0)] * count).unflatten(range(count))
        return [str(key) for key, _ in TREES.flatten_one_level_with_keys(node)[0]]
    except Exception:
        return [f"[<child {i}>]" for i in range(count)]


def at_leaf(error: ValueError, treedef: Any, index: int) -> ValueError:
    """Returns an error about one leaf with its path added, unless that is the whole tree."""
    if treedef.node_data() is not None:
        error.args = (f"{error}\n  That is the leaf {leaf_paths(treedef, 'tree')[index]}.",)
    return error


def leaf_paths(treedef: Any, root: str = "") -> list[str]:
    """Returns the path to each leaf as text, for messages."""
    if treedef.node_data() is None:
        return [root]
    return [
        path for key, child in zip(_child_keys(treedef), treedef.children()) for path in leaf_paths(child, root + key)
    ]


def _describe_node(treedef: Any) -> str:
    if (node := treedef.node_data()) is None:
        return "a leaf"
    kind, data = node
    if kind is type(None):
        return "None"
    if kind is dict:
        return f"a dict with the keys {data}"
    metadata = "" if data is None or issubclass(kind, tuple) else f" and the static data {data!r:.200}"
    return f"a {kind.__name__} with {len(treedef.children())} items{metadata}"


def difference(a: Any, b: Any, a_name: str, b_name: str, path: str = "", prefix: bool = False) -> str:
    """Says where two structures first differ. With `prefix`, a leaf of `a` matches any subtree."""
    if prefix and a.node_data() is None:
        return ""
    if a.node_data() != b.node_data() or len(a.children()) != len(b.children()):
        where = f"at {path}, " if path else ""
        return f"{where}{a_name} has {_describe_node(a)} but {b_name} has {_describe_node(b)}"
    for key, x, y in zip(_child_keys(a) if a.node_data() else (), a.children(), b.children()):
        if found := difference(x, y, a_name, b_name, path + key, prefix):
            return found
    return ""
