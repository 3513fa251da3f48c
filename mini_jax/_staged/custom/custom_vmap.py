"""`custom_vmap`: a function with its own batching rule."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core import tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.functions import Call, signature_of
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.zeros import is_nonzero
from mini_jax._ops.families import Dims, batch_at
from mini_jax._staged.call import CallPrimitive, checked_as_plain_call
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._staged.custom.custom_call import trace_adopting
from mini_jax._staged.custom.custom_jvp import Customizable
from mini_jax._transforms.batching import Axis, is_batched, leading
from mini_jax._transforms.jvp import jvp, jvp_jaxpr, with_zeros
from mini_jax._transforms.partial_eval import PartialTrace

# (size, which operands are batched at the front, operands) -> (outputs, which are batched at the front)
Rule = Callable[[Any, Sequence[bool], Sequence[Array]], tuple[list[Array], Sequence[bool]]]


def _sequentially(
    program: ClosedJaxpr, size: Any, batched: Sequence[bool], args: Sequence[Array]
) -> tuple[list[Array], list[bool]]:
    outputs = scan_flat(
        lambda *rows: program(*merge(batched, omit(batched, args), rows)), [], pick(batched, args), size
    )
    return outputs, [True] * len(outputs)


def _jvp_of_rule(
    rule: Rule,
    nonzero: Sequence[bool],
    nonzero_out: Sequence[bool],
    size: Any,
    batched: Sequence[bool],
    args: Sequence[Array],
) -> tuple[list[Array], list[bool]]:
    # An operand and its tangent must be batched alike.
    own, of_tangents = cut(batched, len(nonzero))
    joint = [a or b for a, b in zip(own, merge(nonzero, [False] * len(own), of_tangents))]
    values = [
        batch_at(x, None, size) if now and not was else x
        for x, was, now in zip(args, batched, joint + pick(nonzero, joint))
    ]
    primals, tangents = cut(values, len(nonzero))
    flags: list[bool] = []

    def apply_rule(*operands: Array) -> list[Array]:
        outputs, out_batched = rule(size, joint, operands)
        flags.extend(out_batched)
        return outputs

    outputs, out_tangents = jvp(apply_rule, primals, with_zeros(nonzero, tangents, primals))
    return [*outputs, *map(ops.instantiate, pick(nonzero_out, out_tangents))], flags + pick(nonzero_out, flags)


class _CustomVmap(CallPrimitive):
    mask_role, checked = None, checked_as_plain_call
    dce = confined = discharge = None  # type: ignore[assignment]  # The rule expects every operand and result.

    def batch_over(self, axis: Axis, args: Sequence[Any], dims: Dims, *, rule: Rule, **params: Any) -> tuple[Any, Any]:
        outputs, batched = rule(
            axis.size, is_batched(dims), [x if dim is None else ops.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
        )
        return outputs, leading(batched)

    def jvp(
        self, primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, rule: Rule, name: str
    ) -> tuple[Any, Any]:
        nonzero = tuple(map(is_nonzero, tangents))
        program, nonzero_out = jvp_jaxpr(jaxpr, nonzero)
        # The outputs come from a call of their own, so that they keep the rule when reverse mode takes the other apart.
        outputs = self.bind(*primals, jaxpr=jaxpr, rule=rule, name=name)
        both = self.bind(
            *primals,
            *pick(nonzero, tangents),
            jaxpr=program,
            rule=functools.partial(_jvp_of_rule, rule, nonzero, nonzero_out),
            name=name,
        )
        return outputs, with_zeros(nonzero_out, both[len(outputs) :], outputs)

    def partial_eval(
        self, trace: PartialTrace, args: Sequence[Any], *, jaxpr: ClosedJaxpr, **params: Any
    ) -> list[Any] | None:
        if not any(trace.unknowns(args)) or trace.hoisting:
            return None
        with context.using(trace):
            return jaxpr(*args)


custom_vmap_p = _CustomVmap("custom_vmap_call")


class custom_vmap(Customizable):
    """Decorates a function whose behaviour under `vmap` is given by `def_vmap`."""

    def __init__(self, fun: Callable) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun
        self.vmap_rule: Callable | None = None

    def def_vmap(self, vmap_rule: Callable) -> Callable:
        """Sets the rule `(axis_size, in_batched, *args) -> (output, out_batched)`.

        Batched values have the mapped axis first; `in_batched` and `out_batched` are pytrees of booleans saying which.
        """
        self.vmap_rule = vmap_rule
        return vmap_rule

    def _flat_rule(self, call: Call, program: ClosedJaxpr, held: Sequence[Array]) -> Rule:
        if (user_rule := self.vmap_rule) is None:
            raise AttributeError(f"custom_vmap({function_name(self.fun)}) has no rule yet; give it one with .def_vmap.")
        program = program.with_parts()  # The original's memo will hold the rule, which must not hold it in turn.

        def rule(size: Any, batched: Sequence[bool], args: Sequence[Array]) -> tuple[list[Array], Sequence[bool]]:
            if any(batched[: len(held)]):  # The user's rule has no way to hear of these.
                return _sequentially(program, size, batched, args)
            flags: list[bool] = []

            def flat(*leaves: Array) -> list[Array]:
                in_batched = list(call.in_tree.unflatten(batched[len(held) :])[0])
                result, out_batched = user_rule(size, in_batched, *call.in_tree.unflatten(leaves)[0])
                outputs, out_tree = tree.flatten(result)
                for found, what in ((out_tree, "the rule's output"), (tree.structure(out_batched), "out_batched")):
                    if found != call.out_tree:
                        raise ValueError(f"{call.title}: {tree.difference(found, call.out_tree, what, 'the result')}.")
                flags.extend(tree.leaves(out_batched))
                return list(map(to_array, outputs))

            avals = [x.aval for x in args[len(held) :]]
            return (trace_adopting(flat, held, avals, call.title) if held else flat)(*args), flags

        return rule

    @api_boundary
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs and (signature := signature_of(self.fun)):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if kwargs:
            raise TypeError(
                f"custom_vmap: rules take arguments by position, so {sorted(kwargs)} cannot be keyword-only."
            )
        call = Call("custom_vmap", self.fun, args)
        arrays, call.leaves = call.arrays(), []
        program, held = lift_tracers(trace_to_jaxpr(call.flat, [x.aval for x in arrays], call.title, call.leaf_names))
        rule = self._flat_rule(call, program, held)
        return call.out_tree.unflatten(
            custom_vmap_p.bind(*held, *arrays, jaxpr=program, rule=rule, name=function_name(self.fun))
        )


class sequential_vmap(custom_vmap):
    """Decorates a function that `vmap` runs in a loop, one element at a time."""

    def __init__(self, f: Callable) -> None:
        super().__init__(f)

    def _flat_rule(self, call: Call, program: ClosedJaxpr, held: Sequence[Array]) -> Rule:
        def rule(size: Any, batched: Sequence[bool], args: Sequence[Array]) -> tuple[list[Array], list[bool]]:
            again = functools.partial(custom_vmap_p.bind, jaxpr=program, rule=rule, name=function_name(self.fun))
            return _sequentially(again, size, batched, args)  # type: ignore[arg-type]

        return rule
