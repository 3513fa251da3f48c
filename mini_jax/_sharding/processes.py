"""Joining several processes into one computation."""

import atexit
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from mini_jax._sharding.admission import check_can_listen, credentials
from mini_jax._sharding.launchers import LAUNCHERS, integer, text
from mini_jax._xla import clients, cluster


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def resolve(address: Any, size: Any, rank: Any, local_ids: Any, method: str | None) -> tuple[str, int, int, Any]:
    """Completes what `initialize` was given, from JAX's variables and then from a launcher's."""
    if method not in (None, "deactivate", *LAUNCHERS):
        raise ValueError(f"cluster_detection_method is one of {[*LAUNCHERS, 'deactivate']}, not {method!r}.")
    address = address or text("JAX_COORDINATOR_ADDRESS") or None
    size, rank = _first(size, integer("JAX_NUM_PROCESSES")), _first(rank, integer("JAX_PROCESS_ID"))
    if local_ids is None and (listed := text("JAX_LOCAL_DEVICE_IDS")):
        local_ids = [int(word) for word in listed.split(",")]
    launches = (read() for name, read in LAUNCHERS.items() if method in (None, name))
    if launch := next(filter(None, launches), None):
        address, size, rank = map(_first, (address, size, rank), launch)
        has_own_gpu = len(text("CUDA_VISIBLE_DEVICES").replace(",", " ").split()) == 1  # The launcher has bound it.
        if launch.size == size and not has_own_gpu:  # With another size, it did not start these processes itself.
            local_ids = _first(local_ids, launch.local_rank)
    given = {"coordinator_address": address, "num_processes": size, "process_id": rank}
    if missing := [name for name, value in given.items() if value is None]:
        variables = ", ".join(f"JAX_{name.upper()}" for name in missing)
        raise ValueError(f"distributed.initialize needs {', '.join(missing)}, as arguments or in {variables}.")
    if not isinstance(size, int) or not isinstance(rank, int):
        raise TypeError(f"num_processes and process_id must be integers, not {size!r} and {rank!r}.")
    if not 0 <= rank < size:
        raise ValueError(f"process_id is {rank}, but {size} processes are numbered from 0 to {size - 1}.")
    if not re.fullmatch(r"[^/\s]+:\d+", address):
        raise ValueError(
            f"coordinator_address is process 0's host and a free port, like 'node1:1234', not {address!r}."
        )
    return address, size, rank, [local_ids] if isinstance(local_ids, int) else local_ids and list(local_ids)


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: int | Sequence[int] | None = None,
    cluster_detection_method: str | None = None,
    initialization_timeout: int = 300,
    heartbeat_timeout_seconds: int = 100,
    shutdown_timeout_seconds: int = 300,
    coordinator_bind_address: str | None = None,
    slice_index: int | None = None,
    partition_index: int | None = None,
    mtls_cert_file: str | None = None,
    mtls_key_file: str | None = None,
    mtls_ca_file: str | None = None,
    mtls_peer_uri_prefix: str | None = None,
    verify_secure_credentials: bool | None = None,
) -> None:
    """Waits for all the processes, after which `devices()` lists the devices of them all. Call it before making arrays.

    What is not given comes from `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES`, `JAX_PROCESS_ID` and
    `JAX_LOCAL_DEVICE_IDS`, or else from the variables of Slurm, Open MPI, a TPU pod or Kubernetes. Under the first two
    each process takes one GPU, unless `local_device_ids` lists more. With a loopback address, every socket stays there.
    If a process never comes, or stops answering, the others end with a non-zero status once the timeout has passed.

    Args:
        coordinator_bind_address: Where process 0 listens, if not on `coordinator_address` alone.
        mtls_cert_file, mtls_key_file, mtls_ca_file: PEM files with which the coordinator and each process prove to each
            other that the same authority has signed them. These and the next two default to the options of their names.
        mtls_peer_uri_prefix: A peer's certificate must have a URI that starts so, and then need not name the host.
        verify_secure_credentials: Makes it an error to give no certificate.
    """
    if cluster.current is not None:
        raise RuntimeError("distributed.initialize has been called already.")
    if clients.any_started():
        raise RuntimeError("distributed.initialize must be called before the first array is made or device is listed.")
    if slice_index is not None or partition_index is not None:
        raise NotImplementedError("distributed.initialize does not support slice_index or partition_index.")
    given = coordinator_address, num_processes, process_id, local_device_ids, cluster_detection_method
    address, size, rank, visible = resolve(*given)
    timeouts = int(initialization_timeout), int(heartbeat_timeout_seconds), int(shutdown_timeout_seconds)
    tls = credentials(mtls_cert_file, mtls_key_file, mtls_ca_file, mtls_peer_uri_prefix, verify_secure_credentials)
    listen_on = coordinator_bind_address or address
    if rank == 0:
        check_can_listen(listen_on, timeouts[0])
    cluster.current = cluster.Membership(address, size, rank, timeouts, listen_on, visible, tls)
    atexit.register(_at_exit)


def is_initialized() -> bool:
    """Whether `initialize` has been called, and `shutdown` has not."""
    return cluster.current is not None


def shutdown() -> None:
    """Waits for the other processes to call it too, and disconnects. It is called at exit."""
    membership, cluster.current = cluster.current, None
    if membership is not None:
        membership.leave()


def _at_exit() -> None:
    if cluster.current is not None and hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        # After an uncaught error, waiting for peers that wait for us would hang both until the timeout.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    shutdown()
