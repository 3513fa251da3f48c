"""Operations close to XLA's own, with no implicit promotion; and control flow."""

import importlib as _importlib
from typing import Any as _Any


def __getattr__(name: str) -> _Any:
    if name == "linalg":
        return _importlib.import_module("mini_jax.lax.linalg")
    raise AttributeError(f"mini_jax.lax has no attribute {name!r}")


def _gather_modules() -> None:
    import importlib
    import pkgutil

    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_") and not found.ispkg:
            module = importlib.import_module(f"{__name__}.{found.name}")
            globals().update({name: getattr(module, name) for name in getattr(module, "__all__", ())})


_gather_modules()
