"""Checking that no random key is used twice. As in JAX, this module has no names: see `mini_jax.debug_key_reuse`."""
