"""Symbolic dimensions: their arithmetic, their comparisons and their spelling."""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base import errors, source
from mini_jax._base.context import state
from mini_jax._base.errors import InconclusiveDimensionOperation
from mini_jax._core import dtypes
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray, SymbolicDim, max_dim, min_dim
from mini_jax._ops.sizes import polynomials
from mini_jax._ops.sizes.polynomials import (
    FUNCTIONS,
    Factor,
    Interval,
    Polynomial,
    add,
    cancel,
    constant,
    multiply,
    product_of,
    unknowns,
)

ARITHMETIC: Mapping[str, Callable] = {
    **{"add": operator.add, "mul": operator.mul, "floordiv": operator.floordiv, "mod": operator.mod},
    **{"max": max_dim, "min": min_dim, "constant": int},
}
_OPERATORS: dict[type, Callable] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
}
_MOST_REWRITES, _HIGHEST_POWER, _MOST_SYMBOLS = 100, 64, 256


class SymbolicScope:
    """The dimension variables that may be used together, and constraints on them such as `"a >= 2 * b"`.

    A constraint uses `>=`, `<=` or `==`. The left side of `==` is one product, and is replaced by the right side.
    """

    _is_padded = False

    def __init__(self, constraints_str: Sequence[str] = ()) -> None:
        if isinstance(constraints_str, str):
            raise ValueError(f"The constraints are a sequence of strings, as in [{constraints_str!r}].")
        self.constraints = tuple(constraints_str)
        # For each constraint: its text, the difference of its sides, and whether that is zero or just not negative.
        self._conditions: list[tuple[str, Polynomial, bool]] = []
        self._rewrites: list[tuple[tuple, int, Polynomial]] = []
        self._prover = polynomials.Prover(())
        for text in self.constraints:
            self._assume(text)

    def _assume(self, text: str) -> None:
        parts = re.split("(>=|<=|==)", text) if isinstance(text, str) else []
        if len(parts) != 3:
            raise ValueError(f"The constraint {text!r} must compare two sizes with one of >=, <= and ==.")
        left, relation, right = terms_of(self._parse(parts[0])), parts[1], terms_of(self._parse(parts[2]))
        gap = add(right, left, -1) if relation == "<=" else add(left, right, -1)
        low, high = self._prover.bounds(gap)
        if high < 0 or (relation == "==" and low > 0):
            raise ValueError(f"The constraint {text!r} can never hold.")
        self._conditions.append((text, gap, relation == "=="))
        facts = [*self._prover.facts, gap]
        if relation == "==" and gap:
            if len(left) != 1 or not left[0][0]:
                raise ValueError(f"The left side of the constraint {text!r} must be one product, with no + or -.")
            self._rewrites.append((*left[0], right))
            facts.append(add((), gap, -1))
            match left:  # A known remainder also says what the quotient times the divisor is.
                case (((Factor("mod", (dividend, (((), divisor),))) as factor,), 1),):
                    self._rewrites.append(((factor._replace(name="floordiv"),), divisor, add(dividend, right, -1)))
        self._prover = polynomials.Prover(facts)

    def _size(self, p: Polynomial) -> Any:
        """Returns a polynomial as an int or a dimension, in normal form."""
        for _ in range(_MOST_REWRITES):
            _check_extent(p)
            for (monomial, c), (pattern, times, replacement) in itertools.product(p, self._rewrites):
                if c % times == 0 and (rest := cancel(monomial, pattern)) is not None:
                    p = add(add(p, ((monomial, c),), -1), multiply(((rest, c // times),), replacement))
                    break
            else:
                if not (p and p[-1][0]):
                    return p[0][1] if p else 0
                return Dimension(p, self if _needs_scope(p) else NO_SCOPE)
        raise ValueError(f"The equalities among the constraints {self.constraints} replace each other for ever.")

    def _bounds(self, p: Polynomial) -> Interval:
        return self._prover.bounds(p)

    def _assumes(self, gap: Polynomial) -> bool | None:
        """Returns whether to go on as if `gap >= 0`, which can be neither proved nor refuted; or None to refuse."""
        return None

    def _coincide(self, gap: Polynomial) -> bool:
        """Returns whether to go on as if `gap == 0`, which holds only for some sizes."""
        return False

    def _parse(self, text: str) -> Any:
        # A variable may be named like one of Python's keywords, so each name gets a prefix.
        source = re.sub(r"\b(?=[^\W\d])", "_", " ".join(text.split())).replace("^", "**")
        try:
            if not re.fullmatch(r"([^\W\d]\w*+|[0-9]++\b|[-+*/%(), ])*+", source):
                raise SyntaxError
            return self._read(ast.parse(source, mode="eval").body)
        except (SyntaxError, ZeroDivisionError, RecursionError, MemoryError):
            raise ValueError(
                f"{text.strip()!r:.200} is not a size. Write one with integers, names, +, -, *, ^, "
                "floordiv(a, b), mod(a, b), max(a, b) and min(a, b)."
            ) from None

    def _read(self, node: ast.expr) -> Any:
        _check_extent(terms_of(size := self._value(node)))
        return size

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name) if name[1].isalpha() and name[1:] not in FUNCTIONS:
                return self._size(product_of(Factor(name[1:])))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                return self._read(operand) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))) if power <= _HIGHEST_POWER:
                return self._read(base) ** power
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._read(left), self._read(right))
            case ast.Call(ast.Name(name), [left, right], []) if name[1:] in FUNCTIONS:
                return ARITHMETIC[name[1:]](self._read(left), self._read(right))
        raise SyntaxError

    def __repr__(self) -> str:
        return f"SymbolicScope({list(self.constraints)})"


