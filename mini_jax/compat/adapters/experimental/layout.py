"""Arrays' memory layouts. XLA chooses them, so only the default can be asked for."""

from typing import Any as _Any

from mini_jax.compat._unsupported import unsupported as _unsupported


class Layout:
    __new__ = _unsupported("experimental.layout.Layout", "XLA chooses layouts.")


class Format:
    """A layout with a sharding. With the default layout, `None`, it is just that sharding."""

    def __new__(cls, layout: _Any = None, sharding: _Any = None) -> _Any:
        if layout is not None:
            raise NotImplementedError("mini_jax does not support choosing a layout. Pass the sharding alone.")
        return sharding
