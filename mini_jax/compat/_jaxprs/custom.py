"""Custom derivatives, which JAX passes in two ways: as thunks in an equation, and as `subfuns` to a trace.

Ours is one `Rule` for both kinds. `_Sides` offers it in all of JAX's ways, and is recognised when it comes back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.jaxpr import ClosedJaxpr, eval_jaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.tracing import is_users
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, is_nonzero, zero_for
from mini_jax._staged.custom.custom_call import CustomCall, Rule, custom_jvp_call_p, rule_key, tells_zeros_apart
from mini_jax._staged.custom.custom_jvp import SymbolicZero
from mini_jax._staged.custom.custom_jvp import shown as for_rule
from mini_jax._staged.custom.custom_vjp import custom_lin_p
from mini_jax._transforms.jvp import jvp, with_zeros
from mini_jax._transforms.partial_eval import PartialTrace
from mini_jax._transforms.transpose import backward_pass
from mini_jax.compat._jaxprs.programs import own, shown
from mini_jax.compat._jaxprs.table import BINDINGS, SPELLINGS, Spelled
from mini_jax.compat._wrapped import DebugInfo, WrappedFun, wrap_init


def _as_tangent(value: Any, aval: ShapedArray) -> Any:
    """Reads what JAX's protocol gives as the tangent or cotangent of a value of this type."""
    aval = aval.to_tangent_aval()
    return (
        Zero(aval) if value is None or isinstance(value, Zero | SymbolicZero) or aval.kind == "0" else to_array(value)
    )


