"""For chex, which wraps this function to forbid compiling for some platforms."""

from typing import Any

from mini_jax._xla import compiler
from mini_jax.compat._private_modules import names_from_table

__getattr__ = names_from_table(__name__)


def backend_compile_and_load(backend: Any) -> None:
    """Is called with the client before each program is compiled or loaded."""


compiler.watchers.append(lambda client: backend_compile_and_load(client))  # Looked up late, to see a wrapper.
