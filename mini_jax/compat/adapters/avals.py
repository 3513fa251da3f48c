"""Types as programs print them: `f32[2, 3]` is the `ShapedArray` of that dtype and shape."""

import dataclasses as _dataclasses
from typing import Any as _Any

from mini_jax._core import dtypes as _dtypes
from mini_jax._core.types import ShapedArray as _ShapedArray
from mini_jax._core.types import canonicalize_shape as _canonicalize_shape


@_dataclasses.dataclass(frozen=True)
class AvalDType:
    """A dtype that gives a type when it is indexed with a shape."""

    dtype: _Any

    def __getitem__(self, shape: _Any) -> _ShapedArray:
        return _ShapedArray(_canonicalize_shape(shape, "avals"), _dtypes.as_dtype(self.dtype))


f16, f32, f64, bf16 = map(AvalDType, ("float16", "float32", "float64", "bfloat16"))
i2, i4, i8, i16, i32, i64 = (AvalDType(f"int{bits}") for bits in (2, 4, 8, 16, 32, 64))
u2, u4, u8, u16, u32, u64 = (AvalDType(f"uint{bits}") for bits in (2, 4, 8, 16, 32, 64))
c64, c128, float0 = map(AvalDType, ("complex64", "complex128", _dtypes.float0))
bool = bool_ = AvalDType("bool")
