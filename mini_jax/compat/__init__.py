"""Running code that was written for JAX: after `install()`, `import jax` means mini_jax."""

from mini_jax.compat._alias import install
from mini_jax.compat._views import restore_module as _restore_module

__all__ = ["install"]
