"""Einstein summation."""

import collections
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, canonicalize_dim, is_static, without
from mini_jax._core.typing import DTypeLike
from mini_jax._ops.promotion import as_arrays, refuse_out, require_free_order
from mini_jax._staged.fused import fused
from mini_jax._staged.spmd.axis_types import summed_at
from mini_jax.lax._products import PrecisionLike, dot_general
from mini_jax.numpy._products import product_type

__all__ = ["einsum", "einsum_path"]

Term = tuple[Array, str]  # An operand, and a letter for each of its axes.
Optimize = str | bool | list[tuple[int, ...]]

# Where Unicode has long runs of letters, for numbered axes and for those that "..." stands for.
_NUMBERED, _ELLIPSIS = 0x4E00, 0xAC00
_STRATEGIES = ("auto", "optimal", "greedy", "eager")


def _as_text(subscripts: Any, operands: tuple) -> tuple[str, tuple]:
    """Returns the subscripts and the operands, also from the form `x, [0, 1], y, [1, 2], [0, 2]`."""
    if isinstance(subscripts, str):
        return subscripts, operands
    if not operands or not all(isinstance(labels, Sequence | np.ndarray) for labels in operands[::2]):
        raise TypeError(
            "einsum takes subscripts and then arrays, or each array followed by a list of its axes' labels."
        )
    args = (subscripts, *operands)
    count = len(args) // 2
    groups = [*args[1::2], *args[2 * count :]]
    names: Any = [[x if x is ... or isinstance(x, str) else canonicalize_dim(x, "A label") for x in g] for g in groups]
    known = sorted({name for group in names for name in group} - {...})
    letters = {name: chr(_NUMBERED + i) for i, name in enumerate(known)} | {...: "..."}
    terms = ["".join(map(letters.__getitem__, group)) for group in names]
    return "->".join([",".join(terms[:count]), *terms[count:]]), args[: 2 * count : 2]


def _parse(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[str], str, dict[str, Any]]:
    """Returns a letter for each axis of each operand and of the result, and each letter's size."""

    def refuse(why: str) -> ValueError:
        return ValueError(f"einsum: {subscripts!r} does not fit the shapes {', '.join(map(str, shapes))}: {why}.")

    left, arrow, output = "".join(subscripts.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise refuse(f"it describes {len(terms)} operands, not {len(shapes)}")
    if any(set(term.replace("...", "", 1)) & set(".->,") for term in (*terms, output)):
        raise refuse("each operand is letters with at most one '...', and '->' comes once, before the result")
    hidden = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes)]
    for term, shape, count in zip(terms, shapes, hidden):
        if count < 0 or (count and "..." not in term):
            raise refuse(f"{term!r} does not name the {len(shape)} axes of {shape}")
    broadcast = "".join(chr(_ELLIPSIS + i) for i in range(max(hidden)))
    inputs = [term.replace("...", broadcast[len(broadcast) - count :]) for term, count in zip(terms, hidden)]
    if not arrow:
        output = "..." + "".join(sorted(c for c, n in collections.Counter(left).items() if n == 1 and c not in ",."))
    output = output.replace("...", broadcast)
    sizes: dict[str, Any] = {}
    for term, shape in zip(inputs, shapes):
        for letter, size in zip(term, shape):
            known = sizes.get(letter, 1)
            if size != shape[term.index(letter)] or (size != known and 1 not in (size, known)):
                name = "an axis of '...'" if letter in broadcast else repr(letter)
                raise refuse(f"{name} has both size {known} and size {size}")
            sizes[letter] = size if known == 1 else known
    if len(set(output)) < len(output) or not set(output) <= sizes.keys():
        raise refuse("each letter of the result must come from an operand, and appear once")
    return inputs, output, sizes


def _search(subscripts: str, shapes: Sequence[Shape], optimize: Any) -> tuple[list[tuple[int, ...]], Any]:
    """Asks opt_einsum for an order of contraction."""
    strategy = "optimal" if optimize is True else optimize
    if isinstance(strategy, list | tuple):
        strategy = [tuple(step) for step in strategy if step != "einsum_path"]
    shapes = [tuple(size if is_static(size) else 8 for size in shape) for shape in shapes]  # Any order is right.
    try:
        return importlib.import_module("opt_einsum").contract_path(subscripts, *shapes, shapes=True, optimize=strategy)
    except KeyError:
        raise ValueError(
            f"einsum: optimize takes a path, True, False or one of {_STRATEGIES}, not {optimize!r}."
        ) from None


def _path(inputs: list[str], output: str, shapes: Sequence[Shape], optimize: Any) -> Sequence[Sequence[int]]:
    """Returns steps that each take some operands off the list, and put their product at its end."""
    if isinstance(optimize, list | tuple):
        path, remaining = [step for step in optimize if step != "einsum_path"], len(inputs)
        for step in path:
            valid = step and len(set(step)) == len(step) and set(step) <= set(range(remaining))
            remaining = remaining + 1 - len(step) if valid else 0
        if remaining != 1:
            raise ValueError(f"einsum: the path {path} does not reduce {len(inputs)} operands to one.")
        return path
    if not optimize or len(inputs) < 3:
        return [range(len(inputs))]
    return _search(f"{','.join(inputs)}->{output}", shapes, optimize)[0]


