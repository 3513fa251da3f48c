"""Checks that work inside `jit`: `checkify` makes a function return its first failure as a value."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import like, pick
from mini_jax._core import tree
from mini_jax._core.array import is_array_like, to_array
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._debug.checks import failures
from mini_jax._debug.checks.failures import Error, JaxRuntimeError
from mini_jax._debug.checks.instrument import Checker, run_checked
from mini_jax._staged.jit.in_place import InPlace
from mini_jax._transforms.discharge import values_of, write_back

__all__ = [
    "Error", "ErrorCategory", "JaxRuntimeError", "all_checks", "automatic_checks", "check", "check_error", "checkify",
    "debug_check", "div_checks", "float_checks", "index_checks", "init_error", "nan_checks", "user_checks",
]  # fmt: skip

ErrorCategory = type[failures.JaxException]

user_checks: frozenset[ErrorCategory] = frozenset({failures.FailedCheckError})
nan_checks: frozenset[ErrorCategory] = frozenset({failures.NaNError})
index_checks: frozenset[ErrorCategory] = frozenset({failures.OOBError})
div_checks: frozenset[ErrorCategory] = frozenset({failures.DivisionByZeroError})
float_checks = nan_checks | div_checks
automatic_checks = float_checks | index_checks
all_checks = automatic_checks | user_checks

init_error = failures.NO_ERROR


class _Message(NamedTuple):
    template: str
    arguments: Any  # The structure of `(args, kwargs)`.

    def __call__(self, *values: Any) -> str:
        args, kwargs = self.arguments.unflatten(values)
        return f"{self.template.format(*args, **kwargs)} (`check` failed)"


def _check(caller: str, pred: Any, msg: str, arguments: tuple, debug: bool) -> None:
    if not is_array_like(pred) or (pred := to_array(pred)).ndim or pred.aval.kind != "b":
        found = getattr(pred, "aval", type(pred).__name__)
        raise TypeError(f"{caller} takes a scalar pred of dtype bool, not {found}. Reduce an array with .all().")
    if not isinstance(msg, str):
        raise TypeError(f"{caller}: the message must be a string, not {msg!r:.60}.")
    values, structure = tree.flatten(arguments)
    if others := [x for x in values if not is_array_like(x)]:
        raise TypeError(f"Formatting arguments of {caller} must be arrays; write {others[0]!r:.60} into the message.")
    message = _Message(msg, structure)
    failures.report(
        failures.failure(ops.not_(pred), failures.FailedCheckError, message, [*map(to_array, values)]), debug
    )


@api_boundary
def check(pred: Any, msg: str, *fmt_args: Any, debug: bool = False, **fmt_kwargs: Any) -> None:
    """Fails unless the boolean scalar `pred` is true. The other arguments are arrays for `msg.format`.

    Called eagerly it raises `JaxRuntimeError`. Compiled code cannot raise, so there it needs `checkify` around it.
    """
    _check("check", pred, msg, (fmt_args, fmt_kwargs), bool(debug))


@api_boundary
def debug_check(pred: Any, msg: str, *fmt_args: Any, **fmt_kwargs: Any) -> None:
    """Like `check`, but does nothing unless it is inside `checkify`."""
    _check("debug_check", pred, msg, (fmt_args, fmt_kwargs), True)


@api_boundary
def check_error(error: Error) -> None:
    """Raises the failure that `error` holds, if any. Inside `checkify` it becomes that function's failure."""
    if not isinstance(error, Error):
        raise ValueError(f"check_error takes the Error that a checkified function returns, not {error!r:.60}.")
    failures.report(error)


def checkify(f: Callable, errors: Iterable[ErrorCategory] = user_checks) -> Callable[..., tuple[Error, Any]]:
    """Returns the function that gives `(error, f(...))`, where `error.get()` or `.throw()` tells what failed first.

    `errors` is a union of `user_checks`, `nan_checks`, `div_checks` and `index_checks`.
    """
    check_callable(f, "checkify")
    if not isinstance(errors, Iterable) or not (categories := frozenset(errors)) <= all_checks:
        raise TypeError(f"checkify: errors must be a set such as user_checks | nan_checks, not {errors!r:.60}.")

    @like(f)
    @api_boundary
    def checked(*args: Any, **kwargs: Any) -> tuple[Error, Any]:
        call = Call("checkify", like(f)(lambda: f(*args, **kwargs)), ())  # So the arguments need not be arrays.
        traced = trace_to_jaxpr(call.flat, [], call.title)
        program, held, written = InPlace.of(traced) or (traced, [], ())
        error, outputs = run_checked(program, Checker(categories, True), values_of(held))
        return error, call.out_tree.unflatten(write_back(pick(written, held), outputs))

    return checked
