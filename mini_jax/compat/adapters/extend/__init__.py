"""For libraries that define primitives or interpret programs."""

from mini_jax.extend import backend, core, linear_util, lowering, mlir, random, source_info_util