def _without_repeats(x: Array, letters: str, sizes: dict[str, Any]) -> Term:
    """Takes diagonals along repeated letters, and drops the axes that are only broadcast."""
    stretched = [axis for axis, letter in enumerate(letters) if x.shape[axis] != sizes[letter]]
    x, letters = ops.squeeze(x, stretched), "".join(without(letters, stretched))
    while repeated := next((letter for letter in letters if letters.count(letter) > 1), ""):
        pair, size = (letters.index(repeated), letters.rindex(repeated)), sizes[repeated]
        x = ops.transpose(x, without(range(x.ndim), pair) + pair)
        x = ops.slice_axis(ops.reshape(x, (*x.shape[:-2], size * size)), 0, size * size, x.ndim - 2, size + 1)
        letters = "".join(without(letters, pair)) + repeated
    return x, letters


def _summed(term: Term, needed: str, dtype: Any) -> Term:
    """Sums over the axes that nothing else refers to."""
    x, letters = term
    axes = [axis for axis, letter in enumerate(letters) if letter not in needed]
    if not axes:
        return term
    x = ops.convert(x, dtype, x.weak_type)
    return (ops.reduce_or if x.aval.kind == "b" else ops.reduce_sum)(x, axes), "".join(without(letters, axes))


def _contracted(first: Term, second: Term, needed: str, output: str, multiply: Callable) -> Term:
    shared = [letter for letter in first[1] if letter in second[1]]
    batch = sorted((letter for letter in shared if letter in needed), key=output.find)
    summed = [letter for letter in shared if letter not in needed]

    def layout(left: Term, right: Term) -> str:
        return "".join(batch + [letter for letter in left[1] + right[1] if letter not in shared])

    if layout(first, second) != output == layout(second, first):  # This way round needs no transposition.
        first, second = second, first
    numbers = tuple(tuple(tuple(map(term[1].index, role)) for term in (first, second)) for role in (summed, batch))
    return multiply(first[0], second[0], numbers), layout(first, second)


def _evaluate(subscripts: str, optimize: Any, precision: Any, preferred: Any, product: Callable, *args: Any) -> Array:
    operands = as_arrays("einsum", *args)
    shapes = [x.shape for x in operands]
    inputs, output, sizes = _parse(subscripts, shapes)
    dtype, weak = product_type("einsum", operands, preferred)
    terms = [_without_repeats(x, letters, sizes) for x, letters in zip(operands, inputs)]

    def multiply(x: Array, y: Array, numbers: Any) -> Array:
        return product(x, y, numbers, precision, preferred_element_type=dtype)

    for step in _path(inputs, output, shapes, optimize):
        (result, *waiting), terms = [terms[i] for i in sorted(step)], list(without(terms, step))
        while waiting:
            other = waiting.pop(0)
            needed = output + "".join(letters for _, letters in waiting + terms)
            result, other = _summed(result, needed + other[1], dtype), _summed(other, needed + result[1], dtype)
            result = _contracted(result, other, needed, output, multiply)
        terms.append(result)
    x, letters = _summed(terms[0], output, dtype)
    return ops.convert(ops.transpose(x, map(letters.index, output)), dtype, weak)


_evaluate.__name__ = "einsum"
_evaluate_fused = fused("subscripts", "optimize", "precision", "preferred", "product")(_evaluate)


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    out: None = None,
    optimize: Optimize = "auto",
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    _dot_general: Callable[..., Array] = dot_general,
    out_sharding: Any = None,
    reduction_order: str | None = None,
) -> Array:
    """Multiplies arrays and sums over the axes that the subscripts leave out of the result, as in `"ij,jk->ik"`.

    NumPy's other form, each array followed by a list of labels, works too. Axes of size 1 broadcast. `optimize` picks
    the order for three or more operands: an opt_einsum strategy, a path from `einsum_path`, or False for left to right.
    """
    require_free_order("einsum", reduction_order)
    refuse_out("einsum", out)
    subscripts, operands = _as_text(subscripts, operands)
    evaluate = _evaluate_fused if _dot_general is dot_general else _evaluate  # Another may close over arrays.
    total = functools.partial(
        evaluate, subscripts, optimize, precision, preferred_element_type, _dot_general, *operands
    )
    return summed_at(total, out_sharding, "einsum")


def einsum_path(subscripts: Any, /, *operands: Any, optimize: Optimize = "auto") -> tuple[list[tuple[int, ...]], Any]:
    """Returns an order of contraction to pass to `einsum` as `optimize=`, and opt_einsum's printable report on it.

    Only the operands' shapes are read.
    """
    subscripts, operands = _as_text(subscripts, operands)
    shapes = [np.shape(x) for x in operands]
    _parse(subscripts, shapes)
    return _search(subscripts, shapes, optimize or [tuple(range(len(shapes)))])
