"""Polynomials in unknown sizes, and what can be proved about their range."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

# A polynomial is a sorted tuple of (monomial, coefficient), and a monomial a sorted tuple of factors, with repeats.
Polynomial = tuple[tuple[Any, Any], ...]
Interval = tuple[Any, Any]

FUNCTIONS = ("floordiv", "mod", "max", "min")
_DEPTH = 4  # How many facts one proof may combine.
_WIDEST = 200  # A search goes no deeper once it has this many lines to follow, since their number multiplies.


class Factor(NamedTuple):
    """One of the `FUNCTIONS` applied to two polynomials, or a variable.

    A variable without operands is at least 1. One that depends on the data has its least and its greatest value.
    """

    name: str
    operands: tuple[Polynomial, ...] = ()

    @property
    def is_variable(self) -> bool:
        return self.name not in FUNCTIONS

    @property
    def depends_on_data(self) -> bool:
        return bool(self.operands) and self.is_variable


def collect(terms: Iterable[tuple[Any, Any]]) -> Polynomial:
    totals: dict[Any, Any] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    return tuple(sorted([term for term in totals.items() if term[1]]))


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def product_of(*factors: Factor) -> Polynomial:
    return ((tuple(sorted(factors)), 1),)


def add(p: Polynomial, q: Polynomial, times: Any = 1) -> Polynomial:
    """Returns `p + times * q`."""
    return collect([*p, *[(monomial, times * coefficient) for monomial, coefficient in q]])


def multiply(p: Polynomial, q: Polynomial) -> Polynomial:
    return collect([(tuple(sorted(m + n)), a * b) for m, a in p for n, b in q])


def cancel(monomial: tuple, divisor: tuple) -> tuple | None:
    """Returns the quotient of two monomials, if there is one."""
    rest = list(monomial)
    for factor in divisor:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def unknowns(p: Polynomial) -> Iterator[Factor]:
    """Yields the variables that a polynomial's value depends on."""
    for monomial, _ in p:
        for factor in monomial:
            if factor.is_variable:
                yield factor
            else:
                for operand in factor.operands:
                    yield from unknowns(operand)


def variables(p: Polynomial) -> set[str]:
    return {factor.name for factor in unknowns(p)}


def _times(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in x for b in y]
    return min(corners), max(corners)


class Prover:
    """Bounds polynomials, given some that are known not to be negative. It is sound, but not complete."""

    def __init__(self, facts: Sequence[Polynomial]) -> None:
        self.facts = facts
        self._answers: dict[Polynomial, Any] = {}
        self._known: dict[tuple, Any] = {}

    def bounds(self, p: Polynomial) -> Interval:
        return self._lowest_integer(p), -self._lowest_integer(add((), p, -1))

    def _lowest_integer(self, p: Polynomial) -> Any:
        if p not in self._answers:
            self._answers[p] = -math.inf  # A fact about a factor may lead back to the same question.
            lowest = self._lowest(p, self._affordable_depth(p))
            self._answers[p] = lowest if lowest == -math.inf else math.ceil(lowest)
        return self._answers[p]

    def _affordable_depth(self, p: Polynomial) -> int:
        reached = {p}
        for depth in range(1, _DEPTH):
            reached = {case for q in reached for cases in self._deductions(q) for case in cases}
            if len(reached) > _WIDEST:
                return depth
        return _DEPTH

    def _lowest(self, p: Polynomial, depth: int) -> Any:
        if (p, depth) not in self._known:
            plain = sum(_times((c, c), self._range(monomial))[0] for monomial, c in p)
            deduced = [min(self._lowest(q, depth - 1) for q in cases) for cases in self._deductions(p)] if depth else []
            self._known[p, depth] = max([plain, *deduced])
        return self._known[p, depth]

    def _deductions(self, p: Polynomial) -> Iterator[list[Polynomial]]:
        """Yields, for each way to eliminate one term, polynomials of which the least is at most `p`."""
        for monomial, coefficient in p:
            if not monomial:
                continue
            for fact in (*self.facts, *self._facts_about(monomial)):
                if (weight := dict(fact).get(monomial, 0)) * coefficient > 0:
                    yield [add(p, fact, -Fraction(coefficient) / weight)]
            if len(monomial) == 1 and monomial[0].name in ("max", "min") and monomial[0].operands:
                rest = add(p, product_of(*monomial), -coefficient)  # It equals one of its operands.
                yield [add(rest, operand, coefficient) for operand in monomial[0].operands]

    def _facts_about(self, monomial: tuple) -> Iterator[Polynomial]:
        whole = product_of(*monomial)
        if len(monomial) > 1:
            for i, factor in enumerate(monomial):
                rest = monomial[:i] + monomial[i + 1 :]
                if self._range(rest)[0] >= 0:
                    least = self.bounds(product_of(factor))[0]
                    own = [add(product_of(factor), constant(least), -1)] if least > -math.inf else []
                    yield from (multiply(fact, product_of(*rest)) for fact in (*own, *self._facts_about((factor,))))
            return
        name, operands = monomial[0]
        if not operands:
            return
        a, b = operands
        if name not in FUNCTIONS:
            yield from (add(whole, a, -1), add(b, whole, -1))
        elif name in ("max", "min"):
            yield from (add(whole, x, -1) if name == "max" else add(x, whole, -1) for x in operands)
        elif self.bounds(b)[0] >= 1:
            remainder = whole if name == "mod" else add(a, multiply(whole, b), -1)
            yield remainder
            yield add(add(b, constant(1), -1), remainder, -1)
            if name == "mod":
                gap = add(add(a, whole, -1), multiply(product_of(Factor("floordiv", operands)), b), -1)
                yield from (gap, add((), gap, -1))
            if self.bounds(a)[0] >= 0:
                yield add(a, whole, -1)

    def _range(self, monomial: tuple) -> Interval:
        result: Interval = (1, 1)
        for factor in monomial:
            result = _times(result, self._factor_range(factor))
        return result

    def _factor_range(self, factor: Factor) -> Interval:
        if not factor.operands:
            return 1, math.inf
        (a_low, a_high), (b_low, b_high) = map(self.bounds, factor.operands)
        if factor.is_variable:
            return a_low, b_high
        if factor.name in ("max", "min"):
            pick = max if factor.name == "max" else min
            return pick(a_low, b_low), pick(a_high, b_high)
        if factor.name == "mod" and (b_low >= 0 or b_high <= 0):
            return (0, b_high - 1) if b_low >= 0 else (b_low + 1, 0)
        if factor.name == "floordiv" and b_low >= 0:
            return 0 if a_low >= 0 else a_low, max(a_high, 0)
        return -math.inf, math.inf
