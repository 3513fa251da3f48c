"""Arrays whose last axis is too short to fill a vector, such as the differences between all pairs of points.

Such an array is split into one for each component, from where a broadcast makes it to the reductions that use it.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, contains
from mini_jax._core.primitive import Op
from mini_jax._core.types import ShapedArray, reaches
from mini_jax._ops.contraction import both_roles
from mini_jax._ops.precision import has_algorithm
from mini_jax._passes.cpu.row_blocks import compared_with_extremes, is_elementwise, with_row_blocks
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Apply, Node, Rules

PREPARATION, SPLITTING = Rules("before short axes are split"), Rules("short axes")

_LEAST_SIZE = 2**16  # Below it, the gain is some microseconds, and each component has kernels to compile.
_MOST_COMPONENTS = 4  # With 8, YNNPACK's fused reductions are as fast.
_LONGEST_UNROLLED = 12  # Of a reduction by itself. At 16 there is no gain.


def has_short_axis(aval: ShapedArray, most: int = _MOST_COMPONENTS) -> bool:
    shape = aval.shape
    return reaches(aval.size, _LEAST_SIZE) and len(shape) > 1 and 1 < shape[-1] <= most


def _combined(reduction: ops.Reduction, parts: Sequence[Array]) -> Array:
    """Reduces across the parts, in the dtype in which the reduction accumulates."""
    terms = [ops.convert(part, ops.accumulator(part.dtype)) for part in parts] if reduction.accumulates else parts
    if reduction is ops.reduce_sum:  # A sum starts from 0, so is never -0. XLA would drop that term.
        terms = [*ops.optimization_barrier([reduction.start(terms[0].dtype)]), *terms]
    return functools.reduce(reduction.combine, terms)


@FASTER_FORMS.rule(ops.Reduction)
def unroll_short_reduction(node: Node) -> Any:
    (aval,) = node.avals
    if node.params["axes"] != (aval.ndim - 1,) or not has_short_axis(aval, _LONGEST_UNROLLED) or node.split(0)[-1]:
        return None
    return lambda x: ops.fence(ops.convert(_combined(node.primitive, ops.unstack(x, x.ndim - 1)), x.dtype))


def _is_one_operation(primitive: Any) -> bool:
    return isinstance(primitive, Op) and not primitive.multiple_results


def _searched_for_ties(program: ClosedJaxpr) -> set:
    found = compared_with_extremes(program)
    found.update(eqn.invars[0] for eqn in program.eqns if eqn.primitive in (ops.argmax, ops.argmin))
    return found


@PREPARATION.rule(_is_one_operation)
def compute_once_for_ties(node: Node) -> Any:
    """XLA would repeat the elementwise operations that stand for a reduction in each kernel that uses them."""
    is_wanted = node.eqn.outvars[0] in node.analysed(_searched_for_ties)
    return (lambda *operands: ops.fence(node.again(*operands))) if is_wanted else None


@PREPARATION.rule(ops.dot_general_p)
def multiply_then_sum(node: Node) -> Any:
    """For a batch of inner products, or of vectors with weights, as `einsum` and `vmap` give."""
    (x, y), out, numbers = node.avals, node.out, node.params["dimension_numbers"]
    if not numbers[1][0] or not x.dtype == y.dtype == out.dtype or has_algorithm(node.params["precision"], x.dtype):
        return None
    side, roles = int(y.ndim > x.ndim), both_roles(x, y, numbers)
    (batch, free, summed), (other_batch, other_free, other_summed) = roles[side], roles[1 - side]
    if other_free or not has_short_axis(node.avals[side]) or out.dtype not in (dtypes.float32, dtypes.float64):
        return None
    places = dict(zip(other_batch + other_summed, batch + summed))

    def product(*operands: Array) -> Array:
        whole, other = operands[side], ops.transpose(operands[1 - side], sorted(places, key=places.__getitem__))
        total = ops.reduce_sum(ops.mul(whole, ops.expand_dims(other, free)), summed)
        return ops.transpose(total, map(sorted(batch + free).index, batch + free))

    return product


def _takes_components(eqn: JaxprEqn) -> bool:
    """Whether it can be computed from the components of its operands, and has no short axis itself."""
    if eqn.primitive is not ops.slice_p:
        return isinstance(eqn.primitive, ops.Reduction)
    shape = eqn.outvars[0].aval.shape
    return shape == (*eqn.invars[0].aval.shape[:-1], 1)


def _gives_components(eqn: JaxprEqn) -> bool:
    """Whether each component of its result can be computed by itself."""
    primitive, out = eqn.primitive, eqn.outvars[0].aval
    if primitive is ops.concatenate_p:
        return bool(eqn.params["dimension"] == out.ndim - 1)
    if primitive is ops.pad_p:
        return set(eqn.params["padding_config"][:-1]) == {(0, 0, 0)}
    if primitive is ops.transpose_p:
        return bool(eqn.params["permutation"][-1] == out.ndim - 1)
    return primitive is ops.broadcast_in_dim_p or is_elementwise(primitive)


def _is_growing(eqn: JaxprEqn) -> bool:
    """Whether it repeats more than a component's worth of data. Other regions XLA reads well enough as they lie."""
    out = eqn.outvars[0].aval
    return any(out.shape[-1] < atom.aval.size < out.size for atom in eqn.invars)


