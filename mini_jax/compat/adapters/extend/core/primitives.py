"""The built-in primitives, to compare an equation's with. Those of `lax` are here too."""

from typing import Any as _Any

from mini_jax import lax as _lax
from mini_jax._core.primitive import Primitive as _Primitive
from mini_jax._staged.call import fused_p
from mini_jax._staged.checkpoint import checkpoint_p as remat_p
from mini_jax._staged.checkpoint import name_p
from mini_jax._staged.custom.custom_call import custom_jvp_call_p, custom_vjp_call_p
from mini_jax._staged.jit.dispatch import jit_p

# Interpreters register rules for these two, but no mini_jax program holds them, and binding one is an error.
call_p, closed_call_p = _Primitive("call"), _Primitive("closed_call")


def __getattr__(name: str) -> _Any:
    if name.endswith("_p") and hasattr(_lax, name):
        return getattr(_lax, name)
    raise AttributeError(f"mini_jax has no primitive {name!r}")
