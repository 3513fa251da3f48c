"""Running code that was written for JAX: after `install()`, `import jax` means mini_jax."""

from mini_jax.compat._alias import install

__all__ = ["install"]
