"""jaxlib's coordination service, through which processes find each other."""

import ipaddress
from collections.abc import Mapping
from typing import Any

from jaxlib import _jax

HAS_MUTUAL_TLS = "mtls_cert_file" in (_jax.get_distributed_runtime_service.__doc__ or "")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


class Membership:
    """This process's link to the others. Process 0 also runs the coordinator."""

    def __init__(
        self,
        address: str,
        size: int,
        rank: int,
        timeouts: tuple[int, int, int],
        bind_address: str,
        visible_devices: list[int] | None,
        credentials: Mapping[str, Any],
    ) -> None:
        host, (to_join, between_heartbeats, to_leave) = address.rpartition(":")[0], timeouts
        self.size, self.rank, self.visible_devices = size, rank, visible_devices
        self.loopback = (host.strip("[]") if host != "localhost" else "127.0.0.1") if is_loopback(host) else None
        self.service, shared = (
            None,
            {"heartbeat_timeout": between_heartbeats, "shutdown_timeout": to_leave, **credentials},
        )
        if rank == 0:
            self.service = _jax.get_distributed_runtime_service(
                bind_address, size, cluster_register_timeout=to_join, **shared
            )
        self.link = _jax.get_distributed_runtime_client(address, rank, init_timeout=to_join, **shared)
        self.link.connect()

    def cpu_options(self) -> dict[str, Any]:
        collectives = _jax.make_gloo_tcp_collectives(self.link, hostname=self.loopback)
        return {
            "distributed_client": self.link,
            "node_id": self.rank,
            "num_nodes": self.size,
            "collectives": collectives,
        }

    def gpu_options(self) -> dict[str, Any]:
        visible = {} if self.visible_devices is None else {"visible_devices": self.visible_devices}
        return {"node_id": self.rank, "num_nodes": self.size, **visible}

    def leave(self) -> None:
        """Waits for the others to leave too."""
        self.link.shutdown()
        if self.service is not None:
            self.service.shutdown()


current: Membership | None = None
