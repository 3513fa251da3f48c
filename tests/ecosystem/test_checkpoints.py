"""orbax's checkpoints of arrays that span two processes."""

import re
import signal
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import run_python, run_ranks

WEIGHTS = np.arange(48, dtype="float32").reshape(8, 6)
WRITER = """
    import os, signal, types
    import numpy as np
    import mini_jax as jax

    jax.compat.install()
    jax.distributed.initialize(heartbeat_timeout_seconds=10)
    import orbax.checkpoint as ocp

    class Crash(ocp.AsyncCheckpointHandler):
        '''The last item of a checkpoint. It ends one process once the arrays are written, before they count.'''

        async def async_save(self, directory, args):
            return [types.SimpleNamespace(result=lambda timeout=None: self.save(directory, args))]

        def save(self, directory, args):
            if args.rank == jax.process_index():
                os.kill(os.getpid(), signal.SIGKILL)

        def restore(self, directory, args=None):
            raise NotImplementedError

    @ocp.args.register_with_handler(Crash, for_save=True, for_restore=True)
    class CrashOf(ocp.args.CheckpointArgs):
        def __init__(self, rank):
            self.rank = rank

    mesh, weights = jax.make_mesh((2, 2), ("a", "b")), np.arange(48, dtype="float32").reshape(8, 6)
    specs = {{"tiles": jax.P("a", "b"), "rows": jax.P("b"), "whole": jax.P()}}
    with ocp.CheckpointManager({folder!r}) as manager:
        for step, rank in ((1, None), (2, {killed})):
            state = {{name: step * jax.device_put(weights, jax.NamedSharding(mesh, s)) for name, s in specs.items()}}
            manager.save(step, args=ocp.args.Composite(state=ocp.args.StandardSave(state), zzz=CrashOf(rank)))
            manager.wait_until_finished()
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], "all"), jax.P("all"))
        wanted = ocp.args.StandardRestore(dict.fromkeys(specs, jax.ShapeDtypeStruct((8, 6), "float32", sharding=rows)))
        for x in manager.restore(1, args=ocp.args.Composite(state=wanted)).state.values():
            assert x.sharding == rows and all(np.array_equal(s.data, weights[s.index]) for s in x.addressable_shards)
"""


@pytest.mark.parametrize("killed", [None, 0, 1])
def test_the_last_whole_checkpoint_is_restored_on_another_mesh(killed, tmp_path):
    results = run_ranks(WRITER.format(folder=str(tmp_path), killed=killed))
    if killed is None:
        assert [done.returncode for done in results] == [0, 0], results[0].stderr
    else:
        assert results[killed].returncode == -signal.SIGKILL and results[1 - killed].returncode, results[killed].stderr
        assert any(path.is_file() for path in tmp_path.glob("2.orbax-checkpoint-tmp*/state*/**/*"))
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[::-1], "all"), jax.P("all"))
    wanted = dict.fromkeys(("tiles", "rows", "whole"), jax.ShapeDtypeStruct((8, 6), "float32", sharding=rows))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert (step := manager.latest_step()) == (2 if killed is None else 1)
        restored = manager.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(wanted))).state
    for name in wanted:
        assert restored[name].sharding == rows and np.array_equal(restored[name], step * WEIGHTS)


def test_the_sharded_example_resumes_on_another_mesh(tmp_path):
    def losses(*options):
        done = run_python(Path(__file__).parents[2] / "examples/sharded_transformer.py", *options)
        assert done.returncode == 0, done.stderr
        return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)/\d+ +loss (\S+)", done.stdout)}

    losses("--steps", 1, "--processes", 2, "--checkpoints", tmp_path)
    resumed = losses("--steps", 20, "--data", 1, "--model", 2, "--checkpoints", tmp_path)
    assert resumed == {20: pytest.approx(losses("--steps", 20, "--data", 1, "--model", 1)[20], abs=0.02)}
