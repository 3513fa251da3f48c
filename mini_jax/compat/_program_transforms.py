"""The transformations of whole programs, on and into programs in JAX's form, for rules of primitives that hold one."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._base.util import merge, omit, pick
from mini_jax._core import tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, eval_jaxpr
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.zeros import Zero, is_linear
from mini_jax._ops.families import batch_at
from mini_jax._transforms import batching, partial_eval, transpose
from mini_jax._transforms import jvp as forward
from mini_jax.compat._jaxprs.programs import own, shown, translated
from mini_jax.compat._source_info import transform_name_stack
from mini_jax.compat._wrapped import Store, transformation_with_aux2

Flags = bool | Sequence[bool]  # One for each item, or one for all.


def each(flags: Flags, items: Sequence[Any]) -> tuple[bool, ...]:
    if not isinstance(flags, bool) and len(flags) != len(items):
        raise ValueError(f"Give one flag, or one for each of {len(items)} values, not {len(flags)}.")
    return (flags,) * len(items) if isinstance(flags, bool) else tuple(map(bool, flags))


def close_jaxpr(jaxpr: Jaxpr) -> ClosedJaxpr:
    return ClosedJaxpr(jaxpr, ())


def convert_constvars_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """Returns the program that takes its constants as its first inputs."""
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def move_binders_to_front(closed_jaxpr: ClosedJaxpr, to_move: Sequence[bool]) -> ClosedJaxpr:
    invars = closed_jaxpr.jaxpr.invars
    return closed_jaxpr.with_parts(invars=pick(to_move, invars) + omit(to_move, invars))


def move_binders_to_back(closed_jaxpr: ClosedJaxpr, to_move: Sequence[bool]) -> ClosedJaxpr:
    return move_binders_to_front(closed_jaxpr, [not flag for flag in to_move])


def prune_closed_jaxpr_outputs(jaxpr: ClosedJaxpr, used_outputs: Sequence[bool]) -> ClosedJaxpr:
    return jaxpr.with_parts(outvars=pick(used_outputs, jaxpr.jaxpr.outvars))


def dce_jaxpr_consts(jaxpr: Jaxpr, used_outputs: Flags, instantiate: Flags = False) -> tuple[Jaxpr, list, list]:
    """Returns the program for the used outputs, which of its constants it still takes, and which of its inputs.

    Those to `instantiate`, which has a flag for each constant and then for each input, stay.
    """
    count, ours = len(jaxpr.constvars), own(convert_constvars_jaxpr(jaxpr))
    program, live = without_dead_code(ours, each(used_outputs, jaxpr.outvars))
    used = [var in live or keep for var, keep in zip(ours.jaxpr.invars, each(instantiate, ours.in_avals))]
    result = translated(program).jaxpr
    inputs = {"constvars": pick(used, result.invars[:count]), "invars": pick(used[count:], result.invars[count:])}
    return result.replace(**inputs, debug_info=jaxpr.debug_info), used[:count], used[count:]


def dce_jaxpr(jaxpr: Jaxpr, used_outputs: Flags, instantiate: Flags = False) -> tuple[Jaxpr, list[bool]]:
    """Returns the program for the used outputs, and which inputs it still takes. Those to `instantiate` stay."""
    kept = each(True, jaxpr.constvars) + each(instantiate, jaxpr.invars)
    result, _, used = dce_jaxpr_consts(jaxpr, used_outputs, kept)
    return result, used


def partial_eval_jaxpr_nounits(jaxpr: ClosedJaxpr, unknowns: Sequence[bool], instantiate: Flags) -> tuple:
    """Divides a program. Returns the two halves, which outputs are unknown, and the types of the residuals.

    The first half takes the known inputs to the known outputs and the residuals. The second takes the residuals and
    the unknown inputs to the other outputs.
    """
    unknown, force = each(unknowns, jaxpr.in_avals), each(instantiate, jaxpr.out_avals)
    halves = partial_eval.partial_eval_jaxpr(own(jaxpr), unknown, None, force, each(True, unknown))
    residuals = halves.known.out_avals[halves.num_known :]
    staged = halves.staged.with_parts(invars=pick(each(True, residuals) + unknown, halves.staged.jaxpr.invars))
    return shown(halves.known), shown(staged), list(halves.unknown_outputs), residuals


def _is_zero(node: Any) -> bool:
    return type(node) is Zero


def _primal(x: Any) -> Any:
    return state.trace.unpair([x])[0][0] if isinstance(x, Array) else x


def _flat(fun: Callable, in_tree: Any, has_aux: bool, found: list[Any]) -> Callable[..., list[Any]]:
    """Returns `fun` from leaves to leaves. It appends its result's structure to `found`, and then its extra result."""

    def flat(*leaves: Any) -> list[Any]:
        result = fun(*in_tree.unflatten(leaves))
        outputs, out_tree = tree.flatten(result[0] if has_aux else result)
        found.append(out_tree)
        if has_aux:
            found.append(tree.map(_primal, result[1]))
        return list(map(to_array, outputs))

    return flat


