"""jaxlib's C++ dispatcher, which runs a compiled function without entering Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxlib import _jax

from mini_jax._xla import Setting
from mini_jax._xla.trees import DISPATCH

_SIGNATURES = 1024  # The most that one function remembers.


class FastPath(NamedTuple):
    """What the dispatcher needs to repeat a call. jaxlib reads these fields by name."""

    xla_executable: Any
    out_pytree_def: Any
    in_shardings: list[Any]
    out_shardings: list[Any]
    out_avals: list[Any]
    out_committed: list[bool]
    kept_var_bitvec: list[bool]
    in_device_local_layouts: list[None]
    const_args: list[Any]


def _pjit(
    name: str, miss: Callable, argnums: Sequence[int], argnames: Sequence[str], registry: Any, lay_out: Callable
) -> Any:
    def slow(*args: Any, **kwargs: Any) -> Any:
        return miss(*args, **kwargs)[0]

    name = name.encode(errors="backslashreplace").decode()  # jaxlib refuses a lone surrogate.
    return _jax.pjit(name, slow, miss, argnums, argnames, name, registry, lay_out, _jax.PjitFunctionCache(_SIGNATURES))


@functools.cache
def _claim_settings(x64: Any) -> None:
    """The dispatcher needs three process-wide settings. Those of the real JAX are never replaced."""
    try:
        _pjit("probe", lambda: (None, None), (), (), DISPATCH, lambda: None)()
    except ValueError:
        _jax.jax_jit.set_disable_jit_state(Setting("mini_jax_never_disable_jit", False))
        _jax.jax_jit.set_post_hook_state(Setting("mini_jax_no_post_hook", None))
        _jax.jax_jit.set_enable_x64_state(x64)


def make_function(
    name: str,
    miss: Callable,
    argnums: Sequence[int],
    argnames: Sequence[str],
    registry: Any,
    x64: Any,
    lay_out: Callable,
) -> Any:
    """Returns a callable that asks `miss` for `(result, FastPath or None)` on each new signature.

    For a program on several devices, `lay_out(value, sharding, layout)` lays out a scalar or one device's buffer.
    """
    _claim_settings(x64)
    return _pjit(name, miss, argnums, argnames, registry, lay_out)


def widens_scalars(aval: Any, sharding: Any, device: Any) -> bool:
    """Whether the dispatcher passes Python scalars as 64 bits. Once imported, the real JAX decides that."""
    return _jax.batched_device_put(aval, sharding, [0.0], [device]).on_device_size_in_bytes() == 8
