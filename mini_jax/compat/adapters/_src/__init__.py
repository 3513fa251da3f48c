"""The few private JAX names that published libraries reach for. They are not an API."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    try:
        return importlib.import_module(f"mini_jax._src.{name}")
    except ModuleNotFoundError:
        raise AttributeError(f"`jax` is mini_jax here, which has no jax._src.{name}.") from None
