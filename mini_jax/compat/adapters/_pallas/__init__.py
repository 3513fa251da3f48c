"""This folder is on `mini_jax.experimental.pallas.__path__`."""
