"""Running a primitive by its lowering rule, and arguments of other types than arrays."""

from typing import Any as _Any

from mini_jax._base.config import disable_jit as _disable_jit
from mini_jax._core.array import CONVERSIONS as canonicalize_dtype_handlers
from mini_jax._core.primitive import Primitive as _Primitive
from mini_jax._staged.jit.dispatch import jit as _jit
from mini_jax.compat._borrowed import from_jaxlib as _from_jaxlib
from mini_jax.compat._containers import cache as _cache

Backend = _from_jaxlib("_jax", "Client")


@_cache(trace_context_in_key=False)
def _compiled(prim: _Primitive, types: tuple, /, **params: _Any) -> _Any:
    """The parameters' `types` tell 1, 1.0 and True apart."""
    return _jit(lambda *args: prim.bind(*args, **params))


def apply_primitive(prim: _Primitive, *args: _Any, **params: _Any) -> _Any:
    """Compiles and runs one primitive, as in `p.def_impl(functools.partial(apply_primitive, p))`."""
    with _disable_jit(False):
        return _compiled(prim, tuple(map(type, params.values())), **params)(*args)
