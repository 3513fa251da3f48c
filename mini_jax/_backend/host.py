"""The host tier: small operations and programs as functions of NumPy arrays, with nothing compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._base.context import QUIET
from mini_jax._core.array import ArrayImpl
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Literal, cached_on_program
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray

_asarray = np.asarray
_WORTH_FREEING = 256  # A value with more elements is let go of after its last use.


def kernel_for(primitive: Primitive, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable | None:
    """Returns a function from stored values to C-contiguous results of type `out`, or None if XLA is needed."""
    outs = out if primitive.multiple_results else [out]
    if not all(aval.small for aval in (*avals, *outs)):
        return None
    expand = primitive.expansion(avals)
    stored_otherwise = expand != primitive.expand  # The primitive's own kernel does not know this dtype.
    kernel = None if stored_otherwise else primitive.host_kernel(avals, out, params)
    if kernel is None:
        if expand is None or (whole := program_kernel(trace_rule(functools.partial(expand, **params), avals))) is None:
            return None
        return whole if primitive.multiple_results else lambda *values: whole(*values)[0]
    types = [aval.storage.dtype for aval in outs]
    if primitive.multiple_results:
        return lambda *values: [_asarray(result, dtype, "C") for result, dtype in zip(kernel(*values), types)]
    (dtype,) = types
    return lambda *values: _asarray(kernel(*values), dtype, "C")


def on_numpy(primitive: Primitive, values: Sequence[Any], params: dict[str, Any]) -> list[np.ndarray] | None:
    """Applies a primitive to NumPy arrays of any size. Returns None if one is missing, or if only XLA can do it."""
    if any(value is None for value in values):
        return None
    avals = [ShapedArray(value.shape, value.dtype) for value in values]
    out = primitive.infer(*avals, **params)
    if (kernel := primitive.host_kernel(avals, out, params)) is None:
        expand = primitive.expand
        return expand and _program_on_numpy(trace_rule(functools.partial(expand, **params), avals), values)
    results = QUIET.copy().run(kernel, *values)
    pairs = zip(results, out) if primitive.multiple_results else [(results, out)]
    return [np.broadcast_to(x, aval.shape).astype(aval.dtype, copy=False) for x, aval in pairs]


def _program_on_numpy(program: ClosedJaxpr, values: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    jaxpr = program.jaxpr
    env = dict(zip(jaxpr.invars + jaxpr.constvars, [*values, *[const._stored() for const in program.consts]]))
    for eqn in jaxpr.eqns:
        results = on_numpy(eqn.primitive, [x.val if type(x) is Literal else env[x] for x in eqn.invars], eqn.params)
        if results is None:
            return None
        env.update(zip(eqn.outvars, results))
    return [x.val if type(x) is Literal else env[x] for x in jaxpr.outvars]


@cached_on_program
def program_kernel(program: ClosedJaxpr) -> Callable | None:
    """Returns a function from stored values to a list of them, if every equation can run on the host."""
    program = without_dead_code(program)[0]
    if program.effects or not all(type(const) is ArrayImpl and const.aval.small for const in program.consts):
        return None
    jaxpr = program.jaxpr
    start: list[Any] = [None] * len(jaxpr.invars) + [const._stored() for const in program.consts]
    slots: dict[Any, int] = {var: i for i, var in enumerate(jaxpr.invars + jaxpr.constvars)}

    def slot(atom: Any) -> int:
        if atom not in slots:
            slots[atom] = len(start)
            start.append(atom.val if type(atom) is Literal else None)
        return slots[atom]

    steps: list[tuple[Callable, list[int], Any, list[int]]] = []
    for eqn in jaxpr.eqns:
        several, outs = eqn.primitive.multiple_results, [var.aval for var in eqn.outvars]
        kernel = kernel_for(eqn.primitive, [atom.aval for atom in eqn.invars], outs if several else outs[0], eqn.params)
        if kernel is None:
            return None
        reads, first = list(map(slot, eqn.invars)), len(start)
        writes = list(map(slot, eqn.outvars))
        spent = [slots[var] for var in jaxpr.last_uses().get(eqn, ()) if var.aval.size > _WORTH_FREEING]
        steps.append((kernel, reads, slice(first, first + len(writes)) if several else first, spent))
    outputs = list(map(slot, jaxpr.outvars))

    def run(*values: np.ndarray) -> list[np.ndarray]:
        env = [*values, *start[len(values) :]]
        for kernel, reads, target, spent in steps:
            if len(reads) == 1:  # Building a list takes as long as a small kernel.
                env[target] = kernel(env[reads[0]])
            elif len(reads) == 2:
                env[target] = kernel(env[reads[0]], env[reads[1]])
            else:
                env[target] = kernel(*[env[i] for i in reads])
            if spent:
                for i in spent:
                    env[i] = None
        return [env[i] for i in outputs]

    return run
