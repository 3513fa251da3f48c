"""jaxlib's MLIR bindings: `ir`, `passmanager` and `dialects`, and its conversions of whole programs."""

from typing import Any as _Any

from mini_jax.compat._borrowed import from_jaxlib as _from_jaxlib
from mini_jax.compat._borrowed import names_from_jaxlib as _names_from_jaxlib
from mini_jax.compat._made_up import make_up_modules as _make_up_modules

_make_up_modules(__name__, lambda path: _names_from_jaxlib(f"mlir.{path}"))


def __getattr__(name: str) -> _Any:
    conversions = _from_jaxlib("_jax", "mlir")
    return getattr(conversions, name) if name[0] != "_" and hasattr(conversions, name) else _from_jaxlib("mlir", name)