class _NoScope(SymbolicScope):
    """The scope of sizes that depend only on the data, which may be used together with those of any other."""

    _bounds = staticmethod(functools.lru_cache(4096)(lambda p: polynomials.Prover(()).bounds(p)))  # type: ignore[assignment]


NO_SCOPE = _NoScope()


def _needs_scope(p: Polynomial) -> bool:
    return any(not factor.operands or any(map(_needs_scope, factor.operands)) for factor in unknowns(p))


def depends_on_data(p: Polynomial) -> bool:
    return any(factor.operands for factor in unknowns(p))


def _check_extent(p: Polynomial) -> None:
    if any(abs(c) >= 2**63 for _, c in p) or sum(_weight(monomial) for monomial, _ in p) > _MOST_SYMBOLS:
        raise ValueError(f"A symbolic size can have at most {_MOST_SYMBOLS} symbols, and numbers of at most 63 bits.")


def terms_of(size: Any) -> Polynomial:
    return size.terms if isinstance(size, Dimension) else constant(int(size))


def evaluate(p: Polynomial, values: Mapping[str, Any], arithmetic: Mapping[str, Callable] = ARITHMETIC) -> Any:
    """Returns a polynomial's value, given its variables'."""

    def of_factor(factor: Factor) -> Any:
        if factor.is_variable:
            return values[factor.name]
        return arithmetic[factor.name](*[evaluate(operand, values, arithmetic) for operand in factor.operands])

    products = [functools.reduce(arithmetic["mul"], map(of_factor, m), arithmetic["constant"](c)) for m, c in p]
    return functools.reduce(arithmetic["add"], products, arithmetic["constant"](0))


def _weight(monomial: tuple) -> int:
    """Returns how many variables and functions it takes to write a monomial."""
    inner = [
        part for factor in monomial if not factor.is_variable for operand in factor.operands for part, _ in operand
    ]
    return len(monomial) + sum(map(_weight, inner))


