"""Symbolic shapes: reading them from text, and finding their variables from actual sizes."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax._base.errors import InconclusiveDimensionOperation
from mini_jax._core import tree
from mini_jax._core.array import typeof
from mini_jax._core.types import Shape, ShapedArray, ShapeDtypeStruct
from mini_jax._ops.sizes.dimensions import Dimension, SymbolicScope, evaluate, mixed_scopes, terms_of
from mini_jax._ops.sizes.polynomials import Factor, Polynomial, add, product_of, variables
from mini_jax._ops.sizes.programs import substituted


def split_sizes(text: str) -> list[str]:
    """Splits at the commas that are outside all parentheses."""
    items, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in (items if items[-1].strip() else items[:-1])]


def _items(spec: str) -> list[str]:
    items = split_sizes(spec)
    if len(items) == 1 and (inner := re.fullmatch(r"\((.*)\)|\[(.*)\]", items[0], re.DOTALL)):
        text = inner[1] or inner[2] or ""
        if min(itertools.accumulate((c == "(") - (c == ")") for c in text + " ")) >= 0:  # Not "(a) * (b)".
            return split_sizes(text)
    return items


def _scope(constraints: Sequence[str], scope: SymbolicScope | None) -> SymbolicScope:
    if scope is not None and constraints:
        raise ValueError("Give either constraints or a scope: a scope's constraints are fixed when it is made.")
    return scope or SymbolicScope(constraints)


def symbolic_shape(
    shape_spec: str | None,
    *,
    constraints: Sequence[str] = (),
    scope: SymbolicScope | None = None,
    like: Sequence[int | None] | None = None,
) -> Shape:
    """Returns the shape that text such as `"b, 2*d, 4"` describes. Each name stands for any size from 1 up.

    `_` takes one size from the shape `like`, and a final `...` all the rest. For `constraints`, see `SymbolicScope`.
    """
    if not isinstance(shape_spec, str | None):
        raise ValueError(f"A symbolic shape is a string such as 'b, 4', or None, not {shape_spec!r}.")
    scope, items = _scope(constraints, scope), _items("..." if shape_spec is None else shape_spec)
    if like is None:
        if "_" in items or "..." in items:
            raise ValueError(f"The shape {shape_spec!r} has a placeholder, so it needs like= to fill it from.")
        like = [None] * len(items)
    if items[-1:] == ["..."]:
        items[-1:] = ["_"] * (len(like) - len(items) + 1)
    if len(items) != len(like):
        raise ValueError(f"The shape {shape_spec!r} does not have the {len(like)} dimensions of {tuple(like)}.")
    shape = tuple([known if item == "_" else scope._parse(item) for item, known in zip(items, like)])
    for axis, (size, known) in enumerate(zip(shape, like)):
        if size is None:
            raise ValueError(f"The shape {shape_spec!r} must name axis {axis}, whose size {tuple(like)} leaves open.")
        if type(size) is int and isinstance(known, int) and size != known:
            raise ValueError(f"The shape {shape_spec!r} has size {size} along axis {axis}, unlike {tuple(like)}.")
    return shape


def specs_for_leaves(specs: Any, args: Any) -> list[str | None]:
    """Returns the shape's text for each leaf, given a prefix of the tree."""
    if isinstance(specs, list) and isinstance(args, tuple):
        specs = tuple(specs)
    texts, prefix = tree.flatten(specs, lambda x: x is None)
    try:
        parts = prefix.flatten_up_to(args)
    except ValueError as error:
        raise ValueError(f"The symbolic shapes {specs!r} are not a prefix of the arguments: {error}") from None
    return [text for text, part in zip(texts, parts) for _ in tree.leaves(part)]


def symbolic_args_specs(
    args: Any, shapes_specs: Any, constraints: Sequence[str] = (), scope: SymbolicScope | None = None
) -> Any:
    """Returns `args` with a `ShapeDtypeStruct` for each array, shaped by the matching string of `shapes_specs`."""
    scope, (leaves, structure) = _scope(constraints, scope), tree.flatten(args)
    typed = [x if hasattr(x, "shape") and hasattr(x, "dtype") else typeof(x) for x in leaves]
    return structure.unflatten(
        ShapeDtypeStruct(symbolic_shape(text, scope=scope, like=x.shape), x.dtype)
        for x, text in zip(typed, specs_for_leaves(shapes_specs, args))
    )


def scope_of(avals: Sequence[Any]) -> SymbolicScope | None:
    sizes = [size for aval in avals for size in aval.shape if isinstance(size, Dimension)]
    for size in sizes:
        if size.scope is not sizes[0].scope:
            raise mixed_scopes(sizes[0], size)
    return sizes[0].scope if sizes else None


