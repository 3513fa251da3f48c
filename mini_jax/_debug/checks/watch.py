"""Eager evaluation while `debug_nans`, `debug_infs` or `check_bounds` is on.

Programs run as usual and only their results are searched for bad values. One that is found counts if it is still there
when the call into the library returns to the user's line; the program behind it then runs again, with checks.
Such a call is one primitive, which a `@fused` function is too, or a function marked `@api_boundary`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._backend.eager import EagerTrace
from mini_jax._base import config, context, errors, source
from mini_jax._base.context import QUIET, state
from mini_jax._base.tracebacks import api_boundary
from mini_jax._core import tree
from mini_jax._core.array import Array, ArrayImpl, local_blocks
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, subprograms
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._debug.checks import failures
from mini_jax._debug.checks.bad_values import (
    BAD_VALUES,
    PASSED_ON,
    bad_elements,
    bad_result,
    can_be_bad,
    can_make_values,
)
from mini_jax._debug.checks.failures import Category, JaxException
from mini_jax._debug.checks.instrument import Checker, check_equation, instrument
from mini_jax._staged.bodies import without_effects
from mini_jax._staged.call import fused_call
from mini_jax._transforms.batching import BatchTracer
from mini_jax._transforms.jvp import JVPTracer

_OPTIONS = {failures.DebugNaNError: config.debug_nans, failures.DebugInfError: config.debug_infs}
_run = functools.partial(EagerTrace.process, state.eager, is_watched=True)


def _categories() -> list[Category]:
    return [category for category, option in _OPTIONS.items() if option.value]


def is_needed(program: ClosedJaxpr) -> bool:
    """Whether results are searched, or the program has checks that raise."""
    return config.watches_values() or failures.BOUNDS_EFFECT in program.effects


def _unwatched(line: Any) -> contextlib.ExitStack:
    options = config.debug_nans(False), config.debug_infs(False), config.transfer_guard("allow")
    return context.all_of(context.changing("source", lambda _: line), *options, context.using(state.eager))


def _holds(category: Category, x: Any) -> bool:
    if type(x) is not ArrayImpl or not can_be_bad(x.aval) or x.is_deleted():
        return False
    return any(QUIET.copy().run(BAD_VALUES[category].host_test, block).any() for block in local_blocks(x))


class _Origin(NamedTuple):
    """An eager operation that gave a bad value as one of its results."""

    category: Category
    primitive: Primitive
    args: Sequence[Array]
    params: dict[str, Any]
    results: Sequence[Array]
    position: int  # Of that result.
    line: Any
    earlier: "_Origin | None"  # That of an operand.
    known: JaxException | None

    def _search(self) -> JaxException | None:
        """Runs the operation again, with checks."""
        category, result = self.category, self.results[self.position]
        if not any(subprograms(self.params)):
            flags = bad_elements(category, result)
            return bad_result(category, self.primitive, self.args, result, flags).get_exception()
        if not all(effect.repeatable for effect in self.primitive.effects(self.params)):
            return self.known

        def once_more(*args: Array) -> list[Array]:
            state.source = self.line
            out = state.trace.process(self.primitive, args, self.params)
            return [out[self.position] if self.primitive.multiple_results else out]

        program = without_dead_code(without_effects(trace_to_jaxpr(once_more, [x.aval for x in self.args])))[0]
        checked = instrument(program, Checker(frozenset([category])))
        return checked.unpack(fused_call(checked.program, self.args, "search"))[0].get_exception()

    def error(self) -> Exception:
        with _unwatched(self.line):
            found = self._search()
        if self.earlier is not None and (found is None or PASSED_ON in str(found)):
            return self.earlier.error()
        if found is not None:
            return found.as_raised()
        name = "".join([self.primitive.name, *(f"({self.params[key]})" for key in self.params if key == "name")])
        message = (
            f"{BAD_VALUES[self.category].start} {name}, in its {self.results[self.position].aval} result.\n"
            "  No operation in it makes that value, so look among its arguments and constants."
        )
        return errors.located(FloatingPointError(message), self.line)


def _arrays_in(value: Any) -> Iterator[Any]:
    """Yields the concrete arrays beneath a result. The residuals that a pullback holds are not among them."""
    for x in tree.leaves(value, callable):
        if type(x) is JVPTracer:
            yield from _arrays_in((x.primal, x.tangent))
        elif type(x) is BatchTracer:
            yield from _arrays_in(x.val)
        else:
            yield x


class _Suspects:
    """The bad values that an unfinished call into the library has made, and may yet discard."""

    def __init__(self) -> None:
        self.origins: dict[tuple[Category, int], _Origin] = {}  # By the id of a result, which the origin keeps alive.

    def add(self, origin: _Origin) -> None:
        self.origins[origin.category, id(origin.results[origin.position])] = origin

    def behind(self, category: Category, arrays: Sequence[Any]) -> _Origin | None:
        return next(filter(None, [self.origins.get((category, id(x))) for x in arrays]), None)

    def judge(self, result: Any) -> None:
        """Raises if the call returns one."""
        for category, first in {origin.category: origin for origin in reversed(self.origins.values())}.items():
            if bad := [x for x in _arrays_in(result) if _holds(category, x)]:
                raise (self.behind(category, bad) or first).error()


def judged(fun: Callable, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call into the library. Unless that is part of another, it raises if it returns a bad value."""
    if state.suspects is not None:
        return fun(*args, **kwargs)
    suspects = _Suspects()
    with context.changing("suspects", lambda _: suspects):
        result = fun(*args, **kwargs)
    suspects.judge(result)
    return result


@api_boundary
def process(primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
    """Computes a primitive at once, and notes the bad values that it makes."""
    categories, holds_programs = _categories(), any(subprograms(params))
    effects = primitive.effects(params) if holds_programs else ()
    if not (categories or failures.BOUNDS_EFFECT in effects) or (primitive.close and not holds_programs):
        return _run(primitive, args, params)
    stored = sum(params.get("in_place", ()))  # The first results go to refs, whose old values may be needed again.
    params = {name: value for name, value in params.items() if name != "in_place"}
    known, once_only = None, not all(effect.repeatable for effect in effects)
    if failures.BOUNDS_EFFECT in effects or once_only:
        with _unwatched(source.current()):
            found, results = check_equation(Checker(frozenset(categories * once_only)), primitive, args, params)
            known = functools.reduce(failures.earliest, found or [], failures.NO_ERROR).get_exception()
        if known is not None and type(known) not in BAD_VALUES:
            raise known.as_raised()
        out: Any = results if primitive.multiple_results else results[0]
    else:
        with _unwatched(state.source) if primitive.impl and holds_programs else contextlib.nullcontext():
            out = _run(primitive, args, params)
        results = out if primitive.multiple_results else [out]
    for category in categories:
        for index in [i for i, x in enumerate(results) if _holds(category, x)]:
            earlier = state.suspects.behind(category, args)
            is_converted = primitive is ops.convert_element_type_p and _holds(category, args[0])
            if earlier or (can_make_values(primitive) and not is_converted):
                origin = _Origin(category, primitive, args, params, results, index, source.current(), earlier, known)
                if index < stored:
                    raise origin.error()
                state.suspects.add(origin)
    return out
