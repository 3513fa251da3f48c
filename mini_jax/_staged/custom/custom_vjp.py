"""`custom_vjp`, and the conveniences built on it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut, like, merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.jaxpr import JaxprEqn, eval_jaxpr
from mini_jax._core.primitive import Primitive, any_unreduced
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.tracing import escaped
from mini_jax._core.tree_nodes import Partial
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import UndefinedPrimal, Zero, is_linear, is_nonzero, zero_for
from mini_jax._ops.families import Dims, batch_at
from mini_jax._staged.custom.closures import tracers_read_by
from mini_jax._staged.custom.custom_call import Rule, custom_vjp_call_p, trace_adopting
from mini_jax._staged.custom.custom_jvp import CustomDerivative, CustomDerivativeCall, shown, taken
from mini_jax._staged.custom.linearity import check_linear
from mini_jax._staged.jit.dispatch import jit
from mini_jax._staged.jit.inspection import abstract_leaves
from mini_jax._transforms.batching import Axis, batch, batched_type
from mini_jax._transforms.derivatives import Differentiated, vjp
from mini_jax._transforms.jvp import JVPTracer, jvp, with_zeros
from mini_jax._transforms.transpose import cotangent_type, transpose

# (residuals, cotangents of the outputs) -> cotangents of the tangent operands. Any cotangent may be `Zero`.
BackwardRule = Callable[[Sequence[Any], Sequence[Any]], list[Any]]


class NonlinearBackwardRule(TypeError):
    """A backward rule does not define a derivative in forward mode."""


class _CustomLinear(Primitive):
    """The linear map from `(residuals, tangents)` whose transpose is a user's backward rule."""

    multiple_results, propagates, has_custom_transpose = True, False, True
    linear_in = any_unreduced

    def infer(self, *avals: ShapedArray, results: tuple[ShapedArray, ...], **params: Any) -> list[ShapedArray]:
        return list(results)

    def transpose(
        self, cotangents: Sequence[Any], *args: Any, backward: BackwardRule, num_residuals: int, **params: Any
    ) -> list[Any]:
        if any(map(is_linear, args[:num_residuals])):
            raise NotImplementedError(
                "A custom_vjp is not linear in its residuals, so it cannot be transposed in them."
            )
        return [None] * num_residuals + backward(args[:num_residuals], cotangents)

    def expand(
        self, *args: Array, backward: BackwardRule, num_residuals: int, results: tuple[ShapedArray, ...]
    ) -> list[Array]:
        """Forward mode: transposing the backward rule gives the map itself."""
        (residuals, tangents), results = cut(args, num_residuals), tuple(map(cotangent_type, results))
        pull = trace_to_jaxpr(
            lambda *cts: list(map(ops.instantiate, backward(residuals, cts))), results, "a backward rule"
        )
        try:
            check_linear(pull)
            return list(map(ops.instantiate, transpose(pull, list(map(UndefinedPrimal, results)), tangents)[0]))
        except NotImplementedError as error:
            raise NonlinearBackwardRule(
                f"Forward mode through a custom_vjp needs a backward rule that is linear in its cotangent. {error} "
                "Use reverse mode, or give the derivative with custom_jvp."
            ) from None

    impl = expand

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return jvp(functools.partial(self.expand, **params), primals, tangents)

    def may_loop(self, eqn: JaxprEqn) -> bool:
        return True

    def confined(
        self, confiner: Any, active: Any, *args: Any, backward: BackwardRule, num_residuals: int, **params: Any
    ) -> Any:
        def confined_backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            return confiner.call(lambda: backward(residuals[1:], cotangents), residuals[0])

        return self.bind(active, *args, backward=confined_backward, num_residuals=num_residuals + 1, **params)

    def uses_axis(self, name: Any, params: dict[str, Any]) -> bool:
        return name is not None  # The backward rule may hold a collective.

    def batch_over(
        self, axis: Axis, args: Sequence[Any], dims: Dims, *, backward: BackwardRule, num_residuals: int, results: tuple
    ) -> tuple[Any, Any]:
        residual_dims, tangent_dims = cut(dims, num_residuals)
        avals = [x.aval for x in args[num_residuals:]]
        out_dim = 0 if any(dim is not None for dim in dims) else None

        def batched_backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
            nonzero = list(map(is_nonzero, cotangents))

            def flat(*values: Array) -> list[Any]:
                return backward(
                    values[:num_residuals], merge(nonzero, map(Zero, omit(nonzero, results)), values[num_residuals:])
                )

            cts, share_dims = batch(
                flat, axis, [*residuals, *pick(nonzero, cotangents)], residual_dims + [out_dim] * sum(nonzero)
            )
            return [
                Zero(aval)
                if type(cotangent) is Zero
                else batch_at(cotangent, dim, axis.size, target)
                if target is not None
                else cotangent
                if dim is None and out_dim is None
                else ops.reduce_sum(batch_at(cotangent, dim, axis.size), [0])
                for cotangent, dim, target, aval in zip(cts, share_dims, tangent_dims, avals)
            ]

        batched = tuple(batched_type(aval, out_dim, axis.size) for aval in results)
        return self.bind(*args, backward=batched_backward, num_residuals=num_residuals, results=batched), [
            out_dim
        ] * len(results)


