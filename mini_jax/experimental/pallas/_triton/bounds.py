"""The range of each integer in a kernel, at every step of the grid at once.

It shows which elements a step can touch, and which checks of an index can be left out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes

_LARGEST_EXACT = 2.0**52


class Bounds(NamedTuple):
    """Limits on all of a value's elements. Each is a float64 array that broadcasts to the grid's shape."""

    low: Any
    high: Any

    @classmethod
    def exactly(cls, value: Any) -> "Bounds":
        value = np.asarray(value, np.float64)
        return cls(value, value)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high or bool(np.all(self.low == self.high))

    @property
    def constant(self) -> int | None:
        """The one value that it has at every step, if there is one."""
        least = np.min(self.low)
        return int(least) if least == np.max(self.high) else None

    def within(self, low: Any, high: Any) -> bool:
        return bool(np.all(self.low >= low) and np.all(self.high <= high))


@functools.cache
def anything(dtype: Any) -> Bounds:
    if dtypes.kind(dtype) not in dtypes.BITS:
        return Bounds(-np.inf, np.inf)
    return Bounds(*[np.float64(dtypes.extreme(dtype, largest)) for largest in (False, True)])


def fits(found: Bounds, dtype: Any) -> bool:
    """Whether arithmetic with this result is sure not to wrap around."""
    low, high = anything(dtype)
    return found.within(max(low, -_LARGEST_EXACT), min(high, _LARGEST_EXACT))


def hull(cases: Sequence[Bounds]) -> Bounds:
    lows, highs = zip(*cases)
    return Bounds(functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs))


def _at_corners(fun: Callable) -> Callable:
    """The rule for a function that is monotonic in each operand."""
    return lambda x, y: hull([Bounds.exactly(fun(a, b)) for a in x for b in y])


def _equal(x: Bounds, y: Bounds) -> Bounds:
    return Bounds(1.0 * ((x.low == y.high) & (x.high == y.low)), 1.0 * ((x.low <= y.high) & (y.low <= x.high)))


def _opposite(x: Bounds) -> Bounds:
    return Bounds(1 - x.high, 1 - x.low)


def _select(which: Bounds, no: Bounds, yes: Bounds) -> Bounds:
    return hull([Bounds(np.where(end, yes.low, no.low), np.where(end, yes.high, no.high)) for end in which])


def _quotient(x: Bounds, y: Bounds) -> Bounds | None:
    return _at_corners(lambda a, b: np.trunc(a / b))(x, y) if y.within(1, np.inf) else None


def _remainder(x: Bounds, y: Bounds) -> Bounds | None:
    return Bounds(np.clip(x.low, 1 - y.high, 0), np.clip(x.high, 0, y.high - 1)) if y.within(1, np.inf) else None


_OF_INTEGERS: dict[Any, Callable] = {
    ops.add: lambda x, y: Bounds(x.low + y.low, x.high + y.high),
    ops.sub: lambda x, y: Bounds(x.low - y.high, x.high - y.low),
    ops.mul: _at_corners(np.multiply),
    ops.div: _quotient,
    ops.rem: _remainder,
    ops.max: _at_corners(np.maximum),
    ops.min: _at_corners(np.minimum),
    ops.lt: _at_corners(np.less),
    ops.le: _at_corners(np.less_equal),
    ops.gt: _at_corners(np.greater),
    ops.ge: _at_corners(np.greater_equal),
    ops.eq: _equal,
    ops.ne: lambda x, y: _opposite(_equal(x, y)),
    ops.select_n_p: _select,
}
_OF_BOOLEANS = _OF_INTEGERS | {ops.and_: _OF_INTEGERS[ops.min], ops.or_: _OF_INTEGERS[ops.max], ops.not_: _opposite}


def of_result(primitive: Any, operands: Sequence[Any], dtype: Any) -> Bounds | None:
    """Returns the bounds of an elementwise operation on values, or None if it may be anything or wrap around."""
    if any(x.aval.kind not in dtypes.BITS for x in operands):
        return None
    known = [x.bounds for x in operands]
    if all(x.is_exact for x in known) and primitive not in (ops.add, ops.sub, ops.mul):
        with np.errstate(all="ignore"):
            found = Bounds.exactly(primitive.host(*[np.asarray(x.bounds.low).astype(x.dtype) for x in operands]))
    elif rule := (_OF_BOOLEANS if operands[-1].aval.kind == "b" else _OF_INTEGERS).get(primitive):
        found = rule(*known)
    else:
        return None
    return found if found is not None and fits(found, dtype) else None
