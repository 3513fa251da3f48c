"""The interpreter that pads, and the table of its rules.

The padding may hold anything, NaN included. So a rule whose operation reads along a padded axis first masks it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base import errors, source
from mini_jax._base.context import state
from mini_jax._base.util import cut
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, join_scopes
from mini_jax._core.primitive import Primitive, Target
from mini_jax._core.refs import AbstractRef
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import Shape, ShapedArray, max_dim, replaced
from mini_jax._ops.families import Elementwise
from mini_jax._ops.sizes.dimensions import Dimension, evaluate
from mini_jax._ops.sizes.polynomials import Factor, product_of, unknowns
from mini_jax._ops.sizes.programs import mentions
from mini_jax._ops.sizes.rooms import Limits, extremes, resized

SIZE = ShapedArray((), dtypes.int32)
_RULES: dict[Any, Callable] = {}


class Padded(NamedTuple):
    """An operand: an array that fills its room, and the true shape of what it holds."""

    array: Any
    shape: Shape


def rule(*covered: Primitive | type) -> Callable[[Callable], Callable]:
    """Registers `fun(padding, eqn, *operands)` for primitives or their classes. Its results may have any more room."""

    def register(fun: Callable) -> Callable:
        _RULES.update(dict.fromkeys(covered, fun))
        return fun

    return register


def refusal(eqn: JaxprEqn, why: str = "") -> Exception:
    types = ", ".join(str(x.aval) for x in eqn.invars or eqn.outvars)
    where = f" at {source.describe(eqn.source_info)}" if eqn.source_info else ""
    return errors.DataDependentSizeError(f"The operation {eqn.primitive} on {types}{where} cannot be padded{why}.")


def _floor_mod(x: Array, y: Array) -> Array:
    rest = ops.rem(x, y)
    return ops.select(ops.and_(ops.ne(rest, 0), ops.ne(ops.lt(rest, 0), ops.lt(y, 0))), ops.add(rest, y), rest)


_ON_ARRAYS: dict[str, Callable] = {
    **{"add": ops.add, "mul": ops.mul, "max": ops.max, "min": ops.min, "mod": _floor_mod},
    "floordiv": lambda x, y: ops.div(ops.sub(x, _floor_mod(x, y)), y),
    "constant": lambda value: ops.scalar(value, SIZE.dtype),
}


class Padding:
    """Runs programs on padded arrays, given a scalar for each variable.

    A `careful` one writes programs that may be differentiated later. It masks every operand, so that neither a value
    nor a cotangent in the padding is ever NaN where an operation meets it.
    """

    def __init__(self, limits: Limits, scalars: Mapping[str, Array], careful: bool) -> None:
        self.limits, self.scalars, self.careful = limits, dict(scalars), careful
        self._values: dict[Dimension, Array] = {}
        self._masked: dict[tuple, tuple[Array, Array]] = {}  # The operand keeps its id taken.

    def varies(self, size: Any) -> bool:
        return mentions(size, self.limits)

    def room(self, size: Any) -> Any:
        """Returns the padded size for a size, or the padded shape for a shape."""
        if type(size) is tuple:
            return tuple(map(self.room, size))
        return max_dim(extremes(size, self.limits)[1], 1) if self.varies(size) else size

    def value(self, size: Any) -> Array:
        """Returns a size as a scalar."""
        if not self.varies(size):
            return ops.scalar(size, SIZE.dtype)
        if size not in self._values:
            if any(type(end) is int and abs(end) >= 2**31 for end in extremes(size, self.limits)):
                raise errors.DataDependentSizeError(f"The size {size} cannot be padded, as it may not fit in int32.")
            values = {factor.name: self.variable(factor, size) for factor in unknowns(size.terms)}
            self._values[size] = evaluate(size.terms, values, _ON_ARRAYS)
        return self._values[size]

    def variable(self, factor: Factor, size: Dimension) -> Array:
        if factor.name in self.limits:
            return ops.convert(self.scalars[factor.name], SIZE.dtype)
        return ops.scalar(size.scope._size(product_of(factor)), SIZE.dtype)

    def positions(self, shape: Shape, axis: int) -> Array:
        """Returns 0, 1, 2, ... along one axis of a padded shape, in an array that broadcasts to it."""
        return ops.iota(SIZE.dtype, replaced((1,) * len(shape), axis, shape[axis]), axis)

    def valid(self, shape: Shape, axes: Iterable[int] | None = None) -> Array | None:
        """Marks what is not padding along some axes of a true shape, or returns None if they have none."""
        room, axes = self.room(shape), range(len(shape)) if axes is None else axes
        marks = [
            ops.lt(self.positions(room, axis), self.value(shape[axis])) for axis in axes if self.varies(shape[axis])
        ]
        return functools.reduce(ops.and_, marks) if marks else None

    def masked(self, x: Padded, axes: Iterable[int] | None = None, fill: Any = None) -> Array:
        """Returns the array with a scalar, by default zero, in its padding along some axes, by default all."""
        axes = tuple([axis for axis in (range(len(x.shape)) if axes is None else axes) if self.varies(x.shape[axis])])
        if not axes:
            return x.array
        if fill is not None:
            fill = fill if isinstance(fill, Array) else ops.scalar(fill, x.array.dtype, True)
            return ops.select(self.valid(x.shape, axes), x.array, fill)
        if (key := (id(x.array), x.shape, axes)) not in self._masked:
            result = self.masked(x, axes, ops.zeros(x.array.aval.update(())))
            self._masked[key] = self._masked[id(result), x.shape, axes] = x.array, result
        return self._masked[key][1]

    def run(self, program: ClosedJaxpr, args: Sequence[Any], counts: Mapping[str, Var] | None = None) -> list[Any]:
        """Evaluates a program on padded arrays. `counts` are those of its variables that give a size."""
        jaxpr, line, scope = program.jaxpr, state.source, state.scope
        env: dict[Var, Any] = {}
        names: dict[Var, list[str]] = {}
        for name, var in (counts or {}).items():
            names.setdefault(var, []).append(name)

        def read(atom: Any) -> Any:
            return env[atom] if type(atom) is Var else atom.array()

        def write(variables: Sequence[Var], values: Sequence[Any]) -> None:
            env.update(zip(variables, values, strict=True))
            self.scalars.update({name: env[var] for var in variables for name in names.get(var, ())})

        write([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args])
        try:
            for eqn in jaxpr.eqns:
                state.source, state.scope = eqn.source_info or line, join_scopes(scope, eqn.scope)
                write(eqn.outvars, self._apply(eqn, list(map(read, eqn.invars))))
        finally:
            state.source, state.scope = line, scope
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: JaxprEqn, arrays: list[Any]) -> list[Any]:
        primitive, avals = eqn.primitive, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        if not mentions([avals, eqn.params], self.limits):
            out = primitive.bind(*arrays, **eqn.params)
            return out if primitive.multiple_results else [out]
        if any(type(aval) is AbstractRef and self.varies(aval) for aval in avals):
            raise refusal(eqn)
        operands = [Padded(x, atom.aval.shape) for x, atom in zip(arrays, eqn.invars)]
        if self.careful:
            operands = [self._guarded(eqn, x) if type(atom) is Var else x for x, atom in zip(operands, eqn.invars)]
        kinds = (primitive, *type(primitive).__mro__)
        out = next((_RULES[kind] for kind in kinds if kind in _RULES), by_expansion)(self, eqn, *operands)
        results = out if isinstance(out, list | tuple) else [out]
        return [self._fitted(x, var.aval) for x, var in zip(results, eqn.outvars, strict=True)]

    def _fitted(self, x: Array, aval: ShapedArray) -> Array:
        x = resized(x, self.room(aval.shape))
        return x if x.aval.weak_type == aval.weak_type else ops.convert(x, aval.dtype, aval.weak_type)

    def _guarded(self, eqn: JaxprEqn, x: Padded) -> Padded:
        if not isinstance(eqn.primitive, Elementwise):
            return Padded(self.masked(x), x.shape)
        if x.array.aval.kind not in dtypes.INEXACT:
            return x
        shape = eqn.outvars[0].aval.shape  # Broadcast first, or its cotangent would be summed over the padding.
        return Padded(self.masked(Padded(ops.broadcast_to(x.array, self.room(shape)), shape), fill=1), shape)

    def call(self, fun: Callable, operands: Sequence[Padded]) -> list[Array]:
        """Runs library code that is written for the true shapes."""
        return self.run(trace_rule(fun, [x.array.aval.update(x.shape) for x in operands]), [x.array for x in operands])

    def within(self, values: Sequence[Any]) -> tuple["Padding", list[Any]]:
        """Returns the interpreter for an inner program, whose first inputs are the `scalars`; and its other inputs."""
        scalars, rest = cut(values, len(self.scalars))
        return Padding(self.limits, dict(zip(self.scalars, scalars)), self.careful), rest

    def frozen(self) -> "Padding":
        """Returns an interpreter whose `within` suits a rule that runs later, when this one has met more sizes."""
        return Padding(self.limits, dict.fromkeys(self.scalars), self.careful)  # type: ignore[arg-type]

    def program(self, program: ClosedJaxpr) -> ClosedJaxpr:
        """Returns a padded program, which takes the `scalars` before its own inputs."""

        def run(*values: Any) -> list[Any]:
            inner, args = self.within(values)
            return inner.run(program, args)

        return trace_rule(run, [*[x.aval for x in self.scalars.values()], *map(self.type, program.in_avals)])

    def type(self, aval: ShapedArray) -> ShapedArray:
        return aval.update(self.room(aval.shape)) if self.varies(aval) else aval


def as_it_is(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Any:
    """The rule of an operation that never mixes the elements along a padded axis."""
    return eqn.primitive.bind(*[x.array for x in operands], **eqn.params)


def by_expansion(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Any:
    if (fun := eqn.primitive.expansion([atom.aval for atom in eqn.invars])) is None:
        raise refusal(eqn)
    return padding.call(functools.partial(fun, **eqn.params), operands)


def by_legalizing(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Any:
    """The rule of an operation that the CPU computes from ordinary operations, in a way that suits any platform."""
    primitive, outs = eqn.primitive, [var.aval for var in eqn.outvars]
    out = outs if primitive.multiple_results else outs[0]
    fun: Any = primitive.legalizer(Target("cpu"), out, *[atom.aval for atom in eqn.invars], **eqn.params)
    return padding.call(functools.partial(fun, out, **eqn.params), operands)


def over_batch(ranks: Callable[[JaxprEqn], Sequence[int]]) -> Callable:
    """Returns the rule of an operation that works on so many trailing axes of each operand, and maps over the rest."""

    def apply(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Any:
        own = [x.shape[len(x.shape) - rank :] for x, rank in zip(operands, ranks(eqn), strict=True)]
        if padding.varies([own, eqn.params]):
            raise refusal(eqn, ", except along the axes of a batch")
        return eqn.primitive.bind(*map(padding.masked, operands), **eqn.params)

    return apply


def padded(
    program: ClosedJaxpr, limits: Limits, counts: Mapping[str, Var] | None = None, with_zeros: bool = False
) -> ClosedJaxpr:
    """Returns a program without the variables in `limits`.

    If the program computes them itself, in `counts`, its type stays the same. Otherwise it takes a vector of their
    values and then padded inputs, and returns padded outputs, `with_zeros` there if need be.
    """
    padding = Padding(limits, {}, careful=counts is not None)
    if counts is not None:
        return trace_rule(lambda *args: padding.run(program, args, counts), program.in_avals)

    def run(sizes: Array, *args: Array) -> list[Array]:
        padding.scalars.update(zip(limits, ops.unstack(sizes)))
        results = map(Padded, padding.run(program, args), [aval.shape for aval in program.out_avals])
        return [padding.masked(x) if with_zeros else x.array for x in results]

    return trace_rule(run, [SIZE.update([len(limits)]), *map(padding.type, program.in_avals)])
