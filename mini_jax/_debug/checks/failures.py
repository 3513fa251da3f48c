"""`Error`, the value that says which check failed first, and the primitive that reports one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base import source
from mini_jax._core import dtypes, tree, tree_nodes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.primitive import Effect, Primitive
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Dims, batch_at


class JaxRuntimeError(ValueError):
    """A check failed."""


class JaxException(Exception):
    """One failure. Its subclasses are the categories that `checkify` can look for."""

    raised_as: type[Exception] = JaxRuntimeError

    def as_raised(self) -> Exception:
        """Returns the exception that users catch."""
        error = self.raised_as(str(self))
        vars(error).update(vars(self))
        return error


Category = type[JaxException]


class FailedCheckError(JaxException):
    """The condition of a `check` was false."""


class NaNError(JaxException):
    """An operation gave NaN."""


class DivisionByZeroError(JaxException):
    """A divisor was zero."""


class OOBError(JaxException):
    """An index was out of bounds."""


class BoundsError(OOBError):
    """An index was out of bounds while `check_bounds` was on."""

    raised_as = IndexError


class DebugNaNError(JaxException):
    """An operation gave NaN while `debug_nans` was on."""

    raised_as = FloatingPointError


class DebugInfError(JaxException):
    """An operation gave an infinity while `debug_infs` was on."""

    raised_as = FloatingPointError


class CheckSite(NamedTuple):
    """One place where a program can fail, with all of its message that is known before the program runs."""

    category: Category
    describe: Callable[..., str]  # Of the values in `slots`.
    slots: tuple[Hashable, ...]
    line: source.Source | None
    loops: tuple[tuple[str, Hashable], ...] = ()  # Innermost first: a phrase, and the slot with its number.

    def exception(self, values: dict[Hashable, np.ndarray]) -> JaxException:
        lines = [self.describe(*[values[slot] for slot in self.slots])]
        if type(self.line) is source.Backward:
            lines.append(f"In the backward pass, for the operation at {source.describe(self.line)}.")
        elif self.line is not None:
            lines.append(f"At {source.describe(self.line)}.")
        if self.line is not None and (text := source.text(self.line)):
            lines.append(f"  {text}")
        lines += [f"In {phrase.format(values[slot])}." for phrase, slot in self.loops]
        error = self.category("\n  ".join(lines))
        vars(error)["_user_line"] = self.line
        return error


class Error:
    """The first failure of a checked function, if there was one. It is a pytree, so it can leave `jit` and `vmap`."""

    def __init__(self, _pred: Any, _code: Any, _metadata: dict[CheckSite, int], _payload: dict[Hashable, Any]) -> None:
        # Whether anything failed and the code of its site; both are None if there are no sites.
        self._pred, self._code, self._metadata = _pred, _code, _metadata
        self._payload = _payload  # The values for the message. Sites share slots, so that long programs need few.

    def get_exception(self) -> JaxException | None:
        """Returns the failure as an exception, or None. After `vmap` it lists each element that failed."""
        if not self._metadata or not np.any(failed := np.asarray(self._pred)):
            return None
        sites, codes = list(self._metadata), np.asarray(self._code)
        payload = {slot: np.asarray(x) for slot, x in self._payload.items()}
        found = {
            index: sites[codes[index]].exception({slot: x[index] for slot, x in payload.items()})
            for index in map(tuple, np.argwhere(failed).tolist())
        }
        first = next(iter(found.values()))
        if failed.ndim:
            first.args = ("\n".join(f"Element {list(index)}: {error}" for index, error in found.items()),)
        return first

    def get(self) -> str | None:
        """Returns the failure's message, or None if nothing failed."""
        return None if (error := self.get_exception()) is None else str(error)

    def throw(self) -> None:
        """Raises the failure, if there was one. Inside `checkify` it becomes that function's failure."""
        report(self)

    def __repr__(self) -> str:
        return "Error(<traced>)" if isinstance(self._pred, Tracer) else f"Error({self.get()})"


NO_ERROR = Error(None, None, {}, {})


def _rebuilt(layout: tuple, leaves: Sequence[Any]) -> Error:
    sites, slots = layout
    return Error(leaves[0], leaves[1], {site: code for code, site in enumerate(sites)}, dict(zip(slots, leaves[2:])))


tree_nodes.register_pytree_node(
    Error, lambda e: ((e._pred, e._code, *e._payload.values()), (tuple(e._metadata), tuple(e._payload))), _rebuilt
)


def failure(failed: Array, category: Category, describe: Any, values: Sequence[Array] = ()) -> Error:
    """Returns the error of one check at the user's line. `describe`, which is hashable, makes a message of `values`."""
    payload: dict[Hashable, Array] = {}
    for x in values:
        slot = x.shape, x.dtype, sum(other.aval.matches(x.aval) for other in payload.values())
        payload[slot] = ops.convert(ops.stop_gradient(x), x.dtype)
    site = CheckSite(category, describe, tuple(payload), source.current())
    return Error(failed, ops.scalar(0, dtypes.int32), {site: 0}, payload)


def _at_code(table: Sequence[Any], dtype: Any, error: Error) -> Array:
    return ops.take_row(from_numpy(np.array(table), dtype), error._code)


