"""`custom_jvp`, and what it shares with `custom_vjp`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._base.context import state
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, to_array, typeof
from mini_jax._core.functions import Call, as_argnames, as_argnums, flatten_result, positional_names, signature_of
from mini_jax._core.refs import check_distinct, has_refs, is_ref
from mini_jax._core.tracing import Tracer, untraced
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, zero_for
from mini_jax._staged.custom.closures import is_searching, must_search_first, tracers_read_by
from mini_jax._staged.custom.custom_call import CustomCall, Rule, custom_jvp_call_p
from mini_jax._transforms.derivatives import for_user
from mini_jax._transforms.discharge import run_on_refs, values_of

D = TypeVar("D", bound="CustomDerivative")


class SymbolicZero:
    """A tangent that is known to be zero, as rules defined with `symbolic_zeros=True` see it."""

    __slots__ = ("aval",)

    def __init__(self, aval: ShapedArray) -> None:
        self.aval = aval

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "dtype", "ndim", "size", "weak_type"):
            raise AttributeError(f"A SymbolicZero has no {name}; test for it with isinstance before computing.")
        return getattr(self.aval, name)

    def __repr__(self) -> str:
        return f"SymbolicZero({self.aval})"


def zero_from_primal(val: Any, symbolic_zeros: bool = False) -> Any:
    """Returns the zero tangent of a pytree of arrays."""
    return tree.map(lambda x: shown(Zero(typeof(x).to_tangent_aval()), symbolic_zeros), val)


def shown(tangent: Any, symbolic_zeros: bool) -> Any:
    """Returns a tangent as a user's rule gets it."""
    return SymbolicZero(tangent.aval) if symbolic_zeros and type(tangent) is Zero else for_user(tangent)


def taken(value: Any, primal: ShapedArray, what: Callable[[], str], error: type = TypeError) -> Any:
    """Returns what a user's rule gave as the tangent or cotangent of a value of type `primal`."""
    expected = primal.to_tangent_aval()
    if value is None:
        return Zero(expected)
    if not isinstance(value, Array | SymbolicZero | Zero):
        value = to_array(value, what())
    if value.aval.shape == expected.shape and expected.kind == "0":
        return Zero(expected)
    if isinstance(value, Array) and value.weak_type and expected.kind in dtypes.INEXACT:
        value = ops.convert(value, expected.dtype, True)
    if not value.aval.matches(expected):
        raise error(f"{what()} is {value.aval}, but must be {expected} to go with its primal value.")
    return value if isinstance(value, Array) else Zero(expected)


class CustomDerivativeCall(Call):
    """A call in which the function and its rule must agree on the result, whichever of them runs."""

    __slots__ = ("held_by_backward", "out_avals", "refs")
    held_by_backward: list[Tracer]  # The tracers that a backward rule is known to close over.
    out_avals: list[ShapedArray]
    refs: list[Any]  # If any leaf was a ref: each that was, and None for the others.

    def arrays(self) -> list[Array]:
        arrays = super().arrays()
        self.refs = [x if is_ref(x) else None for x in arrays] if has_refs(arrays) else []
        for ref in filter(None, self.refs):
            ref._save()
        return values_of(arrays) if self.refs else arrays

    def apply(self, leaves: Sequence[Any], fun: Callable | None = None) -> Any:
        """A ref is read at the call. If a forward rule saves it, the backward rule gets the caller's own."""
        if not self.refs:
            return super().apply(leaves, fun)

        def run(*args: Any) -> Any:
            own = {id(new): old._surviving() for new, old in zip(args, self.refs) if is_ref(new)}
            return tree.map(lambda x: own.get(id(x), x), Call.apply(self, args, fun))

        avals = [ref.aval if ref and isinstance(x, Array) else None for ref, x in zip(self.refs, leaves)]
        result, _, written = run_on_refs(run, avals, leaves)
        if any(written):
            raise NotImplementedError(f"{self.title}: only a backward rule can write to a ref among the arguments.")
        return result

    def agreed(self, result: Any, who: str) -> list[Array]:
        outputs, out_tree = flatten_result(result, self)
        if self.out_tree is None:
            self.out_tree, self.out_avals = out_tree, [x.aval for x in outputs]
        if out_tree != self.out_tree:
            detail = tree.difference(out_tree, self.out_tree, f"the result of {who}", "that of the function")
            raise TypeError(f"{self.title}: {detail}.")
        for i, (x, aval) in enumerate(zip(outputs, self.out_avals)):
            if not x.aval.matches(aval):
                path = tree.leaf_paths(out_tree, "result")[i]
                raise TypeError(f"{self.title}: {who} gives {x.aval} as the {path}, but the function gives {aval}.")
        return outputs

    def flat(self, *leaves: Any) -> list[Array]:
        return self.agreed(self.apply(leaves), "the function")