def _results_to_split(program: ClosedJaxpr) -> set:
    """Finds the connected regions that grow by a broadcast, and in which no array is needed whole."""
    whole, neighbours, found = set(program.jaxpr.outvars), collections.defaultdict(list), []
    members: set = set()
    for eqn in reversed(program.eqns):
        var = eqn.outvars[0] if len(eqn.outvars) == 1 else None
        if var and var not in whole and has_short_axis(var.aval) and _gives_components(eqn):
            members.add(var)
            found += [var] * _is_growing(eqn)
        elif not (var and _takes_components(eqn)):
            whole.update(eqn.invars)
            continue
        for atom in eqn.invars:
            neighbours[atom].append(var)
            neighbours[var].append(atom)
    region = set(found)
    for var in found:
        fresh = members.intersection(neighbours[var]) - region
        region |= fresh
        found += fresh
    ends = {eqn.outvars[0] for eqn in program.eqns if _takes_components(eqn) and eqn.invars[0] in region}
    return region | ends


def _components(x: Array, count: int, is_reread: bool) -> list[Array]:
    """Returns an operand's part in each component of an elementwise result."""
    if not x.ndim or x.shape[-1] == 1:
        return [ops.reshape(x, x.shape[:-1])] * count
    parts = ops.unstack(x, x.ndim - 1)
    return list(map(ops.fence, parts)) if is_reread and x.ndim > 1 else parts  # Copies can be read as vectors.


def _reduced(reduction: ops.Reduction, parts: list[Array], axes: tuple) -> Array:
    """The fences keep YNNPACK to the reductions. It would take the operations before them too, and store more."""
    if parts[0].ndim not in axes:
        return ops.stack([reduction(ops.fence(part), axes) for part in parts], parts[0].ndim - len(axes))
    total = _combined(reduction, parts)
    return ops.convert(reduction(ops.fence(total), sorted(axes)[:-1]) if len(axes) > 1 else total, parts[0].dtype)


def _each_component(primitive: Any, params: dict, out: ShapedArray, operands: Sequence[Any]) -> list[Array]:
    """Each operand is an array, or the list of its components."""
    *shape, count = out.shape
    first = operands[0]

    def parts(x: Any, count: int = count) -> list[Array]:
        return x if type(x) is list else _components(x, count, x.size < out.size)

    if primitive is ops.concatenate_p:
        return [part for x in operands for part in parts(x, 1)]
    if primitive is ops.pad_p:
        low, _, gap = params["padding_config"][-1]
        placed = {low + i * (gap + 1): part for i, part in enumerate(parts(first, 1))}
        return [placed.get(i, operands[1]) for i in range(count)]
    if primitive is ops.transpose_p:
        return [ops.transpose(part, params["permutation"][:-1]) for part in parts(first)]
    if primitive is not ops.broadcast_in_dim_p:
        return [primitive.bind(*each, **params) for each in zip(*map(parts, operands))]
    if len(shape) in (dims := params["broadcast_dimensions"]):
        return [ops.broadcast_in_dim(part, shape, dims[:-1]) for part in parts(first)]
    return [
        ops.broadcast_in_dim(ops.stack(first, first[0].ndim) if type(first) is list else first, shape, dims)
    ] * count


def _split(*args: Any) -> Array:
    *arrays, primitive, params, out, counts = args
    rest, params = iter(arrays), dict(params)
    operands: list = [[next(rest) for _ in range(count)] if count else next(rest) for count in counts]
    if isinstance(primitive, ops.Reduction):
        return _reduced(primitive, operands[0], params["axes"])
    if primitive is ops.slice_p:
        return ops.reshape(operands[0][params["start_indices"][-1]], out.shape)
    parts = _each_component(primitive, params, out, operands)
    return ops.stack([ops.broadcast_to(part, out.shape[:-1]) for part in parts], out.ndim - 1)


@SPLITTING.rule(_is_one_operation)
def split_into_components(node: Node) -> Any:
    """Writes a stack of components. Its users read those, so that the stack itself is dead code."""
    if node.eqn.outvars[0] not in node.analysed(_results_to_split):
        return None
    atoms, counts = [], []
    for position, atom in enumerate(node.operands):
        earlier = node.producer(position)
        earlier = earlier.producer(0) if earlier and earlier.primitive is ops.copy_p else earlier
        parts = earlier.operands if earlier and earlier.primitive is ops.stack_p else []
        atoms += parts or [atom]
        counts.append(len(parts))
    return Apply(_split, atoms, (node.primitive, tuple(node.params.items()), node.out, tuple(counts)))


def _reads_short_axis(eqn: JaxprEqn) -> bool:
    return bool(eqn.invars) and has_short_axis(eqn.invars[0].aval, _LONGEST_UNROLLED)


def with_short_axes_split(
    apply: Callable[[list[Rules], ClosedJaxpr], ClosedJaxpr], program: ClosedJaxpr
) -> ClosedJaxpr:
    if not contains(program, _reads_short_axis):
        return program
    spelled_out = apply([PREPARATION], program)
    split = apply([SPLITTING], spelled_out)
    return spelled_out if split is spelled_out else with_row_blocks(without_dead_code(split)[0])
