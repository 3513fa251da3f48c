"""`sparse_jacobian` and `sparse_hessian`."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax._base import context
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import BoundedCache, cut, like, merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, ArrayImpl, to_array
from mini_jax._core.functions import as_argnums, check_callable, flatten_result
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Var, contains
from mini_jax._core.sharing import distinct
from mini_jax._core.staging import StagedTracer, lift_constants, lift_tracers, trace_to_jaxpr
from mini_jax._core.structure import program_key
from mini_jax._core.types import is_static
from mini_jax._staged.call import fused_p
from mini_jax._staged.custom.custom_call import CustomCall
from mini_jax._transforms.derivatives import Differentiated
from mini_jax._transforms.jacobians import jacrev
from mini_jax._transforms.own_mesh import own_mesh
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._derivatives.analysis import find_pattern
from mini_jax.experimental.sparse._derivatives.colouring import colour, colour_columns, colour_rows, colour_symmetric
from mini_jax.experimental.sparse._derivatives.products import Function, entries_program

_PLANS_KEPT = 4


def _is_data(x: Any) -> bool:
    """Whether an argument that is not differentiated is traced. Integers, which may be sizes, and others are not."""
    is_numpy = isinstance(x, np.ndarray) and x.dtype.kind not in "OSUMm" and x.dtype.names is None
    return is_numpy or isinstance(x, Array | float | complex | np.inexact)


def _constant_part(x: Any) -> ClosedJaxpr | None:
    """Returns the program for a value of an enclosing `jit` or loop, if it is made from constants alone."""
    if not isinstance(x, StagedTracer) or x._trace.dead:
        return None
    needed, eqns = {x._var}, []
    for eqn in reversed(x._trace.eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.difference_update(eqn.outvars)
            needed.update([atom for atom in eqn.invars if type(atom) is Var])
            eqns.append(eqn)
    consts = {var: x._trace.consts.get(var) for var in needed}
    if any(eqn.effects or not eqn.primitive.is_deterministic for eqn in eqns):
        return None
    is_constant = all(type(const) is ArrayImpl for const in consts.values())
    return ClosedJaxpr(Jaxpr(list(consts), [], [x._var], eqns[::-1]), list(consts.values())) if is_constant else None


def _traced(call: Differentiated, inputs: Sequence[Array], has_aux: bool) -> tuple[Function, list[Any], Callable]:
    """Returns a call's function, its other values, and what rebuilds the auxiliary result from its arrays.

    The inputs are in the order of `argnums`.
    """
    (leaves, structure), keys = tree.flatten(list(call.static.values())), list(call.static)
    flags, order = list(map(_is_data, leaves)), tree.leaves(call.arrange(list(range(len(inputs)))))
    data = [to_array(x, f"{call.title}: each argument") for x in pick(flags, leaves)]
    found: list[Any] = []  # The leaves and the structure of the auxiliary result.

    def flat(*args: Array) -> list[Array]:
        others, given = cut(args, len(data))
        call.static = dict(zip(keys, structure.unflatten(merge(flags, omit(flags, leaves), others))))
        result, aux = call.apply([given[i] for i in np.argsort(order)]), None
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"{call.title}: with has_aux=True the function must return a pair, (output, aux).")
            result, aux = result
        outputs, call.out_tree = flatten_result(result, call)
        found.extend(tree.flatten(aux))
        return [*outputs, *[x for x in found[0] if isinstance(x, Array)]]

    def rebuilt(arrays: Sequence[Array]) -> Any:
        is_array = [isinstance(x, Array) for x in found[0]]
        return found[1].unflatten(merge(is_array, omit(is_array, found[0]), arrays))

    def names() -> list[str]:
        others = [
            path
            for key, x in call.static.items()
            for path in tree.leaf_paths(tree.structure(x), call.argument_name(key))
        ]
        return pick(flags, others) + [call.leaf_names()[i] for i in order]

    args = [*data, *[inputs[i] for i in order]]
    program, held = lift_tracers(trace_to_jaxpr(flat, [x.aval for x in args], call.title, names))
    parts = list(map(_constant_part, held))
    if any(parts):
        whole, held = program, omit(parts, held)

        def with_constants(*xs: Array) -> list[Array]:
            return whole(*merge(parts, xs, [part()[0] for part in parts if part]), *xs[len(held) :])

        program = trace_to_jaxpr(with_constants, [x.aval for x in (*held, *args)])
    return Function(program, len(inputs), call.out_tree.num_leaves), [*held, *args], rebuilt


def _gradient(function: Function, holomorphic: bool) -> Function:
    def flat(*args: Array) -> list[Array]:
        fun, inputs = function.at(args)
        return tree.leaves(jacrev(lambda xs: cut(fun(*xs), function.num_outputs), 0, True, holomorphic)(inputs))

    program = trace_to_jaxpr(flat, function.program.in_avals)
    return Function(program, function.num_inputs, function.num_outputs * function.num_inputs)


def _has_users_rule(eqn: JaxprEqn) -> bool:
    """A user's rule need not be the derivative of anything, and the second derivative is then not symmetric."""
    return isinstance(eqn.primitive, CustomCall) and getattr(eqn.params["rule"], "identity", None) is None


