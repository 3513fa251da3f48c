"""What job launchers say about a process. Only environment variables are read: no server is asked."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple


class Launch(NamedTuple):
    """None stands for what the launcher does not say."""

    address: str | None
    size: int | None
    rank: int | None
    local_rank: int | None = None  # Among the processes of this host, each of which takes that GPU.


def text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def integer(variable: str) -> int | None:
    if (value := text(variable)) and not value.isdecimal():
        raise ValueError(f"The environment variable {variable} must be a whole number, not {value!r}.")
    return int(value) if value else None


def _address(host: str, usual_port: int) -> str | None:
    return f"{host}:{text('JAX_COORDINATOR_PORT') or usual_port}" if host else None


def _job_address(hosts: str, first_host: str, job: str) -> str | None:
    """The groups of the pattern `first_host`, joined, are process 0's host. Jobs on one host get different ports."""
    found, number = re.search(first_host, text(hosts)), re.search(r"\d+", text(job))
    return _address("".join(found.groups("")), 61440 + int(number[0]) % 4093) if found and number else None


def _open_mpi() -> Launch | None:
    if not text("OMPI_COMM_WORLD_RANK"):
        return None
    uri = "OMPI_MCA_orte_hnp_uri"
    numbers = [integer(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "RANK", "LOCAL_RANK")]
    return Launch(_job_address(uri, r"tcp://([^,:]+)|tcp6://(\[[^,\]]+\])", uri), *numbers)


def _slurm() -> Launch | None:
    if not text("SLURM_STEP_NODELIST"):  # A batch script has the other variables too, but only `srun` sets this.
        return None
    address = _job_address("SLURM_STEP_NODELIST", r"^([^,\[]+)(?:\[(\d+)[^\]]*\]([^,\[]*))?", "SLURM_JOB_ID")
    return Launch(address, *[integer(f"SLURM_{name}") for name in ("NTASKS", "PROCID", "LOCALID")])


def _tpu_pod() -> Launch | None:
    """Each slice lists its own workers. With several slices, the first one's host is named apart."""
    workers, worker = text("TPU_PROCESS_ADDRESSES") or text("TPU_WORKER_HOSTNAMES"), integer("TPU_WORKER_ID")
    if not workers or worker is None:
        return None
    hosts = list(filter(None, map(str.strip, workers.split(","))))
    first = re.sub(r":\d+$", "", text("MEGASCALE_COORDINATOR_ADDRESS") or hosts[0])
    slices, own_slice = integer("MEGASCALE_NUM_SLICES") or 1, integer("MEGASCALE_SLICE_ID") or 0
    return Launch(_address(first, 8482), slices * len(hosts), own_slice * len(hosts) + worker)


def _kubernetes() -> Launch | None:
    """A LeaderWorkerSet says everything. An indexed Job says only which process this is."""
    if leader := text("LWS_LEADER_ADDRESS"):
        return Launch(_address(leader, 55527), integer("LWS_GROUP_SIZE"), integer("LWS_WORKER_INDEX"))
    return Launch(None, None, integer("JOB_COMPLETION_INDEX")) if text("JOB_COMPLETION_INDEX") else None


# By JAX's names, the innermost first: a Kubernetes job may run `mpirun`.
LAUNCHERS: dict[str, Callable[[], Launch | None]] = {
    "ompi": _open_mpi,
    "slurm": _slurm,
    "gketpu": _tpu_pod,
    "gcetpu": _tpu_pod,
    "k8s": _kubernetes,
}
