"""How the special functions and the distributions take their arguments."""

from collections.abc import Sequence
from typing import Any

from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._ops.promotion import promote


def inexact(caller: str, *args: Any) -> Sequence[Array]:
    """Returns the arguments in one floating-point or complex dtype."""
    return promote(caller, *args, at_least=INEXACT)


def real(caller: str, *args: Any, error: type[Exception] = TypeError) -> Sequence[Array]:
    """Returns the arguments in one floating-point dtype. `error` is the class that JAX raises for complex ones."""
    arrays = inexact(caller, *args)
    if arrays[0].aval.kind == "c":
        raise error(f"{caller} takes real numbers, not {arrays[0].dtype}.")
    return arrays
