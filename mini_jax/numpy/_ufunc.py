"""Elementwise functions that can also reduce, accumulate and update."""

from collections.abc import Callable

__all__: list[str] = []


def as_ufunc(**options: object) -> Callable:
    return lambda function: function
