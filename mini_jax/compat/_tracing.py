"""JAX's ways of asking about types and traces."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._backend.eager import ensure_compile_time_eval
from mini_jax._base.context import state, tracing_with, using
from mini_jax._core.array import is_array_like, to_array
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, eval_jaxpr
from mini_jax._core.tracing import ConstantTracer, Trace, Tracer, concrete, concrete_value
from mini_jax._core.types import ShapedArray, replaced, without
from mini_jax._transforms.batching import batched_type


def find_top_trace(xs: Any = ()) -> Trace:
    """Returns the innermost running transformation."""
    return state.trace


class take_current_trace(ensure_compile_time_eval):
    """A context manager that gives the running trace, as the parent for a new one. Inside, constants are computed."""

    def __enter__(self) -> Any:
        super().__enter__()
        return self._trace.parent


class set_current_trace(tracing_with):
    """A context manager that sends primitives to `trace`. With `check_leaks`, its tracers cannot be used later."""

    __slots__ = ("check_leaks",)

    def __init__(self, trace: Trace, check_leaks: bool = False) -> None:
        self.trace, self.check_leaks = trace, check_leaks

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        if self.check_leaks:
            self.trace.invalidate()


class TraceTag:
    """Identifies one use of a transformation, which may make a new `Trace` for each inner function."""


def full_lower(val: Any) -> Any:
    """Returns the plainest value that a tracer stands for, and anything else as it is."""
    return val.full_lower() if isinstance(val, Tracer) else val


def trace_state_clean() -> bool:
    """Whether no transformation is running."""
    return state.trace is state.eager


def eval_context() -> using:
    """A context manager within which operations are computed at once, whatever transformation is running."""
    return using(state.eager)


def valid_jaxtype(x: Any) -> bool:
    """Whether `x` can be an argument of a primitive."""
    return is_array_like(x)


def get_opaque_trace_state(convention: Any = None) -> Any:
    """Returns a value that is equal for two calls exactly if the same transformation is innermost."""
    return _TraceState(state.trace)


class _TraceState:
    def __init__(self, trace: Trace) -> None:
        self._trace = weakref.ref(trace)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TraceState) and self._trace == other._trace

    def __deepcopy__(self, memo: Any) -> "_TraceState":
        return self


def mapped_aval(size: Any, axis: int | None, aval: ShapedArray) -> ShapedArray:
    """Returns the type of one element of a batch."""
    return aval if axis is None else aval.update(without(aval.shape, [axis]))


def unmapped_aval(size: Any, axis: int | None, aval: ShapedArray, explicit_mesh_axis: Any = None) -> ShapedArray:
    """Returns the type of a batch, given that of one element and the mesh axis that splits it, if any."""
    batch = batched_type(aval, axis, size)
    if axis is None or explicit_mesh_axis is None:
        return batch
    spec = replaced(tuple(batch.sharding.spec), axis, explicit_mesh_axis)
    return batch.update(sharding=batch.sharding.update(spec=spec))


def is_concrete(x: Any) -> bool:
    """Whether the value of `x` is known."""
    return type(x) is not ConstantTracer and concrete_value(x) is not None


def concrete_or_error(force: Callable | None, val: Any, context: str = "") -> Any:
    """Returns `force(val)`, or raises `ConcretizationTypeError` if the value is not known."""
    if isinstance(val, Tracer):
        val = to_array(concrete(val, context))
    return val if force is None else force(val)


def jaxpr_as_fun(closed_jaxpr: ClosedJaxpr) -> Callable[..., list[Any]]:
    """Returns the function of a program's inputs that evaluates it."""
    return functools.partial(eval_jaxpr, closed_jaxpr.jaxpr, closed_jaxpr.consts)


def jaxprs_in_params(params: dict[str, Any]) -> Sequence[Jaxpr]:
    """Returns the programs among an equation's parameters."""
    items = [item for value in params.values() for item in (value if isinstance(value, tuple) else (value,))]
    return [getattr(item, "jaxpr", item) for item in items if isinstance(item, Jaxpr | ClosedJaxpr)]


def subjaxprs(jaxpr: Jaxpr) -> Sequence[Jaxpr]:
    """Returns the programs that a program's equations hold directly."""
    return [inner for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params)]