def jvp(
    fun: Callable,
    primals: Any,
    tangents: Any,
    has_aux: bool = False,
    instantiate: Flags = True,
    transform_stack: bool = True,
) -> tuple:
    """Returns the result of `fun(*primals)`, its tangent and any extra result. A tangent, in or out, may be a `Zero`.

    With `transform_stack`, the name stacks of its equations say `jvp`.
    """
    (leaves, in_tree), found = tree.flatten(tuple(primals)), list[Any]()
    given = [t if _is_zero(t) else to_array(t) for t in in_tree.flatten_up_to(tuple(tangents))]
    with transform_name_stack("jvp") if transform_stack else contextlib.nullcontext():
        outputs, out_tangents = forward.jvp(_flat(fun, in_tree, has_aux, found), list(map(to_array, leaves)), given)
    out_tangents = [ops.instantiate(t) if flag else t for t, flag in zip(out_tangents, each(instantiate, outputs))]
    return found[0].unflatten(outputs), found[0].unflatten(out_tangents), *found[1:]


def linearize(traceable: Callable, primals_ft: Any, has_aux: bool = False, is_vjp: bool = False) -> tuple:
    """Runs `traceable(*primals_ft)`. Returns its result, which of its leaves have zero tangents, the linear program
    for the others, that program's constants, and any extra result. `is_vjp` names it `vjp` in errors.
    """
    (leaves, in_tree), found = tree.flatten(tuple(primals_ft)), list[Any]()
    flat, name = _flat(traceable, in_tree, has_aux, found), "vjp" if is_vjp else "linearize"
    outputs, nonzero, linear = partial_eval.linearize(flat, list(map(to_array, leaves)), name)
    linear = shown(linear)
    return found[0].unflatten(outputs), [not flag for flag in nonzero], linear.jaxpr, linear.consts, *found[1:]


def jvp_jaxpr(jaxpr: ClosedJaxpr, nonzeros: Sequence[bool], instantiate: Flags) -> tuple[ClosedJaxpr, list[bool]]:
    """Returns the program from inputs and nonzero tangents to outputs and nonzero tangents, and which those are."""
    program, nonzero = forward.jvp_jaxpr(own(jaxpr), each(nonzeros, jaxpr.in_avals), each(instantiate, jaxpr.out_avals))
    return shown(program), list(nonzero)


def backward_pass(jaxpr: Jaxpr, transform_stack: bool, consts: Sequence[Any], primals_in: Any, cts_in: Any) -> list:
    """Transposes a program in its `UndefinedPrimal` inputs. Returns their cotangents, and zeros for the others."""
    given = [ct if _is_zero(ct) else to_array(ct) for ct in cts_in]
    with transform_name_stack("transpose") if transform_stack else contextlib.nullcontext():
        cotangents, _ = transpose.transpose(lambda *args: eval_jaxpr(jaxpr, consts, *args), primals_in, given)
    linear = list(map(is_linear, primals_in))
    return merge(linear, map(Zero.from_primal_value, omit(linear, primals_in)), cotangents)


zero_if_mapped = object()  # Asks for an output's batch dimension to be first, if it has one.


def batch_jaxpr_axes(
    closed_jaxpr: ClosedJaxpr, axis_data: batching.Axis, in_axes: Sequence[Any], out_axes_dest: Sequence[Any]
) -> tuple[ClosedJaxpr, list[bool]]:
    """Returns the program for batches along the given axes, and which of its outputs are batched."""
    program, dims = batching.batch_jaxpr(own(closed_jaxpr), axis_data, in_axes)
    targets = [(None if dim is None else 0) if to is zero_if_mapped else to for dim, to in zip(dims, out_axes_dest)]
    if any(dim is not None and to is None for dim, to in zip(dims, targets)):
        raise ValueError("batch_jaxpr_axes: an output that differs across the batch cannot have None as its axis.")

    def placed(*args: Any) -> list[Any]:
        outputs = zip(program(*args), dims, targets, strict=True)
        return [x if to is None else batch_at(x, dim, axis_data.size, to) for x, dim, to in outputs]

    return shown(trace_to_jaxpr(placed, program.in_avals)), list(batching.is_batched(targets))


def batch_jaxpr(
    closed_jaxpr: ClosedJaxpr, axis_data: batching.Axis, in_batched: Sequence[bool], instantiate: Flags
) -> tuple[ClosedJaxpr, list[bool]]:
    """`batch_jaxpr_axes` for batches along the first axis. The outputs to `instantiate` are batched in any case."""
    targets = [0 if flag else zero_if_mapped for flag in each(instantiate, closed_jaxpr.out_avals)]
    return batch_jaxpr_axes(closed_jaxpr, axis_data, batching.leading(in_batched), targets)


@transformation_with_aux2
def batch_subtrace(f: Callable, store: Store, tag: Any, axis_data: batching.Axis, in_dims: Any, *args: Any) -> list:
    """Gives a flat function of batches, and a getter for its outputs' batch dimensions. The axis itself is the tag."""
    outputs, dims = batching.batch(f, axis_data, list(map(to_array, args)), in_dims() if callable(in_dims) else in_dims)
    store.store(tuple(dims))
    return outputs
