"""The enumerations among `jit`'s options."""

import enum


class Inline(enum.Enum):
    """When a nested `jit` is inlined. `JAX_EARLY` does so while tracing; the others leave it to the passes and XLA."""

    JAX_EARLY = "jax_early"
    JAX_LATE = "jax_late"
    XLA_EARLY = "xla_early"
    XLA_LATE = "xla_late"
    AUTO = "auto"


class CompilerEffortLevel(enum.Enum):
    """How hard XLA works, for the compiler options `optimization_level` and `memory_fitting_level`."""

    UNKNOWN = 0
    O0 = 9
    O1 = 19
    O2 = 29
    O3 = 39