custom_lin_p = _CustomLinear("custom_lin")


class CustomVJPPrimal:
    """An argument as a forward rule with `symbolic_zeros=True` gets it: its `value`, and whether it is `perturbed`."""

    __slots__ = ("perturbed", "value")

    def __init__(self, value: Any, perturbed: bool) -> None:
        self.value, self.perturbed = value, perturbed

    def __repr__(self) -> str:
        return f"CustomVJPPrimal(value={self.value!r}, perturbed={self.perturbed})"


def custom_vjp_primal_tree_values(tree: Any) -> Any:
    """Returns a pytree of `CustomVJPPrimal`s with each replaced by its value."""

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, CustomVJPPrimal):
            raise TypeError(
                f"custom_vjp_primal_tree_values takes a pytree of CustomVJPPrimal, not of {type(leaf).__name__}."
            )
        return leaf.value

    return _tree_map(value, tree)


_tree_map = tree.map


def _cotangents_from(result: Any, call: Call, avals: Sequence[ShapedArray]) -> list[Any]:
    """Flattens what a backward rule returned. None stands for zero, for a leaf or a whole subtree."""
    args_tree = call.in_tree.children()[0]
    if not isinstance(result, tuple | list) or len(result) != len(args_tree.children()):
        got = f"{len(result)} entries" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
        raise TypeError(
            f"{call.title}: the backward rule must return a tuple with a cotangent for each of the "
            f"{len(args_tree.children())} differentiable arguments, but returned {got}."
        )
    leaves = []
    for value, (key, subtree) in zip(result, call.subtrees()):
        found, treedef = tree.flatten(value, lambda x: x is None or type(x) is Zero)
        name = call.argument_name(key) if treedef != subtree else ""
        if name and (detail := tree.difference(treedef, subtree, "the cotangent", "the argument", name, prefix=True)):
            raise TypeError(f"{call.title}: the backward rule's result does not fit: {detail}.")
        owners = tree.broadcast_prefix(treedef.unflatten(range(len(found))), subtree) if name else range(len(found))
        if any(found[i] is not None and i == j for i, j in zip(owners, owners[1:])):
            raise TypeError(
                f"{call.title}: the backward rule gives one cotangent for several leaves of {name}, which is {subtree}."
            )
        leaves += [found[i] for i in owners]

    def name_of(i: int) -> str:
        return f"{call.title}: the backward rule's cotangent for {call.leaf_names()[i]}"

    return [_as_cotangent(x, aval, functools.partial(name_of, i)) for i, (x, aval) in enumerate(zip(leaves, avals))]


