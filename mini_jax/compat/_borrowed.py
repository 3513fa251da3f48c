"""The modules that JAX passes on from jaxlib, such as MLIR's dialects."""

import functools
from typing import Any

from mini_jax._xla import bindings
from mini_jax.compat._made_up import Names


def from_jaxlib(path: str, name: str) -> Any:
    """Returns a name or a submodule of the module at `path` under jaxlib."""
    owner = bindings.module(path) if path else None
    if name == "__all__":
        return [name for name in dir(owner) if not name.startswith("_")]
    if not name.startswith("__"):
        if hasattr(owner, name):
            return getattr(owner, name)
        if (submodule := bindings.module(f"{path}.{name}".lstrip("."))) is not None:
            return submodule
    raise AttributeError(f"{f'jaxlib.{path}'.rstrip('.')} has no attribute {name!r}")


def names_from_jaxlib(path: str) -> Names | None:
    return functools.partial(from_jaxlib, path) if bindings.module(path) else None
