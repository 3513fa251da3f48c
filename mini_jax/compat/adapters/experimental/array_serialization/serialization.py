"""JAX's own checkpoint writer, which mini_jax does not support. Orbax has one of its own."""

from mini_jax.compat._unsupported import unsupported as _unsupported

get_tensorstore_spec = _unsupported("experimental.array_serialization", "Save checkpoints with orbax.")


class GlobalAsyncCheckpointManagerBase:
    __new__ = get_tensorstore_spec


class GlobalAsyncCheckpointManager(GlobalAsyncCheckpointManagerBase):
    pass
