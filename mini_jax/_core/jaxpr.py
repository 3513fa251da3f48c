"""The program representation, and its evaluation."""

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from mini_jax._base import context, source
from mini_jax._base.context import state
from mini_jax._base.errors import JaxprTypeError
from mini_jax._base.hooks import hooks
from mini_jax._base.util import BoundedCache
from mini_jax._core.array import Array, from_host, to_array
from mini_jax._core.primitive import NO_EFFECTS, Effect, Primitive
from mini_jax._core.printer import pretty
from mini_jax._core.refs import REF_EFFECT, Ref
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.devices import default_placement

F = TypeVar("F", bound=Callable)


class Var:
    """A named value in a program. It is compared by identity."""

    __slots__ = ("aval",)

    def __init__(self, aval: ShapedArray) -> None:
        self.aval = aval

    def __repr__(self) -> str:
        return f"Var(id={id(self)}):{self.aval}"


class Literal:
    """A scalar constant in a program."""

    __slots__ = ("aval", "val")

    def __init__(self, val: np.ndarray, aval: ShapedArray) -> None:
        self.val, self.aval = val, aval

    def array(self) -> Array:
        # A new one each time, since whoever receives it may donate it.
        return from_host(self.aval, self.val, default_placement())

    def __repr__(self) -> str:
        return f"{self.val}:{self.aval.str_short(True)}"


Atom = Var | Literal


def total_bytes(atoms: Iterable[Atom]) -> Any:
    return sum([atom.aval.storage.size * atom.aval.storage.dtype.itemsize for atom in atoms])


class JaxprEqn:
    """One application of a primitive, with the user's line and the named scopes that it came from."""

    __slots__ = ("effects", "invars", "outvars", "params", "primitive", "scope", "source_info")

    def __init__(
        self,
        primitive: Primitive,
        invars: list[Any],
        outvars: list[Var],
        params: dict[str, Any],
        effects: frozenset[Effect] = NO_EFFECTS,
        source_info: source.Source | None = None,
        scope: str = "",
    ) -> None:
        self.primitive, self.invars, self.outvars, self.params = primitive, invars, outvars, params
        self.effects, self.source_info, self.scope = effects, source_info, scope

    @property
    def line(self) -> source.Source | None:
        return self.source_info

    def printed_params(self) -> dict[str, Any]:
        return {name: value for name, value in self.params.items() if value is not None}

    def result_types(self) -> list[Any]:
        """Returns the types that the primitive gives for the operands."""
        out = self.primitive.result_type(self.invars, self.params)
        return out if self.primitive.multiple_results else [out]

    def replace(self, **changes: Any) -> "JaxprEqn":
        return JaxprEqn(**{name: getattr(self, name) for name in self.__slots__} | changes)

    def __repr__(self) -> str:
        return pretty(Jaxpr([], [v for v in self.invars if type(v) is Var], self.outvars, [self]))


class Jaxpr:
    """A first-order program: equations in order, over constants and inputs."""

    __slots__ = ("__weakref__", "_last_uses", "constvars", "debug_info", "effects", "eqns", "invars", "outvars")

    def __init__(
        self,
        constvars: list[Var],
        invars: list[Var],
        outvars: list[Any],
        eqns: list[JaxprEqn],
        effects: Iterable[Effect] = NO_EFFECTS,
        debug_info: Any = None,
    ) -> None:
        self.constvars, self.invars, self.outvars, self.eqns = constvars, invars, outvars, eqns
        self.effects = NO_EFFECTS.union(effects, *[eqn.effects for eqn in eqns if eqn.effects])
        self.debug_info = debug_info
        self._last_uses: dict[JaxprEqn, list[Var]] | None = None

    @property
    def in_avals(self) -> list[ShapedArray]:
        return [var.aval for var in self.invars]

    @property
    def out_avals(self) -> list[ShapedArray]:
        return [atom.aval for atom in self.outvars]

    def is_in_jax_form(self) -> bool:
        """Whether its equations have JAX's parameters, as those that users read and write do."""
        return bool(self.eqns) and type(self.eqns[0]) is not JaxprEqn

    def last_uses(self) -> dict[JaxprEqn, list[Var]]:
        """Returns the variables that are not needed after each equation, for those equations that have any."""
        if self._last_uses is None:
            last = {atom: eqn for eqn in self.eqns for atom in (*eqn.invars, *eqn.outvars)}
            outputs, found = set(self.outvars), collections.defaultdict(list)
            for atom, eqn in last.items():
                if type(atom) is not Literal and atom not in outputs:
                    found[eqn].append(atom)
            self._last_uses = dict(found)
        return self._last_uses

    def replace(self, **changes: Any) -> "Jaxpr":
        names = "constvars", "invars", "outvars", "eqns", "debug_info"
        return Jaxpr(**{name: getattr(self, name) for name in names} | changes)

    pretty_print = __repr__ = pretty

    def _repr_html_(self) -> str:
        return hooks.debugger.html_view("program", self)


