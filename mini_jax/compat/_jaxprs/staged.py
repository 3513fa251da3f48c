"""The primitives that hold programs: calls, loops, branches, folds and solves."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._base.context import state
from mini_jax._base.util import cut, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, Var, cached_on_program, map_subprograms
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import lift_tracers
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.mesh import NO_MESH
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._staged.call import Fused, Staged
from mini_jax._staged.checkpoint import checkpoint_p
from mini_jax._staged.custom.solves import linear_call_p, linear_solve_p
from mini_jax._staged.jit.dispatch import jit_p
from mini_jax._staged.spmd.manual import ManualRegion, shard_map_p
from mini_jax.compat._flat_trees import nones, pack
from mini_jax.compat._jaxprs.programs import own, shown, shown_open
from mini_jax.compat._jaxprs.table import (
    BINDINGS,
    IS_RECENT,
    REWRITES,
    SPELLINGS,
    JaxOnly,
    Spelled,
    program_of,
    verbatim,
)
from mini_jax.lax._compiler import _composite_p

# Unless it has a rule below, only the programs differ.
SPELLINGS[Staged] = lambda primitive, /, *args, **params: Spelled(primitive, args, map_subprograms(shown, params))
BINDINGS[Staged] = lambda primitive, /, *args, **params: primitive.bind(*args, **map_subprograms(own, params))


# Calls.


class UnspecifiedValue:
    """A sharding that the compiler chooses."""

    def __repr__(self) -> str:
        return "UnspecifiedValue"


UNSPECIFIED = UnspecifiedValue()


def jit_of(name: str, program: ClosedJaxpr, args: Sequence[Any], **more: Any) -> Spelled:
    """Returns the call of a program in JAX's form. Our constraints on shardings are equations around it."""
    ins, outs = len(args), len(program.outvars)
    params = {
        "jaxpr": program, "name": name, "in_shardings": (UNSPECIFIED,) * ins, "out_shardings": (UNSPECIFIED,) * outs,
        "in_layouts": (None,) * ins, "out_layouts": (None,) * outs, "donated_invars": (False,) * ins,
        "ctx_mesh": NO_MESH, "keep_unused": False, "inline": False, "compiler_options_kvs": (),
    }  # fmt: skip
    return Spelled(jit_p, args, params | more)


@SPELLINGS(jit_p, Fused)
def _jit(_: Any, *args: Any, jaxpr: ClosedJaxpr, name: str, options: tuple = (), **more: Any) -> Spelled:
    return jit_of(name, shown(jaxpr, name), args, compiler_options_kvs=options, **more)


def _constrained(values: Sequence[Array], shardings: Sequence[Any], layouts: Sequence[Any]) -> list[Array]:
    if any(layout is not None for layout in layouts):
        raise NotImplementedError("jit_p is bound without layouts; give them to jit itself.")
    stated = {i: sharding for i, sharding in enumerate(shardings) if sharding not in (None, UNSPECIFIED)}
    return [lax.with_sharding_constraint(x, stated[i]) if i in stated else x for i, x in enumerate(values)]


@BINDINGS(jit_p)
def _bind_jit(primitive: Primitive, *args: Array, jaxpr: ClosedJaxpr, **params: Any) -> list[Array]:
    """What is donated, kept or inlined, and the mesh around the call, change no result of an inner `jit`."""
    program, tracers = lift_tracers(own(jaxpr))
    operands = _constrained(args, params.get("in_shardings", ()), params.get("in_layouts", ()))
    ours = {"name": params["name"], "options": params.get("compiler_options_kvs"), "placement": params.get("placement")}
    results = primitive.bind(*tracers, *operands, jaxpr=program, **{k: v for k, v in ours.items() if v or k == "name"})
    return _constrained(results, params.get("out_shardings", ()), params.get("out_layouts", ()))


def _bind_remat(*args: Array, jaxpr: Jaxpr, prevent_cse: Any, **params: Any) -> list[Array]:
    return checkpoint_p.bind(*args, jaxpr=own(jaxpr), prevent_cse=any(tree.leaves(prevent_cse)), **params)


remat_p = JaxOnly("remat2", _bind_remat, multiple_results=True)


