"""NumPy's API, on arrays that can be differentiated, batched and compiled."""

import importlib as _importlib
from typing import Any as _Any

from mini_jax._core import dtypes as _dtypes


def __getattr__(name: str) -> _Any:
    if name in ("fft", "linalg"):
        return _importlib.import_module(f"mini_jax.numpy.{name}")
    if name in _dtypes.ML_DTYPE_NAMES:
        return _importlib.import_module("mini_jax.numpy._scalar_types").lazy_scalar_type(name)
    raise AttributeError(f"mini_jax.numpy has no attribute {name!r}")


def _gather_modules() -> None:
    import importlib
    import pkgutil

    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith("_") and not found.ispkg:
            module = importlib.import_module(f"{__name__}.{found.name}")
            globals().update({name: getattr(module, name) for name in getattr(module, "__all__", ())})


_gather_modules()