def spell(p: Polynomial) -> str:
    text = ""
    for monomial, coefficient in sorted(p, key=lambda term: (_weight(term[0]), term[0]), reverse=True):
        parts = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
        for (name, operands), repeats in itertools.groupby(monomial):
            power = len(list(repeats))
            applied = f"({', '.join(map(spell, operands))})" if name in FUNCTIONS else ""
            parts.append(name + applied + (f"^{power}" if power > 1 else ""))
        text += (" - " if coefficient < 0 else " + ") + "*".join(parts)
    return text.removeprefix(" + ").strip() or "0"


def _is_size(x: Any) -> bool:
    return isinstance(x, Dimension | int | np.integer) or (
        type(x) is np.ndarray and not x.ndim and x.dtype.kind in dtypes.INTEGER
    )


def _binary(on_arrays: Callable, rule: Callable | None, reflected: bool = False) -> Any:
    """Returns an operator that follows `rule` between sizes, and otherwise treats the dimension as an array.

    A comparison's rule gives None if it cannot decide. A user then gets a traced answer, if the data decide.
    """

    def method(self: "Dimension", other: Any) -> Any:
        if rule is not None and _is_size(other):
            scope, p, q = self._scope_with(other), self.terms, terms_of(other)
            if (result := rule(scope, q, p) if reflected else rule(scope, p, q)) is not None:
                return result
            if not (source.is_users_call() and depends_on_data(p + q)):
                raise _undecided(self, on_arrays, other)
        if isinstance(other, list | tuple | str) or other is None:
            return NotImplemented
        return on_arrays(other, self.__jax_array__()) if reflected else on_arrays(self.__jax_array__(), other)

    return method


def _both_ways(on_arrays: Callable, rule: Callable | None) -> tuple[Any, Any]:
    return _binary(on_arrays, rule), _binary(on_arrays, rule, True)