class _Plan(NamedTuple):
    program: ClosedJaxpr
    coordinates: list[Array]
    made_for: tuple[Any, ...]  # What its key names by id, and then the constants.


def _planned(function: Function, derivative: ClosedJaxpr, is_symmetric: bool, title: str) -> tuple[ClosedJaxpr, list]:
    pattern, has_forward_mode = find_pattern(derivative, function.num_inputs, title)
    is_one_kind = len({aval.kind for aval in function.inputs + function.outputs}) == 1  # Else a row takes two products.
    if is_one_kind and not has_forward_mode:
        return entries_program(function, pattern, colour_rows(pattern))
    if is_symmetric and (pattern != pattern.T).nnz == 0:
        return entries_program(function, pattern, colour_symmetric(pattern))
    colouring = colour(pattern) if is_one_kind else colour_columns(pattern)
    if colouring.counts[1]:
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):  # It may have no reverse mode.
            return entries_program(function, pattern, colouring)
        colouring = colour_columns(pattern)
    return entries_program(function, pattern, colouring)


def _is_concrete(x: Any) -> bool:
    return type(x) is ArrayImpl


def _same_bits(x: ArrayImpl, y: ArrayImpl) -> bool:
    return x is y or (x._placement is y._placement and x._stored().tobytes() == y._stored().tobytes())


def _plan_for(function: Function, is_symmetric: bool, title: str, plans: BoundedCache) -> _Plan:
    """Returns the last plan for the same program and derivative with equal constants, or else a new one."""
    derivative = function.derivative()
    programs, consts = zip(*[lift_constants(x, _is_concrete) for x in (function.program, derivative)])
    key = *[program_key(x, True) for x in programs], function[1:], is_symmetric, context.cache_key()
    plan, values = plans.get(key), [*consts[0], *consts[1]]
    if plan is None or not all(map(_same_bits, plan.made_for[1:], values)):
        plan = plans.store(key, _Plan(*_planned(function, derivative, is_symmetric, title), (programs, *values)))
    return plan


def _sparse_derivative(
    kind: str, fun: Callable, argnums: Any, has_aux: bool, holomorphic: bool, order: int
) -> Callable:
    check_callable(fun, kind)
    as_argnums(argnums, f"{kind}: argnums")
    plans = BoundedCache(_PLANS_KEPT)

    def compute(call: Differentiated) -> Any:
        inputs = call.inputs(dtypes.COMPLEX if holomorphic else dtypes.FLOAT, "Complex ones go with holomorphic=True.")
        function, args, rebuilt = _traced(call, inputs, has_aux)
        for aval in function.outputs:
            if holomorphic or order == 2 or aval.kind != "c":
                call.check_reverse_output(aval, holomorphic)
        if not is_static(*[aval.size for aval in function.inputs + function.outputs]):
            raise TypeError(f"{call.title} finds a pattern for each shape, so its sizes cannot be symbolic.")
        is_symmetric = False
        if order == 2:
            is_scalar = sum(aval.size for aval in function.outputs) == 1
            is_symmetric = is_scalar and not contains(function.program, _has_users_rule)
            function = _gradient(function, holomorphic)
        plan = _plan_for(function, is_symmetric, call.title, plans)
        data, aux = cut(fused_p.bind(*args, jaxpr=plan.program, name=kind), len(plan.coordinates))
        shapes = [out.shape + x.shape for out, x in itertools.product(function.outputs, function.inputs)]
        blocks: list[Any] = [
            BCOO((values, distinct(coordinates)), shape=shape, indices_sorted=True, unique_indices=True)
            for values, coordinates, shape in zip(data, plan.coordinates, shapes)
        ]
        by_input, count = tree.structure(call.arrange(inputs)), len(inputs)
        for level in reversed(range(order)):
            groups = range(call.out_tree.num_leaves * count**level)
            blocks = [by_input.unflatten(blocks[i * count : (i + 1) * count]) for i in groups]
        result = call.out_tree.unflatten(blocks)
        return (result, rebuilt(aux)) if has_aux else result

    @like(fun, f"The sparse {'Jacobian' if order == 1 else 'Hessian'} of {{name}}.")
    @api_boundary
    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated(kind, fun, args, kwargs, argnums)
        with own_mesh(call.leaves):
            return compute(call)

    return derivative


def sparse_jacobian(
    fun: Callable, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable:
    """Like `jacfwd`, but each block is a `BCOO` that is computed from one product for each colour of the pattern.

    `fun` is traced, as by `jit`. The pattern holds every entry that some values of the array arguments could make
    non-zero, so indices, masks and matrices that make it sparse must be constants that `fun` closes over.
    """
    return _sparse_derivative("sparse_jacobian", fun, argnums, has_aux, holomorphic, 1)


def sparse_hessian(
    fun: Callable, argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable:
    """Like `hessian`, but each block is a `BCOO`; see `sparse_jacobian`. Both triangles are stored."""
    return _sparse_derivative("sparse_hessian", fun, argnums, has_aux, holomorphic, 2)
