"""The parts of the API that JAX keeps under `experimental`."""

import importlib as _importlib
import importlib.util as _importlib_util
import os as _os
from typing import Any as _Any

from mini_jax._staged.callbacks import io_callback
from mini_jax.experimental._primal_tangent_dtype import primal_tangent_dtype

__path__.append(_os.path.join(_os.path.dirname(__path__[0]), "compat", "adapters", "experimental"))


def __getattr__(name: str) -> _Any:
    if not name.startswith("_") and _importlib_util.find_spec(f"{__name__}.{name}"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"mini_jax.experimental has no attribute {name!r}")
