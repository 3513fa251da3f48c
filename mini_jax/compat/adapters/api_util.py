"""Flattening a wrapped function's arguments and results."""

from mini_jax._core.array import typeof as shaped_abstractify
from mini_jax.compat._arguments import (
    argnums_partial,
    debug_info,
    donation_vector,
    flatten_axes,
    flatten_fun,
    flatten_fun_nokwargs,
    rebase_donate_argnums,
)
from mini_jax.compat._containers import safe_map
