"""For orbax, which meets the other processes through the coordination service."""

from typing import Any

from mini_jax._xla import cluster


class _GlobalState:
    @property
    def client(self) -> Any:
        return cluster.current and cluster.current.link

    @property
    def process_id(self) -> int:
        return cluster.current.rank if cluster.current else 0


global_state = _GlobalState()