class Step(NamedTuple):
    """One variable's value: `(the size of that argument's axis - rest) // scale`."""

    variable: str
    argument: int
    axis: int
    rest: Polynomial
    scale: int


def solution(avals: Sequence[ShapedArray]) -> list[Step]:
    """Returns how to find each variable from the shapes of arguments of these types."""
    sizes = [(i, axis, n) for i, a in enumerate(avals) for axis, n in enumerate(a.shape) if isinstance(n, Dimension)]
    unknown, steps = set().union(*[variables(size.terms) for _, _, size in sizes]), []
    while unknown:
        for i, axis, size in sizes:
            if len(names := variables(size.terms) & unknown) == 1:
                name = names.pop()
                scale = dict(size.terms).get((Factor(name),), 0)
                if name not in variables(rest := add(size.terms, product_of(Factor(name)), -scale)):
                    steps.append(Step(name, i, axis, rest, scale))
                    unknown.remove(name)
                    break
        else:
            raise ValueError(
                f"The values of {', '.join(sorted(unknown))} cannot be found from the shapes "
                f"{', '.join(str(aval.shape) for aval in avals)}. Each variable must be the only new one in some "
                "size, and appear there linearly, as in 2*b + 1."
            )
    return steps


def conditions(scope: SymbolicScope | None, known: Any) -> list[tuple[str, Polynomial, bool]]:
    """Returns the constraints on the `known` variables, with any variable that an equality replaces written out."""
    if scope is None:
        return []
    found, plain = [], SymbolicScope()
    for text, gap, is_equality in scope._conditions:
        meanings = {name: terms_of(scope._size(product_of(Factor(name)))) for name in variables(gap)}
        values = {name: plain._size(terms) for name, terms in meanings.items()}
        checks = [(evaluate(gap, values), is_equality), *[(value - 1, False) for value in values.values()]]
        for size, exactly in checks:
            names = variables(terms := terms_of(size))
            if _holds(size, exactly) or (names and names.isdisjoint(known)):
                continue
            if missing := names - set(known):
                raise ValueError(
                    f"The constraint {text!r} cannot be checked: no argument's shape gives {missing.pop()}."
                )
            found.append((text, terms, exactly))
    return found


def check_determined(inputs: Sequence[ShapedArray], outputs: Sequence[ShapedArray]) -> None:
    """Raises unless the arguments' shapes give the results' shapes, and all that the constraints need."""
    scope, known = scope_of([*inputs, *outputs]), {step.variable for step in solution(inputs)}
    conditions(scope, known)
    for aval in outputs:
        if missing := set().union(*[variables(terms_of(size)) for size in aval.shape]) - known:
            raise ValueError(f"The result {aval} has the size {missing.pop()}, which no argument's shape determines.")


def _holds(gap: Any, is_equality: bool) -> bool:
    try:
        return gap == 0 if is_equality else gap >= 0
    except InconclusiveDimensionOperation:
        return False


def match(
    expected: Sequence[ShapedArray], given: Sequence[ShapedArray], names: Sequence[str], least: int = 1
) -> dict[str, Any]:
    """Returns the variables' values for arguments of the `given` types, or raises ValueError if those do not fit."""
    values: dict[str, Any] = {}

    def found() -> str:
        return f" (with {', '.join(f'{name} = {value}' for name, value in values.items())})" if values else ""

    def mismatch(i: int, why: str = "") -> ValueError:
        return ValueError(f"{names[i]} must be {expected[i]}{found()}, but is {given[i]}{why}.")

    for i, (want, got) in enumerate(zip(expected, given)):
        if want.dtype != got.dtype or want.ndim != got.ndim:
            raise mismatch(i)
    for name, i, axis, rest, scale in solution(expected):
        value, remainder = divmod(given[i].shape[axis] - evaluate(rest, values), scale)
        if remainder != 0 or not _holds(value - least, False):
            raise mismatch(i, f": {name} must be a whole number, and at least {least}")
        values[name] = value
    for text, gap, is_equality in conditions(scope_of(expected), values):
        if not _holds(evaluate(gap, values), is_equality):
            raise ValueError(f"the arguments' shapes{found()} do not meet the constraint {text!r}.")
    for i, (want, got) in enumerate(zip(expected, given)):
        if substituted(want, values).shape != got.shape:
            raise mismatch(i)
    return values


def results_for(exported: Any, given: Sequence[ShapedArray]) -> list[ShapedArray]:
    """Returns the types of an export's results, or raises ValueError if it does not take arguments of these types."""
    args, kwargs = exported.in_tree.children()
    try:
        values = match(exported.in_avals, given, [*tree.leaf_paths(args, "args"), *tree.leaf_paths(kwargs, "kwargs")])
    except ValueError as error:
        raise ValueError(f"The export of {exported.fun_name}: {error}") from None
    return [substituted(aval, values) for aval in exported.out_avals]
