"""Dtypes that are stored as one type and differentiated as another, such as quantized weights."""

from typing import Any

from mini_jax._core import dtypes
from mini_jax._core.types import ShapedArray
from mini_jax._core.typing import DTypeLike

__all__ = ["primal_tangent_dtype"]


class _PrimalTangentDType(dtypes.ExtendedDType):
    convertible = True

    def __init__(self, primal_dtype: Any, tangent_dtype: Any, name: str) -> None:
        self.storage_dtype = self.primal_dtype = primal_dtype
        self.tangent_dtype, self.name = tangent_dtype, name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PrimalTangentDType) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


def primal_tangent_dtype(primal_dtype: DTypeLike, tangent_dtype: DTypeLike, name: str | None = None) -> Any:
    """Returns a dtype whose values are stored as `primal_dtype`, and whose derivatives have `tangent_dtype`.

    `astype` converts between it and `primal_dtype`. It has no arithmetic: use it with `custom_vjp` or `custom_jvp`.
    """
    pair = dtypes.as_dtype(primal_dtype), dtypes.as_dtype(tangent_dtype)
    short = "/".join(ShapedArray((), dtype).str_short(short_dtypes=True).removesuffix("[]") for dtype in pair)
    return _PrimalTangentDType(*pair, name or f"PrimalTangentDType{{{short}}}")
