"""The checks and promotions that libraries take from `jax._src.numpy.util`."""

from typing import Any

from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._ops import promotion


def check_arraylike(fun_name: str, *args: Any) -> None:
    promotion.as_arrays(fun_name, *args)


def ensure_arraylike(fun_name: str, /, *args: Any) -> Any:
    arrays = promotion.as_arrays(fun_name, *args)
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def promote_dtypes(*args: Any) -> list[Array]:
    return promotion.promote_dtypes("promote_dtypes", *args)


def promote_dtypes_inexact(*args: Any) -> list[Array]:
    return promotion.promote_dtypes("promote_dtypes_inexact", *args, at_least=dtypes.INEXACT)


def promote_dtypes_complex(*args: Any) -> list[Array]:
    return promotion.promote_dtypes("promote_dtypes_complex", *args, at_least=dtypes.COMPLEX)


def promote_shapes(fun_name: str, *args: Any) -> list[Array]:
    """Returns arrays of one rank, but for scalars, which stay as they are."""
    promotion.check_ranks(fun_name, arrays := promotion.as_arrays(fun_name, *args))
    rank = max([x.ndim for x in arrays], default=0)
    return [x.reshape((1,) * (rank - x.ndim) + x.shape) if x.ndim else x for x in arrays]


def promote_args(fun_name: str, *args: Any) -> list[Array]:
    return promote_shapes(fun_name, *promotion.promote_dtypes(fun_name, *args))


def promote_args_inexact(fun_name: str, *args: Any) -> list[Array]:
    return promote_shapes(fun_name, *promotion.promote_dtypes(fun_name, *args, at_least=dtypes.INEXACT))
