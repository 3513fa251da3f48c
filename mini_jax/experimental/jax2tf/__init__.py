"""Calling mini_jax functions from TensorFlow, and TensorFlow functions from mini_jax."""

import importlib.util as _importlib_util

if _importlib_util.find_spec("tensorflow") is None:
    raise ModuleNotFoundError("jax2tf needs TensorFlow: pip install 'mini_jax[tensorflow]'.", name="tensorflow")

from mini_jax.experimental.jax2tf._call_tf import call_tf
from mini_jax.experimental.jax2tf._convert import convert
from mini_jax.experimental.jax2tf._values import PolyShape, dtype_of_val, eval_polymorphic_shape
from mini_jax.export import DisabledSafetyCheck

__all__ = ["DisabledSafetyCheck", "PolyShape", "call_tf", "convert", "dtype_of_val", "eval_polymorphic_shape"]