class ClosedJaxpr:
    """A program with the values of its constants. Calling it evaluates it under the current transformation."""

    __slots__ = ("__weakref__", "consts", "jaxpr", "memo")

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any]) -> None:
        self.jaxpr, self.consts = jaxpr, list(consts)
        self.memo = BoundedCache(256)  # Programs and executables derived from this one, which die with it.

    @property
    def in_avals(self) -> list[ShapedArray]:
        return [var.aval for var in self.jaxpr.invars]

    @property
    def out_avals(self) -> list[ShapedArray]:
        return [atom.aval for atom in self.jaxpr.outvars]

    @property
    def eqns(self) -> list[JaxprEqn]:
        return self.jaxpr.eqns

    @property
    def effects(self) -> frozenset[Effect]:
        return self.jaxpr.effects

    @property
    def literals(self) -> list[Any]:
        return self.consts

    constvars, invars, outvars, debug_info = (
        property(operator.attrgetter(f"jaxpr.{name}")) for name in ("constvars", "invars", "outvars", "debug_info")
    )

    def replace(self, *, jaxpr: Jaxpr | None = None, consts: Sequence[Any] | None = None) -> "ClosedJaxpr":
        return ClosedJaxpr(jaxpr or self.jaxpr, self.consts if consts is None else consts)

    def map_jaxpr(self, f: Callable[[Jaxpr], Jaxpr]) -> "ClosedJaxpr":
        return self.replace(jaxpr=f(self.jaxpr))

    def in_own_form(self) -> "ClosedJaxpr":
        """Returns the program with our own parameters, which rules and passes read, if it has JAX's."""
        return hooks.jax_forms().own(self) if self.jaxpr.is_in_jax_form() else self

    def with_parts(self, **changes: Any) -> "ClosedJaxpr":
        """Returns the program with other `invars`, `outvars` or `eqns`."""
        return ClosedJaxpr(self.jaxpr.replace(**changes), self.consts)

    def __call__(self, *args: Any) -> list[Any]:
        return eval_jaxpr(self.jaxpr, self.consts, *args)

    pretty_print = __repr__ = pretty

    def _repr_html_(self) -> str:
        return hooks.debugger.html_view("program", self)


_ITSELF = object()  # Stands for a program in its own memo, where it would make a cycle and keep its constants alive.


def _exchanged(result: Any, old: Any, new: Any) -> Any:
    if isinstance(result, tuple) and id(old) in map(id, result):
        return tuple.__new__(type(result), [new if item is old else item for item in result])
    return new if result is old else result


def cached_on_program(transform: F) -> F:
    """Caches a function of a `ClosedJaxpr` and hashable positional arguments on that program."""

    @functools.wraps(transform)
    def cached(program: ClosedJaxpr, *args: Hashable) -> Any:
        key = (transform, args, context.cache_key())
        if key in program.memo:
            return _exchanged(program.memo[key], _ITSELF, program)
        program.memo.store(key, _exchanged(result := transform(program, *args), program, _ITSELF))
        return result

    return cast(F, cached)


