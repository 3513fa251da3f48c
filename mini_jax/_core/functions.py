"""Users' functions as transformations need them: flat, with static arguments bound, and traced once."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mini_jax._base import config, context, errors, events
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.source import function_name
from mini_jax._base.util import BoundedCache, cache_clearers
from mini_jax._core import tree
from mini_jax._core.array import Array, is_array_like, to_array, typeof
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.refs import Ref, check_distinct, has_refs, is_ref
from mini_jax._core.staging import StagingTrace, trace_to_jaxpr
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct

# These take arrays only: they return derivatives shaped like their arguments, and refs cannot be returned.
_DIFFERENTIATE = {"grad", "value_and_grad", "jacfwd", "jacrev", "hessian"}
# A function may read values that are rebound between calls, so its traces are reused only where JAX reuses them:
# by the transformation that made them, except that these share those of `jit`, and the next always run it again.
_LIKE_JIT = {"eval_shape", "make_jaxpr"}
_RUN_AGAIN = {"shard_map", "pmap", "platform_dependent", "composite"}


def check_callable(fun: Any, caller: str) -> None:
    if not callable(fun):
        raise TypeError(f"{caller} takes a function, not {fun!r:.60}. Write {caller}(f)(x) rather than {caller}(f(x)).")
    if inspect.isgeneratorfunction(fun):
        raise TypeError(
            f"{caller} cannot transform the generator function {function_name(fun)}; return a list instead."
        )


def signature_of(fun: Callable) -> inspect.Signature | None:
    try:
        return inspect.signature(fun)
    except (TypeError, ValueError):
        return None


def positional_names(fun: Callable) -> list[str]:
    parameters = signature.parameters.values() if (signature := signature_of(fun)) else ()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def as_argnums(argnums: Any, what: str) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, argnums)) if isinstance(argnums, Iterable) else (operator.index(argnums),)
    except TypeError:
        raise TypeError(f"{what} takes an integer or a tuple of integers, not {argnums!r}.") from None


def as_argnames(argnames: Any, what: str) -> tuple[str, ...]:
    names = (argnames,) if isinstance(argnames, str) or not isinstance(argnames, Iterable) else tuple(argnames)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} takes a string or a tuple of strings, not {argnames!r}.")
    return names


def resolve_arguments(fun: Callable, argnums: Any, argnames: Any, what: str) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """Returns the positions and names that `{what}_argnums` and `{what}_argnames` mean, each implying the other."""
    nums = () if argnums is None else as_argnums(argnums, f"{what}_argnums")
    names = () if argnames is None else as_argnames(argnames, f"{what}_argnames")
    if not (nums or names) or (signature := signature_of(fun)) is None:
        return nums, names
    parameters = list(signature.parameters.values())
    kinds, title = {p.kind for p in parameters}, f"{function_name(fun)}{signature}"
    count = len(positional_names(fun))
    if inspect.Parameter.VAR_POSITIONAL not in kinds and not all(-count <= i < count for i in nums):
        raise ValueError(f"{what}_argnums is {nums}, but {title} has {count} positional parameters.")
    for name in names:
        known = signature.parameters.get(name)
        if inspect.Parameter.VAR_KEYWORD not in kinds if known is None else known.kind is known.POSITIONAL_ONLY:
            raise ValueError(f"{what}_argnames has {name!r}, which {title} does not take by name.")
    flexible = [(i, p.name) for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD]
    if argnames is None:
        names = tuple(name for i, name in flexible if i in nums)
    elif argnums is None:
        nums = tuple(i for i, name in flexible if name in names)
    return nums, names


class Call:
    """A call of a user's function, with the arguments that are not static flattened into `leaves`."""

    __slots__ = ("fun", "in_tree", "kind", "leaves", "out_tree", "positions", "static")

    def __init__(
        self,
        kind: str,
        fun: Callable,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        static_argnums: Sequence[int] = (),
        static_argnames: Sequence[str] = (),
    ) -> None:
        self.kind, self.fun, kwargs = kind, fun, kwargs or {}
        self.static: dict[Any, Any] = {}  # By position or by name.
        self.positions: Sequence[int] = range(len(args))
        if static_argnums or static_argnames:
            fixed = {i % len(args) for i in static_argnums if -len(args) <= i < len(args)}
            self.static = {i: args[i] for i in sorted(fixed)} | {k: kwargs[k] for k in static_argnames if k in kwargs}
            self.positions = [i for i in self.positions if i not in fixed]
            args, kwargs = [args[i] for i in self.positions], {k: v for k, v in kwargs.items() if k not in self.static}
        self.leaves, self.in_tree = tree.flatten((tuple(args), kwargs))
        self.out_tree: Any = None

    @property
    def title(self) -> str:
        return f"{self.kind}({function_name(self.fun)})"

    def argument_name(self, key: int | str) -> str:
        if isinstance(key, str):
            return key
        names = positional_names(self.fun)
        return names[key] if key < len(names) else f"args[{key}]"

    def subtrees(self) -> list[tuple[int | str, Any]]:
        """Returns the position or name of each argument that has been flattened, and its structure."""
        args, kwargs = self.in_tree.children()
        return list(zip([*self.positions, *kwargs.node_data()[1]], args.children() + kwargs.children()))

    def leaf_names(self) -> list[str]:
        return [path for key, subtree in self.subtrees() for path in tree.leaf_paths(subtree, self.argument_name(key))]

    def arrays(self) -> list[Array]:
        """Returns the leaves as arrays, or as the refs that they are; or says which argument is neither."""
        if has_refs(self.leaves) and self.kind not in _DIFFERENTIATE:
            given = self.leaves
            check_distinct(self.title, given, self.leaf_names)
            self.leaves = [0 if is_ref(x) else x for x in given]
            arrays, self.leaves = self.arrays(), given
            return [x if is_ref(x) else array for x, array in zip(given, arrays)]
        try:
            return [x if isinstance(x, Array) else to_array(x) for x in self.leaves]
        except (TypeError, ValueError, OverflowError):
            if self.kind == "jit" and state.trace.stages and ShapeDtypeStruct in map(type, self.leaves):
                what = f"{self.title}: an argument whose value is used"  # One that is not is dropped as dead code.
                self.leaves = [
                    _described_p.bind(aval=typeof(x), what=what) if type(x) is ShapeDtypeStruct else x
                    for x in self.leaves
                ]
                return self.arrays()
            for name, x in zip(self.leaf_names(), self.leaves):
                try:
                    to_array(x, f"{self.title}: the argument {name}")
                except (TypeError, ValueError, OverflowError) as error:
                    if not is_array_like(x):
                        way_out = "name it in static_argnames" if self.kind == "jit" else "close over it"
                        error.args = (
                            f"{error} To pass a Python value, {way_out}; for a container, register its class.",
                        )
                    raise errors.located(error) from None
            raise

    def static_key(self) -> tuple:
        """Returns the static arguments as a cache key, or says which one cannot be part of one."""
        for key, value in self.static.items():
            try:
                hash(value)
            except TypeError:
                advice = (
                    "Arrays should not be static." if hasattr(value, "shape") else "Use a tuple or a frozen dataclass."
                )
                what = f"the static argument {self.argument_name(key)} is an unhashable {type(value).__name__}"
                raise errors.located(ValueError(f"{self.title}: {what}. {advice}")) from None
        return tuple([(key, type(value), value) for key, value in self.static.items()])

    def apply(self, leaves: Sequence[Any], fun: Callable | None = None) -> Any:
        """Calls the function, or another like it, with other leaves."""
        args, kwargs = self.in_tree.unflatten(leaves)
        if self.static:
            args = list(args)
            for key, value in self.static.items():
                if isinstance(key, str):
                    kwargs[key] = value
                else:
                    args.insert(key, value)
        fun = self.fun if fun is None else fun
        if state.suspects is None or str(getattr(fun, "__module__", "")).startswith("mini_jax."):
            return fun(*args, **kwargs)
        with context.changing("suspects", lambda _: None):  # Each call that a user's function makes is judged apart.
            return fun(*args, **kwargs)

    def flat(self, *leaves: Any) -> list[Array]:
        """The function from leaves to leaves. It records `out_tree`."""
        outputs, self.out_tree = flatten_result(self.apply(leaves), self)
        if (sizes := state.trace.sizes) is not None and self.kind in ("jit", *_LIKE_JIT):
            outputs, self.out_tree = tree.flatten(self.out_tree.unflatten(map(sizes.returned, outputs)))
        return outputs

    def _flat_on_refs(self, saved: dict[int, Ref], *leaves: Any) -> list[Array]:
        """`flat`, which notes by position the caller's refs that a custom derivative rule may come to use."""
        pairs = {i: (x, given) for i, (x, given) in enumerate(zip(leaves, self.leaves)) if is_ref(x) and is_ref(given)}
        for x, given in pairs.values():
            x._caller = given if x.shape == given.shape else None
        outputs = self.flat(*leaves)
        saved.update({i: given for i, (x, given) in pairs.items() if x._saved})
        return outputs

    def _passes(self, saved: dict[int, Ref]) -> bool:
        """Whether a program whose rules keep these refs serves this call. It does if it will not be transformed."""
        return state.trace is state.eager or all(self.leaves[i] is ref for i, ref in saved.items())

    def trace(
        self, avals: Sequence[ShapedArray], cache: BoundedCache | None = None, recorder: Callable = StagingTrace
    ) -> ClosedJaxpr:
        """Returns the function's program for leaves of these types, and sets `out_tree`."""
        if cache is None:
            kind = "jit" if self.kind in _LIKE_JIT else self.kind
            cache = BoundedCache(1) if kind in _RUN_AGAIN else trace_cache(self.fun, kind)
        key = (self.in_tree, tuple(avals), self.static_key(), context.cache_key())
        if (found := cache.get(key)) is None or (found[2] and not self._passes(found[2])):
            if config.explain_cache_misses.value or config.no_tracing.value:
                hooks.debugger.before_tracing(self, key, cache)
            saved: dict[int, Ref] = {}
            flat = functools.partial(self._flat_on_refs, saved) if has_refs(self.leaves) else self.flat
            with events.timed("/jax/core/compile/jaxpr_trace_duration", fun_name=function_name(self.fun)):
                found = trace_to_jaxpr(flat, avals, self.title, self.leaf_names, recorder), self.out_tree, saved
            if not any(isinstance(x, Tracer) or (is_ref(x) and x._is_traced()) for x in found[0].consts):
                cache.store(key, found)
        if has_refs(self.leaves):
            check_distinct(self.title, self.leaves, self.leaf_names, found[0].consts)
        self.out_tree = found[1]
        return found[0]


