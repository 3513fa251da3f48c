"""Transposition: running a linear program backwards, from cotangents of outputs to those of inputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base import source
from mini_jax._base.context import state
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Var, cached_on_program, join_scopes
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import UndefinedPrimal, Zero, is_linear, is_nonzero
from mini_jax._sharding.mesh_types import WHOLE, MeshType
from mini_jax._transforms import masks as masking
from mini_jax._transforms.partial_eval import PartialTrace

Flags = tuple[bool, ...]


def cotangent_type(aval: ShapedArray) -> ShapedArray:
    """The type of a linear value's cotangent. It has its dtype, even for the integers of `linear_transpose`."""
    if aval.kind not in dtypes.NUMBER:
        return aval.to_ct_aval() if aval.kind == "x" else aval
    return aval if aval.mesh_type is WHOLE else aval.update(mesh_type=aval.mesh_type.cotangent())


def _keeping_splits(jaxpr: Jaxpr) -> set[Var]:
    """Returns the variables whose cotangents had best stay split, where their own types are not.

    Gathering one would be wasted before a sum, and so would padding its blocks to make terms of them.
    """
    return {
        var
        for eqn in jaxpr.eqns
        for var in eqn.outvars
        if eqn.primitive is ops.broadcast_in_dim_p or (eqn.primitive.propagates and var.aval.mesh_type.reduced)
    }


def _fitted(cotangent: Array, aval: ShapedArray, keeps_splits: bool) -> Array:
    if keeps_splits and (split := cotangent.aval.mesh_type.splitting - aval.mesh_type.splitting):
        blocks = MeshType(cotangent.aval.explicit).without_sums()
        aval = aval.update(mesh_type=aval.mesh_type.without_sums(split).join(blocks, aval.ndim))
    return ops.as_cotangent_of(cotangent, aval)


def _whole_for(eqn: JaxprEqn, cotangents: list[Any], args: list[Any]) -> tuple[list[Any], list[Any]]:
    """Hides unreduced and reduced axes from a transpose rule, as far as it has no use for them."""

    def plain(aval: ShapedArray) -> ShapedArray:
        return aval.update(mesh_type=aval.mesh_type.without_sums())

    if eqn.primitive.linear_in([atom.aval for atom in eqn.invars], **eqn.params) == ():
        cotangents = [Zero(plain(x.aval)) if type(x) is Zero else ops.added_up(x) for x in cotangents]
    if eqn.primitive.propagates:
        args = [UndefinedPrimal(plain(x.aval)) if is_linear(x) else x for x in args]
    return cotangents, args


def backward_pass(
    jaxpr: Jaxpr,
    consts: Sequence[Array],
    cotangents: Sequence[Any],
    masks: Sequence[Any] | None = None,
    wanted_masks: Sequence[int] = (),
) -> tuple[list[Any], list[Any]]:
    """Transposes a program that is linear in all its inputs. Returns their cotangents and masks."""
    known = dict(zip(jaxpr.constvars, consts))
    sums: dict[Var, Array] = {}
    masked: dict[Var, Any] = {}
    passed: set[Any] = set()  # What feeds a user's backward rule, which may have returned None for it.
    has_masks = any(mask is not None for mask in masks or ()) or masking.can_arise(jaxpr, wanted_masks)
    wanted = masking.wanted_by(jaxpr, wanted_masks) if has_masks else {}
    has_sums = False  # Whether a variable so far is unreduced or reduced.
    loose: set[Var] | None = None

    def accumulate(atom: Any, ct: Any, mask: Any = None) -> None:
        if ct is None or type(ct) is Zero or type(atom) is not Var or atom in known:
            return
        if (lies := atom.aval.mesh_type) is not WHOLE or ct.aval.mesh_type is not WHOLE:
            nonlocal has_sums, loose
            has_sums = has_sums or bool(lies.unreduced or lies.reduced)
            if ct.aval.mesh_type is not lies.cotangent():
                loose = _keeping_splits(jaxpr) if loose is None else loose
                mask = None if ct.aval.mesh_type.beyond(lies) else mask
                ct = _fitted(ct, atom.aval, atom in loose)
        if atom in wanted:
            masked[atom] = masking.union(masked[atom], mask) if atom in sums else mask
        sums[atom] = ops.add_tangents(sums[atom], ct) if atom in sums else ct

    for atom, cotangent, mask in zip(jaxpr.outvars, cotangents, masks or [None] * len(cotangents)):
        accumulate(atom, cotangent, mask)
    line, scope, eqn = state.source, state.scope, None
    try:
        for eqn in reversed(jaxpr.eqns):
            primitive = eqn.primitive
            if sums.keys().isdisjoint(eqn.outvars):
                if not passed or passed.isdisjoint(eqn.outvars):
                    continue
                if not primitive.has_custom_transpose:
                    passed.update(eqn.invars)
                    continue
            if primitive.has_custom_transpose:
                passed.update(eqn.invars)
            state.source = source.Backward(eqn.source_info) if eqn.source_info else line
            state.scope = join_scopes(scope, eqn.scope)
            outs = [sums.pop(var) if var in sums else Zero(cotangent_type(var.aval)) for var in eqn.outvars]
            args = [
                atom.array() if type(atom) is not Var else known[atom] if atom in known else UndefinedPrimal(atom.aval)
                for atom in eqn.invars
            ]
            if has_sums:
                outs, args = _whole_for(eqn, outs, args)
            if wanted and not wanted.keys().isdisjoint(eqn.outvars):
                out_masks = [masked.pop(var, None) for var in eqn.outvars]
                cts, in_masks = masking.transpose_equation(
                    eqn, outs, out_masks, args, [wanted.get(a, 0) for a in eqn.invars]
                )
                for atom, ct, mask in zip(eqn.invars, cts, in_masks):
                    accumulate(atom, ct, mask)
            else:
                cts = primitive.transpose(outs if primitive.multiple_results else outs[0], *args, **eqn.params)
                for atom, ct in zip(eqn.invars, cts):
                    accumulate(atom, ct)
    except Exception as error:
        if eqn is not None and eqn.source_info is not None and not hasattr(error, "_forward_line"):
            vars(error)["_forward_line"] = where = source.describe(eqn.source_info)
            error.add_note(f"This happened in the backward pass, for the {eqn.primitive} made at {where}.")
        raise
    finally:
        state.source, state.scope = line, scope
    results = [sums[var] if var in sums else Zero(cotangent_type(var.aval)) for var in jaxpr.invars]
    return results, [masked.get(var) for var in jaxpr.invars]


