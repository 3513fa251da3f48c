"""Finding the scores of attention in any spelling: a large product of thin operands, and all that is made from it."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var
from mini_jax._core.types import Shape, is_static
from mini_jax._ops.contraction import both_roles
from mini_jax._ops.families import Elementwise
from mini_jax._passes.uses import users

LEAST_SCORES = 2**23  # Of all heads. Half as many stay in the cache, and take up to a third longer in tiles.
LEAST_PER_HEAD = 2**18  # Work on fewer at a time leaves the second core idle.
_SHORTEST = 128  # With fewer queries or keys, the scores are hardly larger than the operands.
_WIDEST_HEAD = 256  # Wider products cost more to compute again than to store.

# An equation's own axes are those of its result, followed by those that it sums over or reduces.
# For each axis of an operand, which of those it runs along, if any.
Axes = list[int | None]

_REARRANGING = ops.transpose_p, ops.reshape_p, ops.broadcast_in_dim_p
_ONE_TO_ONE = ops.convert_element_type_p, ops.copy_p, ops.reduce_precision_p


def are_long(queries: Any, keys: Any) -> bool:
    return is_static(queries, keys) and min(queries, keys) >= _SHORTEST and queries * keys >= LEAST_PER_HEAD


def makes_scores(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not ops.dot_general_p:
        return False
    out, avals = eqn.outvars[0].aval, [atom.aval for atom in eqn.invars]
    if out.kind != "f" or not is_static(out.size, avals[0].size) or out.size < LEAST_SCORES:
        return False
    roles = both_roles(avals[0], avals[1], eqn.params["dimension_numbers"])
    (_, queries, width), (_, keys, _) = (
        [math.prod([x.shape[i] for i in axes]) for axes in r] for x, r in zip(avals, roles)
    )
    return are_long(queries, keys) and 0 < width <= min(_WIDEST_HEAD, queries, keys)


def can_be_tiled(eqn: JaxprEqn) -> bool:
    p = eqn.primitive
    is_known = isinstance(p, Elementwise | ops.Reduction) or p in (
        *_REARRANGING,
        *_ONE_TO_ONE,
        ops.dot_general_p,
        ops.iota_p,
    )
    return is_known and all(is_static(*x.aval.shape) and x.aval.kind != "x" for x in (*eqn.invars, *eqn.outvars))


def _kept_by_reshape(old: Shape, new: Shape) -> Axes:
    places = {(math.prod(new[:axis]), size): axis for axis, size in enumerate(new)}
    return [places.get((math.prod(old[:axis]), size)) for axis, size in enumerate(old)]


def axes_of(eqn: JaxprEqn, position: int) -> Axes:
    avals, out, params = [atom.aval for atom in eqn.invars], eqn.outvars[0].aval, eqn.params
    shape = avals[position].shape
    if eqn.primitive is ops.reshape_p:
        found = _kept_by_reshape(shape, out.shape)
    else:
        found = list(eqn.primitive.map_dims(position, avals, out, **params))
    ended = params["dimension_numbers"][0][position] if eqn.primitive is ops.dot_general_p else params.get("axes", ())
    for i, axis in enumerate(ended):
        found[axis] = out.ndim + i
    return [None if size == 1 else axis for axis, size in zip(found, shape)]


class Region(NamedTuple):
    """Connected equations, none of whose large values is used elsewhere."""

    scores: JaxprEqn  # The first of them.
    # For each axis of the scores along which the work can be cut, which of each equation's own axes that is.
    cuts: dict[int, dict[JaxprEqn, int]]
    eqns: set[JaxprEqn]
    inner: set[Var]  # The results that its other equations read directly.

    def is_large(self, var: Var) -> bool:
        return var.aval.size >= self.scores.outvars[0].aval.size


Link = tuple[JaxprEqn, JaxprEqn, int]  # A producer, a consumer, and the operand's position.


def _links(eqns: Sequence[JaxprEqn]) -> dict[JaxprEqn, list[Link]]:
    """Joins what is computed from scores, up to the products that use them up.

    Small values, such as the sums of rows, belong to that only if large ones are computed from them in turn.
    """
    derived: dict[Any, tuple[JaxprEqn, int]] = {}  # Each value's producer, and the size of the scores behind it.
    candidates = []
    for eqn in eqns:
        sizes = [derived[atom][1] for atom in eqn.invars if atom in derived]
        if sizes and can_be_tiled(eqn):
            candidates.append(eqn)
            if eqn.primitive is not ops.dot_general_p:
                derived[eqn.outvars[0]] = eqn, min(sizes)
        elif makes_scores(eqn):
            derived[eqn.outvars[0]] = eqn, eqn.outvars[0].aval.size
    links: dict[JaxprEqn, list[Link]] = collections.defaultdict(list)
    for eqn in reversed(candidates):
        if eqn in links or any(x in derived and x.aval.size >= derived[x][1] for x in (*eqn.invars, *eqn.outvars)):
            for position, atom in enumerate(eqn.invars):
                if atom in derived:
                    for end in (link := (derived[atom][0], eqn, position))[:2]:
                        links[end].append(link)
    return links


def _walk(start: JaxprEqn, links: dict[JaxprEqn, list[Link]]) -> Iterator[Link]:
    """Yields each link that can be reached, after one that reaches either of its ends."""
    reached, waiting = {start}, [start]
    while waiting:
        for link in links[waiting.pop()]:
            yield link
            waiting += set(link[:2]) - reached
            reached.update(link[:2])


def _cut(scores: JaxprEqn, axis: int, links: Sequence[Link]) -> dict[JaxprEqn, int] | None:
    """Follows an axis through a region. It must run through every equation, and may end only in a last sum."""
    found = {scores: axis}
    for producer, consumer, position in links:
        axes = axes_of(consumer, position)
        if producer not in found:
            if found[consumer] not in axes:
                return None
            found[producer] = axes.index(found[consumer])
        own = axes[found[producer]] if found[producer] < len(axes) else None
        if own is None or found.setdefault(consumer, own) != own:
            return None
        if own >= consumer.outvars[0].aval.ndim and consumer.primitive not in (ops.dot_general_p, ops.reduce_sum):
            return None
    return found


def regions_in(program: ClosedJaxpr) -> Iterator[Region]:
    """Yields the regions that hold a softmax and a product with its weights."""
    links, done = _links(program.eqns), set[JaxprEqn]()
    for scores in program.eqns:
        if scores in done or scores not in links:
            continue
        own = list(_walk(scores, links))
        done |= (eqns := {eqn for link in own for eqn in link[:2]})
        region = Region(scores, {}, eqns, {producer.outvars[0] for producer, _, _ in own})
        consumers = {consumer.primitive for _, consumer, _ in own}
        if not consumers >= {ops.exp, ops.dot_general_p} or all(map(region.is_large, region.inner)):
            continue
        large = {eqn.outvars[0] for eqn in eqns if region.is_large(eqn.outvars[0])}
        if large <= region.inner and all(eqns.issuperset(users(program)[var]) for var in large):
            cuts = {axis: _cut(scores, axis, own) for axis in range(scores.outvars[0].aval.ndim)}
            yield region._replace(cuts={axis: cut for axis, cut in cuts.items() if cut})
