"""For flax."""

from mini_jax._core.refs import AbstractRef
