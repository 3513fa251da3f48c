"""`jit`."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.executable import executable_for
from mini_jax._backend.sites import Site, committed_sharding, common_placement, is_settled, site_for, site_of, together
from mini_jax._base import config
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cache_clearers
from mini_jax._core import tree
from mini_jax._core.array import ArrayImpl, to_array
from mini_jax._core.functions import Call, check_callable, resolve_arguments, trace_cache
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.refs import has_refs, is_ref
from mini_jax._core.staging import lift_tracers
from mini_jax._core.tracing import Tracer, escaped, untraced
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct
from mini_jax._sharding import devices
from mini_jax._sharding.devices import Placement
from mini_jax._sharding.layouts import Format, Layout
from mini_jax._sharding.mesh import Mesh, ambient
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._sharding.shardings import (
    DEFAULT_MEMORY,
    NamedSharding,
    SingleDeviceSharding,
    as_sharding,
    check_fits,
    space_of,
    unless_meshless,
)
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.jit import constant_results, fast_path
from mini_jax._staged.jit.choices import Inline
from mini_jax._staged.jit.formats import StatedLayouts, apart_from_layouts, constrained_to
from mini_jax._staged.jit.halves import halves_for
from mini_jax._staged.jit.in_place import InPlace, run_in_place, staying
from mini_jax._staged.jit.inspection import abstract_leaves
from mini_jax._staged.jit.stages import (
    JittedFunction,
    Specialization,
    Traced,
    check_not_deleted,
    check_shardings,
)

_NOT_GIVEN: Any = object()
_ON_MESH = NamedSharding | PartitionSpec
_dispatchers: weakref.WeakSet[Any] = weakref.WeakSet()


class _JitPrimitive(CallPrimitive):
    def impl(
        self,
        *args: Any,
        jaxpr: ClosedJaxpr,
        name: str,
        placement: Any = None,
        options: tuple = (),
        in_place: tuple = (),
    ) -> list[Any]:
        site = site_of(jaxpr, args, common_placement(args, placement))
        site = staying(site, in_place) if any(in_place) else site
        return executable_for(jaxpr, f"jit_{name}", site, in_place, any(in_place), options, keeps_memory=True)(args)

    def call_discharged(
        self, pure: ClosedJaxpr, args: Sequence[Any], kept: tuple, written: tuple, params: dict
    ) -> list[Any]:
        if state.trace is not state.eager:
            return super().call_discharged(pure, args, kept, written, params)
        return run_in_place(lambda xs: self.bind(*xs, jaxpr=pure, in_place=written, **params), args, written)

    def inlined(self, target: Any, *, jaxpr: ClosedJaxpr, **params: Any) -> ClosedJaxpr:
        if params.get("options"):
            raise ValueError(
                f"jit({params['name']}) has compiler_options, but is compiled as part of another function here. "
                "Give them to the outermost jit."
            )
        return jaxpr

    def host_kernel(self, avals: Any, out: Any, params: dict[str, Any]) -> None:
        return None  # A user's `jit` always compiles.


jit_p = _JitPrimitive("jit")


def _chosen_placement(shardings: Sequence[Any], device: Any, backend: str | None) -> Placement | None:
    if device is not None and backend is not None:
        raise ValueError("jit takes device or backend, but not both.")
    targets = [*tree.leaves(shardings), device if backend is None else devices.local_devices(backend=backend)[0]]
    chosen = {devices.committed_to(t, "jit").whole for t in targets if not isinstance(t, _ON_MESH | None)}
    if len(chosen) > 1:
        raise ValueError(f"jit runs a function on one device, but was given {[p.device for p in chosen]}.")
    return chosen.pop() if chosen else None


def _stated(given: Any, treedef: Any, avals: Sequence[ShapedArray], what: str, call: Call) -> tuple[Any, ...]:
    """Returns the sharding, or None, that `in_shardings` or `out_shardings` gives each leaf."""
    if given is None:
        return (None,) * len(avals)
    targets = tree.broadcast_prefix(
        given, treedef, lambda node: node is None, (f"{what}_shardings", f"that of {call.title}")
    )
    names = call.leaf_names() if what == "in" else tree.leaf_paths(treedef, "result")
    shardings = [
        None if unless_meshless(target) is None else as_sharding(target, f"{call.title}: {what}_shardings for {name}")
        for target, name in zip(targets, names)
    ]
    for sharding, aval, name in zip(shardings, avals, names):
        check_fits(sharding, aval.shape, f"{call.title}: {name}")
        if what == "in" and sharding is not None and not is_settled(sharding):
            raise ValueError(f"{call.title}: in_shardings cannot leave a dimension of {name} UNCONSTRAINED.")
    return tuple(shardings)


def _is_large_numpy(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.nbytes >= fast_path.LARGE_UPLOAD


def constrained(arrays: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    def one(x: Any, sharding: Any) -> Any:
        if isinstance(sharding, NamedSharding):
            return ops.sharding_constraint_p.bind(x, sharding=ops.for_here(sharding, "jit"))
        is_usual = sharding is None or sharding.memory_kind == DEFAULT_MEMORY
        return x if is_usual else ops.to_memory_p.bind(x, kind=sharding.memory_kind)

    return list(map(one, arrays, shardings))


@dataclasses.dataclass(frozen=True)
class _Options:
    """The keyword arguments of `jit`, in its order."""

    in_shardings: Any
    out_shardings: Any
    static_argnums: Any
    static_argnames: Any
    donate_argnums: Any
    donate_argnames: Any
    keep_unused: bool
    device: Any
    backend: str | None
    inline: bool | Inline
    compiler_options: dict[str, Any] | None
    polymorphic_shapes: Any


class Jitted:
    """The Python side of a jitted function, which the dispatcher falls back on."""

    def __init__(self, fun: Callable, given: _Options) -> None:
        self.fun, self.name, self.programs = fun, function_name(fun), trace_cache(fun)
        self.static = resolve_arguments(fun, given.static_argnums, given.static_argnames, "static")
        self.donate = resolve_arguments(fun, given.donate_argnums, given.donate_argnames, "donate")
        if both := {*self.static[0], *self.static[1]} & {*self.donate[0], *self.donate[1]}:
            raise ValueError(f"jit({self.name}): the arguments {both} cannot be both static and donated.")
        stated = tuple(given.in_shardings) if isinstance(given.in_shardings, list) else given.in_shardings
        (self.in_shardings, ins), (self.out_shardings, outs) = map(apart_from_layouts, (stated, given.out_shardings))
        self.layouts = StatedLayouts(ins, outs)
        self.placement = _chosen_placement([self.in_shardings, self.out_shardings], given.device, given.backend)
        if not all(map(is_settled, tree.leaves(self.in_shardings))):
            raise ValueError(f"jit({self.name}): in_shardings cannot leave a dimension UNCONSTRAINED.")
        self.keep_unused, self.inline = given.keep_unused, given.inline in (True, Inline.JAX_EARLY)
        self.options = tuple(sorted((given.compiler_options or {}).items()))

    @property
    def parameters(self) -> dict[str, Any]:
        """Those of a `jit` equation, apart from its program."""
        extras = {"placement": self.placement, "options": self.options}
        return {"name": self.name, **{key: value for key, value in extras.items() if value}}

    def donated(self, call: Call) -> tuple[bool, ...]:
        """Returns whether each leaf is donated."""
        nums, names = self.donate
        count = len(call.positions) + sum(isinstance(key, int) for key in call.static)
        chosen = {*names, *(i + count if i < 0 else i for i in nums)}
        return tuple([key in chosen for key, subtree in call.subtrees() for _ in range(subtree.num_leaves)])

    def specialize(self, call: Call, avals: list[ShapedArray]) -> tuple[ClosedJaxpr, tuple, tuple]:
        """Returns the program for a call, and the sharding that is stated for each argument and result."""
        args, kwargs = call.in_tree.children()
        if (self.in_shardings is not None or self.layouts.arguments is not None) and kwargs.num_leaves:
            raise ValueError(f"{call.title} has in_shardings, so its arrays must be passed by position.")
        inputs = _stated(self.in_shardings, args, avals, "in", call)
        avals = [a if s is None else a.update(sharding=s, memory_space=space_of(s)) for a, s in zip(avals, inputs)]
        program = call.trace(avals, self.programs)
        return program, inputs, _stated(self.out_shardings, call.out_tree, program.out_avals, "out", call)

    def site(self, call: Call, program: ClosedJaxpr, leaves: Sequence[Any], inputs: tuple, outputs: tuple) -> Site:
        """Returns where a call runs, whose leaves are arrays or stand-ins."""
        if self.placement is not None:
            own = [x.sharding if isinstance(x, ArrayImpl | ShapeDtypeStruct) else None for x in leaves]
            inputs = tuple([s or (o if isinstance(o, SingleDeviceSharding) else None) for s, o in zip(inputs, own)])
            return site_for(program, self.placement, inputs, outputs)
        check_shardings(call, leaves, inputs)
        found, chosen = [], None
        for x, stated in zip(leaves, inputs):
            if type(x) is ArrayImpl:
                found.append(stated or committed_sharding(x))
                continue
            found.append(stated or (x.sharding if isinstance(x, ShapeDtypeStruct) else None))
            if found[-1] is not None and isinstance(getattr(found[-1], "mesh", None), Mesh | None):
                chosen = together(chosen, devices.placement_for(found[-1]), "a stand-in")
        home = common_placement([x for x in leaves if type(x) is ArrayImpl], chosen)
        concrete, abstract, *_ = ambient()
        is_described = not any([type(x) is ArrayImpl for x in leaves]) and concrete is None and not abstract.empty
        return site_for(program, home, tuple(found), outputs, (abstract,) if is_described else ())

    def upload(self, call: Call) -> None:
        """Sends large NumPy arguments straight to their `in_shardings`, as they may not fit on one device."""
        for i, sharding in enumerate(self.specialize(call, abstract_leaves(call))[1]):
            has_devices = sharding is not None and isinstance(getattr(sharding, "mesh", None), Mesh | None)
            if has_devices and _is_large_numpy(call.leaves[i]):
                call.leaves[i] = to_array(call.leaves[i], call.title, devices.placement_for(sharding))

    @api_boundary
    def miss(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if config.disable_jit.value:
            return self.fun(*args, **kwargs), None
        call = Call("jit", self.fun, args, kwargs, *self.static)
        if self.in_shardings is not None and state.trace is state.eager and any(map(_is_large_numpy, call.leaves)):
            self.upload(call)
        arrays = call.arrays()
        check_not_deleted(call, arrays)
        program, inputs, outputs = self.specialize(call, [x.aval for x in arrays])
        program, tracers = lift_tracers(program)
        if state.trace is not state.eager or tracers or has_refs(arrays) or hooks.debugger.is_needed(program):
            ins, outs = self.layouts.of_leaves(call, program)
            operands = [*tracers, *constrained_to(constrained(arrays, inputs), ins)]
            if self.inline and state.trace.stages:
                results = program(*operands)
            else:
                results = jit_p.bind(*operands, jaxpr=program, **self.parameters)
            return call.out_tree.unflatten(constrained_to(constrained(results, outputs), outs)), None
        donated = self.donated(call) if any(self.donate) else ()
        arrays = list(map(untraced, arrays))
        for x in arrays:
            if isinstance(x, Tracer):
                raise escaped(x)
        site = self.layouts.at(self.site(call, program, arrays, inputs, outputs), call, program, arrays)
        if not donated:
            program, site, call.out_tree = constant_results.set_aside(program, site, call.out_tree)
        if not self.keep_unused and (halves := halves_for(program, f"jit_{self.name}", site, donated, self.options)):
            return call.out_tree.unflatten(halves(arrays)), None
        executable = executable_for(
            program, f"jit_{self.name}", site, donated, self.keep_unused, self.options, keeps_memory=True
        )
        result, offer = fast_path.run(executable, call, arrays)
        counts_from_end = any(i < 0 for i in self.static[0])  # The dispatcher would take those for arrays.
        return result, None if counts_from_end else offer

    @api_boundary
    def trace(self, /, *args: Any, **kwargs: Any) -> Traced:
        call = Call("jit", self.fun, args, kwargs, *self.static)
        program, inputs, outputs = self.specialize(call, abstract_leaves(call))
        if refs := InPlace.of(program):
            if any(map(any, self.layouts.of_leaves(call, program))):
                raise NotImplementedError(f"{call.title} uses refs, so it cannot be lowered with chosen layouts.")
            leaves = [x._value if is_ref(x) else x for x in (*refs.held, *call.leaves)]
            inputs, outputs = (None,) * len(refs.held) + inputs, (None,) * sum(refs.written) + outputs
            site = staying(self.site(call, refs.pure, leaves, inputs, outputs), refs.written)
        else:
            site = self.layouts.at(self.site(call, program, call.leaves, inputs, outputs), call, program, call.leaves)
        settings = self.donated(call), site, self.keep_unused, dict(self.options), refs, config.ambient_marks.value
        return Traced(Specialization(self.name, program, call.in_tree, call.out_tree, *settings))

    @api_boundary
    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call("jit", self.fun, args, kwargs, *self.static)
        program, _, outputs = self.specialize(call, abstract_leaves(call))
        structs, layouts = map(ShapeDtypeStruct.like, program.out_avals), self.layouts.of_leaves(call, program)[1]
        targets = [Format(layout, s) if isinstance(layout, Layout) else s for layout, s in zip(layouts, outputs)]
        return call.out_tree.unflatten([x if s is None else x.update(sharding=s) for x, s in zip(structs, targets)])


def _with_static_arguments(dispatcher: Callable, jitted: Jitted, /, *args: Any, **kwargs: Any) -> Any:
    """The dispatcher would refuse an unhashable one without naming it."""
    try:
        return dispatcher(*args, **kwargs)
    except ValueError as error:
        if hasattr(error, "_tidied"):  # It comes from the Python side.
            raise
    return jitted.miss(*args, **kwargs)[0]


@api_boundary
def _first_call(owner: weakref.ref, dispatcher: Callable, jitted: Jitted, /, *args: Any, **kwargs: Any) -> Any:
    # A tree that contains itself is caught here. In the dispatcher it would leave the thread no room to recurse.
    Call("jit", jitted.fun, args, kwargs, *jitted.static)
    call = functools.partial(_with_static_arguments, dispatcher, jitted) if any(jitted.static) else dispatcher
    if (function := owner()) is not None:
        function.__call__ = call
    return call(*args, **kwargs)


class _PjitFunction(JittedFunction):
    """A jitted function. `__call__` is a slot, so that calls after the first reach the dispatcher with no Python."""

    __slots__ = ("__call__", "__dict__", "__weakref__", "_dispatcher")

    def __init__(self, dispatcher: Any, jitted: Jitted) -> None:
        self._dispatcher, self._jitted = dispatcher, jitted
        self.__call__ = functools.partial(_first_call, weakref.ref(self), dispatcher, jitted)

    def _cache_size(self) -> int:
        return self._dispatcher._cache_size()

    def _clear_cache(self) -> None:
        self._dispatcher._clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<PjitFunction of {self._jitted.fun!r}>"


def jit(
    fun: Callable = _NOT_GIVEN,
    /,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Sequence[str] | None = None,
    keep_unused: bool = False,
    device: Any = None,
    backend: str | None = None,
    inline: bool | Inline = False,
    compiler_options: dict[str, Any] | None = None,
    polymorphic_shapes: Any = None,
) -> Any:
    """Returns `fun` compiled by XLA: it is traced once for each combination of shapes, dtypes and static values.

    The result also has `trace`, `lower`, `eval_shape` and `clear_cache`. Without `fun`, `jit` returns a decorator.

    Args:
        static_argnums, static_argnames: Hashable Python values to specialise on, rather than arrays to trace.
        donate_argnums, donate_argnames: Arguments whose memory may be reused for the results. They are deleted.
        in_shardings, out_shardings: Prefix trees of shardings, `Format`s, or `PartitionSpec`s on the current mesh. None
            leaves an argument as it lies, and a result to the compiler.
        device, backend: The device to run on, in place of the arguments'.
        keep_unused: Keeps arguments that the function ignores as parameters of the compiled program.
        inline: Inside another staged function, True or `Inline.JAX_EARLY` leaves no `jit` equation.
        compiler_options: XLA's options, by name.
        polymorphic_shapes: A spec such as `"b, t, _"` for each argument, or None where its shape is fixed. The named
            sizes may then change between calls with no new trace, and are padded to a few buckets out of sight.
    """
    given = _Options(
        in_shardings, out_shardings, static_argnums, static_argnames, donate_argnums, donate_argnames,
        keep_unused, device, backend, inline, compiler_options, polymorphic_shapes,
    )  # fmt: skip
    if fun is _NOT_GIVEN:
        return functools.partial(jit, **vars(given))
    check_callable(fun, "jit")
    jitted = Jitted(fun, given)
    dispatcher = fast_path.dispatcher(jitted.name, jitted.miss, any(jitted.donate), *jitted.static)
    _dispatchers.add(dispatcher)
    wrapper: Any = _PjitFunction(dispatcher, jitted)
    caches = [weakref.ref(dispatcher)]
    if polymorphic_shapes is not None:
        from mini_jax._staged.jit.polymorphic import Polymorphic  # It builds on `jit`.

        exact = functools.partial(_with_static_arguments, dispatcher, jitted)
        wrapper.__call__ = polymorphic = Polymorphic(jitted, polymorphic_shapes, exact)
        _dispatchers.add(polymorphic)
        caches.append(weakref.ref(polymorphic))

    def clear_cache() -> None:
        jitted.programs.clear()
        for cache in caches:
            cache()._clear_cache()  # type: ignore[union-attr]

    functools.update_wrapper(wrapper, fun, updated=())
    inherited = {
        name: value
        for name, value in getattr(fun, "__dict__", {}).items()
        if isinstance(fun, types.FunctionType) and not hasattr(JittedFunction, name)
    }
    vars(wrapper).update(inherited, __name__=jitted.name, __wrapped__=fun, clear_cache=clear_cache)
    wrapper.__reduce_ex__ = lambda protocol: (functools.partial(jit, **vars(given)), (fun,))
    return wrapper


def clear_caches() -> None:
    """Forgets every traced program and executable in memory. The cache on disk stays."""
    for clear in cache_clearers:
        clear()
    for dispatcher in list(_dispatchers):
        dispatcher._clear_cache()


def disable_jit(disable: bool = True) -> Any:
    """A context manager within which jitted functions and control flow run as plain Python, for debugging."""
    return config.disable_jit(disable)
