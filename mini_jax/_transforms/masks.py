"""Masks, which keep the unselected side of `where`, and what indexing leaves out, from giving NaN gradients.

The cotangent of an unselected element is zero, but zero times an infinite slope is NaN. So transposition keeps, beside
a cotangent, a boolean array of where it can be non-zero; None means everywhere. A primitive's `mask_role` says what
becomes of it:

- "narrows" (select): each case keeps the part where it was chosen.
- "discards" (indexing): the same, but a mask is started only if a steep product lies before it. That is a division
  or a `steep_mul`; indexing after any other product is too common to pay for masks.
- "scales" (multiply, divide): the factor is replaced by 1 outside the mask, which is then carried on.
- "carries" (sums and data movement): the mask moves as the cotangent does.
- "program" (jit, checkpoint, cond, scan): `transpose_masked` takes and returns masks.
- None: the mask is dropped.
"""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import Jaxpr, JaxprEqn, Literal, Var, contains, subprograms
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, is_linear
from mini_jax._ops.families import Elementwise

# How much a variable's mask is wanted: it would reach a product, or even a steep one.
_BY_PRODUCT, _BY_STEEP_PRODUCT = 1, 2


def _narrows(eqn: JaxprEqn) -> bool:
    return eqn.primitive.mask_role == "narrows"


def _discards(eqn: JaxprEqn) -> bool:
    return eqn.primitive.mask_role == "discards"


def _is_steep(eqn: JaxprEqn) -> bool:
    """One factor for a whole array does not count, as it is not infinite for only some of the elements."""
    is_steep = eqn.primitive is ops.steep_mul or eqn.primitive is ops.div
    return is_steep and _scales(eqn) and (eqn.invars[1].aval.size != 1 or eqn.outvars[0].aval.size == 1)


def _scales(eqn: JaxprEqn) -> bool:
    """Whether it multiplies by something that may not be finite, or divides by what may be zero."""
    if eqn.primitive.mask_role != "scales":
        return False
    return not any(type(a) is Literal and 0 < abs(complex(a.val)) < float("inf") for a in eqn.invars)


def _holds(eqn: JaxprEqn, test: Any) -> bool:
    is_program = eqn.primitive.mask_role == "program"
    return any(contains(program, test) for program in subprograms(eqn.params)) if is_program else test(eqn)


def _any_holds(jaxpr: Jaxpr, role: str, test: Any) -> bool:
    return any(eqn.primitive.mask_role in (role, "program") and _holds(eqn, test) for eqn in jaxpr.eqns)


def can_arise(jaxpr: Jaxpr, wanted: Sequence[int]) -> bool:
    """Whether transposing this program can make a mask that matters, if those of its inputs are so much wanted."""
    if _any_holds(jaxpr, "narrows", _narrows):
        return True
    is_steep = _BY_STEEP_PRODUCT in wanted or _any_holds(jaxpr, "scales", _is_steep)
    return is_steep and _any_holds(jaxpr, "discards", _discards)


def wanted_by(jaxpr: Jaxpr, of_inputs: Sequence[int]) -> dict[Var, int]:
    """Returns how much each variable's mask is wanted, given that for the inputs. No other mask is computed."""
    wanted = {var: level for var, level in zip(jaxpr.invars, of_inputs) if level}
    for eqn in jaxpr.eqns:
        if eqn.primitive.mask_role:
            own = _BY_STEEP_PRODUCT if _holds(eqn, _is_steep) else _BY_PRODUCT if _holds(eqn, _scales) else 0
            if level := max([own, *[wanted.get(atom, 0) for atom in eqn.invars]]):
                wanted.update(dict.fromkeys(eqn.outvars, level))
    return wanted


def union(a: Array | None, b: Array | None) -> Array | None:
    return None if a is None or b is None else ops.or_(a, b)


def folded(mask: Array, aval: ShapedArray) -> Array:
    """Undoes the broadcasting of an operand of type `aval`."""
    extra = mask.ndim - aval.ndim
    axes = [axis for axis, dim in enumerate(mask.shape) if axis < extra or aval.shape[axis - extra] != dim]
    return ops.reshape(ops.reduce_or(mask, axes), aval.shape)


def _moved(eqn: JaxprEqn, cotangents: Sequence[Any], masks: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Moves masks by transposing their indicator functions, which needs no rule of its own."""
    indicators = [
        Zero(ct.aval.update(mesh_type=ct.aval.mesh_type.without_sums()))
        if type(ct) is Zero
        else ops.full_like(ct, 1)
        if mask is None
        else ops.convert(mask, ct.dtype)
        for ct, mask in zip(cotangents, masks)
    ]
    moved = eqn.primitive.transpose(
        indicators if eqn.primitive.multiple_results else indicators[0], *args, **eqn.params
    )
    return [ops.ne(x, 0) if isinstance(x, Array) else None for x in moved]


def _leaves_out(eqn: JaxprEqn, cotangents: Sequence[Any]) -> bool:
    if "padding_config" in eqn.params:
        return any(isinstance(size, int) and size < 0 for sizes in eqn.params["padding_config"] for size in sizes)
    return not eqn.primitive.multiple_results or any(type(ct) is Zero for ct in cotangents)


def transpose_equation(
    eqn: JaxprEqn, cotangents: Sequence[Any], masks: Sequence[Any], args: Sequence[Any], wanted: Sequence[int]
) -> tuple[Sequence[Any], Sequence[Any]]:
    """Returns the cotangents of an equation's operands, and the masks of those that are `wanted`."""
    primitive, role = eqn.primitive, eqn.primitive.mask_role
    if role == "program":
        return primitive.transpose_masked(cotangents, masks, wanted, *args, **eqn.params)  # type: ignore[attr-defined]
    if masks[0] is not None and _scales(eqn):
        args = [x if is_linear(x) else ops.select(masks[0], x, 1) for x in args]
    cts = primitive.transpose(cotangents if primitive.multiple_results else cotangents[0], *args, **eqn.params)
    starts = role == "narrows" or (role == "discards" and _BY_STEEP_PRODUCT in wanted and _leaves_out(eqn, cotangents))
    has_mask = starts or any(mask is not None for mask in masks)
    is_number = all(x.aval.kind in dtypes.INEXACT for x in (*cotangents, *filter(is_linear, args)))
    if not (role and has_mask and is_number and any(wanted)):
        return cts, [None] * len(args)
    if role != "narrows" and isinstance(primitive, Elementwise):
        return cts, [folded(masks[0], x.aval) if want and is_linear(x) else None for x, want in zip(args, wanted)]
    return cts, _moved(eqn, cotangents, masks, args)
