"""`checkpoint`: trading memory for time, by computing values again in the backward pass."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import context, source
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut, like, merge, omit, pick
from mini_jax._core import tree
from mini_jax._core.array import Array
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.functions import Call, as_argnames, as_argnums, check_callable, positional_names
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program
from mini_jax._core.primitive import Primitive, Target
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._ops.barriers import optimization_barrier_p
from mini_jax._ops.conversion import Identity
from mini_jax._sharding.shardings import DEFAULT_MEMORY
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.jit.inspection import abstract_leaves
from mini_jax._transforms.partial_eval import Offloadable, PartialTrace, Policy, linearize, partial_eval_jaxpr


class _Verdict:
    """What a policy may return in place of a boolean."""

    def __init__(self, name: str, saved: bool) -> None:
        self.name, self.saved = name, saved

    def __bool__(self) -> bool:
        return self.saved

    def __repr__(self) -> str:
        return self.name


Recompute, Saveable = _Verdict("Recompute", False), _Verdict("Saveable", True)


def _offloadable(src: str, dst: str) -> Offloadable:
    kinds = DEFAULT_MEMORY, "pinned_host", "unpinned_host"
    if src not in kinds or dst not in kinds:
        raise ValueError(f"offload_src and offload_dst are among the memories {kinds}, not {src!r} and {dst!r}.")
    return Offloadable(src, dst)


class _Name(Identity):
    def impl(self, x: Array, *, name: str) -> Array:
        return x

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, name: str) -> tuple[Any, Any]:
        return self.bind(*primals, name=name), tangents[0]


name_p = _Name("name")


def checkpoint_name(x: Any, name: str) -> Any:
    """Returns `x`, an array or pytree, labelled for policies such as `save_only_these_names`."""
    return tree.map(lambda leaf: name_p.bind(leaf, name=name), x)


def everything_saveable(*_: Any, **params: Any) -> bool:
    """The policy of not checkpointing at all."""
    return True


def nothing_saveable(*_: Any, **params: Any) -> bool:
    """The default policy: only the arguments are kept."""
    return False


def dots_saveable(prim: Primitive, *_: Any, **params: Any) -> bool:
    """Saves matrix products and convolutions."""
    return prim in (ops.dot_general_p, ops.conv_general_dilated_p)


def dots_with_no_batch_dims_saveable(prim: Primitive, *_: Any, **params: Any) -> bool:
    """Saves matrix products without batch dimensions, which in a transformer leaves out attention's."""
    return prim is ops.dot_general_p and not params["dimension_numbers"][1][0]


def offload_dot_with_no_batch_dims(offload_src: str, offload_dst: str) -> Callable:
    """Returns `dots_with_no_batch_dims_saveable` as a policy that answers `Offloadable`."""
    verdicts = Recompute, _offloadable(offload_src, offload_dst)
    return lambda *args, **params: verdicts[dots_with_no_batch_dims_saveable(*args, **params)]


def save_only_these_names(*names_which_can_be_saved: str) -> Callable:
    """Returns the policy that saves the values with these names, and nothing else."""
    return lambda prim, *_, **params: prim is name_p and params["name"] in names_which_can_be_saved


def save_any_names_but_these(*names_not_to_save: str) -> Callable:
    """Returns the policy that saves named values, except those with these names."""
    return lambda prim, *_, **params: prim is name_p and params["name"] not in names_not_to_save


def save_anything_except_these_names(*names_not_to_save: str) -> Callable:
    """Returns the policy that saves every value, named or not, except those with these names."""
    return lambda prim, *_, **params: prim is not name_p or params["name"] not in names_not_to_save


def save_and_offload_only_these_names(
    *,
    names_which_can_be_saved: Sequence[str],
    names_which_can_be_offloaded: Sequence[str],
    offload_src: str,
    offload_dst: str,
) -> Callable:
    """Returns the policy that answers `Saveable` for some names and `Offloadable` for others."""
    if both := set(names_which_can_be_saved) & set(names_which_can_be_offloaded):
        raise ValueError(f"The names {sorted(both)} cannot be both saved and offloaded.")
    verdicts: dict[str, Any] = dict.fromkeys(names_which_can_be_saved, Saveable)
    verdicts |= dict.fromkeys(names_which_can_be_offloaded, _offloadable(offload_src, offload_dst))
    return lambda prim, *_, **params: verdicts.get(params["name"], Recompute) if prim is name_p else Recompute


def save_from_both_policies(policy_1: Callable, policy_2: Callable) -> Callable:
    """Returns the policy that saves what either of two would."""
    return lambda *args, **params: policy_1(*args, **params) or policy_2(*args, **params)


checkpoint_policies = types.SimpleNamespace(
    checkpoint_dots=dots_saveable,
    checkpoint_dots_with_no_batch_dims=dots_with_no_batch_dims_saveable,
    **{
        policy.__name__: policy
        for policy in (
            everything_saveable, nothing_saveable, dots_saveable, dots_with_no_batch_dims_saveable,
            offload_dot_with_no_batch_dims, save_only_these_names, save_any_names_but_these,
            save_anything_except_these_names, save_and_offload_only_these_names, save_from_both_policies,
        )
    },
)  # fmt: skip


