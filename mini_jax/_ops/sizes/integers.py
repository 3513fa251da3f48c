"""What can be told about traced integers without running them: which are equal, and between what they lie."""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import ArrayImpl
from mini_jax._core.jaxpr import JaxprEqn, Literal, Var
from mini_jax._core.staging import StagedTracer, StagingTrace
from mini_jax._core.structure import operands_key, params_key
from mini_jax._core.tracing import untraced
from mini_jax._core.types import is_static
from mini_jax._ops.families import Elementwise, Movement
from mini_jax._ops.sizes.polynomials import Interval

# By the primitive's name: operations whose extremes lie at the ends of their operands' ranges.
_MONOTONE: dict[str, Callable] = {name: getattr(operator, name) for name in "add sub mul neg lt le gt ge".split()}
_MONOTONE |= {"max": max, "min": min, "clamp": lambda low, x, high: min(max(low, x), high)}
_LOGICAL: dict[str, Callable] = {"and": min, "or": max, "not": operator.not_}


def _hull(values: Iterable[Any]) -> Interval:
    values = list(values)
    return min(values), max(values)


def _monotone(operation: Callable) -> Callable[..., Interval]:
    return lambda *ranges: _hull([int(operation(*corner)) for corner in itertools.product(*ranges)])


def _equality(x: Interval, y: Interval) -> Interval:
    return (1, 1) if len({*x, *y}) == 1 else (0, 0) if x[1] < y[0] or y[1] < x[0] else (0, 1)


def _remainder(x: Interval, y: Interval) -> Interval | None:
    return (min(0, max(x[0], 1 - y[1])), max(0, min(x[1], y[1] - 1))) if y[0] > 0 else None


def _chosen(which: Interval, *cases: Interval) -> Interval:
    first, last = (min(max(end, 0), len(cases) - 1) for end in which)
    return _hull(itertools.chain(*cases[first : last + 1]))


def _range_of(eqn: JaxprEqn, x: list[Interval]) -> Interval | None:
    """Returns the range of an equation's elements from those of its operands, as if nothing overflowed."""
    primitive, aval = eqn.primitive, eqn.invars[0].aval
    table = _LOGICAL | _MONOTONE if aval.kind == "b" else _MONOTONE
    if isinstance(primitive, Elementwise) and primitive.name in table:
        return _monotone(table[primitive.name])(*x)
    if primitive is ops.div:
        return _monotone(operator.floordiv)(*x) if x[0][0] >= 0 and x[1][0] > 0 else None
    if primitive is ops.eq or primitive is ops.ne:
        return _equality(*x) if primitive is ops.eq else _monotone(operator.not_)(_equality(*x))
    if primitive is ops.rem or primitive is ops.select_n_p:
        return _remainder(*x) if primitive is ops.rem else _chosen(*x)
    if primitive is ops.reduce_sum and is_static(count := math.prod([aval.shape[a] for a in eqn.params["axes"]])):
        return count * x[0][0], count * x[0][1]
    keeps = primitive is ops.convert_element_type_p or (isinstance(primitive, Movement) and len(x) == 1)
    return x[0] if keeps else None


def _whole_range(aval: Any) -> Interval:
    return int(dtypes.extreme(aval.dtype, False)), int(dtypes.extreme(aval.dtype, True))


class _Analysis:
    """One walk over the equations of a trace, which goes on from where it last stopped."""

    def __init__(self) -> None:
        self.done = 0
        self.first: dict[Hashable, list[Var]] = {}  # The results of the first equation of each kind.
        self.same: dict[Var, Var] = {}
        self.ranges: dict[Var, Interval] = {}
        self.offsets: dict[Var, tuple[Var, int]] = {}  # What is another variable plus a constant.

    def range(self, atom: Any) -> Interval:
        return (int(atom.val),) * 2 if type(atom) is Literal else self.ranges.get(atom) or _whole_range(atom.aval)

    def extend(self, eqns: list[JaxprEqn]) -> None:
        for eqn in eqns[self.done :]:
            operands = [self.same.get(atom, atom) for atom in eqn.invars]
            if eqn.primitive.is_deterministic and not eqn.effects:
                key = eqn.primitive, operands_key(operands), params_key(eqn.params)
                self.same.update(zip(eqn.outvars, self.first.setdefault(key, eqn.outvars)))
            if operands and len(eqn.outvars) == 1 and eqn.outvars[0].aval.kind in dtypes.BITS:
                self._bound(eqn, eqn.outvars[0], operands)
        self.done = len(eqns)

    def _bound(self, eqn: JaxprEqn, out: Var, operands: list[Any]) -> None:
        found = None
        if eqn.primitive in (ops.argmax, ops.argmin):
            size = operands[0].aval.shape[eqn.params["axes"][0]]
            found = 0, size - 1 if is_static(size) else _whole_range(out.aval)[1]
        elif all(getattr(atom.aval, "kind", "x") in dtypes.BITS for atom in operands):
            found = _range_of(eqn, list(map(self.range, operands)))
        if found is not None and _hull([*found, *_whole_range(out.aval)]) == _whole_range(out.aval):
            self.ranges[out] = found
        if eqn.primitive in (ops.add, ops.sub) and Var in map(type, operands):
            x, y = operands[::-1] if eqn.primitive is ops.add and type(operands[0]) is Literal else operands
            if type(y) is Literal:
                base, offset = self.offsets.get(x, (x, 0))
                self.offsets[self.same[out]] = base, offset + int(y.val) * (1 if eqn.primitive is ops.add else -1)


_analyses: weakref.WeakKeyDictionary[StagingTrace, _Analysis] = weakref.WeakKeyDictionary()


def _looked_up(x: Any) -> tuple[_Analysis, Var]:
    analysis = _analyses.setdefault(x._trace, _Analysis())
    analysis.extend(x._trace.eqns)
    return analysis, analysis.same.get(x._var, x._var)


def _beneath_batches(x: Any) -> tuple[Any, tuple]:
    x = untraced(x)
    dims: list[tuple] = []
    while type(x) is not ArrayImpl and x._trace.batches:
        x, dims = untraced(x.val), [*dims, (x._trace.axis, x.batch_dim)]
    return x, tuple(dims)


def identity(x: Any) -> Hashable:
    """Returns a value that is equal for two integers only if they are."""
    x, dims = _beneath_batches(x)
    if type(x) is ArrayImpl:
        return x.aval.shape, x.dtype, x._stored().tobytes(), dims
    return (_looked_up(x)[1] if isinstance(x, StagedTracer) else object()), dims


def value_range(x: Any) -> Interval:
    """Returns two Python integers between which every element lies."""
    x, dims = _beneath_batches(x)
    if isinstance(x, StagedTracer):
        return _Analysis.range(*_looked_up(x))
    return (int(x),) * 2 if type(x) is ArrayImpl and not dims else _whole_range(x.aval)


def distance(start: Any, stop: Any) -> int | None:
    """Returns `stop - start`, if that is known to be a constant."""
    (start, dims), (stop, other_dims) = _beneath_batches(start), _beneath_batches(stop)
    if not (isinstance(start, StagedTracer) and isinstance(stop, StagedTracer) and dims == other_dims):
        return None
    (base, low), (other, high) = [own.offsets.get(var, (var, 0)) for own, var in map(_looked_up, (start, stop))]
    return high - low if base is other else None
