"""Choosing what to run by a traced value."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import config
from mini_jax._base.tracebacks import api_boundary
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.equivalence import reused
from mini_jax._core.functions import Call
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.sharing import unless_kept
from mini_jax._core.tracing import concrete_value
from mini_jax._staged.bodies import as_weak_as, made_at, share_constants
from mini_jax._staged.control_flow.cond import choose, cond_p

__all__ = ["cond", "cond_p", "platform_dependent", "switch"]

_NO_OPERAND: Any = object()


def _check_agreement(kind: str, labels: Sequence[str], calls: Sequence[Call], programs: Sequence[ClosedJaxpr]) -> None:
    advice = "\n  Every branch must return the same structure, shapes and dtypes."
    for label, call, program in zip(labels[1:], calls[1:], programs[1:]):
        if call.out_tree != calls[0].out_tree:
            detail = tree.difference(calls[0].out_tree, call.out_tree, labels[0], label, "result")
            raise TypeError(f"{kind}: {detail}.{advice}")
        for i, (first, aval) in enumerate(zip(programs[0].out_avals, program.out_avals)):
            if not first.matches(aval):
                path = tree.leaf_paths(call.out_tree, "result")[i]
                raise TypeError(
                    f"{kind}: the {path} is {first} from {labels[0]} but {aval} from "
                    f"{label}.{made_at(program, i)}{advice}"
                )


def _forwarded(programs: Sequence[ClosedJaxpr], inputs: Sequence[Array], results: Sequence[Array]) -> list[Array]:
    """Takes the input itself for a result that every branch hands on, so that `vmap` makes no copy for each element."""
    sources = []
    for program in programs:
        given = dict(zip(map(id, program.jaxpr.invars), inputs))
        sources.append([given.get(id(atom)) for atom in program.jaxpr.outvars])
    return [
        unless_kept(first) if first is not None and all(other is first for other in rest) else result
        for result, first, *rest in zip(results, *sources)
    ]


def _choose(
    kind: str, index: Array, branches: dict[str, Callable], operands: tuple, operand: Any = _NO_OPERAND, **params: Any
) -> Any:
    if operand is not _NO_OPERAND:
        if operands:
            raise TypeError(f"{kind} takes its operands by position, or one as operand=, but not both.")
        operands = (operand,)
    for label, branch in branches.items():
        if not callable(branch):
            raise TypeError(
                f"{kind}: {label} must be a function, not {branch!r:.60}. To choose between values, use jnp.where."
            )
    if not params and (config.disable_jit.value and (known := concrete_value(index)) is not None):
        return list(branches.values())[int(known)](*operands)
    calls = [Call(kind, branch, operands) for branch in branches.values()]
    arrays = calls[0].arrays()
    traced = [call.trace([x.aval for x in arrays]) for call in calls]
    _check_agreement(kind, list(branches), calls, traced)
    programs, consts = share_constants(traced)
    if kind == "platform_dependent":
        programs = tuple([reused(call.fun, program, consts) for call, program in zip(calls, programs)])
    inputs = [*consts, *arrays]
    results = choose(index, programs, inputs, **params)
    return calls[0].out_tree.unflatten(as_weak_as(traced[0].out_avals, _forwarded(programs, inputs, results)))


def _scalar(value: Any, kind: str, role: str, kinds: str) -> Array:
    if not is_array_like(value) or (value := to_array(value)).ndim or value.aval.kind not in kinds:
        shown = value.aval if isinstance(value, Array) else repr(value)
        raise TypeError(
            f"{kind}: the {role} must be one {dtypes.describe_kinds(kinds)} scalar, not {shown}. "
            "To choose by element, use jnp.where."
        )
    return value


@api_boundary
def cond(pred: Any, true_fun: Callable, false_fun: Callable, *operands: Any, operand: Any = _NO_OPERAND) -> Any:
    """Returns `true_fun(*operands)` if `pred` is true, and otherwise `false_fun(*operands)`.

    Both are traced, but only one runs. Under `vmap` with a batched `pred` both run, but their loops and callbacks
    only for the elements that take them.
    The older form `cond(pred, true_operand, true_fun, false_operand, false_fun)` works too.
    """
    if len(operands) == 2 and not callable(true_fun) and callable(false_fun) and callable(operands[1]):
        (x, if_true), (y, if_false) = (true_fun, false_fun), operands
        true_fun, false_fun, operands = lambda x, y: if_true(x), lambda x, y: if_false(y), (x, y)
    pred = _scalar(pred, "cond", "predicate", dtypes.BOOL + dtypes.REAL)
    index = ops.convert(ops.convert(pred, dtypes.bool_), dtypes.int32)
    return _choose("cond", index, {"false_fun": false_fun, "true_fun": true_fun}, operands, operand)


@api_boundary
def switch(index: Any, branches: Sequence[Callable], *operands: Any, operand: Any = _NO_OPERAND) -> Any:
    """Returns `branches[index](*operands)`, with `index` clamped into range. See `cond`."""
    index = _scalar(index, "switch", "index", dtypes.INTEGER)
    named = {f"branch {i}": branch for i, branch in enumerate(branches)}
    if not named:
        raise ValueError("switch needs at least one branch.")
    if len(named) == 1 and callable(only := named["branch 0"]) and operand is _NO_OPERAND:
        return only(*operands)
    last = min(len(named) - 1, dtypes.extreme(index.dtype, True))
    return _choose("switch", ops.convert(ops.min(ops.max(index, 0), last), dtypes.int32), named, operands, operand)


@api_boundary
def platform_dependent(*args: Any, default: Callable | None = None, **per_platform: Callable) -> Any:
    """Calls the function named after the platform that the program is compiled for (cpu, cuda, tpu), or `default`."""
    if "gpu" in per_platform:
        raise ValueError("platform_dependent takes cuda= or rocm=, rather than gpu=.")
    branches = per_platform | ({} if default is None else {"default": default})
    if not branches:
        raise ValueError("platform_dependent needs at least one function.")
    platforms = tuple(None if name == "default" else (name,) for name in branches)
    return _choose("platform_dependent", ops.scalar(0, dtypes.int32), branches, args, platforms=platforms)
