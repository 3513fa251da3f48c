"""Sample applications of every primitive, one module a family. `_ops/test_rules.py` checks each in every way."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    name: str
    fun: Callable  # From arrays to an array or a list of them.
    args: tuple  # NumPy arrays. Derivatives are checked in those that are float64 or complex128.
    tol: float | None = None  # Between the host and XLA, if more than rounding.
    signed_zeros: bool = True  # Whether the host and XLA must agree on the sign of a zero.


def case(name, fun, *args, **options):
    return Case(name, fun, args, **options)


def all_cases():
    return {
        f"{family.name}-{case.name}": case
        for family in pkgutil.iter_modules(__path__)
        for case in importlib.import_module(f"{__name__}.{family.name}").CASES
    }
