"""Real processes, joined on the loopback address."""

import json
import os

import numpy as np
import pytest
from support import assert_close, run_ranks

from mini_jax._sharding.processes import resolve

SHARED_GRADIENT = """
    import json, os, pathlib
    import numpy as np
    import mini_jax as jax
    from mini_jax import P, lax
    from mini_jax.experimental import multihost_utils as hosts

    jax.distributed.initialize()
    rank, mesh = jax.process_index(), jax.make_mesh((4,), "data")
    rows = np.arange(24.0).reshape(8, 3)[4 * rank : 4 * rank + 4]
    x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("data")), rows)

    def loss(w, x):
        return ((x @ w) ** 2).mean()

    by_hand = jax.shard_map(lambda *a: lax.pmean(loss(*a), "data"), mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    found = {
        "gradients": [jax.jit(jax.grad(f))(np.ones(3), x) for f in (loss, by_hand)],
        "whole": hosts.process_allgather(x, tiled=True),
        "own": hosts.global_array_to_host_local_array(x, mesh, P("data")),
        "pmap": jax.pmap(lambda v: v + lax.psum(v, "i"), "i")(np.array([1, 2]) + 2 * rank),
        "broadcast": hosts.broadcast_one_to_all(10 + rank, is_source=rank == 1),
    }
    turned = jax.sharding.Mesh(np.array(jax.devices())[[3, 0, 2, 1]].reshape(2, 2), ("a", "b"))
    found["turned"] = hosts.process_allgather(jax.device_put(x, jax.NamedSharding(turned, P("b"))), tiled=True)
    hosts.sync_global_devices("done")
    try:
        np.asarray(x)
    except RuntimeError as error:
        found["refusal"] = str(error)
    if os.path.exists("/proc/self/net/tcp"):
        own = {os.path.realpath(fd).rpartition("/")[2] for fd in pathlib.Path("/proc/self/fd").iterdir()}
        table = [row.split() for file in pathlib.Path("/proc/self/net").glob("tcp*") for row in file.open()]
        found["addresses"] = [row[1].split(":")[0] for row in table if f"socket:[{row[9]}]" in own]
    print(json.dumps(found, default=lambda array: array.tolist()))
"""


def test_two_processes_share_a_gradient():
    x = np.arange(24.0).reshape(8, 3)
    for rank, done in enumerate(run_ranks(SHARED_GRADIENT)):
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout.splitlines()[-1])
        assert_close(np.array(found["gradients"]), np.stack([x.T @ x.sum(1) / 4] * 2), 1e-6)
        assert found["whole"] == found["turned"] == x.tolist() and found["own"] == x[4 * rank : 4 * rank + 4].tolist()
        assert found["pmap"] == [11 + 2 * rank, 12 + 2 * rank] and found["broadcast"] == 11
        assert "process_allgather" in found["refusal"]
        # Linux spells 127.0.0.1 backwards, and in IPv6 after a prefix.
        assert {address[-8:] for address in found.get("addresses", ["0100007F"])} == {"0100007F"}


@pytest.mark.parametrize("rank", [0, 1])
def test_a_peer_that_never_comes(rank):
    (done,) = run_ranks("import mini_jax; mini_jax.distributed.initialize(initialization_timeout=1)", [rank])
    assert done.returncode != 0 and "DEADLINE_EXCEEDED" in done.stderr


@pytest.mark.parametrize(("rank", "death"), [(1, "os._exit(0)"), (0, "1 / 0")])
def test_a_peer_that_dies(rank, death):
    results = run_ranks(f"""
        import os, time
        import mini_jax as jax
        jax.distributed.initialize(heartbeat_timeout_seconds=3)
        if jax.process_index() == {rank}:
            time.sleep(0.5)
            {death}
        time.sleep(200)
    """)
    assert results[1 - rank].returncode != 0 and "Terminating process" in results[1 - rank].stderr


LAUNCHERS = {
    "variables": (
        {"JAX_COORDINATOR_ADDRESS": "n1:99", "JAX_NUM_PROCESSES": "8", "JAX_PROCESS_ID": " 5"},
        ("n1:99", 8, 5, None),
    ),
    "slurm": (
        {"SLURM_STEP_NODELIST": "n[07-09,12],m1", "SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_PROCID": "5",
         "SLURM_LOCALID": "1"},
        ("n07:61441", 8, 5, [1]),
    ),
    "open mpi": (
        {"OMPI_MCA_orte_hnp_uri": "2.0;tcp://n1,n2:34911", "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "5",
         "OMPI_COMM_WORLD_LOCAL_RANK": "0"},
        ("n1:61442", 8, 5, [0]),
    ),
    "tpu pod": (
        {"TPU_WORKER_HOSTNAMES": "w0.job, w1.job,", "TPU_WORKER_ID": "1", "JOB_COMPLETION_INDEX": "7"},
        ("w0.job:8482", 2, 1, None),
    ),
    "tpu slices": (
        {"TPU_PROCESS_ADDRESSES": "w4:8471,w5:8471", "TPU_WORKER_ID": "1", "MEGASCALE_NUM_SLICES": "3",
         "MEGASCALE_SLICE_ID": "2", "MEGASCALE_COORDINATOR_ADDRESS": "w0:8080", "JAX_COORDINATOR_PORT": "99"},
        ("w0:99", 6, 5, None),
    ),
    "leader and workers": (
        {"LWS_LEADER_ADDRESS": "job-0.job", "LWS_GROUP_SIZE": "4", "LWS_WORKER_INDEX": "3"},
        ("job-0.job:55527", 4, 3, None),
    ),
    "indexed job": (
        {"JOB_COMPLETION_INDEX": "2", "JAX_COORDINATOR_ADDRESS": "job-0.job:99", "JAX_NUM_PROCESSES": "4"},
        ("job-0.job:99", 4, 2, None),
    ),
}  # fmt: skip


@pytest.mark.parametrize(("variables", "expected"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_reading_a_launcher(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    assert resolve(None, None, None, None, None) == expected


@pytest.mark.parametrize(
    ("changes", "size", "method", "expected"),
    [
        ({}, 8, None, [1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, 8, None, [1]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, 8, None, None),
        ({"JAX_LOCAL_DEVICE_IDS": "2,3"}, 8, None, [2, 3]),
        ({"SLURM_STEP_NODELIST": ""}, 8, None, None),
        ({}, 16, None, None),
        ({}, 8, "deactivate", None),
    ],
)
def test_a_process_with_explicit_arguments_takes_its_own_gpu(changes, size, method, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", LAUNCHERS["slurm"][0] | changes)
    assert resolve("n1:99", size, 5, None, method) == ("n1:99", size, 5, expected)


@pytest.mark.parametrize(
    ("given", "words"),
    [((None, 2, 0), "JAX_COORDINATOR_ADDRESS"), (("n1", 2, 0), "a free port"), (("n1:1", 2, 2), "from 0 to 1")],
)
def test_mistake(given, words, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(ValueError, match=words):
        resolve(*given, None, None)
