"""The three tables of the translation, and what their entries are written with."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from mini_jax._base import context
from mini_jax._base.context import state
from mini_jax._base.util import BoundedCache, cache_clearers
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_rule
from mini_jax._core.structure import params_key
from mini_jax._core.types import ShapedArray
from mini_jax._xla import JAXLIB_RELEASE

F = TypeVar("F", bound=Callable)

IS_RECENT = JAXLIB_RELEASE >= (0, 11)  # Libraries expect the parameters of the JAX that goes with this jaxlib.


class Spelled(NamedTuple):
    """An operation as JAX writes it."""

    primitive: Primitive
    operands: Sequence[Any]
    params: dict[str, Any]
    unread: Sequence[ShapedArray] = ()  # The types of further results, which ours does not have.


class Table(dict[Any, Callable]):
    """Rules by primitive, or by its class. Calling it with some keys gives a decorator that enters a rule."""

    def __call__(self, *keys: Any) -> Callable[[F], F]:
        def enter(rule: F) -> F:
            self.update(dict.fromkeys(keys, rule))
            return rule

        return enter

    def rules_for(self, primitive: Primitive) -> list[Callable]:
        """Returns the primitive's own rule, and then those of its classes."""
        return [self[key] for key in (primitive, *type(primitive).__mro__) if key in self]


# Each rule takes the primitive first, then something for each operand, then the parameters.
REWRITES = Table()  # Given types, returns a function of the operands that JAX would run instead, or None.
SPELLINGS = Table()  # Given anything with an `aval`, returns the `Spelled` operation that has the same results.
BINDINGS = Table()  # Given arrays and JAX's parameters, computes the results with our own.


class JaxOnly(Primitive):
    """A primitive that only programs in JAX's form hold. Binding it runs `fun(*operands, **params)`."""

    def __init__(self, name: str, fun: Callable, multiple_results: bool = False) -> None:
        super().__init__(name)
        self.multiple_results, self.impl, self.is_jax_spelling = multiple_results, fun, lambda params: True
        BINDINGS[self] = lambda _, /, *args, **params: fun(*args, **params)


class _Verbatim(Primitive):
    """Carries an operation that is already in JAX's form through the program of a rewrite."""

    multiple_results, propagates = True, False

    def infer(self, *avals: ShapedArray, results: list[ShapedArray], **params: Any) -> list[ShapedArray]:
        return results


_verbatim_p = _Verbatim("verbatim")
SPELLINGS[_verbatim_p] = lambda _, *args, shows, params, results: Spelled(shows, args, params)


def verbatim(operation: Spelled, results: Sequence[ShapedArray]) -> list[Any]:
    """Within a rewrite, applies an operation of JAX's whose results have the given types."""
    params = {"shows": operation.primitive, "params": operation.params, "results": list(results)}
    return state.trace.process(_verbatim_p, operation.operands, params)


def program_of(fun: Callable, avals: Sequence[ShapedArray]) -> ClosedJaxpr:
    return without_dead_code(trace_rule(fun, avals))[0]


_rewritten = BoundedCache(1024)  # Readers key their own caches by the identity of the programs in these.
cache_clearers.append(_rewritten.clear)


def rewritten(primitive: Primitive, avals: Sequence[ShapedArray], params: dict[str, Any]) -> ClosedJaxpr | None:
    """Returns the program that is shown in place of one of our operations, or None if it is only spelled."""
    for rule in REWRITES.rules_for(primitive):
        if (fun := rule(primitive, *avals, **params)) is not None:
            key = primitive, *avals, params_key(params, only_run=False), context.cache_key()
            return _rewritten.get(key) or _rewritten.store(key, program_of(fun, avals))
    return None


def spelled(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> Spelled:
    """Returns one of our operations as JAX writes it. Arrays may join the operands."""
    for rule in SPELLINGS.rules_for(primitive):
        return rule(primitive, *operands, **params)
    return Spelled(primitive, operands, params)
