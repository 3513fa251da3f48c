"""JAX's helpers for turning a function of pytrees and static arguments into one of arrays."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mini_jax._base.source import function_name
from mini_jax._core import tree
from mini_jax._core.functions import signature_of
from mini_jax.compat._wrapped import DebugInfo, Store, WrappedFun, transformation2, transformation_with_aux2


def fun_sourceinfo(fun: Callable) -> str:
    code = getattr(inspect.unwrap(getattr(fun, "func", fun)), "__code__", None)
    return function_name(fun) + (f" at {code.co_filename}:{code.co_firstlineno}" if code else "")


def _positional_names(signature: inspect.Signature | None) -> list[str]:
    parameters = signature.parameters.values() if signature else ()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def debug_info(
    traced_for: str,
    fun: Callable,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    static_argnums: Sequence[int] = (),
    static_argnames: Sequence[str] = (),
    result_paths_thunk: Callable[[], tuple[str, ...]] | None = None,
    sourceinfo: str | None = None,
    signature: inspect.Signature | None = None,
) -> DebugInfo:
    """Returns the names that errors give to this use of `fun`, and to the leaves of the arguments that are traced."""
    names = dict(enumerate(_positional_names(signature or signature_of(fun))))
    static = {i % len(args) for i in static_argnums if -len(args) <= i < len(args)}
    traced = [(names.get(i, f"args[{i - len(names)}]"), x) for i, x in enumerate(args) if i not in static]
    traced += [(name, kwargs[name]) for name in sorted(kwargs or ()) if name not in static_argnames]
    paths = tuple(path for name, x in traced for path in tree.leaf_paths(tree.structure(x), name))
    return DebugInfo(traced_for, sourceinfo or fun_sourceinfo(fun), paths, result_paths_thunk)


def _leaves_of(result: Any, store: Store) -> list[Any]:
    leaves, structure = tree.flatten(result)
    store.store(structure)
    return leaves


@transformation_with_aux2
def flatten_fun(f: Callable, store: Store, in_tree: Any, *leaves: Any) -> list[Any]:
    """Gives a function from the leaves of `(args, kwargs)` to leaves, and a getter for its result's structure."""
    args, kwargs = in_tree.unflatten(leaves)
    return _leaves_of(f(*args, **kwargs), store)


@transformation_with_aux2
def flatten_fun_nokwargs(f: Callable, store: Store, in_tree: Any, *leaves: Any) -> list[Any]:
    """Like `flatten_fun`, for the leaves of `args` alone."""
    return _leaves_of(f(*in_tree.unflatten(leaves)), store)


class _Fixed:
    """A static argument. It equals another of the same type and value or, if it has no hash, only the same object."""

    def __init__(self, value: Any, by_value: bool) -> None:
        self.value, self._key = value, (type(value), value) if by_value else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self._key == other._key


@transformation2
def _with_fixed(f: Callable, positions: tuple[int, ...], fixed: tuple, /, *dynamic: Any, **kwargs: Any) -> Any:
    given = dict(zip(positions, dynamic, strict=True))
    return f(*[given[i] if each is None else each.value for i, each in enumerate(fixed)], **kwargs)


def argnums_partial(
    f: WrappedFun, dyn_argnums: int | Sequence[int], args: Sequence[Any], require_static_args_hashable: bool = True
) -> tuple[WrappedFun, tuple[Any, ...]]:
    """Returns `f` as a function of the arguments at `dyn_argnums`, with the others fixed, and those arguments."""
    if any(not -len(args) <= i < len(args) for i in _as_tuple(dyn_argnums)):
        raise ValueError(f"argnums_partial: {dyn_argnums} is out of range for {len(args)} positional arguments.")
    positions = tuple(i % len(args) for i in _as_tuple(dyn_argnums))
    fixed = tuple(None if i in positions else _Fixed(x, require_static_args_hashable) for i, x in enumerate(args))
    try:
        hash(fixed)
    except TypeError as error:
        raise ValueError(f"A static argument of {f.__name__} cannot be hashed ({error}).") from None
    return _with_fixed(f, positions, fixed), tuple(args[i] for i in positions)


def _as_tuple(items: Any) -> tuple:
    return tuple(items) if isinstance(items, Iterable) and not isinstance(items, str) else (items,)


def infer_argnums_and_argnames(
    sig: inspect.Signature, argnums: int | Iterable[int] | None, argnames: str | Iterable[str] | None
) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Returns both the positions and the names of the parameters that were given by only one of them."""
    numbers, names = (() if each is None else _as_tuple(each) for each in (argnums, argnames))
    either = [(i, p.name) for i, p in enumerate(sig.parameters.values()) if p.kind is p.POSITIONAL_OR_KEYWORD]
    return (
        tuple(i for i, name in either if name in names) if argnums is None else numbers,
        tuple(name for i, name in either if i in numbers) if argnames is None else names,
    )


def donation_vector(
    donate_argnums: Sequence[int], donate_argnames: Sequence[str], in_tree: Any, kws: bool = True
) -> tuple[bool, ...]:
    """Returns whether each leaf of `(args, kwargs)`, or without `kws` of `args`, is donated."""
    args, *kwargs = in_tree.children() if kws else [in_tree]
    parts = [(i in donate_argnums, part) for i, part in enumerate(args.children())]
    for keywords in kwargs:
        parts += [(name in donate_argnames, part) for name, part in zip(keywords.node_data()[1], keywords.children())]
    return tuple(donated for donated, part in parts for _ in range(part.num_leaves))


def rebase_donate_argnums(donate_argnums: Sequence[int], static_argnums: Sequence[int]) -> tuple[int, ...]:
    """Returns the positions of the donated arguments once the static ones are left out."""
    if both := sorted(set(donate_argnums) & set(static_argnums)):
        raise ValueError(f"The arguments at {both} are both static and donated; only an array can be donated.")
    return tuple(i - sum(static < i for static in set(static_argnums)) for i in sorted(set(donate_argnums)))


def flatten_axes(name: str, treedef: Any, axis_tree: Any, *, kws: bool = False, tupled_args: bool = False) -> list:
    """Returns an axis, or None, for each leaf of `treedef`, from a prefix of it. The flags say what that holds."""
    subject = "the arguments and keyword arguments" if kws else "the tuple of arguments" if tupled_args else "the value"
    return tree.broadcast_prefix(axis_tree, treedef, lambda node: node is None, (name, subject))