def _divide(scope: SymbolicScope, p: Polynomial, q: Polynomial) -> tuple[Any, Any]:
    """Returns Python's `divmod`. Long division takes out what divides exactly."""
    if not q:
        raise ZeroDivisionError(f"The size {spell(p)} is divided by zero.")

    def leading(r: Polynomial) -> tuple[tuple, int]:
        return max(r, key=lambda term: (len(term[0]), term[0]))

    (divisor, scale), quotient, rest, left = leading(q), constant(0), p, constant(0)
    while rest:
        monomial, c = leading(rest)
        if (shared := cancel(monomial, divisor)) is not None and (c % scale == 0 or not monomial):
            step = polynomials.collect([(shared, c // scale)])
            quotient, rest = add(quotient, step), add(rest, multiply(step, q), -1)
        stuck = tuple([term for term in rest if term[0] == monomial])
        left, rest = add(left, stuck), add(rest, stuck, -1)
    bounds = scope._bounds
    if not left or (not divisor and not left[-1][0]) or (bounds(left)[0] >= 0 and bounds(add(q, left, -1))[0] >= 1):
        return scope._size(quotient), scope._size(left)
    if not divisor and scale < 0:
        flipped = _divide(scope, add((), p, -1), constant(-scale))
        return flipped[0], -flipped[1]
    if not divisor:
        return scope._size(quotient) + _floor_of(scope, left, scale), scope._size(product_of(Factor("mod", (left, q))))
    remainder = scope._size(product_of(Factor("mod", (p, q))))
    return scope._size(product_of(Factor("floordiv", (p, q)))), remainder


def _floor_of(scope: SymbolicScope, p: Polynomial, n: int) -> Any:
    """Returns `p // n` in one form for the usual ways to write it, so that strided layers agree about their sizes."""
    for monomial, c in p:
        match monomial:
            case (Factor("mod", (dividend, divisor)),) if divisor == constant(n):
                rest = add(add(p, ((monomial, c),), -1), dividend, c)
                if all(k % n == 0 for inner, k in rest if inner):
                    return scope._size(rest) // n - c * (scope._size(dividend) // n)
    match [term for term in p if term[0]]:
        case [((Factor("floordiv", (dividend, (((), m),))),), 1)] if m > 0:
            return (scope._size(dividend) + m * dict(p).get((), 0)) // (m * n)
        case terms if all(c < 0 for _, c in terms):
            return -(scope._size(add(constant(n - 1), p, -1)) // n)
    return scope._size(product_of(Factor("floordiv", (p, constant(n)))))


def _comparison(sign: int, margin: int) -> Callable:
    """Returns the rule that decides `sign * (p - q) >= margin`."""

    def rule(scope: SymbolicScope, p: Polynomial, q: Polynomial) -> bool | None:
        low, high = scope._bounds(gap := add(constant(-margin), add(p, q, -1), sign))
        return low >= 0 if low >= 0 or high < 0 else scope._assumes(gap)

    return rule


def _undecided(size: "Dimension", relation: Callable, other: Any) -> Exception:
    symbol = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}[relation.__name__]
    if depends_on_data(size.terms + terms_of(other)):
        why = "depends on the data, but this operation must know. Use size= or jnp.where to keep the shape fixed."
    else:
        why = (
            "cannot be decided for symbolic sizes, of which each variable is only known to be at least 1. "
            "Add a constraint to symbolic_shape, or use core.max_dim or core.min_dim."
        )
    return errors.located(InconclusiveDimensionOperation(f"Whether {size} {symbol} {other} {why}"))


def are_equal(a: Any, b: Any) -> Any:
    """`a == b` as a user's code gets it: also true of sizes that merely coincide, and traced if the data decide."""
    if not isinstance(a, Dimension):
        return are_equal(b, a) if isinstance(b, Dimension) else a == b
    scope, gap = a._scope_with(b), add(a.terms, terms_of(b), -1)
    low, high = scope._bounds(gap)
    if not gap or low > 0 or high < 0:
        return not gap
    return ops.eq(a.__jax_array__(), b) if depends_on_data(gap) else scope._coincide(gap)


class Dimension(SymbolicDim):
    """A polynomial in sizes. `<` and the like raise unless its scope decides them.

    Within mini_jax, `==` asks whether two sizes are always equal. For other callers, see `are_equal`.
    """

    __slots__ = ("scope", "terms")
    __array_priority__ = 1000  # NumPy's operators leave the work to ours.

    def __init__(self, terms: Polynomial, scope: SymbolicScope) -> None:
        self.terms, self.scope = terms, scope

    def _scope_with(self, other: Any) -> SymbolicScope:
        if not isinstance(other, Dimension) or other.scope in (self.scope, NO_SCOPE):
            return self.scope
        if self.scope is not NO_SCOPE:
            raise mixed_scopes(self, other)
        return other.scope

    __add__, __radd__ = _both_ways(operator.add, lambda scope, p, q: scope._size(add(p, q)))
    __sub__, __rsub__ = _both_ways(operator.sub, lambda scope, p, q: scope._size(add(p, q, -1)))
    __mul__, __rmul__ = _both_ways(operator.mul, lambda scope, p, q: scope._size(multiply(p, q)))
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, lambda *args: _divide(*args)[0])
    __mod__, __rmod__ = _both_ways(operator.mod, lambda *args: _divide(*args)[1])
    __divmod__, __rdivmod__ = _both_ways(divmod, _divide)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, None)
    __rpow__ = _binary(operator.pow, None, True)
    __ge__, __gt__ = _binary(operator.ge, _comparison(1, 0)), _binary(operator.gt, _comparison(1, 1))
    __le__, __lt__ = _binary(operator.le, _comparison(-1, 0)), _binary(operator.lt, _comparison(-1, 1))

    def __pow__(self, power: Any) -> Any:
        if isinstance(power, int | np.integer) and power >= 0:
            return functools.reduce(operator.mul, [self] * power, 1)
        return self.__jax_array__() ** (float(power) if isinstance(power, int | np.integer) else power)

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.extreme(-self, True)

    def __eq__(self, other: Any) -> Any:
        if type(other) is type(self):  # Interned types are compared as Python exits too, when globals are gone.
            if self.terms == other.terms:
                return self.scope is other.scope
        if not _is_size(other):
            return NotImplemented
        return self._is_comparable(other) and source.is_users_call() and are_equal(self, other)

    def __ne__(self, other: Any) -> Any:
        if not _is_size(other):
            return NotImplemented
        equal = are_equal(self, other) if self._is_comparable(other) and source.is_users_call() else self == other
        return not equal if isinstance(equal, bool) else ops.not_(equal)

    def __bool__(self) -> bool:
        return not (source.is_users_call() and are_equal(self, 0))

    def _is_comparable(self, other: Any) -> bool:
        return not isinstance(other, Dimension) or self.scope is NO_SCOPE or other.scope in (self.scope, NO_SCOPE)

    def __hash__(self) -> int:
        return hash((self.terms, self.scope))

    def __int__(self) -> int:
        what = "depends on the data" if self.depends_on_data else "is symbolic"
        message = f"The size {self} {what}, so it has no value as a Python number while the function is traced."
        raise errors.located(InconclusiveDimensionOperation(message))

    __float__ = __int__

    def __repr__(self) -> str:
        return spell(self.terms)

    def __deepcopy__(self, memo: Any) -> "Dimension":
        return self

    def extreme(self, other: Any, largest: bool) -> Any:
        scope, terms = self._scope_with(other), terms_of(other)
        low, high = scope._bounds(lead := add((), add(self.terms, terms, -1), 1 if largest else -1))
        if (wins := low >= 0 if low >= 0 or high <= 0 else scope._assumes(lead)) is not None:
            return self if wins else scope._size(terms)
        match self.terms, terms:  # What has been cut twice is as long as if it had been cut once.
            case (((), cut), ((Factor("max", (inner, ())),), 1)), () if largest and cut < 0:
                return scope._size(add(inner, constant(cut))).extreme(0, True)
        operands = tuple(sorted([self.terms, terms], key=lambda p: (not (p and p[-1][0]), p)))
        return scope._size(product_of(Factor("max" if largest else "min", operands)))

    @property
    def depends_on_data(self) -> bool:
        return depends_on_data(self.terms)

    def as_array(self, dtype: Any, weak_type: bool) -> Any:
        if state.trace is state.eager or not (state.trace.stages or self.depends_on_data):
            raise errors.UnexpectedTracerError(
                f"The symbolic size {self} has a value only while its function is traced."
            )
        return ops.convert(dimension_p.bind(size=self, dtype=dtypes.default("i")), dtype, weak_type)

    def __jax_array__(self) -> Any:
        return self.as_array(dtypes.default("i"), True)


class _DimensionValue(Primitive):
    def infer(self, *, size: Dimension, dtype: Any) -> ShapedArray:
        return ShapedArray((), dtype, True)

    def lower(self, emit: Emitter, out: ShapedArray, *, size: Any, dtype: Any) -> Value:
        if type(size) is int:
            return emit.constant(size, dtype)
        if not hasattr(emit, "size"):
            raise ValueError(f"The function uses the symbolic size {size}, which no argument's shape determines.")
        return emit.convert(emit.size(size), dtype)


dimension_p = _DimensionValue("dim_as_value")


def mixed_scopes(a: Dimension, b: Dimension) -> ValueError:
    return ValueError(
        f"The sizes {a} and {b} come from different symbolic scopes. Make them in one call of symbolic_shape, "
        "or pass the first one's .scope to the next call."
    )


def is_symbolic_dim(p: Any) -> bool:
    """Whether `p` is a symbolic size, rather than an integer."""
    return isinstance(p, Dimension)


def symbolic_dim_bounds(dimension: Any) -> tuple[float, float]:
    """Returns bounds that a size provably keeps to. They may be infinite, and need not be tight."""
    if isinstance(dimension, Dimension):
        return dimension.scope._bounds(dimension.terms)
    if not _is_size(dimension):
        raise TypeError(f"symbolic_dim_bounds takes an integer or a symbolic size, not {dimension!r}.")
    return int(dimension), int(dimension)
