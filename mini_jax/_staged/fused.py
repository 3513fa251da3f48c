"""Fused library functions: traced once per signature, and then run as one unit."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mini_jax._base import config, context, errors, source
from mini_jax._base.context import state
from mini_jax._base.util import BoundedCache, cache_clearers
from mini_jax._core import tree
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn
from mini_jax._core.primitive import Op
from mini_jax._core.sharing import apart
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._staged.call import fused_call

F = TypeVar("F", bound=Callable)

# Beneath staging, a program of up to this many equations is replayed inline rather than called.
_LONGEST_INLINE = 40


@context.restoring
def _trace(fun: Callable, values: list[Any], keywords: list[str], positions: list[int]) -> tuple[ClosedJaxpr, Any]:
    trees = []

    def flat(*tracers: Array) -> list[Any]:
        given = list(values)
        for position, tracer in zip(positions, tracers):
            given[position] = tracer
        count = len(given) - len(keywords)
        outputs, out_tree = tree.flatten(fun(*given[:count], **dict(zip(keywords, given[count:]))))
        trees.append(out_tree)
        return outputs

    line, state.source = state.source, source.NO_LINE
    try:
        with config.disable_jit(False):
            program = trace_to_jaxpr(flat, [values[i].aval for i in positions], fun.__name__)
    except (TypeError, ValueError, IndexError) as error:
        state.source = line
        errors.located(error)
        raise
    finally:
        state.source = line
    return without_dead_code(program)[0], trees[0]


def _first_order(eqns: list[JaxprEqn]) -> bool:
    return not eqns or isinstance(eqns[0].primitive, Op)


def fused(*static: str) -> Callable[[F], F]:
    """Decorates a library function made of several operations. `static` names the parameters that are not arrays.

    Called eagerly, it runs on the host if every equation can, and otherwise as one XLA program. The function must not
    need its arrays' values, nor close over any. A call that cannot be keyed (a list where an array belongs, an
    unhashable static argument) simply runs the function, which then raises or copes as it sees fit.
    """

    def decorate(fun: F) -> F:
        code = inspect.unwrap(fun).__code__
        static_at = {i for i, name in enumerate(code.co_varnames[: code.co_argcount]) if name in static}
        programs = BoundedCache(256)
        cache_clearers.append(programs.clear)

        @functools.wraps(fun)
        def call(*args: Any, **kwargs: Any) -> Any:
            values, keywords, positions = [*args, *kwargs.values()], [*kwargs], []
            key: list[Any] = [context.cache_key(), *keywords]
            try:
                for i, x in enumerate(values):
                    if x is None or (i in static_at if i < len(args) else keywords[i - len(args)] in static):
                        key.append((type(x), tuple(x) if type(x) is list else x))
                        continue
                    if not isinstance(x, Array):
                        if not is_array_like(x):
                            raise TypeError
                        values[i] = x = to_array(x)
                    key.append(x.aval)
                    positions.append(i)
                found = programs.get(signature := tuple(key))
            except (TypeError, OverflowError):
                signature = ()
            if not signature:
                return fun(*args, **kwargs)
            program, out_tree = found or programs.store(signature, _trace(fun, values, keywords, positions))
            arrays = [values[i] for i in positions]
            eqns = program.jaxpr.eqns
            if len(eqns) <= _LONGEST_INLINE if state.trace.stages else len(eqns) < 2 and _first_order(eqns):
                results = program(*arrays)
                return out_tree.unflatten(results if state.trace.stages else apart(results, arrays))
            return out_tree.unflatten(fused_call(program, arrays, fun.__name__))

        return cast(F, call)

    return decorate
