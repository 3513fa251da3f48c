"""Traces, which give primitives a meaning, and the tracers that stand in for arrays under them."""

from collections.abc import Sequence
from types import GenericAlias
from typing import Any

import numpy as np

from mini_jax._base import errors
from mini_jax._base.context import TRACING, state
from mini_jax._base.hooks import hooks
from mini_jax._core.array import Array, ArrayImpl, to_array
from mini_jax._core.primitive import Primitive


class Trace:
    """One running transformation. It receives every primitive inside its `with` block, and is dead after it.

    A user's subclass has no name and no `with` block. It follows JAX's protocol, which begins at `process_primitive`.
    """

    name, dead, stages = "a custom transformation", False, False
    parent: Any = None
    batches = False  # Whether it is a `vmap`.
    computes_constants = False  # Whether it is `ensure_compile_time_eval`.
    sizes: Any = None  # Its `DeclaredSizes`, once it has met a size that depends on the data.

    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(self, name: str | None = None) -> None:
        if name is None:  # A user's subclass may already have a `parent` of its own.
            self.stages = vars(self).setdefault("parent", state.trace).stages
            return
        self.name = name  # What the user called, for messages.
        self.parent = state.trace
        self.stages = self.parent.stages  # Whether everything under it ends up in a program.
        self.dead = False

    def __enter__(self) -> Any:
        self._was_tracing = TRACING.swap_local(True)
        state.trace = self
        return self

    def __exit__(self, *exception: object) -> None:
        state.trace, self.dead = self.parent, True
        TRACING.set_local(self._was_tracing)
        if state.ended is not None:
            state.ended.append(self)
        if self.sizes is not None and isinstance(exception[1], Exception):
            self.sizes.explain(exception[1])

    @property
    def main(self) -> "Trace":
        """JAX's name for what identifies one transformation, which libraries read."""
        return self

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        """Applies a primitive. This may be called while `state.trace` is an inner trace."""
        return hooks.jax_forms().hand_over(self, primitive, args, params)

    def process_primitive(self, primitive: Primitive, tracers: Sequence[Any], params: dict[str, Any], /) -> Any:
        """Applies a primitive that has JAX's parameters."""
        return self._bind("process_primitive", primitive, tracers, params)

    def process_call(self, call_primitive: Primitive, f: Any, tracers: Sequence[Any], params: dict[str, Any], /) -> Any:
        """Applies a primitive that calls the `WrappedFun` `f`."""
        return self._bind("process_call", call_primitive, tracers, {**params, "subfuns": (f,)})

    def process_custom_jvp_call(self, primitive: Primitive, fun: Any, jvp: Any, tracers: Any, /, **params: Any) -> Any:
        """Applies `fun`, whose derivative is `jvp`. Both are `WrappedFun`s."""
        return self._bind("process_custom_jvp_call", primitive, tracers, {**params, "subfuns": (fun, jvp)})

    def process_custom_vjp_call(
        self, primitive: Primitive, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **params: Any
    ) -> Any:
        """Applies `fun`, whose derivative is given by `fwd` and `bwd`. All three are `WrappedFun`s."""
        return self._bind("process_custom_vjp_call", primitive, tracers, {**params, "subfuns": (fun, fwd, bwd)})

    def _bind(self, method: str, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        if is_users(self):
            raise NotImplementedError(f"{type(self).__name__} must define {method} to apply {primitive}.")
        return primitive.bind_with_trace(self, args, None, params)

    def stage_value(self, val: Any) -> Any:
        """Returns a value as an array that this trace can take."""
        return to_array(val)

    def full_raise(self, x: Any) -> Any:
        """Returns `x`, since a trace takes any value as it is."""
        return x

    def invalidate(self) -> None:
        """Marks the trace as ended, so that using one of its tracers is reported."""
        self.dead = True

    def is_valid(self) -> bool:
        return not self.dead

    def recorder(self) -> Any:
        """Returns the `StagingTrace` that will pad arrays whose size is one of this trace's values, if there is one."""
        return None

    def has_adopted(self, tracer: "Tracer") -> bool:
        """Whether this trace or an outer one has a live stand-in for a tracer whose own trace has ended."""
        return self.parent is not None and self.parent.has_adopted(tracer)


def is_users(trace: Trace) -> bool:
    """Whether a trace follows JAX's protocol, rather than defining `process`."""
    return type(trace).process is Trace.process


class Tracer(Array):
    """An array as one transformation sees it."""

    __slots__ = ("_trace",)
    __class_getitem__: Any = classmethod(GenericAlias)
    _trace: Any

    def __init__(self, trace: Trace, aval: Any = None) -> None:
        """For a user's subclass, which may instead make `aval` a property."""
        self._trace = trace
        if aval is not None:
            self.aval = aval

    def full_lower(self) -> Any:
        """Returns the plainest value that this stands for."""
        return self

    def _known(self) -> Array | None:
        """Returns the array beneath this tracer that has its value, if there is one."""
        return None

    def _origin(self) -> str:
        """Says why the value is not known, and how to make it so."""
        return ""

    def _made_at(self) -> str:
        return ""

    @property
    def sharding(self) -> Any:
        raise AttributeError(f"A traced {self.aval} has no sharding yet; typeof(x).sharding gives its explicit axes.")

    @property
    def mat(self) -> Any:
        """What the type says about manual mesh axes."""
        return self.aval.mat

    def to_concrete_value(self) -> Array | None:
        """Returns the value, if it is known despite the transformations around it."""
        value = self._known()
        return value.to_concrete_value() if isinstance(value, Tracer) else value

    def _concrete(self, purpose: str) -> np.ndarray:
        if self._trace.dead:
            raise escaped(self)
        # Only conversions to discrete values are allowed, since the others would cut a derivative silently.
        if purpose in ("bool()", "int()", "An index") and (value := self.to_concrete_value()) is not None:
            return value._concrete(purpose)
        if purpose == "bool()":
            raise errors.TracerBoolConversionError(self)
        if purpose == "An index":
            raise errors.TracerIntegerConversionError(self)
        raise errors.ConcretizationTypeError(self, f"{purpose} needs one; to change the dtype, use .astype().")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise escaped(self) if self._trace.dead else errors.TracerArrayConversionError(self)

    def __copy__(self) -> "Tracer":
        return self

    def __deepcopy__(self, memo: Any) -> "Tracer":
        return self

    def __reduce__(self) -> Any:
        raise errors.ConcretizationTypeError(self, "Pickling needs one.")

    def __repr__(self) -> str:
        value = self.to_concrete_value()
        return f"Traced<{self.aval}>" if value is None else f"Traced<{self.aval}>({value})"


class ConstantTracer(Tracer):
    """What `jnp.array` makes of host data while a program is recorded: libraries test that to see if they are in `jit`.

    It belongs to no trace, so it cannot escape, and all that can be asked of its value can be asked of it.
    """

    __slots__ = ("_value",)

    def __init__(self, value: ArrayImpl) -> None:
        self.aval, self._trace, self._value = value.aval, state.eager, value

    def _known(self) -> Array:
        return self._value

    def _concrete(self, purpose: str) -> np.ndarray:
        return self._value._concrete(purpose)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self._value.__array__(dtype, copy)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __reduce__(self) -> Any:
        return self._value.__reduce__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)


def untraced(x: Any) -> Any:
    """Returns the array that a `ConstantTracer` holds, and anything else as it is."""
    return x._value if type(x) is ConstantTracer else x


def escaped(tracer: Tracer) -> errors.UnexpectedTracerError:
    lines = [
        f"A traced {tracer.aval} escaped from {tracer._trace.name} and was used outside it.",
        tracer._made_at(),
        "Return it from the function, instead of keeping it in a global, an attribute or an outer list.",
    ]
    return errors.located(errors.UnexpectedTracerError("\n  ".join(filter(None, lines))))


def concrete_value(x: Any) -> Any:
    """Returns `x` itself, the value beneath a tracer, or None if that is not known."""
    return x.to_concrete_value() if isinstance(x, Tracer) else x


def concrete(x: Any, why: str) -> Any:
    """Returns a value that must be known while tracing, with arrays as NumPy's. `why` says what needs it."""
    if isinstance(x, Tracer):
        if (value := x.to_concrete_value()) is None:
            raise errors.ConcretizationTypeError(x, why)
        x = value
    return np.asarray(x) if isinstance(x, ArrayImpl) else x
