"""The driver that applies tables of rules to every equation of a program, at any depth."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.util import BoundedCache, cache_clearers
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import Atom, ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, join_scopes
from mini_jax._core.primitive import Op, Primitive, Target, signature
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray
from mini_jax._passes.splits import Splits
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax._staged.spmd.manual import ManualRegion, shard_map_p
from mini_jax._xla import JAXLIB_RELEASE

R = TypeVar("R", bound=Callable)
T = TypeVar("T")

_traced = BoundedCache(4096)
cache_clearers.append(_traced.clear)


class Rules:
    """A named table of rules. A rule takes a `Node`, and returns None or what to put in its place:

    - a list of earlier values;
    - a program of the same operands, which is inlined;
    - a function of the operands, which may depend on the node's types, parameters and target, but on nothing else;
    - `Apply`, for a function of other values, or one that depends on more.

    What replaces a node is rewritten in turn. It may hold that same operation, which the rule is not offered again.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._rules: list[tuple[tuple, Callable]] = []

    def rule(self, *subjects: Any, before: tuple[int, ...] | None = None) -> Callable[[R], R]:
        """Adds a rule for some primitives, given themselves, by class or by a test.

        A workaround gives in `before` the first jaxlib that does not need it.
        """

        def add(rule: R) -> R:
            if before is None or JAXLIB_RELEASE < before:
                self._rules.append((subjects, rule))
            return rule

        return add

    def for_primitive(self, primitive: Primitive) -> Iterator[Callable]:
        for subjects, rule in self._rules:
            for subject in subjects:
                if subject is primitive or (not isinstance(subject, Primitive) and _covers(subject, primitive)):
                    yield rule
                    break


def _covers(subject: Any, primitive: Primitive) -> bool:
    return isinstance(primitive, subject) if isinstance(subject, type) else subject(primitive)


class Apply(NamedTuple):
    """A replacement by `fun(*operands, *static)`. It is traced once for each `fun`, types and `static`."""

    fun: Callable
    operands: Sequence[Atom]
    static: tuple = ()


class Scope(NamedTuple):
    """Where a program stands."""

    is_partitioned: bool  # Whether XLA will divide its arrays among devices.
    is_called: bool = False  # Whether it is a function, which XLA will inline.
    is_region: bool = False  # Whether it is part of one operation, as a sort's comparator is.
    is_in_loop: bool = False


class Node:
    """An equation as a rule sees it. Those before it have been rewritten already."""

    __slots__ = ("eqn", "rewriter")

    def __init__(self, eqn: JaxprEqn, rewriter: "Rewriter") -> None:
        self.eqn, self.rewriter = eqn, rewriter

    @property
    def primitive(self) -> Any:
        return self.eqn.primitive

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def operands(self) -> list[Atom]:
        return self.eqn.invars

    @property
    def avals(self) -> list[ShapedArray]:
        return [atom.aval for atom in self.eqn.invars]

    @property
    def out(self) -> Any:
        """The result's type, or a list of them."""
        outvars = self.eqn.outvars
        return [var.aval for var in outvars] if self.eqn.primitive.multiple_results else outvars[0].aval

    @property
    def target(self) -> Target:
        return self.rewriter.run.target

    @property
    def scope(self) -> Scope:
        return self.rewriter.scope

    def producer(self, position: int) -> "Node | None":
        """Returns the equation that makes an operand, unless that is an input or a constant."""
        eqn = self.rewriter.producers.get(self.eqn.invars[position])
        return None if eqn is None else Node(eqn, self.rewriter)

    def literal(self, position: int) -> np.ndarray | None:
        atom = self.eqn.invars[position]
        return atom.val if type(atom) is Literal else None

    def split(self, position: int) -> Sequence[tuple]:
        """Returns, for each dimension of an operand, the mesh axes that are expected to split it."""
        return self.rewriter.splits.of(self.eqn.invars[position])

    def analysed(self, analysis: Callable[[ClosedJaxpr], T]) -> T:
        """Returns what a function finds in the program that this equation stands in. It is called once."""
        if analysis not in (seen := self.rewriter.seen):
            seen[analysis] = analysis(self.rewriter.program)
        return seen[analysis]

    def again(self, *operands: Any, **changes: Any) -> Any:
        """Applies the same operation, to other operands or with some other parameters."""
        return self.eqn.primitive.bind(*operands, **self.eqn.params | changes)


