"""The memories that `device_put` can name without naming a device."""

from mini_jax._sharding.shardings import MemorySpace as Space

__all__ = ["Space"]
