"""Primitives: the operations that programs are made of. Each carries all of its own rules."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax._base import errors
from mini_jax._base.context import state, tracing_with
from mini_jax._base.hooks import hooks
from mini_jax._base.util import BoundedCache, cache_clearers
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array
from mini_jax._core.propagation import Correspondence, aligned, propagated
from mini_jax._core.spellings import IS_JAX_SPELLING
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.mesh_types import WHOLE

NO_EFFECTS: frozenset["Effect"] = frozenset()
REGISTRY: dict[str, "Op"] = {}
_aval_of = operator.attrgetter("aval")


class Effect:
    """Something that an equation does besides computing its results, which keeps it in the program."""

    ordered = False  # Whether it must happen in program order.
    repeatable = True  # Whether a transformation may drop or repeat it.
    is_check = False  # Whether it is a check that may fail.
    is_raised = False  # Whether its failure is raised even from a compiled program, which the debugger then runs.

    def __repr__(self) -> str:
        return type(self).__name__.removesuffix("Effect")


class UndeclaredEffect(Effect):
    """Stands for the effects of a user's primitive where its operands' types, which decide them, are not at hand."""


_UNDECLARED = frozenset([UndeclaredEffect()])


class Target(NamedTuple):
    """What a program is compiled for."""

    platform: str
    has_solvers: bool = True  # Whether it will run where jaxlib has registered LAPACK or cuSOLVER.
    is_portable: bool = False  # Whether another release may run it, so that it can call only kernels that are stable.


class Primitive:
    """An operation that transformations treat as a unit. Subclasses supply its rules as methods."""

    multiple_results = False
    call_primitive = False  # Whether its parameter `call_jaxpr` is a program that it only calls.
    # What transposition does with the mask of where a cotangent can be non-zero; see `_transforms/masks.py`.
    mask_role: str | None = None
    # Whether its transpose is a user's, which may give something even for cotangents that another has left out.
    has_custom_transpose = False
    # Runs the operation on concrete arrays, for a primitive that is not simply compiled.
    impl: Any = None
    # Computes the operation from other primitives; it then needs no `lower` and no `host`.
    expand: Any = None
    # `legalize(out, *operands, **params)` computes a result of type `out` from operations that can be printed.
    legalize: Any = None
    # `map_programs(fun, params)` returns the parameters with `fun` applied to each program that the operation runs.
    map_programs: Any = None
    # `checked(checker, *args, **params)` returns the first error inside the operation, and its results.
    checked: Any = None
    # Whether two applications to the same operands give the same results.
    is_deterministic = True
    # `partial_eval(trace, args, **params)` divides the operation into what is known now and what is staged.
    partial_eval: Any = None
    # `dce(eqn, used_outputs)` returns an equation that computes only what is used.
    dce: Any = None
    # `close(args, params)` traces Python functions among the parameters before the equation is recorded.
    close: Any = None
    # `retype_programs(avals, params)` returns parameters whose programs fit the mesh parts of the operands' types.
    retype_programs: Any = None
    # Whether the mesh parts of its results' types come from its operands, rather than from `infer`.
    propagates = True
    # `is_jax_spelling(params)` tells JAX's parameters from the primitive's own, if they differ.
    is_jax_spelling: Any = None

    def __init__(self, name: str) -> None:
        self.name, self.is_jax_spelling = name, IS_JAX_SPELLING.get(name)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "abstract_eval" in vars(cls):  # A subclass that is written for JAX.
            cls.infer, cls.effects = _type_by_abstract_eval, _undeclared_effects  # type: ignore[method-assign, assignment]

    def __repr__(self) -> str:
        return self.name

    def bind(self, /, *args: Any, **params: Any) -> Any:
        """Applies the primitive under the current transformation."""
        if self.is_jax_spelling is not None and self.is_jax_spelling(params):
            return hooks.jax_forms().bind(self, args, params)
        for arg in args:
            if not isinstance(arg, Array):
                args = tuple([to_array(x, f"{self.name}: each operand") for x in args])
                break
        return state.trace.process(self, args, params)

    def bind_with_trace(self, trace: Any, args: Sequence[Any], avals: Any, params: dict[str, Any], /) -> Any:
        """Applies the primitive under the given transformation. The operands carry their `avals` themselves."""
        with tracing_with(trace):
            return self.bind(*args, **params)

    def def_impl(self, impl: Callable) -> Callable:
        """Sets the function that computes the result from concrete arrays. It can be used as a decorator."""
        self.impl = impl
        return impl

    def def_abstract_eval(self, abstract_eval: Callable) -> Callable:
        """Sets the function from the operands' `ShapedArray`s to the result's. It can be used as a decorator."""
        vars(self)["infer"] = abstract_eval
        return abstract_eval

    def def_effectful_abstract_eval(self, effectful_abstract_eval: Callable) -> Callable:
        """Like `def_abstract_eval`, for a function that returns the result's type and a set of effects."""
        vars(self).update(
            abstract_eval=effectful_abstract_eval,
            infer=functools.partial(_type_by_abstract_eval, self),
            effects=functools.partial(_undeclared_effects, self),
        )
        return effectful_abstract_eval

    def abstract_eval(self, /, *avals: ShapedArray, **params: Any) -> tuple[Any, frozenset[Effect]]:
        """Returns the result's type and the operation's effects."""
        if self.is_jax_spelling is not None and self.is_jax_spelling(params):
            return hooks.jax_forms().abstract_eval(self, avals, params)
        return self.infer(*avals, **params), self.effects(params)

    def effects_on(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> frozenset[Effect]:
        """`effects`, with those that a user's rule derives from the operands' types."""
        effects = self.effects(params)
        return frozenset(self.abstract_eval(*avals, **params)[1]) if effects is _UNDECLARED else effects

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        """Returns the keyword arguments with which `bind` repeats an equation."""
        return params

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"The operation {self.name} has no rule for {what}.")

    def infer(self, *avals: ShapedArray, **params: Any) -> Any:
        """Returns the result's type, or a list of them, and raises if the operands do not fit."""
        raise self._lacks("the type of its result")

    def result_type(self, args: Sequence[Any], params: dict[str, Any]) -> Any:
        out = self.infer(*[arg.aval for arg in args], **params)
        out = list(out) if self.multiple_results else out
        return self._on_mesh(out, [arg.aval for arg in args], params)

    def map_dims(
        self, position: int, avals: Sequence[ShapedArray], out: ShapedArray, /, **params: Any
    ) -> Correspondence:
        """Returns, for each dimension of the operand at `position`, the dimension of the result that it becomes."""
        return aligned(avals[position], out)

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]] | None:
        """Returns each set of operands, by position, that it is linear in while the others are fixed.

        Only those may be unreduced, as it is then applied to each term. None says that its own rules see to that.
        """
        return ()

    def _require_linear(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> None:
        if (groups := self.linear_in(avals, **params)) is None:
            return
        for name in frozenset().union(*[aval.mesh_type.unreduced for aval in avals]):
            positions = {i for i, aval in enumerate(avals) if name in aval.mesh_type.unreduced}
            if not any(map(positions.issubset, groups)):
                operands = " and ".join([str(avals[i]) for i in sorted(positions)])
                is_manual = name in avals[min(positions)].mat.unreduced
                remedy = f"lax.psum(x, {name!r})" if is_manual else "reshard, to a spec without unreduced="
                message = (
                    f"{self.name} needs the value of {operands}, of which each device along {name!r} has only one "
                    f"term. Add the terms up first, with {remedy}."
                )
                raise errors.located(NotImplementedError(message))

    def _on_mesh(self, out: Any, avals: Sequence[ShapedArray], params: dict[str, Any]) -> Any:
        on_mesh = [aval for aval in avals if type(aval) is ShapedArray and aval.mesh_type is not WHOLE]
        if any([aval.mesh_type.unreduced for aval in on_mesh]):
            self._require_linear(avals, params)
        if not (on_mesh and self.propagates):
            return out

        def one(result: ShapedArray) -> ShapedArray:
            return propagated(result, avals, lambda position: self.map_dims(position, avals, result, **params))

        return list(map(one, out)) if self.multiple_results else one(out)

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return NO_EFFECTS

    def uses_axis(self, name: Hashable, params: dict[str, Any]) -> bool:
        """Whether `vmap` over the named axis must see this operation even if no operand is batched."""
        return False

    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        """Returns the function that stands in for the primitive on operands of these types, if any."""
        return self.expand

    def legalizer(self, target: Target, out: Any, /, *avals: ShapedArray, **params: Any) -> Callable | None:
        """Returns a function such as `legalize`, or None if `lower` can print the operation on these types."""
        return self.legalize

    def lower(self, emit: Any, out: Any, *operands: Any, **params: Any) -> Any:
        """Writes StableHLO for a result of type `out` through `emit`, and returns the value or values."""
        raise self._lacks("compilation")

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable | None:
        """Returns a function of NumPy arrays that computes the result, or None to leave it to XLA."""
        return None

    def plans(self, params: dict[str, Any]) -> BoundedCache | None:
        """Returns where eager evaluation may remember how it ran these parameters."""
        return None

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        """Returns the result and its tangent. Some, but never all, of `tangents` may be `Zero`."""
        raise self._lacks("differentiation")

    def transpose(self, cotangent: Any, *args: Any, **params: Any) -> Sequence[Any]:
        """Returns a cotangent for each of `args` that is an `UndefinedPrimal`, and None for the others."""
        raise self._lacks("transposition, so it is not linear or cannot be differentiated in reverse")

    def batch(self, args: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
        """Returns the result and its batch dimension. Some, but never all, of `dims` may be None."""
        raise self._lacks("vmap")

    def batch_over(
        self, axis: Any, args: Sequence[Any], dims: Sequence[int | None], /, **params: Any
    ) -> tuple[Any, Any]:
        """`batch`, for rules that need the mapped axis's name, size or mesh axis."""
        return self.batch(args, dims, **params)


def _type_by_abstract_eval(primitive: Primitive, /, *avals: ShapedArray, **params: Any) -> Any:
    return primitive.abstract_eval(*avals, **params)[0]


def _undeclared_effects(primitive: Primitive, params: dict[str, Any]) -> frozenset[Effect]:
    return _UNDECLARED


class Op(Primitive):
    """A built-in primitive that holds no program.

    Its parameters are hashable and normalised (tuples of Python ints, dtypes), and its rules read no options,
    so its result types are remembered. One test checks the rules of every `Op` against each other.
    """

    # Whether it only rearranges elements, so that its rules hold for every dtype.
    moves_data = False
    # `host(*numpy_arrays, **params)` computes the result as XLA does. Its dtype and layout are fixed afterwards.
    host: Any = None

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._types, self._plans = BoundedCache(2048), BoundedCache(512)
        REGISTRY[name] = self

    def result_type(self, args: Sequence[Any], params: dict[str, Any]) -> Any:
        key = signature(args, params)
        if (out := self._types.get(key)) is None:
            try:
                out = self._types.store(key, super().result_type(args, params))
            except (TypeError, ValueError) as error:
                errors.located(error)
                raise
        return out

    def plans(self, params: dict[str, Any]) -> BoundedCache:
        return self._plans

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable | None:
        if self.host is None:
            return None
        kernel = functools.partial(self.host, **params) if params else self.host
        if self.moves_data:
            return kernel
        if any(is_exotic(aval) for aval in (*avals, *(out if self.multiple_results else [out]))):
            return None
        halves = [aval.kind == "f" and aval.dtype.itemsize == 2 for aval in avals]
        if not any(halves):
            return kernel
        return lambda *xs: kernel(*[x.astype(np.float32) if half else x for x, half in zip(xs, halves)])

    def require(self, kinds: str, *avals: ShapedArray) -> None:
        """Raises unless the operands have one dtype, of one of `kinds`."""
        first = avals[0]
        if any(aval.dtype != first.dtype for aval in avals):
            raise TypeError(
                f"{self.name}: the operands must have one dtype, but are {' and '.join(map(str, avals))}. "
                "Convert with .astype(), or use the jnp function, which promotes."
            )
        if first.kind not in kinds:
            hint = " float0 is the tangent of an integer, and holds no numbers." if first.kind == "0" else ""
            raise TypeError(f"{self.name} takes {dtypes.describe_kinds(kinds)} operands, not {first}.{hint}")


def linear_in_first(self: Primitive, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
    """The rule `linear_in` of an operation whose other operands, if any, are indices or the like."""
    return [(0,)]


def any_unreduced(self: Primitive, avals: Sequence[ShapedArray], /, **params: Any) -> None:
    """The rule `linear_in` of an operation that only passes its operands on, to programs or to results."""


def is_exotic(aval: ShapedArray) -> bool:
    """Whether the elements are fp8, int4 or the like, whose arithmetic is left to XLA."""
    return aval.kind in dtypes.REAL and dtypes.bits(aval.dtype) < (16 if aval.kind == "f" else 8)


def signature(args: Sequence[Any], params: dict[str, Any]) -> tuple:
    """Returns the operands' types and then the parameters, as a key that tells 1, 1.0 and True apart."""
    if not params:
        return (args[0].aval, args[1].aval) if len(args) == 2 else tuple(map(_aval_of, args))
    return (*map(_aval_of, args), *params.items(), *map(type, params.values()))


def _clear_plans() -> None:
    for op in REGISTRY.values():
        op._plans.clear()


cache_clearers.append(_clear_plans)
