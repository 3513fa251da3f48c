"""Running code that was written for JAX: after `install()`, `import jax` means mini_jax."""

import importlib as _importlib

from mini_jax._base.hooks import hooks as _hooks
from mini_jax.compat._alias import install
from mini_jax.compat._views import restore_module as _restore_module

__all__ = ["install"]

_hooks.jax_forms = lambda: _importlib.import_module("mini_jax.compat._jaxprs")
