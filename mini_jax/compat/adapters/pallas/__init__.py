"""`experimental.pallas`, under the name that it has in JAX 0.12."""

import importlib as _importlib
from typing import Any as _Any

from mini_jax.experimental.pallas import *


def __getattr__(name: str) -> _Any:
    if name == "tpu":
        return _importlib.import_module("mini_jax.pallas.tpu")
    raise AttributeError(f"mini_jax.pallas has no attribute {name!r}")
