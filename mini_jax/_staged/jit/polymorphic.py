"""`jit` with `polymorphic_shapes`: one trace for many sizes, and one executable for each bucket of them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mini_jax._base import config, context, errors
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import BoundedCache
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.functions import Call, positional_names
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program, subprograms
from mini_jax._core.primitive import Target
from mini_jax._core.refs import has_refs
from mini_jax._core.staging import lift_tracers
from mini_jax._core.types import Shape, ShapedArray
from mini_jax._ops.sizes import specs
from mini_jax._ops.sizes.dimensions import Dimension, SymbolicScope, depends_on_data, evaluate
from mini_jax._ops.sizes.polynomials import Polynomial, add, constant
from mini_jax._ops.sizes.programs import sizes_in, substituted
from mini_jax._ops.sizes.rooms import resized
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.jit.dispatch import Jitted, constrained, jit, jit_p
from mini_jax._staged.jit.stages import check_not_deleted
from mini_jax._transforms.batching import BatchTrace
from mini_jax._transforms.jvp import JVPTrace
from mini_jax._transforms.partial_eval import PartialTrace

_SMALLEST_BUCKET = 4
_LAST_DOUBLING = 512  # Beyond this, work costs more than compilation, and there is a bucket between two powers of two.
Sizes = tuple[tuple[str, int], ...]  # Each variable's value.


def bucket(size: int) -> int:
    """Returns the size to which a variable is rounded up."""
    power = max(1 << (size - 1).bit_length(), _SMALLEST_BUCKET)
    return power * 3 // 4 if _LAST_DOUBLING < size <= power * 3 // 4 else power


class _CallScope(SymbolicScope):
    """Answers what cannot be proved about sizes from those of the present call, and remembers what it has assumed."""

    _is_padded = True

    def __init__(self) -> None:
        super().__init__()
        self.example: Mapping[str, int] = {}
        self.not_negative: set[Polynomial] = set()
        self.is_zero: dict[Polynomial, bool] = {}

    def _assumes(self, gap: Polynomial) -> bool | None:
        if not self.example or depends_on_data(gap):
            return None
        holds = evaluate(gap, self.example) >= 0
        self.not_negative.add(gap if holds else add(constant(-1), gap, -1))
        return holds

    def _coincide(self, gap: Polynomial) -> bool:
        return self.is_zero.setdefault(gap, evaluate(gap, self.example) == 0)

    def admits(self, values: Mapping[str, int]) -> bool:
        """Whether all that has been assumed holds for these values."""
        try:
            return all(evaluate(gap, values) >= 0 for gap in self.not_negative) and all(
                (evaluate(gap, values) == 0) == flag for gap, flag in self.is_zero.items()
            )
        except ZeroDivisionError:
            return False


@cached_on_program
def _array_sizes(program: ClosedJaxpr) -> frozenset[Dimension]:
    own = sizes_in([*program.in_avals, *{var.aval for eqn in program.eqns for var in eqn.outvars}])
    return frozenset(own).union(*[_array_sizes(inner) for eqn in program.eqns for inner in subprograms(eqn.params)])


@cached_on_program
def _padded(program: ClosedJaxpr, limits: Sizes, is_watched: bool) -> ClosedJaxpr | str:
    try:
        return hooks.padded(program, dict(limits), with_zeros=is_watched)  # `debug_nans` must find no NaN there.
    except errors.DataDependentSizeError as error:
        return str(error)


class _Fit(NamedTuple):
    """How a program runs on arrays of certain sizes."""

    padded: ClosedJaxpr
    sizes: Array
    rooms: list[tuple[int, Shape]]  # For each operand that needs more room, its position and that room.
    shapes: list[tuple[int, Shape]]  # The same for each result that is cut.

    def run(self, fun: Callable, arrays: Sequence[Array]) -> list[Array]:
        arrays = list(arrays)
        for i, room in self.rooms:
            arrays[i] = resized(arrays[i], room)
        results = fun(self.sizes, *arrays)
        for i, shape in self.shapes:
            results[i] = resized(results[i], shape)
        return results


def _fit(program: ClosedJaxpr, sizes: Sizes) -> _Fit | str:
    """Returns how a program runs in the bucket of these sizes, or why it cannot."""
    values = dict(sizes)
    if any(evaluate(size.terms, values) == 0 for size in _array_sizes(program)):
        return "One of its arrays is empty."
    limits = tuple([(name, bucket(size)) for name, size in sizes])
    if isinstance(padded := _padded(program, limits, config.watches_values()), str):
        return padded
    inputs = enumerate(zip(substituted(program.in_avals, values), padded.in_avals[1:]))
    outputs = enumerate(zip(substituted(program.out_avals, values), padded.out_avals))
    return _Fit(
        padded,
        from_numpy(list(values.values()), dtypes.int32),
        [(i, room.shape) for i, (true, room) in inputs if true.shape != room.shape],
        [(i, true.shape) for i, (true, room) in outputs if true.shape != room.shape],
    )


def _explain(name: str, sizes: Sizes, why: str) -> None:
    if config.explain_cache_misses.value:
        errors.log(f"Compiling {name} for exactly {', '.join(f'{k} = {n}' for k, n in sizes)}. {why}")


@cached_on_program
def _exact(program: ClosedJaxpr, sizes: Sizes) -> ClosedJaxpr:
    return substituted(program, dict(sizes))


class _PolymorphicCall(CallPrimitive):
    """Calls a program whose variables have the values `sizes`. It is padded only once it has been transformed."""

    can_be_called, retype_programs = False, None  # type: ignore[assignment]

    def infer(self, *avals: ShapedArray, jaxpr: ClosedJaxpr, **params: Any) -> list[ShapedArray]:
        values = dict(params["sizes"])
        self.check_operands(avals, substituted(jaxpr.in_avals, values))
        return substituted(jaxpr.out_avals, values)

    def inlined(self, target: Target, *, jaxpr: ClosedJaxpr, **params: Any) -> ClosedJaxpr:
        return _exact(jaxpr, params["sizes"])

    def impl(self, *args: Array, jaxpr: ClosedJaxpr, sizes: Sizes, **params: Any) -> list[Array]:
        if isinstance(fit := _fit(jaxpr, sizes), str):
            _explain(params["name"], sizes, fit)
            return jit_p.bind(*args, jaxpr=_exact(jaxpr, sizes), **params)
        return fit.run(lambda *arrays: jit_p.bind(*arrays, jaxpr=fit.padded, **params), args)

    def host_kernel(self, avals: Any, out: Any, params: dict[str, Any]) -> None:
        return None


polymorphic_call_p = _PolymorphicCall("polymorphic_call")


class _Variant:
    """A trace of the function, which serves all the sizes that its scope admits."""

    def __init__(self, jitted: Jitted, call: Call, scope: _CallScope, avals: list[ShapedArray]) -> None:
        self.scope, self.failure = scope, ""
        self.compiled: dict[ClosedJaxpr, Callable] = {}
        try:
            self.program, self.inputs, self.outputs = jitted.specialize(call, avals)
        except Exception as error:  # If the sizes are not the cause, tracing for the exact ones raises it again.
            self.failure = f"With symbolic sizes it raises {type(error).__name__}: {error}"
            return
        if lift_tracers(self.program)[1]:
            self.failure, self.program = "It closes over a ref or a traced array.", None  # type: ignore[assignment]
        self.out_tree, self.donated = call.out_tree, [i for i, flag in enumerate(jitted.donated(call)) if flag]

    def function_for(self, jitted: Jitted, padded: ClosedJaxpr) -> Callable:
        if padded not in self.compiled:

            def run(*arrays: Array) -> list[Array]:
                return padded(*arrays)

            run.__name__ = jitted.name
            self.compiled[padded] = jit(
                run,
                in_shardings=(None, *self.inputs) if any(self.inputs) else None,
                out_shardings=list(self.outputs) if any(self.outputs) else None,
                donate_argnums=[i + 1 for i in self.donated],
                keep_unused=jitted.keep_unused,
                device=jitted.placement and jitted.placement.device,
                compiler_options=dict(jitted.options),
            )
        return self.compiled[padded]


class _Plan(NamedTuple):
    """What serves the calls with one signature."""

    variant: _Variant
    sizes: Sizes
    fit: _Fit
    function: Callable

    def run(self, arrays: list[Array]) -> Any:
        results = self.fit.run(self.function, arrays)
        for i in self.variant.donated:  # Those that were padded have only lent their values.
            arrays[i].delete()
        return self.variant.out_tree.unflatten(results)

    def bind(self, jitted: Jitted, arrays: list[Array]) -> Any:
        """Hands the symbolic program to the transformations around the call."""
        variant, operands = self.variant, constrained(arrays, self.variant.inputs)
        variant.scope.example = dict(self.sizes)
        results = polymorphic_call_p.bind(*operands, jaxpr=variant.program, sizes=self.sizes, **jitted.parameters)
        return variant.out_tree.unflatten(constrained(results, variant.outputs))


def _transformations() -> Iterator[Any]:
    trace = state.trace
    while trace is not state.eager:
        yield trace
        trace = trace.parent


class Polymorphic:
    """The callable of a jitted function that has `polymorphic_shapes`. `exact` compiles for each shape."""

    def __init__(self, jitted: Jitted, shapes: Any, exact: Callable) -> None:
        self.jitted, self.shapes, self.exact = jitted, shapes, exact
        self.plans, self.variants, self.lock = BoundedCache(4096), BoundedCache(64), threading.RLock()

    def _clear_cache(self) -> None:
        self.plans.clear()
        self.variants.clear()

    def _texts(self, call: Call) -> list[str | None]:
        """Returns the spec of each leaf. A tuple's entries go with the parameters, however those are passed."""
        args, kwargs = call.in_tree.unflatten([object()] * len(call.leaves))
        given = dict(zip(call.positions, args)) | kwargs
        if not isinstance(self.shapes, tuple | list):
            return specs.specs_for_leaves(self.shapes, args) + [None] * call.in_tree.children()[1].num_leaves
        names, count = positional_names(call.fun), max([-1, *call.positions]) + 1
        if not count <= len(self.shapes) <= max(len(names), count + len(call.static)):
            raise ValueError(f"polymorphic_shapes has {len(self.shapes)} entries, for {count} positional arguments.")
        entries: dict[Any, Any] = dict([*enumerate(self.shapes), *zip(names, self.shapes)])
        return [text for key, _ in call.subtrees() for text in specs.specs_for_leaves(entries.get(key), given[key])]

    def _symbolic(self, call: Call, avals: Sequence[ShapedArray]) -> tuple[_CallScope, list[ShapedArray]]:
        """Returns the arguments' symbolic types, in a new scope whose example is this call."""
        scope, types, names = _CallScope(), [], call.leaf_names()
        try:
            for name, text, aval in zip(names, self._texts(call), avals):
                try:
                    types.append(aval.update(specs.symbolic_shape(text, scope=scope, like=aval.shape)))
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from None
            scope.example = specs.match(types, avals, names, least=0)
        except ValueError as error:
            raise errors.located(ValueError(f"{call.title} does not fit its polymorphic_shapes: {error}")) from None
        return scope, types

    def _plan(self, call: Call, avals: Sequence[ShapedArray], rest: tuple) -> _Plan | None:
        """Returns None if the call is to be compiled for its exact sizes."""
        scope, types = self._symbolic(call, avals)
        if not (sizes := tuple(sorted(scope.example.items()))):
            return None
        if (has_layouts := self.jitted.layouts != (None, None)) or 0 in scope.example.values():
            _explain(call.title, sizes, "It states layouts." if has_layouts else "One of its arrays is empty.")
            return None
        family = tuple([(str(aval), aval.dtype, aval.weak_type, aval.mesh_type) for aval in types]), rest
        known: list[_Variant] = self.variants.get(family) or self.variants.store(family, [])
        if (variant := next((x for x in known if x.scope.admits(scope.example)), None)) is None:
            known.append(variant := _Variant(self.jitted, call, scope, types))
        variant.scope.example = scope.example
        if isinstance(fit := variant.failure or _fit(variant.program, sizes), str):
            _explain(call.title, sizes, fit)
            return None
        return _Plan(variant, sizes, fit, variant.function_for(self.jitted, fit.padded))

    def _signature(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Call, list[Array], tuple]:
        call = Call("jit", self.jitted.fun, args, kwargs, *self.jitted.static)
        arrays = call.arrays()
        rest = call.in_tree, call.static_key(), context.cache_key(), config.watches_values()
        return call, arrays, (tuple([x.aval for x in arrays]), rest)

    @api_boundary
    def _miss(self, /, *args: Any, **kwargs: Any) -> Any:
        is_own = all(isinstance(trace, JVPTrace | BatchTrace | PartialTrace) for trace in _transformations())
        if config.disable_jit.value or state.trace.stages or not is_own:
            return self.exact(*args, **kwargs)
        call, arrays, key = self._signature(args, kwargs)
        if has_refs(arrays) or any(sizes_in(key[0])):
            return self.exact(*args, **kwargs)
        check_not_deleted(call, arrays)
        with self.lock:
            plan = self.plans[key] if key in self.plans else self.plans.store(key, self._plan(call, *key))
            if plan is not None and state.trace is not state.eager:
                if not plan.variant.scope.admits(dict(plan.sizes)):  # A derivative has assumed more since.
                    plan = self.plans.store(key, self._plan(call, *key))
                if plan is not None:
                    return plan.bind(self.jitted, arrays)
        return self.exact(*args, **kwargs) if plan is None else plan.run(arrays)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        plan = None
        if state.trace is state.eager and not config.disable_jit.value:
            try:
                _, arrays, key = self._signature(args, kwargs)
                plan = self.plans.get(key)
            except (TypeError, ValueError, OverflowError):
                pass  # It is raised again below, with a tidy traceback.
        return self._miss(*args, **kwargs) if plan is None else plan.run(arrays)