@cached_on_program
def _halves(program: ClosedJaxpr, unknown: tuple[bool, ...], policy: Policy) -> tuple:
    """Returns the halves, the staged one cut down to the unknown outputs and the residuals that those need."""
    halves = partial_eval_jaxpr(program, unknown, policy)
    staged, used = dce_jaxpr(halves.staged, halves.unknown_outputs)
    used_residuals, used_args = cut(used, len(used) - len(unknown))
    known, _ = dce_jaxpr(
        halves.known, (True,) * halves.num_known + tuple(used_residuals), (True,) * unknown.count(False)
    )
    return known, staged, used_args, halves.unknown_outputs


class _Checkpoint(CallPrimitive):
    can_be_called = False

    def partial_eval(
        self, trace: PartialTrace, args: Sequence[Any], *, jaxpr: ClosedJaxpr, **params: Any
    ) -> list[Any] | None:
        unknown = trace.unknowns(args)
        if not any(unknown) or trace.hoisting:
            return None
        if lasting := [effect for effect in jaxpr.effects if not effect.repeatable]:
            raise NotImplementedError(
                f"checkpoint cannot differentiate a function with an {lasting[0]} effect; move the callback out."
            )
        known, staged, used_args, unknown_outputs = _halves(jaxpr, unknown, params["policy"] or nothing_saveable)
        with context.using(trace):  # An enclosing checkpoint's policy applies to the known half in turn.
            outputs, residuals = cut(known(*omit(unknown, args)), unknown_outputs.count(False))
        later = trace.stage(
            self, [*residuals, *pick(used_args, args)], params | {"jaxpr": staged, "differentiated": True}
        )
        return merge(unknown_outputs, outputs, later)

    def inlined(
        self, target: Target, *, jaxpr: ClosedJaxpr, prevent_cse: bool, differentiated: bool, **params: Any
    ) -> Any:
        if not (differentiated and prevent_cse and jaxpr.in_avals):
            return jaxpr
        inputs = list(map(Var, jaxpr.in_avals))  # Without a barrier, the recomputation is merged with the original.
        barrier = JaxprEqn(optimization_barrier_p, inputs, jaxpr.jaxpr.invars, {})
        return jaxpr.with_parts(invars=inputs, eqns=[barrier, *jaxpr.eqns])


checkpoint_p = _Checkpoint("checkpoint")


def checkpoint(
    fun: Callable | None = None,
    *,
    prevent_cse: Any = True,
    policy: Policy = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    concrete: bool = False,
) -> Callable:
    """Returns `fun` such that reverse mode computes its intermediate values again, instead of keeping them.

    Args:
        prevent_cse: Keeps XLA from undoing this. Inside `scan` it cannot, so False is a little quicker there.
        policy: Says which values may be kept all the same; see `checkpoint_policies`.
        static_argnums, static_argnames: Arguments to pass as they are, without tracing.
    """
    if concrete:
        raise NotImplementedError("checkpoint's concrete=True is retired; name the arguments in static_argnums.")
    if fun is None:
        options: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(checkpoint, prevent_cse=prevent_cse, policy=policy, **options)
    check_callable(fun, "checkpoint")
    nums, names = as_argnums(static_argnums, "static_argnums"), as_argnames(static_argnames, "static_argnames")
    params = {"policy": policy, "prevent_cse": any(tree.leaves(prevent_cse)), "differentiated": False}

    @like(fun)
    @api_boundary
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= i < len(args) for i in nums):
            raise ValueError(
                f"checkpoint: static_argnums is {nums}, but the call has {len(args)} positional arguments."
            )
        by_name = [i for i, name in enumerate(positional_names(fun)) if name in names] if names else []
        call = Call("checkpoint", fun, args, kwargs, [*nums, *by_name], names)
        arrays = call.arrays()
        avals = [x.aval for x in arrays]
        try:
            call.static_key()
        except ValueError:  # It cannot be part of a cache's key, which only costs a trace.
            program = trace_to_jaxpr(call.flat, avals, call.title, call.leaf_names)
        else:
            program = call.trace(avals)
        program, tracers = lift_tracers(program)
        return call.out_tree.unflatten(checkpoint_p.bind(*tracers, *arrays, jaxpr=program, **params))

    return checkpointed


def saved_residuals(f: Callable, *args: Any, **kwargs: Any) -> list[tuple[ShapedArray, str]]:
    """Returns the type of each value that reverse mode would keep for `f`, and where it comes from."""
    call = Call("saved_residuals", f, args, kwargs)
    program = trace_to_jaxpr(lambda *xs: linearize(call.flat, xs, call.title)[2].consts, abstract_leaves(call))
    origins: dict[Any, str] = dict.fromkeys(program.jaxpr.constvars, "from a constant")
    origins |= {var: f"from the argument {name}" for var, name in zip(program.jaxpr.invars, call.leaf_names())}
    for eqn in program.eqns:
        what = f"named {eqn.params['name']!r}" if eqn.primitive is name_p else f"output of {eqn.primitive}"
        origins |= dict.fromkeys(eqn.outvars, f"{what} from {source.describe(eqn.source_info)}")
    return [(atom.aval, origins[atom] if type(atom) is Var else "from a literal") for atom in program.jaxpr.outvars]


def print_saved_residuals(f: Callable, *args: Any, **kwargs: Any) -> None:
    """Prints each value that reverse mode would keep for `f(*args, **kwargs)`, with the line that makes it."""
    for aval, origin in saved_residuals(f, *args, **kwargs):
        print(aval.str_short(True), origin)
