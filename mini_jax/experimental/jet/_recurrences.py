"""The Taylor coefficients of any primitive's results, from its own JVP.

Along a curve, y = f(x) has the velocity y' = jvp(x, x'), so coefficient k of y is coefficient k - 1 of the JVP, over k.
The JVP rule is therefore run on series whose coefficients are found on demand, each in the same way. Equal operations
share one series, which closes the recursion: the rule of `sin` asks for `cos`, whose rule finds that `sin` again.
Only products and quotients need a formula.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Primitive, Target
from mini_jax._core.staging import trace_rule
from mini_jax._core.structure import params_key
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, is_nonzero, zero_for
from mini_jax._ops.contraction import Bilinear
from mini_jax._sharding.devices import default_backend
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.custom.custom_call import CustomCall, custom_vjp_call_p, rule_key
from mini_jax._staged.custom.custom_vjp import NonlinearBackwardRule, custom_lin_p
from mini_jax._transforms.jvp import jvp
from mini_jax.lax._special_primitive import Special
from mini_jax.lax.linalg._spectral import over

Polynomial = list[Any]  # A value, and then its coefficients of t, t², ... unless it is constant.
Needs = Iterator[tuple["_Series", int]]  # A computation that pauses to ask for a term of another series.


class _Series(Tracer):
    """A value whose terms so far are in `terms`. If its first-order term is a `Zero`, so are all that follow."""

    __slots__ = ("grow", "operands", "terms", "velocity")

    def __init__(self, trace: Trace, terms: Polynomial, grow: Any = None, operands: Sequence[Array] = ()) -> None:
        self.aval, self._trace, self.terms, self.operands = terms[0].aval, trace, terms, operands
        self.grow: Callable[[int], Needs] = grow  # Finds the terms up to this one.
        self.velocity: _Series | None = None

    def _known(self) -> Array:
        return self.terms[0]


def _require(series: _Series, k: int) -> None:
    """Finds a series' terms up to the kth, with a stack of its own, as Python's is too short for high orders."""
    stack: list[Needs] = [iter([(series, k)])]
    while stack:
        if (need := next(stack[-1], None)) is None:
            stack.pop()
        elif len(need[0].terms) <= need[1]:
            stack.append(need[0].grow(need[1]))


@functools.lru_cache(256)
def _slope_program(primitive: Special, avals: tuple[ShapedArray, ...], wrt: tuple, platform: str) -> ClosedJaxpr:
    out = primitive.infer(*avals)
    return trace_rule(functools.partial(primitive.legalizer(Target(platform), out, *avals), out, wrt=wrt), avals)


def _written_out(primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Callable | None:
    """Returns a function to apply in place of a primitive whose JVP would lead to ever larger ones."""
    if isinstance(primitive, CallPrimitive):
        return params["jaxpr"]
    if primitive is ops.integer_pow_p or primitive is custom_lin_p:
        return functools.partial(primitive.expand, **params)
    if isinstance(primitive, Special) and params:
        program = _slope_program(primitive, tuple([x.aval for x in args]), params["wrt"], default_backend())
        return lambda *args: program(*args)[0]
    return None


def _is_scalar(x: Array) -> bool:
    return type(x) is ArrayImpl and not x.ndim and x.aval.kind in dtypes.ANY


class _SharingTrace(Trace):
    """Makes a `_Series` of each result that may vary, and gives equal operations the same results."""

    def __init__(self, rules: Mapping[Primitive, Callable]) -> None:
        super().__init__("jet")
        self.rules = rules
        self.seen: dict[Hashable, tuple] = {}  # The results, and all that the key names by its id.
        self.steps: dict[int, tuple[Hashable, int]] = {}

    def owns(self, x: Any) -> bool:
        return type(x) is _Series and x._trace is self

    def _key(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        operands = [(x.aval, x._stored().tobytes()) if _is_scalar(x) else id(x) for x in args]
        if isinstance(primitive, CustomCall):
            return primitive, *operands, rule_key(params["rule"])
        if primitive in (ops.add, ops.sub) and _is_scalar(args[1]) and args[1]._stored() == 1:
            # Rules lead to neighbouring orders, as Bessel functions' do: (n + 1) - 1 must meet (n - 1) + 1.
            base, step = self.steps.get(id(args[0]), (operands[0], 0))
            return base, step + (1 if primitive is ops.add else -1)
        return primitive, *operands, params_key(params, False)

    def process(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        varies = any(map(self.owns, args))
        if varies and (fun := _written_out(primitive, args, params)) is not None:
            with context.using(self):
                return fun(*args)
        key = self._key(primitive, args, params)
        # The caller of a Python function learns the structure of its result by running it.
        is_open = isinstance(primitive, CustomCall) and not isinstance(params["call_jaxpr"], ClosedJaxpr)
        if key in self.seen and not is_open:
            return self.seen[key][0]
        with context.using(self.parent):
            out = self.parent.process(primitive, [x.terms[0] if self.owns(x) else x for x in args], params)
        if varies:
            results = _Application(self, primitive, args, params, out if primitive.multiple_results else [out]).results
            out = results if primitive.multiple_results else results[0]
        if not primitive.is_deterministic:
            return out
        if len(key) == 2 and type(key[1]) is int:
            self.steps[id(out)] = key
        return self.seen.setdefault(key, (out, args, params))[0]

    def velocity(self, x: _Series) -> _Series:
        """Returns the derivative of a series whose first-order term has been found."""

        def grow(order: int) -> Needs:
            yield x, order + 1
            with context.using(self.parent):
                terms.extend([ops.mul(x.terms[k], k) for k in range(len(terms) + 1, order + 2)])

        terms = [x.terms[1]]
        if x.velocity is None:
            x.velocity = _Series(self, terms, grow)
        return x.velocity


class _Application:
    """A primitive on operands of which some may vary. It finds the terms of its results."""

    def __init__(
        self, trace: _SharingTrace, primitive: Primitive, args: Sequence[Any], params: dict[str, Any], values: list[Any]
    ) -> None:
        self.trace, self.primitive, self.args, self.params = trace, primitive, args, params
        self.outputs: list[Polynomial] = [[x] for x in values]
        self.results = [
            _Series(trace, terms, self.grow, args) if terms[0].aval.kind in dtypes.INEXACT else terms[0]
            for terms in self.outputs
        ]
        self.velocities: list[Any] | None = None  # Of the results, once the JVP rule has run.
        self.is_linear = False

    def grow(self, order: int) -> Needs:
        owns = self.trace.owns
        yield from [(x, order) for x in self.args if owns(x)]
        args = [x.terms[0] if owns(x) and type(x.terms[1]) is Zero else x for x in self.args]
        operands = [x.terms[: order + 1] if owns(x) else [x] for x in args]
        if self.primitive in self.trace.rules and any(map(owns, args)):
            with context.using(self.trace.parent):
                found = self.trace.rules[self.primitive](self.primitive, order, operands, **self.params)
            for terms, whole in zip(self.outputs, found):
                terms.extend(whole[len(terms) :] or [zero_for(terms[0])] * (order + 1 - len(terms)))
        while (k := len(self.outputs[0])) <= order:
            if not any(map(owns, args)):
                new = [zero_for(terms[0]) for terms in self.outputs]
            elif (formula := self._formula()) is not None:
                with context.using(self.trace.parent):
                    new = [formula(k, *operands)]
            else:
                new = yield from self._by_jvp(k, args, operands)
            for terms, term in zip(self.outputs, new):
                terms.append(self._typed_like(terms[0], term))

    def _typed_like(self, value: Array, term: Any) -> Any:
        with context.using(self.trace.parent):
            return ops.pvary(term, value.aval.vma) if value.aval.vma and is_nonzero(term) else term

    def _formula(self) -> Callable | None:
        if self.primitive in (ops.mul, ops.steep_mul) or isinstance(self.primitive, Bilinear):
            return self._product
        return self._quotient if self.primitive in (ops.div, over) else None

    def _product(self, k: int, x: Polynomial, y: Polynomial) -> Array:
        pairs = [(x[j], y[k - j]) for j in range(k + 1) if j < len(x) and k - j < len(y)]
        return functools.reduce(ops.add, [self.primitive.bind(*pair, **self.params) for pair in pairs])

    def _quotient(self, k: int, x: Polynomial, y: Polynomial) -> Array:
        """From x = y z, of whose kth term only y₀ zₖ is unknown."""
        if len(y) == 1:
            return self.primitive.bind(x[k], y[0])
        known = functools.reduce(ops.add, [ops.mul(y[j], self.outputs[0][k - j]) for j in range(1, k + 1)])
        return self.primitive.bind(ops.sub(x[k], known) if len(x) > 1 else ops.neg(known), y[0])

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        with context.using(self.trace):
            try:
                _, out = self.primitive.jvp(primals, tangents, **self.params)
            except NonlinearBackwardRule:  # Such a rule, which clips for instance, speaks only of reverse mode.
                if self.primitive is not custom_vjp_call_p:
                    raise
                _, out = jvp(self.params["call_jaxpr"], primals, tangents)
        return list(out) if self.primitive.multiple_results else [out]

    def _reads_primals(self, tangents: Sequence[Any], velocities: Sequence[Any]) -> bool:
        """Whether the JVP's slopes vary, as `exp`'s do and those of `add` or `max` do not."""
        primals, visited, stack = set(map(id, [*self.args, *self.results])), set(map(id, tangents)), list(velocities)
        while stack:
            if self.trace.owns(x := stack.pop()):
                if id(x) in primals:
                    return True
                if id(x) not in visited:
                    visited.add(id(x))
                    stack.extend(x.operands)
        return False

    def _by_jvp(self, k: int, args: Sequence[Any], operands: Sequence[Polynomial]) -> Any:
        trace = self.trace
        if self.velocities is None:
            tangents = [trace.velocity(x) if trace.owns(x) else zero_for(x) for x in args]
            self.velocities = self._jvp(args, tangents)
            self.is_linear = not self._reads_primals(tangents, self.velocities)
        if self.is_linear and k > 1:
            return self._jvp([x[0] for x in operands], [x[k] if len(x) > 1 else zero_for(x[0]) for x in operands])
        yield from [(v, k - 1) for v in self.velocities if trace.owns(v)]
        with context.using(trace.parent):
            return [self._integrated(v, k) for v in self.velocities]

    def _integrated(self, velocity: Any, k: int) -> Any:
        if type(velocity) is Zero:
            return velocity
        terms = velocity.terms if self.trace.owns(velocity) else [velocity, *[zero_for(velocity)] * k]
        return terms[0] if k == 1 else ops.div(ops.instantiate(terms[k - 1]), k)


def propagate(
    primitive: Primitive,
    order: int,
    operands: Sequence[Polynomial],
    params: dict[str, Any],
    rules: Mapping[Primitive, Callable],
) -> list[Polynomial]:
    """Returns the polynomials of a primitive's results. `rules` has those for the loops and branches in its JVP."""
    with _SharingTrace(rules) as trace:
        out = trace.process(primitive, [_Series(trace, x) if len(x) > 1 else x[0] for x in operands], params)
        results = out if primitive.multiple_results else [out]
        for x in filter(trace.owns, results):
            _require(x, order)
    polynomials = [x.terms[: order + 1] if trace.owns(x) else [x] for x in results]
    return [terms if is_nonzero(terms[-1]) else terms[:1] for terms in polynomials]