class Customizable:
    """A decorator that passes on the `def...` methods of the one beneath it, so that they can be stacked."""

    fun: Callable

    def __getattr__(self, name: str) -> Any:
        if name not in ("defjvp", "defjvps", "defvjp", "def_vmap"):
            raise AttributeError(f"A {type(self).__name__} function has no attribute {name!r}.")
        return getattr(self.fun, name)


class CustomDerivative(Customizable):
    """A function with a rule for its derivative."""

    _primitive: CustomCall
    _self_contained = False

    def __init__(
        self, fun: Callable, nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun, self.symbolic_zeros = fun, False
        positions = set(as_argnums(nondiff_argnums, "nondiff_argnums"))
        for name in as_argnames(nondiff_argnames, "nondiff_argnames"):
            if name not in (names := positional_names(fun)):
                raise ValueError(
                    f"nondiff_argnames has {name!r}, which is not a positional parameter of {function_name(fun)}."
                )
            positions.add(names.index(name))
        self.nondiff_argnums = tuple(sorted(positions))

    def _rules(self) -> list[Callable]:
        """Returns the user's rules, or raises if they have not been given."""
        raise NotImplementedError

    def _flat_rule(self, call: CustomDerivativeCall) -> Rule:
        raise NotImplementedError

    @functools.cached_property
    def _signature(self) -> Any:
        return signature_of(self.fun)

    def _by_position(self, args: tuple, kwargs: dict[str, Any]) -> tuple:
        if self._signature is None:
            bound_args, extra = args, kwargs
        elif not kwargs and len(args) >= len(self._signature.parameters):
            return args
        else:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            bound_args, extra = bound.args, {name: value for name, value in bound.kwargs.items() if name in kwargs}
        if extra:
            raise TypeError(
                f"{type(self).__name__}({function_name(self.fun)}): rules take arguments by position, "
                f"so {sorted(extra)} cannot be keyword-only."
            )
        return bound_args

    @api_boundary
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._rules()
        args = self._by_position(args, kwargs)
        if state.trace is state.eager:
            if not has_refs(leaves := tree.leaves(args)):
                return self.fun(*args)
            plain = Call(type(self).__name__, self.fun, args)
            check_distinct(plain.title, leaves, plain.leaf_names)
            flatten_result(result := self.fun(*args), plain)
            return result
        call = CustomDerivativeCall(type(self).__name__, self.fun, args, None, self.nondiff_argnums)
        for key, value in call.static.items():
            if any(isinstance(untraced(x), Tracer) for x in tree.leaves(value)):
                call.static[key] = tree.map(
                    lambda x: ops.stop_gradient(x) if isinstance(untraced(x), Tracer) else x, value
                )
        arrays, call.leaves = call.arrays(), []  # A program keeps the rule, which must not keep these alive.
        rule, name = self._flat_rule(call), function_name(self.fun)
        vars(rule)["origin"] = self, call
        held = call.held_by_backward = [
            x for x in tree.leaves(list(call.static.values())) if isinstance(untraced(x), Tracer)
        ]
        if self._self_contained and all(map(_is_plain, tree.leaves(list(call.static.values())))):
            vars(rule)["identity"] = self, call.in_tree, repr(call.static)
        if self._self_contained or not must_search_first():
            try:
                outputs = self._primitive.apply(call.flat, rule, arrays, name, held)
                return call.out_tree.unflatten(outputs)
            except errors.UnexpectedTracerError:
                if is_searching():
                    raise
                found = tracers_read_by(lambda trace: copy.copy(call).flat(*[trace.new_input(x.aval) for x in arrays]))
                if not (held := _reachable([*held, *found, *self._search(call, arrays)])):
                    raise
        else:
            held = _reachable([*held, *self._search(call, arrays)])
        outputs = self._primitive.apply(call.flat, rule, arrays, name, held)
        return call.out_tree.unflatten(outputs)

    def _search(self, call: CustomDerivativeCall, arrays: Sequence[Array]) -> list[Tracer]:
        """Returns the tracers that the rules close over."""
        rule, pulls = self._flat_rule(copy.copy(call)), []

        def push(trace: Any) -> list[Any]:
            primals, zeros = [trace.new_input(x.aval) for x in arrays], map(zero_for, arrays)
            outputs, tangents = rule(primals, [z if z.aval.kind == "0" else trace.new_input(z.aval) for z in zeros])
            pulls.extend([eqn for eqn in trace.eqns if eqn.primitive.has_custom_transpose])
            return [*outputs, *tangents]

        def pull(trace: Any) -> list[Any]:
            terms = []
            for eqn in pulls:
                residuals = [trace.new_input(x.aval) for x in eqn.invars[: eqn.params["num_residuals"]]]
                terms += eqn.params["backward"](residuals, list(map(trace.new_input, eqn.params["results"])))
            return terms

        found = tracers_read_by(push)
        if pulls:
            call.held_by_backward = _reachable([*call.held_by_backward, *tracers_read_by(pull)])
        return [*found, *call.held_by_backward]


def _reachable(tracers: Sequence[Tracer]) -> list[Tracer]:
    return list({id(x): x for x in tracers if not x._trace.dead or state.trace.has_adopted(x)}.values())


def _is_plain(value: Any) -> bool:
    return type(value) in (bool, int, float, str)


def self_contained(fun: D) -> D:
    """Marks a library's function whose rules read only their arguments and never change, which spares the search."""
    fun._self_contained = True
    return fun


class custom_jvp(CustomDerivative):
    """Decorates a function whose derivative is given by `defjvp`, for forward and reverse mode alike.

    Arguments named by `nondiff_argnums` or `nondiff_argnames` are not differentiated, and need not be arrays.
    """

    _primitive = custom_jvp_call_p
    jvp: Callable | None = None

    def defjvp(self, jvp: Callable, symbolic_zeros: bool = False) -> Callable:
        """Sets the rule `jvp(*nondiff_args, primals, tangents) -> (output, its tangent)`, linear in `tangents`.

        With `symbolic_zeros`, a tangent that is known to be zero arrives as a `SymbolicZero`.
        """
        self.jvp, self.symbolic_zeros = jvp, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Callable | None) -> None:
        """Sets a rule for each argument, `(tangent, output, *primals) -> its share of the tangent`, or None."""
        if self.nondiff_argnums:
            raise TypeError("defjvps does not go with nondiff_argnums; use defjvp.")

        def summed(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
            out = self(*primals)
            total = tree.map(lambda x: zero_for(to_array(x)), out)
            for rule, tangent in zip(jvps, tangents):
                if rule is not None and not all(isinstance(t, SymbolicZero) for t in tree.leaves(tangent)):
                    dense = tree.map(lambda t: for_user(Zero(t.aval)) if isinstance(t, SymbolicZero) else t, tangent)
                    total = tree.map(_accumulate, total, rule(dense, out, *primals), is_leaf=_is_zero)
            return out, total

        self.defjvp(summed, symbolic_zeros=True)

    def _rules(self) -> list[Callable]:
        if self.jvp is None:
            raise AttributeError(f"custom_jvp({function_name(self.fun)}) has no rule yet; give it one with .defjvp.")
        return [self.jvp]

    def _flat_rule(self, call: CustomDerivativeCall) -> Rule:
        (user_rule,), symbolic_zeros = self._rules(), self.symbolic_zeros

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            given = [call.in_tree.unflatten(xs)[0] for xs in (primals, [shown(t, symbolic_zeros) for t in tangents])]
            pair = user_rule(*call.static.values(), *given)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{call.title}: the rule must return a pair, (output, tangent), not {pair!r:.80}.")
            outputs = call.agreed(pair[0], "the rule")
            results, found = tree.flatten(pair[1], _is_zero)
            if found != call.out_tree:
                raise TypeError(
                    f"{call.title}: {tree.difference(found, call.out_tree, 'the tangent from the rule', 'its output')}."
                )

            def name(i: int) -> str:
                return f"{call.title}: the {tree.leaf_paths(found, 'tangent')[i]} from the rule"

            return outputs, [
                taken(t, x.aval, functools.partial(name, i)) for i, (t, x) in enumerate(zip(results, outputs))
            ]

        return rule


def _is_zero(x: Any) -> bool:
    return type(x) is Zero


def _accumulate(total: Any, term: Any) -> Any:
    term = to_array(term)
    if total.aval.kind == "0":
        return total
    return ops.add_tangents(
        total, ops.broadcast_to(ops.convert(term, total.aval.dtype, term.weak_type), total.aval.shape)
    )
