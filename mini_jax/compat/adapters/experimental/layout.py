"""Choosing arrays' memory layouts, which mini_jax does not support. Flax tests for these classes."""

from mini_jax.compat._unsupported import unsupported as _unsupported


class Layout:
    __new__ = _unsupported("experimental.layout.Layout", "XLA chooses layouts.")


class Format:
    __new__ = _unsupported("experimental.layout.Format", "Pass the sharding alone; XLA chooses layouts.")