@SPELLINGS(checkpoint_p)
def _remat(_: Any, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> Spelled:
    program, consts = shown_open(jaxpr)
    return Spelled(remat_p, [*consts, *args], params | {"jaxpr": program})


@SPELLINGS(shard_map_p)
def _shard_map(
    primitive: Primitive, *args: Any, jaxpr: ClosedJaxpr, in_specs: tuple, manual_axes: tuple, **params: Any
) -> Spelled:
    with ManualRegion.of(params | {"manual_axes": manual_axes}).entered():
        program, consts = shown_open(jaxpr)
    params |= {"in_specs": (PartitionSpec(),) * len(consts) + in_specs, "newly_manual_axes": frozenset(manual_axes)}
    return Spelled(primitive, [*consts, *args], params | {"jaxpr": program})


@BINDINGS(shard_map_p)
def _bind_shard_map(primitive: Primitive, *args: Array, jaxpr: Jaxpr, newly_manual_axes: Any, **params: Any) -> Any:
    params["manual_axes"] = tuple([name for name in params["mesh"].axis_names if name in newly_manual_axes])
    with ManualRegion.of(params).entered():
        program = own(jaxpr)
    return primitive.bind(*args, jaxpr=program, **params)


_DECOMPOSITION = "call_jaxpr" if IS_RECENT else "jaxpr"


@SPELLINGS(_composite_p)
def _composite(primitive: Primitive, *args: Any, jaxpr: ClosedJaxpr, name: str, attributes: tuple) -> Spelled:
    """The attributes stay StableHLO text, among which is the version."""
    version = int(dict(attributes)["version"].split()[0])
    return Spelled(
        primitive, args, {_DECOMPOSITION: shown(jaxpr), "name": name, "attributes": attributes, "version": version}
    )


@BINDINGS(_composite_p)
def _bind_composite(
    primitive: Primitive, *args: Array, attributes: tuple, version: int, name: str, **params: Any
) -> Any:
    attributes = tuple((dict(attributes) | {"version": f"{version} : i32"}).items())
    return primitive.bind(*args, jaxpr=own(params[_DECOMPOSITION]), name=name, attributes=attributes)


# Several programs in one equation. Ours share their constants, and each of JAX's has its own.


@cached_on_program
def _with_own_constants(program: ClosedJaxpr, count: int) -> tuple[ClosedJaxpr, list[bool]]:
    read = {*program.outvars, *(atom for eqn in program.eqns for atom in eqn.invars)}
    used = [var in read for var in program.invars[:count]]
    return shown(program.with_parts(invars=pick(used, program.invars) + program.invars[count:])), used


def _apart(programs: Sequence[ClosedJaxpr | None], args: Sequence[Any], count: int) -> tuple[list, list[int], list]:
    """Returns the programs in JAX's form, how many constants each takes, and the operands for them all."""
    parts = [(None, []) if program is None else _with_own_constants(program, count) for program in programs]
    consts = [x for _, used in parts for x in pick(used, args)]
    return [program for program, _ in parts], [sum(used) for _, used in parts], [*consts, *args[count:]]


@cached_on_program
def _among_constants(program: ClosedJaxpr, avals: tuple, start: int, count: int) -> ClosedJaxpr:
    mine, rest = cut(program.invars, count)
    return program.with_parts(invars=[*map(Var, avals[:start]), *mine, *map(Var, avals[start + count :]), *rest])


def _together(programs: Sequence[Any], counts: Sequence[int], args: Sequence[Array]) -> Iterator[Any]:
    """Undoes `_apart`, for the same operands."""
    avals = tuple([x.aval for x in args[: sum(counts)]])
    for program, start, count in zip(programs, itertools.accumulate(counts, initial=0), counts):
        yield program and _among_constants(own(program), avals, start, count)


@SPELLINGS(lax.while_p)
def _while(primitive: Primitive, *args: Any, cond_jaxpr: Any, body_jaxpr: Any, num_consts: int) -> Spelled:
    (cond, body), counts, operands = _apart([cond_jaxpr, body_jaxpr], args, num_consts)
    params = {"cond_jaxpr": cond, "cond_nconsts": counts[0], "body_jaxpr": body, "body_nconsts": counts[1]}
    return Spelled(primitive, operands, params)


@BINDINGS(lax.while_p)
def _bind_while(
    primitive: Primitive, *args: Array, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[Array]:
    cond, body = _together([cond_jaxpr, body_jaxpr], [cond_nconsts, body_nconsts], args)
    return primitive.bind(*args, cond_jaxpr=cond, body_jaxpr=body, num_consts=cond_nconsts + body_nconsts)


@SPELLINGS(lax.scan_p)
def _scan(primitive: Primitive, *args: Any, jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, **how: Any) -> Spelled:
    groups: dict[str, Any] = {"num_consts": num_consts, "num_carry": num_carry}
    if IS_RECENT:
        ins, outs = cut(args, num_consts, num_carry), cut(jaxpr.outvars, num_carry)
        groups = {
            name: pack([nones(len(part)) for part in parts]) for name, parts in (("ft_in", ins), ("ft_out", outs))
        }
    return Spelled(primitive, args, {"jaxpr": shown(jaxpr), **groups, **how})


@BINDINGS(lax.scan_p)
def _bind_scan(primitive: Primitive, *args: Array, jaxpr: ClosedJaxpr, **params: Any) -> list[Array]:
    if "ft_in" in params:
        (consts, carry, _), _ = params.pop("ft_in").unpack(), params.pop("ft_out")
        params |= {"num_consts": len(consts), "num_carry": len(carry)}
    return primitive.bind(*args, jaxpr=own(jaxpr), **params)


class LinearSolveParts(NamedTuple):
    """Something for each program of `custom_linear_solve`."""

    matvec: Any
    vecmat: Any
    solve: Any
    transpose_solve: Any


@SPELLINGS(linear_solve_p)
def _linear_solve(primitive: Primitive, *args: Any, maps: tuple, inverses: tuple, num_consts: int) -> Spelled:
    programs, counts, operands = _apart([*inverses, None][:2] + [*maps, None][:2], args, num_consts)
    return Spelled(
        primitive, operands, {"jaxprs": LinearSolveParts(*programs), "const_lengths": LinearSolveParts(*counts)}
    )


@BINDINGS(linear_solve_p)
def _bind_linear_solve(primitive: Primitive, *args: Array, jaxprs: Sequence[Any], const_lengths: Sequence[int]) -> Any:
    programs, count = tuple(_together(jaxprs, const_lengths, args)), 1 if jaxprs[3] is None else 2
    return primitive.bind(*args, inverses=programs[:count], maps=programs[2:][:count], num_consts=sum(const_lengths))


@SPELLINGS(linear_call_p)
def _linear_call(primitive: Primitive, *args: Any, maps: tuple, inverses: tuple, num_consts: int) -> Spelled:
    params = {"callee": shown(maps[0]), "transpose_thunk": lambda: (shown(maps[1]), [])}
    return Spelled(primitive, args, params | {"num_callee_consts": 0, "num_res": num_consts})


@BINDINGS(linear_call_p)
def _bind_linear_call(
    primitive: Primitive, *args: Array, callee: Any, transpose_thunk: Callable, num_callee_consts: int, num_res: int
) -> list[Array]:
    transposed, consts = transpose_thunk()
    operands = [*args[:num_callee_consts], *consts, *args[num_callee_consts:]]
    maps = tuple(_together([callee, transposed], [num_callee_consts, len(consts)], operands))
    return primitive.bind(*operands, maps=maps, inverses=(), num_consts=num_callee_consts + len(consts) + num_res)


# Branches.


def _platform_index(*, platforms: tuple) -> Array:
    branches = tuple([program_of(lambda i=i: ops.scalar(i, dtypes.int32), []) for i in range(len(platforms))])
    return lax.cond_p.bind(ops.scalar(0, dtypes.int32), branches=branches, platforms=platforms)[0]


platform_index_p = JaxOnly("platform_index", _platform_index)


@REWRITES(lax.cond_p)
def _by_platform(primitive: Primitive, index: ShapedArray, *avals: Any, platforms: Any = None, **params: Any) -> Any:
    """Ours ignores its index if the platform chooses, but a reader does not."""

    def choose(_: Array, *args: Array) -> list[Array]:
        chosen = verbatim(Spelled(platform_index_p, [], {"platforms": platforms}), [index])
        return state.trace.stage(primitive, [*chosen, *args], params | {"branches_platforms": platforms})

    return None if platforms is None else choose


@BINDINGS(lax.cond_p)
def _bind_cond(primitive: Primitive, *args: Array, branches: Sequence[Any], branches_platforms: Any = None) -> Any:
    platforms = {} if branches_platforms is None else {"platforms": branches_platforms}
    return primitive.bind(*args, branches=tuple(map(own, branches)), **platforms)


# Folds.


@SPELLINGS(lax.reduce_p)
def _reduce(primitive: Primitive, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> Spelled:
    return Spelled(primitive, args, params | {"jaxpr": shown(jaxpr), "computation": shown(jaxpr).__call__})


@BINDINGS(lax.reduce_p)
def _bind_reduce(primitive: Any, *args: Array, jaxpr: ClosedJaxpr, computation: Callable, dimensions: tuple) -> Any:
    return primitive(*cut(args, len(args) // 2), own(jaxpr), dimensions=tuple(sorted(dimensions)))


@SPELLINGS(lax.reduce_window_p)
def _reduce_window(primitive: Primitive, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> Spelled:
    return Spelled(primitive, args, params | {"jaxpr": shown(jaxpr).jaxpr, "consts": tuple(shown(jaxpr).consts)})


@BINDINGS(lax.reduce_window_p)
def _bind_reduce_window(primitive: Any, *args: Array, jaxpr: Jaxpr, consts: tuple, **window: Any) -> list[Array]:
    return primitive(*cut(args, len(args) // 2), own(ClosedJaxpr(jaxpr, consts) if consts else jaxpr), **window)
