"""For libraries that define primitives or interpret programs."""

from mini_jax.extend import backend, core, linear_util, source_info_util
