"""For orbax, which meets the other processes through the coordination service."""

from typing import Any

from mini_jax._xla import cluster
from mini_jax.compat._private_modules import names_from_table

__getattr__ = names_from_table(__name__)


class _GlobalState:
    @property
    def client(self) -> Any:
        return cluster.current and cluster.current.link

    @property
    def process_id(self) -> int:
        return cluster.current.rank if cluster.current else 0


global_state = _GlobalState()
