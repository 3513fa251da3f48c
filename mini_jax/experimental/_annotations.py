"""Marking operations with attributes that XLA reads."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base import config
from mini_jax._base.context import state, using
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import like
from mini_jax._core.array import Array
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Primitive, Target, linear_in_first
from mini_jax._core.refs import has_refs
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.tracing import Trace
from mini_jax._core.types import ShapedArray
from mini_jax._passes.driver import Apply, Node
from mini_jax._passes.expansion import EXPANSION
from mini_jax._passes.memories import PLACERS
from mini_jax._staged.call import CallPrimitive

Marks = tuple[tuple[str, str], ...]


def as_marks(attributes: Mapping[str, Any]) -> Marks:
    return tuple(
        [(key, str(value).lower() if type(value) is bool else str(value)) for key, value in attributes.items()]
    )


class _MarkedCall(CallPrimitive):
    """Runs a program with marks on each of its operations, or if `whole` on the call. Derivatives inherit them."""

    def inlined(self, target: Target, **params: Any) -> None:
        return None

    def lower(self, emit: Emitter, out: Any, *operands: Value, jaxpr: ClosedJaxpr, name: str, **params: Any) -> Any:
        outer, emit.marks = emit.marks, emit.marks | dict(params["marks"])
        results = emit.call(jaxpr, operands, name) if params["whole"] else emit.inline(jaxpr, operands)
        emit.marks = outer
        return results


marked_call_p = _MarkedCall("marked_call")


def _bind(program: ClosedJaxpr, args: Sequence[Any], name: str, marks: Marks, whole: bool) -> list[Any]:
    program, captured = lift_tracers(program)
    whole = whole or ("inlineable", "false") in marks
    return marked_call_p.bind(*captured, *args, jaxpr=program, name=name, marks=marks, whole=whole)


def _marked_operation(primitive: Primitive, args: Sequence[Any], params: dict[str, Any], marks: Marks) -> list[Any]:
    def run() -> list[Any]:
        out = state.trace.process(primitive, args, params)
        return out if primitive.multiple_results else [out]

    return _bind(trace_to_jaxpr(run, []), [], primitive.name, marks, False)


class _Marking(Trace):
    """Puts each operation that is staged into a marked call of its own."""

    def __init__(self, marks: Marks) -> None:
        super().__init__("a marked block")
        self.marks = marks

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        with using(self.parent):
            if primitive in PLACERS or (has_refs(args) and primitive.map_programs is None):
                return self.parent.process(primitive, args, params)
            results = _marked_operation(primitive, args, params, self.marks)
        return results if primitive.multiple_results else results[0]


class marking(contextlib.ContextDecorator):
    """A context manager, or decorator, that marks each operation that is staged or compiled within it."""

    def __init__(self, marks: Marks) -> None:
        self.marks = marks

    def _recreate_cm(self) -> "marking":
        return marking(self.marks)

    def __call__(self, fun: Any) -> Any:
        marked, decorate = super().__call__(fun), super().__call__
        vars(marked).update({name: decorate(getattr(fun, name)) for name in ("trace", "lower") if hasattr(fun, name)})
        return marked

    def __enter__(self) -> None:
        merged = tuple(dict(config.ambient_marks.value + self.marks).items())
        self._inner = _Marking(self.marks) if state.trace.stages else config.overriding({config.ambient_marks: merged})
        self._inner.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._inner.__exit__(*exception)


def marked_function(fun: Callable, marks: Marks, caller: str) -> Callable:
    """Returns `fun` as one call that has the marks."""
    check_callable(fun, caller)

    @like(fun)
    @api_boundary
    def marked(*args: Any, **kwargs: Any) -> Any:
        call = Call(caller, fun, args, kwargs)
        arrays = call.arrays()
        results = _bind(call.trace([x.aval for x in arrays]), arrays, caller, marks, True)
        return call.out_tree.unflatten(results)

    return marked


class _MarkValue(Primitive):
    """Returns its operand. Once calls are inlined, the marks go to the operation that made that."""

    mask_role, linear_in = "carries", linear_in_first

    def impl(self, x: Array, *, marks: Marks) -> Array:
        return x

    def infer(self, x: ShapedArray, *, marks: Marks) -> ShapedArray:
        return x

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(*tangents, **params)

    def transpose(self, cotangent: Any, x: Any, **params: Any) -> list[Any]:
        return [self.bind(cotangent, **params)]

    def batch(self, args: Sequence[Any], dims: Any, **params: Any) -> tuple[Any, Any]:
        return self.bind(*args, **params), dims[0]


mark_value_p = _MarkValue("mark_value")


@EXPANSION.rule(mark_value_p)
def mark_the_producer(node: Node) -> Any:
    if (made := node.producer(0)) is None or made.eqn.effects:  # An effect cannot be repeated with the marks.
        return node.operands
    position = made.eqn.outvars.index(node.eqn.invars[0])
    return Apply(
        lambda *xs: _marked_operation(made.primitive, xs, made.params, node.params["marks"])[position], made.operands
    )
