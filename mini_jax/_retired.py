"""Names that JAX has removed. Asking for one says what to write instead."""

import sys
from typing import Any

_CALLBACKS = "pure_callback, experimental.io_callback or debug.print"
_SUCCESSORS = {
    "mini_jax.experimental.maps": "shard_map over devices, and vmap with axis_name within one",
    "mini_jax.experimental.xmap": "shard_map over devices, and vmap with axis_name within one",
    "mini_jax.experimental.host_callback": _CALLBACKS,
    "mini_jax.lax.infeed": "an ordered experimental.io_callback that returns the data",
    "mini_jax.lax.outfeed": "an ordered experimental.io_callback that takes the data",
}


def _advice(name: str) -> str:
    return f"{name} has been retired, as in JAX. Use {_SUCCESSORS[name]}; see 'Retired names' in docs/differences.md."


def check_attribute(module: str, name: str) -> None:
    if f"{module}.{name}" in _SUCCESSORS:
        raise AttributeError(_advice(f"{module}.{name}"))


class _Finder:
    """Python drops an attribute's error from `from module import name`, but then looks for a submodule."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in _SUCCESSORS:
            raise ModuleNotFoundError(_advice(name))


sys.meta_path.append(_Finder())  # Last, so that only imports which are about to fail reach it.
