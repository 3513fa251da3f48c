"""This folder is on `mini_jax.experimental.__path__`."""
