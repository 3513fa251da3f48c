"""Rules for XLA's CPU backend, one family a file."""

from mini_jax._passes.cpu import (
    alternation,
    buffers,
    complex_products,
    convolution,
    cumulative,
    edges,
    extremes,
    integer_folds,
    narrow_floats,
    outer_reductions,
    pooling,
    products,
    recurrences,
    regrouping,
    rereading,
    short_axes,
    sorting,
    stencils,
    wide_folds,
    wide_totals,
    ynnpack,
)
from mini_jax._passes.cpu.tables import FASTER_FORMS, PATTERNS, WORKAROUNDS