def subprograms(params: dict[str, Any]) -> Iterator[ClosedJaxpr]:
    """Yields the programs among an equation's parameters."""
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, ClosedJaxpr):
                yield item


def _mapped(fun: Callable[[ClosedJaxpr], ClosedJaxpr], value: Any) -> Any:
    if type(value) is tuple:
        items = tuple([_mapped(fun, item) for item in value])
        return value if all(map(operator.is_, items, value)) else items
    return fun(value) if isinstance(value, ClosedJaxpr) else value


def map_subprograms(fun: Callable[[ClosedJaxpr], ClosedJaxpr], params: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters with `fun` applied to each program; the same dictionary if that changes none."""
    new = {name: _mapped(fun, value) for name, value in params.items()}
    return params if all(map(operator.is_, new.values(), params.values())) else new


@cached_on_program
def contains(program: ClosedJaxpr, test: Callable[[JaxprEqn], bool]) -> bool:
    """Whether `test` holds for any equation, at any depth."""
    return any(test(eqn) or any(contains(sub, test) for sub in subprograms(eqn.params)) for eqn in program.eqns)


def join_scopes(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer and inner else outer or inner


def _bind(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    return primitive.bind(*operands, **params)


def eval_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any], *args: Any, propagate_source_info: bool = True) -> list[Any]:
    """Binds a program's equations in order, and returns its outputs.

    Without `propagate_source_info`, what a user's program binds is blamed on the caller's line rather than its own.
    """
    if len(args) != len(jaxpr.invars) or len(consts) != len(jaxpr.constvars):
        raise TypeError(
            f"The program takes {len(jaxpr.constvars)} constants and {len(jaxpr.invars)} arguments, "
            f"but was given {len(consts)} and {len(args)}."
        )
    if jaxpr.is_in_jax_form():
        return hooks.jax_forms().evaluate(jaxpr, [*consts, *args], propagate_source_info)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [x if type(x) is Ref else to_array(x) for x in (*consts, *args)]))
    process, line, scope = state.trace.process, state.source, state.scope
    if REF_EFFECT in jaxpr.effects:  # Transformations never see a ref; `bind` decides what a use of one means.
        process = _bind
    last_uses = {} if state.trace.stages else jaxpr.last_uses()  # Staged values take no memory.
    try:
        for eqn in jaxpr.eqns:
            state.source = eqn.source_info or line
            state.scope = join_scopes(scope, eqn.scope) if eqn.scope else scope
            operands = [env[atom] if type(atom) is Var else atom.array() for atom in eqn.invars]
            out = process(eqn.primitive, operands, eqn.params)
            if eqn.primitive.multiple_results:
                env.update(zip(eqn.outvars, out))
            else:
                env[eqn.outvars[0]] = out
            for var in last_uses.get(eqn, ()):
                del env[var]
    finally:
        state.source, state.scope = line, scope
    return [env[atom] if type(atom) is Var else atom.array() for atom in jaxpr.outvars]


def check_jaxpr(jaxpr: Jaxpr) -> None:
    """Raises `JaxprTypeError` unless each variable is defined before use, with the type its primitive gives."""
    defined = {*jaxpr.constvars, *jaxpr.invars}
    for eqn in jaxpr.eqns:
        if any(type(atom) is Var and atom not in defined for atom in eqn.invars):
            raise JaxprTypeError(f"An operand of {eqn.primitive} is used before it is defined.")
        expected, found = eqn.result_types(), [var.aval for var in eqn.outvars]
        if len(found) != len(expected) or not all(map(ShapedArray.matches, found, expected)):
            raise JaxprTypeError(f"{eqn.primitive} gives {expected}, but its results are declared as {found}.")
        defined.update(eqn.outvars)
    if any(type(atom) is Var and atom not in defined for atom in jaxpr.outvars):
        raise JaxprTypeError("An output of the program is never defined.")
