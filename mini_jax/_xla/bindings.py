"""jaxlib's own modules, for libraries that ask JAX for them."""

import importlib
from typing import Any

_OTHER_NAMES = {"mlir.dialects.hlo": "mlir.dialects.stablehlo", "xla_extension": "_jax"}


def module(path: str) -> Any:
    """Returns the module at a path under jaxlib, or None if there is none."""
    name = f"jaxlib.{_OTHER_NAMES.get(path, path)}"
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None