def _as_cotangent(value: Any, aval: ShapedArray, what: Callable[[], str]) -> Any:
    if aval.to_tangent_aval().kind == "0" or getattr(value, "dtype", None) == dtypes.float0:
        return Zero(aval.to_ct_aval())
    if is_array_like(value) and (value := to_array(value)).aval.kind == aval.kind and aval.kind in dtypes.INEXACT:
        value = ops.convert(value, aval.dtype, value.weak_type)  # Mixed-precision rules often leave this to us.
    if isinstance(value, Array) and (axes := sorted(value.aval.mesh_type.beyond(aval.mesh_type), key=str)):
        raise ValueError(
            f"{what()} differs along the mesh axes {axes}, but its argument is the same there. "
            "Sum it with psum, or pass that argument through pcast(..., to='varying')."
        )
    return taken(value, aval, what, ValueError)


class custom_vjp(CustomDerivative):
    """Decorates a function whose derivative is given in reverse form, by `defvjp`.

    Forward mode works too, provided the backward rule is linear in its cotangent.
    Arguments named by `nondiff_argnums` or `nondiff_argnames` are not differentiated, and need not be arrays.
    """

    _primitive = custom_vjp_call_p
    fwd: Callable | None = None
    bwd: Callable | None = None

    def defvjp(self, fwd: Callable, bwd: Callable, symbolic_zeros: bool = False, optimize_remat: bool = False) -> None:
        """Sets `fwd(*args) -> (output, residuals)` and `bwd(*nondiff_args, residuals, cotangent) -> cotangents`.

        `bwd` returns a tuple with an entry for each differentiable argument, where None means zero. With
        `symbolic_zeros`, `fwd` gets `CustomVJPPrimal`s and `bwd` may get `SymbolicZero`s. `optimize_remat` is a hint
        that changes no result; unused residuals are always dropped.
        """
        self.fwd, self.bwd, self.symbolic_zeros = fwd, bwd, symbolic_zeros

    def _rules(self) -> list[Callable]:
        if self.fwd is None or self.bwd is None:
            raise AttributeError(f"custom_vjp({function_name(self.fun)}) has no rules yet; give it them with .defvjp.")
        return [self.fwd, self.bwd]

    def _flat_rule(self, call: CustomDerivativeCall) -> Rule:
        (fwd, bwd), symbolic_zeros = self._rules(), self.symbolic_zeros

        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            perturbed, avals = list(map(is_nonzero, tangents)), [x.aval for x in primals]
            pair = call.apply(list(map(CustomVJPPrimal, primals, perturbed)) if symbolic_zeros else primals, fwd)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(
                    f"{call.title}: the forward rule must return a pair, (output, residuals), not {pair!r:.80}."
                )
            outputs = call.agreed(pair[0], "the forward rule")
            zeros = list(map(zero_for, outputs))
            varies = [zero.aval.kind != "0" for zero in zeros]
            saved, saved_tree = tree.flatten(pair[1])
            is_array = [is_array_like(x) and type(x) not in dtypes.PYTHON_KINDS for x in saved]
            # The backward rule may run after the traces of what it closes over have ended.
            held, others = call.held_by_backward, omit(is_array, saved)

            def pull_back(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
                given = [shown(ct, symbolic_zeros) for ct in merge(varies, omit(varies, zeros), cotangents)]
                result = bwd(
                    *call.static.values(),
                    saved_tree.unflatten(merge(is_array, others, residuals)),
                    call.out_tree.unflatten(given),
                )
                return pick(perturbed, _cotangents_from(result, call, avals))

            residuals = [*held, *map(to_array, pick(is_array, saved))]
            params = {"num_residuals": len(residuals), "results": tuple(zero.aval for zero in pick(varies, zeros))}
            backward = functools.partial(_with_held, pull_back, held)
            results = custom_lin_p.bind(*residuals, *pick(perturbed, tangents), backward=backward, **params)
            return outputs, with_zeros(varies, results, outputs)

        return rule


def _beneath_ended(x: Array) -> Array:
    return _beneath_ended(x.primal) if type(x) is JVPTracer and x._trace.dead else x


def _with_held(
    backward: BackwardRule, held: Sequence[Array], residuals: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    """Runs a backward rule that closes over `held`, for which the first residuals now stand."""
    stand_ins, own = cut(residuals, len(held))
    if all(new is old for new, old in zip(stand_ins, held)):
        try:
            cts = backward(own, cotangents)
            if ended := [x for x in cts if type(x) is JVPTracer and x._trace.dead]:
                raise escaped(ended[0])
            return cts
        except errors.UnexpectedTracerError:  # It may close over a value that was being differentiated.
            held = [x for x in tracers_read_by(lambda _: backward(own, cotangents)) if x._trace.dead]
            if not held or any(type(x) is not JVPTracer for x in held):
                raise
            stand_ins = list(map(_beneath_ended, held))
    program = trace_adopting(lambda: list(map(ops.instantiate, backward(own, cotangents))), held, [], "a backward rule")
    return program(*stand_ins)


def custom_gradient(fun: Callable) -> custom_vjp:
    """Decorates a function that returns its output together with the function from a cotangent to its arguments'."""
    check_callable(fun, "custom_gradient")

    def forward(*args: Any) -> tuple[Any, Any]:
        output, pull_back = fun(*args)
        call = Call("custom_gradient", pull_back, [output])
        program = trace_to_jaxpr(call.flat, [x.aval.to_tangent_aval() for x in call.arrays()], call.title)
        jaxpr, out_tree, single = program.jaxpr, call.out_tree, len(args) == 1

        def replay(consts: Sequence[Array], cotangent: Any) -> Any:
            result = out_tree.unflatten(eval_jaxpr(jaxpr, consts, *tree.leaves(cotangent)))
            return (result,) if single and not (isinstance(result, tuple) and len(result) == 1) else result

        return output, Partial(replay, program.consts)

    result = custom_vjp(like(fun)(lambda *args: fun(*args)[0]))
    result.defvjp(forward, lambda replay, cotangent: replay(cotangent))
    return result


@api_boundary
def closure_convert(fun: Callable, *example_args: Any) -> tuple[Callable, list[Array]]:
    """Returns `(converted, hoisted)`, where `converted(*args, *hoisted)` is `fun(*args)`.

    `hoisted` are the traced values that `fun` closes over. As arguments, a custom rule can differentiate by them.
    """
    call = Call("closure_convert", fun, example_args)
    program, hoisted = lift_tracers(call.trace(abstract_leaves(call)))
    in_tree, out_tree, count = call.in_tree, call.out_tree, len(example_args)

    def converted(*args: Any) -> Any:
        leaves, found = tree.flatten((args[:count], {}))
        if found != in_tree or len(args) != count + len(program.in_avals) - len(leaves):
            raise TypeError(
                "A function from closure_convert takes arguments like the examples, and then the hoisted values."
            )
        return out_tree.unflatten(program(*args[count:], *leaves))

    return converted, hoisted


def fwd_and_bwd(
    fun: Callable, argnums: int | Sequence[int], has_aux: bool = False, jitted: bool = True
) -> tuple[Callable, Callable]:
    """Returns `vjp` as `fwd(*args) -> (output, residuals)` and `bwd(residuals, cotangent) -> gradient`."""
    check_callable(fun, "fwd_and_bwd")

    def fwd(*args: Any, **kwargs: Any) -> tuple:
        call = Differentiated("fwd_and_bwd", fun, args, kwargs, argnums)
        output, pull_back, *aux = vjp(lambda *leaves: call.apply(leaves), *call.leaves, has_aux=has_aux)
        arrange, call.leaves, call.static = call.arrange, [], {}
        return output, Partial(lambda pull, cotangent: arrange(pull(cotangent)), pull_back), *aux

    def bwd(residuals: Callable, cotangent: Any) -> Any:
        return residuals(cotangent)

    return (jit(fwd), jit(bwd)) if jitted else (fwd, bwd)
