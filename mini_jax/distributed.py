"""Running one computation in several processes."""

from mini_jax._core.processes import initialize, is_initialized, shutdown
