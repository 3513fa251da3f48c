"""Rules for XLA's CPU backend, one family a file."""

from mini_jax._passes.cpu import (
    complex_products,
    convolution,
    cumulative,
    extremes,
    integer_folds,
    narrow_floats,
    pooling,
    products,
    regrouping,
    sorting,
    wide_folds,
    wide_totals,
    ynnpack,
)
from mini_jax._passes.cpu.tables import FASTER_FORMS, WORKAROUNDS
