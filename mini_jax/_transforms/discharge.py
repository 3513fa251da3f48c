"""Discharge: turning a function that uses refs into one that takes their values and returns their new values."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._base.util import cut, either, pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.refs import AbstractRef, Ref, has_refs, is_ref, lent
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._ops.families import Dims, batch_at
from mini_jax._ops.ref_access import get_p, set_p
from mini_jax._transforms.batching import Axis, batch

Flags = tuple[bool, ...]


def value_type(aval: Any) -> Any:
    return aval.inner_aval if type(aval) is AbstractRef else aval


def values_of(args: Sequence[Any], kept: Flags = ()) -> list[Any]:
    """Returns the arguments with each ref replaced by what it holds now, except those that are `kept`."""
    return [get_p.bind(x) if is_ref(x) and not (kept and kept[i]) else x for i, x in enumerate(args)]


def run_on_refs(fun: Callable, avals: Sequence[Any], values: Sequence[Any]) -> tuple[Any, list[Any], Flags]:
    """Calls a function with new refs where `avals` has them. Returns its result, the last values, and which changed."""
    args = [
        Ref(AbstractRef(x.aval, aval.memory_space, aval.kind), x) if type(aval) is AbstractRef else x
        for aval, x in zip(avals, values)
    ]
    result = fun(*args)
    last = [x._value if type(aval) is AbstractRef else x for aval, x in zip(avals, args)]
    if any(x is None and type(aval) is AbstractRef for aval, x in zip(avals, last)):
        raise ValueError("Only the function that made a ref can freeze it; read an argument with ref[...].")
    return result, last, tuple([new is not old for new, old in zip(last, values)])


@cached_on_program
def discharge(program: ClosedJaxpr, force: Flags | None = None, kept: Flags = ()) -> tuple[ClosedJaxpr, Flags]:
    """Returns the program from values to the new values of the refs it writes and then its outputs; and those refs.

    The inputs marked in `force` count as written. Those that are `kept` stay refs, and never count.
    """
    written: list[bool] = []
    gone = [None if kept and kept[i] else aval for i, aval in enumerate(program.in_avals)]

    def pure(*values: Array) -> list[Array]:
        outputs, last, changed = run_on_refs(program, gone, values)
        written.extend(either(changed, force or changed))
        return pick(written, last) + outputs

    return trace_to_jaxpr(
        pure, [aval if old is None else value_type(aval) for old, aval in zip(gone, program.in_avals)]
    ), tuple(written)


def write_back(refs: Sequence[Any], results: Sequence[Array]) -> list[Array]:
    """Stores the first results in the refs, and returns the others."""
    for ref, value in zip(refs, results):
        set_p.bind(ref, value)
    return list(results[len(refs) :])


def jvp_with_refs(fun: Callable, given: Sequence[Any], tangents: Sequence[Any], name: str) -> Callable:
    """Returns a flat function of values, to differentiate in place of one that is `given` refs.

    What it writes goes to those refs, and the derivative of that to any ref in the same place among `tangents`.
    """

    def pure(*values: Array) -> Any:
        with lent(name, [*given, *tangents]):
            outputs, last, changed = run_on_refs(fun, [x.aval for x in given], values)
        new, slopes = state.trace.unpair(pick(changed, last))
        write_back(pick(changed, given), new)
        for ref, slope in zip(pick(changed, tangents), slopes):
            if is_ref(ref):
                set_p.bind(ref, ops.instantiate(slope))
        return outputs

    return pure if has_refs(given) else fun


def batch_with_refs(
    fun: Callable, axis: Axis, args: Sequence[Any], dims: Dims, name: str, given: Sequence[Any]
) -> tuple[list, list]:
    """`batch`, where each mapped argument that was `given` as a ref is one again, over one element of the batch."""
    avals = [x.aval if is_ref(x) and dim is not None else None for x, dim in zip(given, dims)]
    written: list[bool] = []

    def pure(*values: Any) -> list[Any]:
        with lent(name, [x for x, aval in zip(given, avals) if aval]):
            outputs, last, changed = run_on_refs(fun, avals, values)
        written.extend(changed)
        return pick(changed, last) + outputs

    results, result_dims = batch(pure, axis, args, dims, name)
    new, outputs = cut(results, sum(written))
    targets: Any = zip(new, result_dims, pick(written, dims))
    write_back(pick(written, given), [batch_at(x, dim, axis.size, target) for x, dim, target in targets])
    return outputs, result_dims[len(new) :]