class _Described(Primitive):
    """A value that is only a `ShapeDtypeStruct`. That suffices for `eval_shape`, but cannot be run."""

    propagates = False

    def infer(self, *, aval: ShapedArray, what: str) -> ShapedArray:
        return aval

    def lower(self, emit: Any, out: ShapedArray, *, aval: ShapedArray, what: str) -> Any:
        self.impl(aval=aval, what=what)

    def impl(self, *, aval: ShapedArray, what: str) -> Any:
        raise TypeError(f"{what} must be an array or a scalar, not a ShapeDtypeStruct of {aval}, which has no values.")


_described_p = _Described("described")


def flatten_result(result: Any, call: Call) -> tuple[list[Array], Any]:
    """Returns a function's result as arrays and a structure, or says which part is not an array."""
    outputs, out_tree = tree.flatten(result)
    for i, x in enumerate(outputs):
        if not isinstance(x, Array):
            path = "" if is_array_like(x) else tree.leaf_paths(out_tree)[i]
            if is_ref(x):
                message = f"{call.title}: the result{path} is {x._title()}. Refs cannot be returned; return ref[...]."
                raise errors.located(ValueError(message))
            what = f"{call.title}: the result{path}"
            is_described = isinstance(x, ShapeDtypeStruct)
            outputs[i] = _described_p.bind(aval=typeof(x), what=what) if is_described else to_array(x, what)
    return outputs, out_tree


_trace_caches: dict[tuple[int, str], tuple[weakref.ref, BoundedCache]] = {}


def trace_cache(fun: Callable, kind: str = "jit") -> BoundedCache:
    """Returns the programs that one transformation has traced from this very function. They are dropped when it is."""
    key = id(fun), kind
    if (entry := _trace_caches.get(key)) is not None:
        return entry[1]
    cache, forget = BoundedCache(512), _trace_caches.pop
    try:
        _trace_caches[key] = weakref.ref(fun, lambda _: forget(key, None)), cache
    except TypeError:
        pass  # Nothing would tell us when such a callable dies, so only the caller keeps its programs.
    return cache


def _clear_trace_caches() -> None:
    for _, cache in list(_trace_caches.values()):
        cache.clear()


cache_clearers.append(_clear_trace_caches)
