"""Linear maps with a stated transpose, and solvers that are differentiated through the equation they solve."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut
from mini_jax._core import tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.functions import Call
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Target
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, is_linear, is_nonzero, zero_for
from mini_jax._ops.families import Dims, batch_at
from mini_jax._sharding.mesh import ambient
from mini_jax._staged.bodies import share_constants
from mini_jax._staged.call import Checked, Staged
from mini_jax._staged.custom.custom_call import custom_jvp_call_p
from mini_jax._transforms.batching import Axis, batch_jaxpr
from mini_jax._transforms.derivatives import linear_transpose, linearize
from mini_jax._transforms.jvp import jvp

Pair = tuple[ClosedJaxpr, ...]  # A linear program, and then its transpose if that is known.


class _LinearCall(Staged):
    """Applies `maps[0]` to `(constants, b)`. It is linear in `b`, and may return auxiliary results after `x`.

    If it solves an equation, `inverses[0]` maps `x` back to `b`, and the derivative comes from that alone.
    """

    def infer(self, *avals: ShapedArray, maps: Pair, inverses: Pair, num_consts: int) -> list[ShapedArray]:
        self.check_operands(avals, maps[0].in_avals)
        return maps[0].out_avals

    def inlined(self, target: Target, *, maps: Pair, **params: Any) -> ClosedJaxpr:
        return maps[0]

    def jvp(
        self, primals: Sequence[Any], tangents: Sequence[Any], *, maps: Pair, inverses: Pair, num_consts: int
    ) -> tuple[Any, Any]:
        params = {"maps": maps, "inverses": inverses, "num_consts": num_consts}
        (consts, b), (const_tangents, b_tangents) = cut(primals, num_consts), cut(tangents, num_consts)
        outputs = self.bind(*primals, **params)
        totals = list(map(zero_for, outputs))
        count = len(b) if inverses else len(outputs)
        if any(map(is_nonzero, const_tangents)) and inverses:
            # From A x = b: A dx = db - dA x.
            _, drift = jvp(inverses[0], consts + outputs[:count], const_tangents + totals[:count])
            b_tangents = [ops.add_tangents(t, d if type(d) is Zero else ops.neg(d)) for t, d in zip(b_tangents, drift)]
        elif any(map(is_nonzero, const_tangents)):
            _, totals = jvp(maps[0], primals, const_tangents + list(map(zero_for, b)))
        if any(map(is_nonzero, b_tangents)):
            mapped = self.bind(*consts, *map(ops.instantiate, b_tangents), **params)
            totals[:count] = map(ops.add_tangents, totals, mapped[:count])
        return outputs, totals

    def transpose(
        self, cotangents: Sequence[Any], *args: Any, maps: Pair, inverses: Pair, num_consts: int
    ) -> list[Any]:
        if len(maps) < 2:
            raise TypeError(
                "custom_linear_solve needs transpose_solve, or symmetric=True, to be differentiated in reverse."
            )
        if any(map(is_linear, args[:num_consts])):
            raise NotImplementedError(
                f"{self.name} is linear only in its last operands, so it cannot be transposed in the others."
            )
        operands = [*args[:num_consts], *map(ops.instantiate, cotangents[: len(maps[1].in_avals) - num_consts])]
        cts = self.bind(*operands, maps=maps[::-1], inverses=inverses[::-1], num_consts=num_consts)
        return [None] * num_consts + cts[: len(args) - num_consts]

    def batch_over(
        self, axis: Axis, args: Sequence[Any], dims: Dims, *, maps: Pair, inverses: Pair, num_consts: int
    ) -> tuple[Any, Any]:
        def batched(program: ClosedJaxpr) -> ClosedJaxpr:
            in_dims = [*dims[:num_consts], *[0] * (len(program.in_avals) - num_consts)]
            return batch_jaxpr(program, axis, in_dims, [True] * len(program.out_avals))[0]

        b = [batch_at(x, dim, axis.size) for x, dim in zip(args[num_consts:], dims[num_consts:])]
        params = {
            "maps": tuple(map(batched, maps)),
            "inverses": tuple(map(batched, inverses)),
            "num_consts": num_consts,
        }
        outputs = self.bind(*args[:num_consts], *b, **params)
        return outputs, [0] * len(outputs)

    def checked(self, checker: Any, *args: Any, **params: Any) -> Checked:
        plain = self.map_programs(lambda program: checker.unchecked(program) if program.effects else program, params)
        return checker.aside(params["maps"][0], args), self.bind(*args, **plain)

    def confined(self, confiner: Any, active: Any, *args: Any, num_consts: int, **pairs: Pair) -> list[Any]:
        params = {name: tuple([confiner.program(p, active) for p in pair]) for name, pair in pairs.items()}
        return self.bind(active, *args, num_consts=num_consts + 1, **params)


linear_call_p, linear_solve_p = _LinearCall("linear_call"), _LinearCall("custom_linear_solve")


def _trace_like(
    caller: str, role: str, fun: Callable, args: Sequence[Any], model: Any, has_aux: bool = False
) -> tuple[ClosedJaxpr, Any]:
    """Traces a function whose result, apart from any auxiliary half, must be typed like `model`."""
    call = Call(caller, fun, args)
    program = trace_to_jaxpr(call.flat, [x.aval for x in call.arrays()], f"{caller}'s {role}")
    found, (leaves, expected) = call.out_tree, tree.flatten(model)
    if has_aux:
        if len(found.children()) != 2:
            raise ValueError(f"{caller}: with has_aux=True, {role} must return a pair, (solution, aux).")
        found = found.children()[0]
    if found != expected:
        raise TypeError(f"{caller}: {tree.difference(found, expected, f'the result of {role}', 'what it must match')}.")
    for path, x, aval in zip(tree.leaf_paths(found, "result"), leaves, program.out_avals):
        if not x.aval.matches(aval):
            raise (TypeError if x.shape == aval.shape else ValueError)(
                f"{caller}: the {path} of {role} is {aval}, but must be {x.aval}."
            )
    return program, call.out_tree


def _varying_with(name: str, equation: Callable, given: Any) -> Any:
    """Inside `shard_map`, devices whose equations differ have their own unknowns, even if they start alike."""
    if not ambient().checked:
        return given
    given, arrays = _as_arrays(name, given)
    sides = trace_to_jaxpr(Call(name, equation, [given]).flat, [x.aval for x in arrays], name).out_avals
    axes = [axis for side in sides for axis in side.vma]
    return tree.map(lambda x: ops.pvary(x, axes), given)


def _as_arrays(caller: str, value: Any) -> tuple[Any, list[Array]]:
    leaves, treedef = tree.flatten(value)
    arrays = [to_array(x, f"{caller}: each leaf") for x in leaves]
    return treedef.unflatten(arrays), arrays


@api_boundary
def linear_call(fun: Callable, fun_transpose: Callable, residual_args: Any, linear_args: Any) -> Any:
    """Returns `fun(residual_args, linear_args)`, whose transpose is `fun_transpose(residual_args, cotangent)`."""
    linear_args, arrays = _as_arrays("linear_call", linear_args)
    call = Call("linear_call", lambda x: fun(residual_args, x), [linear_args])
    forward = trace_to_jaxpr(call.flat, [x.aval for x in arrays], call.title)
    cotangent = call.out_tree.unflatten(map(ops.zeros, forward.out_avals))
    backward, _ = _trace_like(
        "linear_call", "fun_transpose", lambda y: fun_transpose(residual_args, y), [cotangent], linear_args
    )
    maps, consts = share_constants([forward, backward])
    return call.out_tree.unflatten(linear_call_p.bind(*consts, *arrays, maps=maps, inverses=(), num_consts=len(consts)))


@api_boundary
def custom_linear_solve(
    matvec: Callable,
    b: Any,
    solve: Callable,
    transpose_solve: Callable | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """Returns `x` with `matvec(x) == b`, as `solve(matvec, b)` finds it. Derivatives come from that equation.

    Reverse mode needs `transpose_solve(vecmat, b)`, or `symmetric=True`. With `has_aux`, the solvers return
    `(x, aux)`, and so does this.
    """
    name = "custom_linear_solve"
    b, arrays = _as_arrays(name, _varying_with(name, matvec, b))
    pairs = [("solve", solve, matvec)]
    if symmetric or transpose_solve is not None:
        vecmat = matvec if symmetric else lambda y: linear_transpose(matvec, b)(y)[0]
        pairs.append(("transpose_solve", transpose_solve or solve, vecmat))
    inverses = [_trace_like(name, "matvec", product, [b], b)[0] for _, _, product in pairs]
    solvers = [
        _trace_like(name, role, functools.partial(solver, product), [b], b, has_aux) for role, solver, product in pairs
    ]
    programs, consts = share_constants([program for program, _ in solvers] + inverses)
    params = {"maps": programs[: len(pairs)], "inverses": programs[len(pairs) :], "num_consts": len(consts)}
    return solvers[0][1].unflatten(linear_solve_p.bind(*consts, *arrays, **params))


@api_boundary
def custom_root(
    f: Callable, initial_guess: Any, solve: Callable, tangent_solve: Callable, has_aux: bool = False
) -> Any:
    """Returns `x` with `f(x) == 0`, as `solve(f, initial_guess)` finds it. Derivatives come from that equation.

    `tangent_solve(g, y)` must solve `g(x) == y` for the linearisation `g` of `f`; for a scalar it is `y / g(1.0)`.
    With `has_aux`, `solve` returns `(x, aux)`, and so does this.
    """
    name = "custom_root"
    guess, arrays = _as_arrays(name, _varying_with(name, f, initial_guess))
    equation, _ = _trace_like(name, "f", f, [guess], guess)
    search, out_tree = _trace_like(name, "solve", functools.partial(solve, f), [guess], guess, has_aux)
    newton, _ = _trace_like(
        name, "tangent_solve", lambda x, y: tangent_solve(linearize(f, x)[1], y), [guess, guess], guess
    )
    (equation, search, newton), consts = share_constants([equation, search, newton])
    count = len(arrays)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs = custom_jvp_call_p.apply(search, rule, primals, name, ())
        at_root, zeros = [*primals[: len(consts)], *outputs[:count]], list(map(zero_for, outputs))
        _, drift = jvp(equation, at_root, [*tangents[: len(consts)], *zeros[:count]])
        if any(map(is_nonzero, drift)):
            zeros[:count] = map(ops.neg, newton(*at_root, *map(ops.instantiate, drift)))
        return outputs, zeros

    return out_tree.unflatten(custom_jvp_call_p.apply(search, rule, [*consts, *arrays], name, ()))
