"""For equinox, and for flax's dtype for fp8 statistics."""

from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.errors import TypePromotionError
from mini_jax._core import dtypes
from mini_jax._core.dtypes import extended, finfo
from mini_jax.compat._private_modules import names_from_table

__getattr__ = names_from_table(__name__)

DType = np.dtype


class ExtendedDType(dtypes.ExtendedDType):
    """An extended dtype that is described, as in JAX, by a class of static methods in `_rules`."""

    _rules: Any
    convertible = True

    @property
    def storage_dtype(self) -> np.dtype:
        return self._rules.physical_element_aval(self).dtype

    @property
    def tangent_dtype(self) -> Any:
        return self._rules.tangent_dtype(self)

    def zero(self) -> np.ndarray:
        with context.using(context.state.eager):
            return np.asarray(ops.to_storage(self._rules.zero(self)))

    def add(self, x: Any, y: Any) -> Any:
        return self._rules.add(self, x, y)


def supports_inf(dtype: Any) -> bool:
    return bool(np.isinf(dtypes.extreme(dtypes.as_dtype(dtype), True)))