def transpose(
    fun: Callable, args: Sequence[Any], cotangents: Sequence[Any], masks: Any = None, wanted_masks: Sequence[int] = ()
) -> tuple[list[Any], list[Any]]:
    """Transposes a flat function in its `UndefinedPrimal` arguments, after computing what does not depend on them."""
    with PartialTrace("transposition") as trace:
        linear = trace.finish(fun(*[trace.new_input(x.aval) if is_linear(x) else x for x in args]))
    return backward_pass(linear.jaxpr, linear.consts, cotangents, masks, wanted_masks)


class Transposed(NamedTuple):
    """A transposed program: known inputs, nonzero cotangents and masks -> nonzero cotangents and masks."""

    program: ClosedJaxpr
    nonzero: Flags  # For each linear input, whether it gets a cotangent.
    masked: Flags  # And whether it gets a mask.


@cached_on_program
def transpose_jaxpr(
    program: ClosedJaxpr,
    linear: Flags,
    nonzero: Flags,
    force: Flags | None = None,
    masked: Flags = (),
    wanted_masks: tuple[int, ...] = (),
) -> Transposed:
    """Transposes a program in its `linear` inputs, given cotangents for the `nonzero` outputs.

    The `masked` outputs come with masks. `force` and `wanted_masks` have an entry for each linear input.
    """
    in_avals, out_avals = program.in_avals, list(map(cotangent_type, program.out_avals))
    flags: list[Flags] = []

    def run_backwards(*values: Array) -> list[Array]:
        known, cotangents, masks = cut(values, linear.count(False), sum(nonzero))
        args = merge(linear, known, map(UndefinedPrimal, pick(linear, in_avals)))
        cotangents = merge(nonzero, map(Zero, omit(nonzero, out_avals)), cotangents)
        cts, masks = transpose(program, args, cotangents, merge(masked, [None] * len(masked), masks), wanted_masks)
        flags.append(
            tuple(is_nonzero(cotangent) or (force is not None and force[i]) for i, cotangent in enumerate(cts))
        )
        flags.append(tuple(mask is not None and any(wanted_masks[i : i + 1]) for i, mask in enumerate(masks)))
        return [*map(ops.instantiate, pick(flags[0], cts)), *pick(flags[1], masks)]

    mask_avals = [aval.update(dtype=bool, mesh_type=aval.mesh_type.without_sums()) for aval in pick(masked, out_avals)]
    result = trace_to_jaxpr(run_backwards, omit(linear, in_avals) + pick(nonzero, out_avals) + mask_avals)
    return Transposed(without_dead_code(result)[0], *flags)
