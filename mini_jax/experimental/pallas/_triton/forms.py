"""Integers as linear forms, and masks as inequalities between them.

This shows when a user's mask says just that an index is inside its array, and when a store leaves no gaps.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops


class Symbol(NamedTuple):
    """A counter, or any value that is not a linear form of others."""

    name: str
    axes: tuple[int, ...] = ()  # Those along which it varies, counted from the end.
    length: int = 0  # For a counter, how many consecutive integers it runs through.


class Form(NamedTuple):
    """`offset + sum(factor * symbol)`."""

    factors: Mapping[Symbol, int]
    offset: int = 0

    def plus(self, other: "Form", times: int = 1) -> "Form":
        sums = {s: self.factors.get(s, 0) + times * other.factors.get(s, 0) for s in {*self.factors, *other.factors}}
        return Form({symbol: factor for symbol, factor in sums.items() if factor}, self.offset + times * other.offset)

    def along(self, axes: Mapping[int, int]) -> "Form":
        """Returns the same form once its axes have moved."""
        moved = {s._replace(axes=tuple([axes[axis] for axis in s.axes])): f for s, f in self.factors.items()}
        return Form(moved, self.offset)


# For an integer, the one form that it equals. For a mask, those that are all non-negative exactly where it is true.
Forms = tuple[Form, ...]
_ZERO, _ONE = Form({}), Form({}, 1)


def of(x: Any) -> Forms:
    """Returns the forms of an integer or boolean value."""
    if x.forms is not None:
        return x.forms
    axes = tuple([axis - len(x.shape) for axis, size in enumerate(x.shape) if size != 1])
    own = Form({Symbol(f"{x.name}: {x.dtype}", axes): 1}) if x.bounds.constant is None else Form({}, x.bounds.constant)
    return (own.plus(_ONE, -1) if x.aval.kind == "b" else own,)


def of_result(primitive: Any, x: Any, y: Any) -> Forms | None:
    """Returns the forms of an operation that does not wrap around, or None if it is not linear."""
    if x.aval.kind == "b":
        return of(x) + of(y) if primitive is ops.and_ else None
    (a,), (b,) = of(x), of(y)
    if primitive is ops.mul:
        a, b = (b, a) if b.factors else (a, b)
        return None if b.factors else (_ZERO.plus(a, b.offset),)
    if primitive in (ops.lt, ops.le):
        a, b = b, a
    if primitive in (ops.lt, ops.gt):
        b = b.plus(_ONE)
    if primitive in (ops.add, ops.sub, ops.lt, ops.le, ops.gt, ops.ge):
        return (a.plus(b, 1 if primitive is ops.add else -1),)
    return None


def imply(masks: Sequence[Any], other: Any) -> bool:
    """Whether a mask is sure to be true wherever all of some others are."""
    known = [_ZERO, *[form for mask in masks for form in of(mask)]]
    return all(any(form.factors == x.factors and form.offset >= x.offset for x in known) for form in of(other))


def leave_no_gaps(positions: Sequence[Any]) -> bool:
    """Whether, as their counters run, some integers take every combination of the values within their bounds."""
    seen: set[Symbol] = set()
    for position in positions:
        counters = {symbol: abs(factor) for symbol, factor in of(position)[0].factors.items() if symbol.length}
        order = sorted(counters, key=counters.__getitem__)
        strides = [math.prod([symbol.length for symbol in order[:i]]) for i in range(len(order) + 1)]
        is_tight = np.all(position.bounds.high - position.bounds.low + 1 == strides[-1])
        if not (is_tight and sorted(counters.values()) == strides[:-1] and seen.isdisjoint(counters)):
            return False
        seen.update(counters)
    return True