def earliest(first: Error, second: Error) -> Error:
    """Returns `first` if it holds a failure, and otherwise `second`. Sites and slots of `first` keep their places."""
    if not (first._metadata and second._metadata):
        return first if first._metadata else second
    sites = dict(first._metadata)
    codes = [sites.setdefault(site, len(sites)) for site in second._metadata]
    in_order = codes == list(range(codes[0], codes[0] + len(codes)))
    code = ops.add(second._code, codes[0]) if in_order else _at_code(codes, dtypes.int32, second)
    payload = dict(first._payload)
    for slot, x in second._payload.items():
        payload[slot] = ops.select(first._pred, payload[slot], x) if slot in payload else x
    return Error(ops.or_(first._pred, second._pred), ops.select(first._pred, first._code, code), sites, payload)


def only_if(condition: Array, error: Error) -> Error:
    if not error._metadata:
        return error
    return Error(ops.and_(error._pred, condition), error._code, error._metadata, error._payload)


def only_sites(keep: Callable[[CheckSite], bool], error: Error) -> Error:
    flags = list(map(keep, error._metadata))
    return error if all(flags) else only_if(_at_code(flags, dtypes.bool_, error), error) if any(flags) else NO_ERROR


def with_sites(change: Callable[[CheckSite], CheckSite], error: Error) -> Error:
    sites: dict[CheckSite, int] = {}
    codes = [sites.setdefault(change(site), len(sites)) for site in error._metadata]
    code = error._code if len(sites) == len(codes) else _at_code(codes, dtypes.int32, error)
    return Error(error._pred, code, sites, error._payload)


def numbered(error: Error, phrase: str, number: Array) -> Error:
    """Returns the error with the step of a loop, or the element of a `vmap`, that it happened in."""
    if not error._metadata:
        return error
    slot = len(error._payload)
    inner = with_sites(lambda site: site._replace(loops=(*site.loops, (phrase, slot))), error)
    return Error(inner._pred, inner._code, inner._metadata, {**error._payload, slot: number})


def first_of_batch(error: Error, phrase: str = "element {} of a vmap") -> Error:
    """Given errors stacked along a leading axis, returns the first that holds a failure."""
    if not error._metadata or not len(error._pred):
        return NO_ERROR
    index = ops.argmax(error._pred, 0, np.int32)
    return numbered(tree.map(lambda x: ops.take_row(x, index), error), phrase, index)


class ErrorEffect(Effect):
    """A check whose failure has not been turned into a value yet."""

    def __init__(self, category: Category) -> None:
        self.category, self.is_check, self.is_raised = category, True, category is BoundsError

    def __eq__(self, other: object) -> bool:
        return type(other) is ErrorEffect and other.category is self.category

    def __hash__(self) -> int:
        return hash(self.category)


BOUNDS_EFFECT = ErrorEffect(BoundsError)


class _Layout(NamedTuple):
    """The structure of the `Error` whose leaves are a check's operands."""

    treedef: Any
    categories: frozenset[Category]

    def __str__(self) -> str:
        return ",".join(sorted(category.__name__ for category in self.categories))


class _Check(Primitive):
    """Raises the `Error` that its operands make up. With `debug` it does nothing unless `checkify` collects it."""

    multiple_results = True

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return frozenset(map(ErrorEffect, params["error"].categories))

    def infer(self, *avals: ShapedArray, error: _Layout, debug: bool) -> list[ShapedArray]:
        return []

    def impl(self, *leaves: Array, error: _Layout, debug: bool) -> list[Array]:
        if not debug and (found := error.treedef.unflatten(leaves).get_exception()) is not None:
            raise found.as_raised()
        return []

    def checked(self, checker: Any, *leaves: Array, error: _Layout, debug: bool) -> tuple[Error, list[Array]]:
        found = error.treedef.unflatten(leaves)
        if not checker.by_checkify:
            return NO_ERROR if debug else found, []
        return only_sites(lambda site: site.category in {*checker.categories, BoundsError}, found), []

    def lower(self, emit: Emitter, out: Any, *leaves: Value, error: _Layout, debug: bool) -> list[Any]:
        if debug or error.categories == {BoundsError}:  # Calls of a program with bounds checks do not run this text.
            return []
        raise ValueError(
            "Compiled code cannot raise, so it cannot hold a checkify.check. Wrap the function in checkify.checkify, "
            "which returns the failure as a value, or use debug_check, which is otherwise ignored."
        )

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), []

    def batch_over(self, axis: Any, args: Sequence[Any], dims: Dims, *, error: _Layout, debug: bool) -> tuple[Any, Any]:
        report(error.treedef.unflatten([batch_at(x, dim, axis.size) for x, dim in zip(args, dims)]), debug)
        return [], []


check_p = _Check("check")


def report(error: Error, debug: bool = False) -> None:
    """Makes an error an effect again: it is raised now, or recorded in the program that is being traced."""
    if error._metadata and np.ndim(error._pred):
        report(first_of_batch(error), debug)
    elif error._metadata:
        leaves, treedef = tree.flatten(error)
        check_p.bind(*leaves, error=_Layout(treedef, frozenset(site.category for site in error._metadata)), debug=debug)
