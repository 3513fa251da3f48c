"""Running attention that is written out, and any derivative of it, on a few rows of one head at a time.

The operations stay the same, but the scores are never whole in memory. What needs them later, as a gradient does, gets
a loop of its own that computes them again.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program, contains
from mini_jax._core.primitive import Target
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import Shape, is_static
from mini_jax._passes.cpu import score_regions
from mini_jax._passes.cpu.score_regions import Region, axes_of, can_be_tiled, makes_scores, regions_in
from mini_jax._passes.driver import Node, Rules, Run, Scope
from mini_jax._passes.simplification import COMMON_SUBEXPRESSIONS
from mini_jax._passes.splits import Splits
from mini_jax._staged.call import CallPrimitive, fused_p
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._staged.spmd.manual import ManualRegion, shard_map_p

_TILE = 2**20  # Scores. Half as many take a tenth longer, in starting threads.
_FEWEST_ROWS = 128  # With fewer, adding up the gradients of all keys takes longer than the tile itself.
_LONGEST_RECIPE = 32  # Equations, of a mask or bias that is made again for each tile rather than stored.
_CHEAP = {
    *(ops.iota_p, ops.broadcast_in_dim_p, ops.reshape_p, ops.transpose_p, ops.convert_element_type_p, ops.select_n_p),
    *(ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge, ops.and_, ops.or_, ops.not_),
    *(ops.add, ops.sub, ops.mul, ops.neg, ops.abs, ops.max, ops.min),
}

# For each axis that a loop cuts, which axis of a value or of an equation that is, if it has one.
Window = tuple[int | None, ...]
Tile = tuple[Any, Window]


def _steps(region: Region) -> dict[int, int]:
    """Returns a tile's size along each axis of the scores that is cut: those of the batch, and one of the rows."""
    shape, batch = region.scores.outvars[0].aval.shape, len(region.scores.params["dimension_numbers"][1][0])
    steps = {axis: 1 for axis in region.cuts if axis < batch}
    if rows := [axis for axis in region.cuts if axis >= batch]:
        axis = max(rows, key=shape.__getitem__)
        row = math.prod([size for i, size in enumerate(shape) if i != axis and i not in steps])
        if (count := -(-shape[axis] // max(_TILE // row, _FEWEST_ROWS))) > 1:
            steps[axis] = -(-shape[axis] // count)
    return steps


def _recipes(eqns: Sequence[JaxprEqn]) -> dict[Any, JaxprEqn]:
    """Returns the equations of the large values that are cheaply made from smaller ones."""
    found, lengths = {}, dict[Any, int]()
    for eqn in eqns:
        if eqn.primitive in _CHEAP and can_be_tiled(eqn):
            size, length = eqn.outvars[0].aval.size, 1 + sum([lengths.get(atom, 0) for atom in eqn.invars])
            is_grown = all(atom in found or atom.aval.size < size for atom in eqn.invars)
            if is_grown and size >= score_regions.LEAST_PER_HEAD and length <= _LONGEST_RECIPE:
                found[eqn.outvars[0]], lengths[eqn.outvars[0]] = eqn, length
    return found


def _operand_tiles(eqn: JaxprEqn, window: Window) -> list[Tile]:
    every = [axes_of(eqn, position) for position in range(len(eqn.invars))]
    return [
        (atom, tuple([axes.index(own) if own is not None and own in axes else None for own in window]))
        for atom, axes in zip(eqn.invars, every)
    ]


def _is_summed(tile: Tile, cut: int) -> bool:
    """Whether a result is a sum along one of the axes that are cut."""
    return (axis := tile[1][cut]) is not None and axis >= tile[0].aval.ndim


def _stored_in(tile: Tile) -> Any:
    is_partial = any(_is_summed(tile, cut) for cut in range(len(tile[1])))
    return ops.accumulator(tile[0].aval.dtype) if is_partial else tile[0].aval.dtype


class _Loop:
    """Computes some results of a region. `made` has the equations that it may run; all else is an input."""

    def __init__(
        self, region: Region, results: Sequence[Var], made: dict[Any, JaxprEqn], order: dict[JaxprEqn, int]
    ) -> None:
        steps = _steps(region)
        self.sizes = [region.scores.outvars[0].aval.shape[axis] for axis in steps]
        self.steps = list(steps.values())
        self.results: list[Tile] = [(var, tuple([region.cuts[axis][made[var]] for axis in steps])) for var in results]
        found: dict[Tile, Any] = {}
        waiting = list(self.results)
        while waiting:
            if (tile := waiting.pop()) not in found:
                eqn = made.get(tile[0])
                operands = _operand_tiles(eqn, tile[1]) if eqn else []
                if eqn and eqn.primitive is ops.reshape_p and operands[0][1].count(None) > tile[1].count(None):
                    eqn, operands = None, []  # It joins or divides an axis that is cut.
                found[tile] = eqn and (eqn, operands)
                waiting += operands
        self.read = [tile for tile, recipe in found.items() if not recipe]
        self.inputs = list(dict.fromkeys([atom for atom, _ in self.read]))
        self.work: list[Any] = [(tile, *recipe) for tile, recipe in found.items() if recipe]
        self.work.sort(key=lambda item: order[item[1]])

    def shape(self, tile: Tile, depth: int | None = None) -> Shape:
        """Returns the shape of a value that the first axes, or all, have been cut along."""
        steps = dict(zip(tile[1][:depth], self.steps))
        return tuple([steps.get(axis, size) for axis, size in enumerate(tile[0].aval.shape)])

    def one_tile(self, inputs: Sequence[Array], starts: Sequence[Array], repeated: Array) -> list[Array]:
        """The last tile of rows may begin with some that are `repeated`, which sums must leave out."""

        def new_rows(x: Array, axis: Any) -> Array:
            return ops.select(ops.ge(ops.iota(dtypes.int32, x.shape, axis), repeated), x, 0)

        values = dict(zip(self.read, inputs))
        for tile, eqn, tiles in self.work:
            operands = [values[operand] for operand in tiles]
            params = eqn.params | {name: self.shape(tile) for name in ("shape", "new_sizes") if name in eqn.params}
            if _is_summed(tile, -1) and self.sizes[-1] % self.steps[-1]:
                operands = [new_rows(x, window[-1]) for x, (_, window) in zip(operands, tiles)]
            if (dtype := _stored_in(tile)) != tile[0].aval.dtype and eqn.primitive is ops.dot_general_p:
                params["preferred_element_type"] = dtype
            elif dtype != tile[0].aval.dtype:
                operands = [ops.convert(operands[0], dtype)]
            if eqn.primitive is ops.iota_p and (axis := params["dimension"]) in tile[1]:
                places = ops.add(ops.iota(dtypes.int32, params["shape"], axis), starts[tile[1].index(axis)])
                values[tile] = ops.convert(places, params["dtype"])
            else:
                values[tile] = eqn.primitive.bind(*operands, **params)
        return [values[tile] for tile in self.results]

    def tiles(self, inputs: Sequence[Array], outer: Sequence[Array] = ()) -> list[Array]:
        """Loops over the heads, and within that over the rows, so that a head's operands are gathered only once."""
        depth, last = len(outer), len(self.steps) - 1
        axes = range(depth, last if depth < last else last + 1)
        counts = [-(-self.sizes[axis] // self.steps[axis]) for axis in axes]

        def step(count: Array, *wholes: Array) -> list[Array]:
            places = [ops.rem(ops.div(count, math.prod(counts[i + 1 :])), n) for i, n in enumerate(counts)]
            firsts = [ops.mul(place, self.steps[axis]) for place, axis in zip(places, axes)]
            starts = [ops.min(first, self.sizes[axis] - self.steps[axis]) for first, axis in zip(firsts, axes)]

            def corner(tile: Tile) -> list[Array]:
                known = dict(zip(tile[1][depth:], starts))
                return [known.get(axis, ops.scalar(0, dtypes.int32)) for axis in range(tile[0].aval.ndim)]

            def part(x: Array, tile: Tile) -> Array:
                shape = self.shape(tile, axes.stop)
                return x if x.shape == shape else ops.dynamic_slice(x, corner(tile), shape)

            def updated(whole: Array, x: Array, tile: Tile) -> Array:
                x = ops.add(part(whole, tile), x) if any(_is_summed(tile, axis) for axis in axes) else x
                return ops.dynamic_update_slice(whole, x, corner(tile))

            parts, known = list(map(part, inputs, self.read)), [*outer, *starts]
            found = (
                self.tiles(parts, known) if depth < last else self.one_tile(parts, known, ops.sub(firsts[0], starts[0]))
            )
            return [ops.add(count, 1), *map(updated, wholes, found, self.results)]

        wholes = [ops.full(self.shape(tile, depth), 0, _stored_in(tile)) for tile in self.results]
        return scan_flat(step, [ops.scalar(0, dtypes.int32), *wholes], [], math.prod(counts))[1:]

    def run(self, *inputs: Array) -> list[Array]:
        given = dict(zip(self.inputs, inputs))
        wholes = self.tiles([given[atom] for atom, _ in self.read])
        return [ops.convert(x, var.aval.dtype, var.aval.weak_type) for x, (var, _) in zip(wholes, self.results)]

    def equation(self, like: JaxprEqn) -> JaxprEqn:
        params = {"jaxpr": trace_rule(self.run, [atom.aval for atom in self.inputs]), "name": "tiles"}
        return like.replace(
            primitive=fused_p, invars=self.inputs, outvars=[var for var, _ in self.results], params=params
        )


def _stages(eqns: Sequence[JaxprEqn], regions: Sequence[Region]) -> dict[JaxprEqn, int]:
    """Returns, for each equation, how many loops must run one after another before it can."""
    owners = {eqn: region for region in regions for eqn in region.eqns}
    stages, producers, last_effect = dict[JaxprEqn, int](), dict[Any, JaxprEqn](), 0
    for eqn in eqns:
        inner = owners[eqn].inner if eqn in owners else ()
        waits = [stages[p] + (p in owners and atom not in inner) for atom in eqn.invars if (p := producers.get(atom))]
        stages[eqn] = max([last_effect if eqn.effects else 0, *waits])
        last_effect = stages[eqn] if eqn.effects else last_effect
        producers.update(dict.fromkeys(eqn.outvars, eqn))
    return stages


def _tiled(program: ClosedJaxpr) -> ClosedJaxpr:
    eqns, regions = program.eqns, [region for region in regions_in(program) if _steps(region)]
    if not regions:
        return program
    stages, order = _stages(eqns, regions), {eqn: i for i, eqn in enumerate(eqns)}
    taken = set().union(*[region.eqns for region in regions])
    others, inner = [eqn for eqn in eqns if eqn not in taken], set().union(*[region.inner for region in regions])
    wanted = {*program.jaxpr.outvars, *[x for eqn in eqns for x in eqn.invars if eqn not in taken or x not in inner]}
    recipes, loops = _recipes(others), []
    for region in regions:
        by_stage: dict[int, dict[Any, JaxprEqn]] = collections.defaultdict(dict)
        for eqn in sorted(region.eqns, key=order.__getitem__):
            by_stage[stages[eqn]][eqn.outvars[0]] = eqn
        large = {eqn.outvars[0]: eqn for eqn in region.eqns if region.is_large(eqn.outvars[0])}
        # Later loops come first, since they read the small values of earlier ones.
        for stage in sorted(by_stage, reverse=True):
            if results := [var for var in by_stage[stage] if var in wanted]:
                loop = _Loop(region, results, recipes | large | by_stage[stage], order)
                wanted.update(loop.inputs)
                loops.append(loop.equation(by_stage[stage][results[0]]))
                stages[loops[-1]] = stage
    return without_dead_code(program.with_parts(eqns=sorted(others + loops, key=stages.__getitem__)))[0]


_OPENING = Rules("calls that pass scores")


@_OPENING.rule(CallPrimitive)
def inline_large_call(node: Node) -> ClosedJaxpr | None:
    is_large = any(is_static(x.size) and x.size >= score_regions.LEAST_SCORES for x in (*node.avals, *node.out))
    return node.primitive.inlined(node.target, **node.params) if is_large and not node.scope.is_partitioned else None


@cached_on_program
def _tiled_throughout(program: ClosedJaxpr, is_partitioned: bool) -> ClosedJaxpr:
    def visit(eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive.map_programs is None:
            return eqn
        is_local = eqn.primitive is shard_map_p and ManualRegion.of(eqn.params).inner.are_all_axes_manual
        return eqn.replace(
            params=eqn.primitive.map_programs(
                lambda p: _tiled_throughout(p, is_partitioned and not is_local), eqn.params
            )
        )

    if not contains(program, makes_scores):
        return program
    program = program.with_parts(eqns=list(map(visit, program.eqns)))
    return program if is_partitioned else _tiled(program)  # A loop over a divided axis would gather it.


def with_tiles(program: ClosedJaxpr, target: Target, is_partitioned: bool) -> ClosedJaxpr:
    if not contains(program, makes_scores):
        return program
    opened = Run([_OPENING, COMMON_SUBEXPRESSIONS], target).rewrite(program, Scope(is_partitioned), Splits())[0]
    return _tiled_throughout(without_dead_code(opened)[0], is_partitioned)
