"""Functions under a stack of transformations, as `api_util` and the interpreters take them."""

from collections.abc import Callable

from mini_jax.compat._wrapped import (
    StoreException,
    WrappedFun,
    cache,
    merge_linear_aux,
    transformation,
    transformation2,
    transformation_with_aux,
    transformation_with_aux2,
    wrap_init,
)
