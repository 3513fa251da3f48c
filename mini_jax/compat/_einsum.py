"""The two halves of JAX's `einsum`, which libraries call in order to put in a product of their own."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import lax, numpy
from mini_jax._core.array import Array


def plan_contractions(subscripts: str, *operands: Any, **options: Any) -> tuple[list[Any], list[tuple]]:
    """Returns the operands, and opt_einsum's steps for them. Each has the positions that it takes, and subscripts."""
    shapes = [np.shape(x) for x in operands]
    _, steps = importlib.import_module("opt_einsum").contract_path(subscripts, *shapes, shapes=True, **options)
    return list(operands), steps


def contract(
    operands: Sequence[Any],
    contractions: Sequence[tuple],
    precision: Any,
    preferred_element_type: Any,
    _dot_general: Callable[..., Array] = lax.dot_general,
    out_sharding: Any = None,
) -> Array:
    """Carries out steps, each of which takes operands off the list and puts their product at its end."""
    waiting = list(operands)
    options = {"precision": precision, "preferred_element_type": preferred_element_type, "_dot_general": _dot_general}
    for positions, _, subscripts in contractions:
        taken = [waiting.pop(position) for position in positions]
        waiting.append(numpy.einsum(subscripts, *taken, **options, out_sharding=None if waiting else out_sharding))
    return waiting[0]