class Run:
    """One pass over one program and all that it holds. At each equation the first rule that answers is followed."""

    def __init__(self, tables: Sequence[Rules], target: Target) -> None:
        self.tables, self.target, self.setting = tables, target, (target, context.cache_key())
        self.rules: dict[Primitive, list[Callable]] = {}
        self._done: dict[tuple, tuple[ClosedJaxpr, Splits]] = {}

    def rewrite(self, program: ClosedJaxpr, scope: Scope, splits: Splits) -> tuple[ClosedJaxpr, Splits]:
        program = program.in_own_form()
        if (key := (program, scope, splits.key(program.jaxpr.invars))) not in self._done:
            self._done[key] = Rewriter(self, scope, splits, program).finish(), splits
        return self._done[key]

    def rules_for(self, primitive: Primitive) -> list[Callable]:
        self.rules[primitive] = [rule for table in self.tables for rule in table.for_primitive(primitive)]
        return self.rules[primitive]


class Rewriter:
    """Builds the new form of one program, an equation at a time."""

    def __init__(self, run: Run, scope: Scope, splits: Splits, program: ClosedJaxpr) -> None:
        self.run, self.scope, self.splits, self.program = run, scope, splits, program
        self.enclosing = program  # The program, or the replacement, that the current equation comes from.
        self.eqns: list[JaxprEqn] = []
        self.producers: dict[Any, JaxprEqn] = {}
        self.consts = dict(zip(program.jaxpr.constvars, program.consts))
        self.constants = set(self.consts)  # Those, and the values that depend on nothing else.
        self.seen: dict[Any, Any] = {}  # What rules remember about this program.
        self._changed = False

    def finish(self) -> ClosedJaxpr:
        jaxpr, renamed = self.program.jaxpr, {}  # type: ignore[var-annotated]
        is_intact = renamed.keys().isdisjoint
        for eqn in jaxpr.eqns:
            if not is_intact(eqn.invars):
                invars = [renamed.get(atom, atom) for atom in eqn.invars]
                eqn = JaxprEqn(eqn.primitive, invars, eqn.outvars, eqn.params, eqn.effects, eqn.source_info, eqn.scope)
            if (results := self._visit(eqn)) is not eqn.outvars:
                renamed.update(zip(eqn.outvars, results))
        if not self._changed:
            return self.program
        outvars = [renamed.get(atom, atom) for atom in jaxpr.outvars]
        return ClosedJaxpr(Jaxpr(list(self.consts), jaxpr.invars, outvars, self.eqns), list(self.consts.values()))

    def _visit(self, eqn: JaxprEqn, applied: tuple = ()) -> list[Any]:
        """Adds an equation or its replacement, and returns the values that stand for its results."""
        primitive = eqn.primitive
        if self.splits.mesh is not None:
            self.splits.follow(eqn)
        if (rules := self.run.rules.get(primitive)) is None:
            rules = self.run.rules_for(primitive)
        if rules:
            node = Node(eqn, self)
            for rule in rules:
                if rule not in applied and (found := rule(node)) is not None:
                    self._changed = True
                    results = found if type(found) is list else self._replace(node, found, (*applied, rule))
                    return [self._typed(atom, var) for atom, var in zip(results, eqn.outvars, strict=True)]
        if primitive.map_programs is not None:
            eqn = self._with_programs_rewritten(eqn)
        return self._append(eqn)

    def _append(self, eqn: JaxprEqn) -> list[Var]:
        self.eqns.append(eqn)
        for var in eqn.outvars:
            self.producers[var] = eqn
        for atom in eqn.invars:
            if type(atom) is Var and atom not in self.constants:
                return eqn.outvars
        self.constants.update(eqn.outvars)
        return eqn.outvars

    def _typed(self, atom: Atom, var: Var) -> Atom:
        """Returns a replacement's result with exactly the type that the equation had."""
        if atom.aval is var.aval:
            self.splits.inherit(atom, var)
            return atom
        if not atom.aval.storage.matches(var.aval.storage):
            raise TypeError(f"A lowering rule gives {atom.aval} where the operation's result is {var.aval}.")
        if type(atom) is Literal and var.aval.kind != "x":
            return Literal(atom.val, var.aval)
        return self._append(JaxprEqn(ops.copy_p, [atom], [var], {}))[0]

    def _replace(self, node: Node, found: Any, applied: tuple) -> list[Atom]:
        eqn = node.eqn
        if type(found) is ClosedJaxpr:
            return self._inline(found, eqn.invars[len(eqn.invars) - len(found.jaxpr.invars) :], eqn, applied)
        if type(found) is Apply:
            fun, operands = (lambda *xs: found.fun(*xs, *found.static)), found.operands
            key: tuple = (found.fun, found.static, *[atom.aval for atom in operands])
        else:
            fun, operands = found, eqn.invars
            key = (applied[-1], eqn.primitive, signature(operands, eqn.params), *[var.aval for var in eqn.outvars])
        is_kept = isinstance(eqn.primitive, Op)  # Other parameters may hold a user's arrays, which must not live on.
        if not is_kept or (program := _traced.get(key := (key, self.run.setting))) is None:
            program = without_dead_code(trace_rule(fun, [atom.aval for atom in operands]))[0]
            if is_kept:
                _traced.store(key, program)
        return self._inline(program, operands, eqn, applied)

    def _inline(self, program: ClosedJaxpr, operands: Sequence[Atom], old: JaxprEqn, applied: tuple) -> list[Atom]:
        jaxpr, outer, self.enclosing = program.jaxpr, self.enclosing, program
        env: dict[Any, Any] = dict(zip(jaxpr.invars, operands))
        for var, const in zip(jaxpr.constvars, program.consts):
            env[var] = var if self.consts.get(var, const) is const else Var(var.aval)
            self.consts[env[var]] = const
            self.constants.add(env[var])
        for eqn in jaxpr.eqns:
            new = JaxprEqn(
                eqn.primitive,
                [env.get(atom, atom) for atom in eqn.invars],
                [Var(var.aval) for var in eqn.outvars],
                eqn.params,
                eqn.effects,
                eqn.source_info or old.source_info,
                join_scopes(old.scope, eqn.scope),
            )
            is_same = eqn.primitive is old.primitive and _is_repeated(new, old)
            for var, result in zip(eqn.outvars, self._visit(new, applied if is_same else ())):
                env[var] = result
        self.enclosing = outer
        return [env.get(atom, atom) for atom in jaxpr.outvars]

    def _with_programs_rewritten(self, eqn: JaxprEqn) -> JaxprEqn:
        scope = self.scope._replace(is_called=isinstance(eqn.primitive, CallPrimitive))
        if isinstance(eqn.primitive, ops.StableHlo):
            scope = scope._replace(is_region=True)
        elif eqn.primitive in (scan_p, while_p):
            scope = scope._replace(is_in_loop=True)
        elif eqn.primitive is shard_map_p and ManualRegion.of(eqn.params).inner.are_all_axes_manual:
            scope = scope._replace(is_partitioned=False)
        params = eqn.primitive.map_programs(functools.partial(self._rewritten, eqn, scope), eqn.params)
        if params is eqn.params:
            return eqn
        self._changed = True
        return eqn.replace(params=params, effects=eqn.primitive.effects(params))

    def _rewritten(self, eqn: JaxprEqn, scope: Scope, program: ClosedJaxpr) -> ClosedJaxpr:
        is_followed = not scope.is_region and eqn.primitive is not shard_map_p
        program, splits = self.run.rewrite(
            program, scope, self.splits.entering(eqn, program) if is_followed else Splits()
        )
        self.splits.leaving(eqn, program, splits)
        return program


def _is_repeated(new: JaxprEqn, old: JaxprEqn) -> bool:
    same_operands = len(new.invars) == len(old.invars) and all(
        x.aval.matches(y.aval) for x, y in zip(new.invars, old.invars)
    )
    return same_operands and new.params == old.params