def _halves(values: Sequence[Any]) -> tuple[list[Array], list[Any]]:
    """Reads a flat list of values and then their tangents."""
    primals = list(map(to_array, values[: len(values) // 2]))
    return primals, [_as_tangent(t, x.aval) for x, t in zip(primals, values[len(primals) :], strict=True)]


class _Sides:
    """A function and its rule. The methods are the functions of JAX's protocol."""

    def __init__(self, fun: Callable, rule: Rule, name: str) -> None:
        self.fun, self.rule, self.name = fun, rule, name
        self.symbolic_zeros = tells_zeros_apart(rule)
        self.runs: list[tuple[ClosedJaxpr, list[ShapedArray], list[bool], list[bool]]] = []

    def wrapped(self, method: Callable) -> WrappedFun:
        return wrap_init(method, debug_info=DebugInfo("a custom derivative", self.name, None, None))

    def function(self, *args: Any) -> list[Array]:
        return self.fun(*map(to_array, args))

    def _apply_rule(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        if any(map(is_nonzero, tangents)):
            return self.rule(primals, tangents)
        return (outputs := self.fun(*primals)), list(map(zero_for, outputs))

    def jvp(self, *args: Any) -> list[Any]:
        outputs, tangents = self._apply_rule(*_halves(args))
        return [*outputs, *[for_rule(t, self.symbolic_zeros) for t in tangents]]

    def jvp_jaxpr(self, *zeros: bool) -> tuple[Any, list[Any], list[bool]]:
        avals, nonzero, out_zeros = self.fun.in_avals, [not flag for flag in zeros], []  # type: ignore[attr-defined]

        def flat(*args: Array) -> list[Array]:
            primals, given = cut(args, len(avals))
            tangents = list(map(_as_tangent, with_zeros(nonzero, given, primals), avals))
            outputs, results = self._apply_rule(primals, tangents)
            out_zeros.extend([type(t) is Zero for t in results])
            return [*outputs, *omit(out_zeros, results)]

        program = shown(trace_to_jaxpr(flat, avals + [aval.to_tangent_aval() for aval in pick(nonzero, avals)]))
        return program.jaxpr, program.consts, out_zeros

    def forward(self, *pairs: Any) -> list[Array]:
        """Takes each argument and whether it is perturbed. Returns the residuals, and then the outputs."""
        primals = list(map(to_array, pairs[::2]))
        perturbed = [bool(flag) and zero_for(x).aval.kind != "0" for x, flag in zip(primals, pairs[1::2])]
        with PartialTrace(self.name) as trace:
            given = [trace.new_input(zero_for(x).aval) for x in pick(perturbed, primals)]
            outputs, tangents = self._apply_rule(primals, with_zeros(perturbed, given, primals))
            linear = trace.finish(list(filter(is_nonzero, tangents)))
        residuals, linear.consts = linear.consts, []
        self.runs.append((linear, [x.aval for x in primals], perturbed, list(map(is_nonzero, tangents))))
        # `backward` may be called for an earlier run. The shape of one more residual, which is empty, says which.
        return [ops.full((0, len(self.runs)), False, dtypes.bool_), *residuals, *outputs]

    def forward_jaxpr(self, *perturbed: bool) -> tuple[Any, list[Any]]:
        def flat(*args: Array) -> list[Array]:
            return self.forward(*[item for pair in zip(args, perturbed) for item in pair])

        program = shown(trace_to_jaxpr(flat, self.fun.in_avals))  # type: ignore[attr-defined]
        return program.jaxpr, program.consts

    def out_trees(self) -> tuple[Any, Any, list[None]]:
        """Returns the structures of the last run's outputs and residuals, and that no residual is an argument."""
        linear, _, _, nonzero = self.runs[-1]
        count = 1 + len(linear.constvars)
        return tree.flatten([0] * len(nonzero))[1], tree.flatten([0] * count)[1], [None] * count

    def backward(self, run: Any, *args: Any) -> list[Any]:
        linear, avals, perturbed, nonzero = self.runs[run.shape[1] - 1]
        residuals, given = cut(args, len(linear.constvars))
        cotangents = list(map(_as_tangent, pick(nonzero, given), linear.out_avals))
        results, _ = backward_pass(linear.jaxpr, list(map(to_array, residuals)), cotangents)
        return merge(perturbed, [Zero(aval.to_tangent_aval()) for aval in omit(perturbed, avals)], results)


def _sides_of(*functions: WrappedFun) -> _Sides | None:
    """Returns what made these functions, if none has been transformed since."""
    owners = {None if fun.transforms else getattr(fun.f, "__self__", None) for fun in functions}
    return owner if len(owners) == 1 and isinstance(owner := owners.pop(), _Sides) else None


# Library functions that have a custom derivative here, but are a `jit` in JAX. Their own derivatives are right too.
_PLAIN_IN_JAX = {"_softmax": "softmax", "_log_softmax": "log_softmax", "_log_sum": "logsumexp"}
_PLAIN_IN_JAX |= {name: name for name in ("gelu", "hard_silu", "mish", "silu", "soft_sign", "softplus")}


def name_as_jit(*, rule: Rule, name: str, **params: Any) -> str | None:
    """Returns the name of the `jit` that a custom call is shown as, if it is shown as one."""
    function = rule_key(rule)
    while isinstance(function, tuple):
        function = function[0]
    if not getattr(function, "_self_contained", False):
        return None
    if name == "_sign_and_log" and getattr(rule, "identity", None):  # Under `vmap` its matrices may lie elsewhere.
        return "slogdet"
    return _PLAIN_IN_JAX.get(name)


def _equation(primitive: Primitive, sides: _Sides, args: Sequence[Any]) -> Spelled:
    params = {"call_jaxpr": sides.fun, "num_consts": 0, "symbolic_zeros": sides.symbolic_zeros}
    if primitive is custom_jvp_call_p:
        return Spelled(primitive, args, params | {"jvp_jaxpr_fun": sides.wrapped(sides.jvp_jaxpr)})
    rules = {"fwd_jaxpr_thunk": sides.wrapped(sides.forward_jaxpr), "bwd": sides.wrapped(sides.backward)}
    return Spelled(primitive, args, params | rules | {"out_trees": sides.out_trees})


@SPELLINGS(CustomCall)
def _custom_call(primitive: Primitive, *args: Any, call_jaxpr: ClosedJaxpr, rule: Rule, name: str) -> Spelled:
    return _equation(primitive, _Sides(shown(call_jaxpr, name), rule, name), args)


def custom_jvp_of(name: str, program: ClosedJaxpr, args: Sequence[Any]) -> Spelled:
    """Returns the call of a program in JAX's form, whose derivative is that of the one that it stands for."""
    return _equation(custom_jvp_call_p, _Sides(program, functools.partial(jvp, own(program)), name), args)


def subfuns_for(primitive: Primitive, *, call_jaxpr: Callable, rule: Rule, name: str) -> dict[str, Any]:
    """Returns the parameters that a user's trace gets, given our own."""
    sides = _Sides(call_jaxpr, rule, name)
    if primitive is custom_jvp_call_p:
        methods, more = [sides.function, sides.jvp], {}
    else:
        methods, more = [sides.function, sides.forward, sides.backward], {"out_trees": sides.out_trees}
    return {"subfuns": tuple(map(sides.wrapped, methods)), "symbolic_zeros": sides.symbolic_zeros, **more}


def _jvp_from_thunk(thunk: WrappedFun, num_consts: int, *args: Any) -> list[Any]:
    primals, tangents = (half[num_consts:] for half in cut(args, len(args) // 2))
    zeros = [isinstance(t, SymbolicZero) for t in tangents]
    jaxpr, consts, out_zeros = thunk.call_wrapped(*zeros)
    outputs, results = cut(eval_jaxpr(jaxpr, consts, *primals, *omit(zeros, tangents)), len(out_zeros))
    return outputs + merge(out_zeros, results, [for_rule(zero_for(x), True) for x in pick(out_zeros, outputs)])


def _forward_from_thunk(thunk: WrappedFun, num_consts: int, *pairs: Any) -> list[Any]:
    return eval_jaxpr(*thunk.call_wrapped(*pairs[1::2][num_consts:]), *pairs[::2][num_consts:])


def with_subfuns(primitive: Primitive, params: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters that a user's trace gets, given those or an equation's."""
    if "subfuns" in params:
        return params
    rest = dict(params)
    program, count = rest.pop("call_jaxpr"), rest.pop("num_consts")
    rules = [rest.pop(name) for name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd") if name in rest]
    if not count and (sides := _sides_of(*rules)) is not None:
        return subfuns_for(primitive, call_jaxpr=program, rule=sides.rule, name=sides.name)
    subfuns: list[Callable] = [program.__call__]
    if primitive is custom_jvp_call_p:
        subfuns += [functools.partial(_jvp_from_thunk, rules[0], count)]
    else:
        subfuns += [functools.partial(_forward_from_thunk, rules[0], count)]
        subfuns += [lambda *args: [None] * count + list(rules[1].call_wrapped(*args))]
    return rest | {"subfuns": tuple([wrap_init(fun, debug_info=program.debug_info) for fun in subfuns])}


def _run(fun: WrappedFun, *args: Any) -> list[Any]:
    """Calls a function that may have run before, as a rule does for each pattern of zeros."""
    for store in filter(None, fun.stores):
        store.reset()
    return list(fun.call_wrapped(*args))


def _jvp_rule(flat: WrappedFun, symbolic_zeros: bool, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    return _halves(_run(flat, *primals, *[for_rule(t, symbolic_zeros) for t in tangents]))


def _vjp_rule(
    fwd: WrappedFun, bwd: WrappedFun, out_trees: Callable, symbolic_zeros: bool, primals: Any, tangents: Any
) -> tuple[list[Any], list[Any]]:
    perturbed = list(map(is_nonzero, tangents))
    results = list(map(to_array, _run(fwd, *[item for pair in zip(primals, perturbed) for item in pair])))
    forwarded = out_trees()[2]  # For each residual, the argument that it is, or None.
    saved, outputs = cut(results, forwarded.count(None))
    residuals = merge([i is not None for i in forwarded], saved, [primals[i] for i in forwarded if i is not None])
    params: dict[str, Any] = {"num_res": len(residuals), "bwd": bwd, "out_avals": [zero_for(x).aval for x in outputs]}
    params |= {"in_zeros": [not flag for flag in perturbed], "symbolic_zeros": symbolic_zeros}
    return outputs, _bind_custom_lin(custom_lin_p, *residuals, *pick(perturbed, tangents), **params)


@BINDINGS(CustomCall)
def _bind_custom_call(primitive: CustomCall, *args: Array, **params: Any) -> list[Array]:
    params = with_subfuns(primitive, params)
    (fun, *rules), symbolic_zeros = params["subfuns"], params["symbolic_zeros"]
    rule: Rule
    if (sides := _sides_of(*rules)) is not None:
        rule = sides.rule
    else:
        if primitive is custom_jvp_call_p:
            rule = functools.partial(_jvp_rule, rules[0], symbolic_zeros)
        else:
            rule = functools.partial(_vjp_rule, rules[0], rules[1], params["out_trees"], symbolic_zeros)
        vars(rule)["symbolic_zeros"] = symbolic_zeros
    name = fun.debug_info.func_name
    # A user's trace is given the program that it was shown, since ours could lead it back to this very call.
    if (sides := _sides_of(fun)) and isinstance(sides.fun, ClosedJaxpr) and not is_users(state.trace):
        return primitive.bind(*args, call_jaxpr=own(sides.fun), rule=rule, name=name)
    return primitive.apply(lambda *xs: list(map(to_array, _run(fun, *xs))), rule, args, name, ())


@SPELLINGS(custom_lin_p)
def _custom_lin(primitive: Primitive, *args: Any, backward: Callable, num_residuals: int, results: tuple) -> Spelled:
    def bwd(*values: Any) -> list[Any]:
        residuals, cotangents = cut(values, num_residuals)
        return backward(list(map(to_array, residuals)), list(map(_as_tangent, cotangents, results)))

    params = {"num_res": num_residuals, "bwd": wrap_init(bwd), "out_avals": results, "symbolic_zeros": True}
    return Spelled(primitive, args, params | {"in_zeros": (False,) * (len(args) - num_residuals)})


@BINDINGS(custom_lin_p)
def _bind_custom_lin(
    primitive: Primitive,
    *args: Array,
    num_res: int,
    bwd: WrappedFun,
    out_avals: Any,
    in_zeros: Any,
    symbolic_zeros: bool,
) -> list[Array]:
    avals = [x.aval for x in args[num_res:]]

    def backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        results = _run(bwd, *residuals, *[for_rule(ct, symbolic_zeros) for ct in cotangents])
        return list(map(_as_tangent, omit(in_zeros, results), avals))

    return primitive.bind(*args, backward=backward, num_residuals=num_res, results=tuple(out_avals))
