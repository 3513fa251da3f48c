"""Running one computation in several processes."""

from mini_jax._sharding.processes import initialize, is_initialized, shutdown
