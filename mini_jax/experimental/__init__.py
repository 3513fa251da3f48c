"""The parts of the API that JAX keeps under `experimental`."""

import importlib as _importlib
from typing import Any as _Any

from mini_jax._staged.callbacks import io_callback
from mini_jax.experimental._primal_tangent_dtype import primal_tangent_dtype


def __getattr__(name: str) -> _Any:
    if name == "ode":
        return _importlib.import_module("mini_jax.experimental.ode")
    raise AttributeError(f"mini_jax.experimental has no attribute {name!r}")
