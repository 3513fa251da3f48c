"""Modules shaped like JAX's, for other libraries. This folder is on `mini_jax.__path__`: import `mini_jax.core`."""
