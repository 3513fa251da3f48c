"""Trains a transformer to sort digits, with data and tensor parallelism, in one process or several.

    python examples/sharded_transformer.py                       four devices; on a CPU they are virtual
    python examples/sharded_transformer.py --processes 2         the same mesh, across two processes on this machine
    srun python examples/sharded_transformer.py --join --data 8  a process for each of Slurm's tasks

Only the shardings say what is parallel, so every layout prints the same losses.

With `--checkpoints FOLDER`, which needs orbax-checkpoint, each process saves its own blocks at every report. Run it
again, on any mesh and in any number of processes, and it goes on from the last checkpoint that was completed.
"""

import argparse
import os
import socket
import subprocess
import sys
from typing import Any

import numpy as np

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P

DIGITS, LENGTH, WIDTH, HEADS, LAYERS, BATCH_SIZE, LEARNING_RATE = 10, 8, 32, 4, 2, 64, 5e-3
ACTIVATIONS = P("data", None, None)
# Each device along "model" has some heads and some hidden units, so a layer sums across that axis twice.
WEIGHTS = {
    "embed": ((DIGITS, WIDTH), P()),
    "position": ((LENGTH, WIDTH), P()),
    "qkv": ((LAYERS, 3, WIDTH, HEADS, WIDTH // HEADS), P(None, None, None, "model")),
    "merge": ((LAYERS, HEADS, WIDTH // HEADS, WIDTH), P(None, "model")),
    "up": ((LAYERS, WIDTH, 4 * WIDTH), P(None, None, "model")),
    "down": ((LAYERS, 4 * WIDTH, WIDTH), P(None, "model")),
    "unembed": ((WIDTH, DIGITS), P()),
}

Params = dict[str, jax.Array]


@jax.jit
def initialize(key: jax.Array) -> Params:
    return {
        name: 0.1 * jax.random.normal(k, shape, out_sharding=spec)
        for k, (name, (shape, spec)) in zip(jax.random.split(key, len(WEIGHTS)), WEIGHTS.items())
    }


def layer(x: jax.Array, w: Params) -> tuple[jax.Array, None]:
    q, k, v = jnp.einsum("btd,cdhk->cbthk", jax.nn.standardize(x), w["qkv"])
    x += jnp.einsum("bthk,hkd->btd", jax.nn.dot_product_attention(q, k, v), w["merge"], out_sharding=ACTIVATIONS)
    hidden = jax.nn.gelu(jax.nn.standardize(x) @ w["up"])
    return x + jnp.dot(hidden, w["down"], out_sharding=ACTIVATIONS), None


def loss(params: Params, digits: jax.Array) -> jax.Array:
    x = params["embed"].at[digits].get(out_sharding=ACTIVATIONS) + params["position"][None]
    x, _ = jax.lax.scan(layer, x, {name: params[name] for name in ("qkv", "merge", "up", "down")})
    scores = jax.nn.log_softmax(jax.nn.standardize(x) @ params["unembed"])
    return -(scores * jax.nn.one_hot(jnp.sort(digits, axis=1), DIGITS)).sum(-1).mean()


@jax.jit(donate_argnames=("params", "squares"))
def step(params: Params, squares: Params, digits: jax.Array) -> tuple[Params, Params, jax.Array]:
    """One step of RMSProp."""
    value, gradient = jax.value_and_grad(loss)(params, digits)
    squares = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * g**2, squares, gradient)
    params = jax.tree.map(lambda p, g, s: p - LEARNING_RATE * g / jnp.sqrt(s + 1e-8), params, gradient, squares)
    return params, squares, value


class Checkpoints:
    """The last two states, in a folder that every process can reach."""

    def __init__(self, folder: str) -> None:
        jax.compat.install()  # orbax imports `jax`, which from here on is mini_jax.
        import orbax.checkpoint as ocp

        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self.args, self.manager = ocp.args, ocp.CheckpointManager(os.path.abspath(folder), options=options)

    def latest(self, state: Any) -> tuple[int, Any]:
        """Returns the last step that was saved and its state, sharded as `state` is; or else 0 and `state`."""
        if (count := self.manager.latest_step()) is None:
            return 0, state
        return count, self.manager.restore(count, args=self.args.StandardRestore(state))

    def save(self, count: int, state: Any) -> None:
        """Copies the blocks, and writes them while training goes on. The step counts once every process has done so."""
        self.manager.save(count, args=self.args.StandardSave(state))


def train(data: int, model: int, steps: int, checkpoints: Checkpoints | None) -> None:
    jax.set_mesh(mesh := jax.make_mesh((data, model), ("data", "model")))
    params, done = initialize(jax.random.key(0)), 0
    squares, report = jax.tree.map(jnp.zeros_like, params), print if jax.process_index() == 0 else lambda line: None
    report(f"Mesh {mesh.shape} in {jax.process_count()} process(es); 'up' is {jax.typeof(params['up'])}")
    if checkpoints:
        done, (params, squares) = checkpoints.latest((params, squares))
    for count in range(done + 1, steps + 1):
        batch = np.random.default_rng(count).integers(0, DIGITS, (BATCH_SIZE, LENGTH))
        # Each process takes only the rows that its own devices hold.
        digits = jax.make_array_from_callback(batch.shape, jax.NamedSharding(mesh, P("data")), batch.__getitem__)
        params, squares, value = jax.block_until_ready(step(params, squares, digits))
        if count == 1 or count % 20 == 0:
            report(f"step {count:3}/{steps}  loss {value:.3f}")
            if checkpoints:
                checkpoints.save(count, (params, squares))
    if checkpoints:
        checkpoints.manager.close()  # Waits for the last one.


def launch(processes: int) -> int:
    """Starts copies of this script that find each other on the loopback address. Returns a status to exit with."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}", "JAX_NUM_PROCESSES": str(processes)}
    children = [
        subprocess.Popen([sys.executable, *sys.argv, "--join"], env=os.environ | env | {"JAX_PROCESS_ID": str(rank)})
        for rank in range(processes)
    ]
    return int(any([child.wait() for child in children]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=int, default=2, help="the devices that share a batch")
    parser.add_argument("--model", type=int, default=2, help="the devices that share a layer")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--processes", type=int, default=1, help="how many to start on this machine")
    parser.add_argument("--join", action="store_true", help="joins the processes that a launcher has started")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="where to save with orbax, and to resume from")
    args = parser.parse_args()
    if min(args.data, args.model, args.processes) < 1 or args.data * args.model % args.processes:
        parser.error("--data and --model must be positive, and --processes must divide their product")
    if args.processes > 1 and not args.join:
        sys.exit(launch(args.processes))
    jax.config.update("jax_num_cpu_devices", args.data * args.model // args.processes)
    if args.join:
        jax.distributed.initialize()
    train(args.data, args.model, args.steps, Checkpoints(args.checkpoints) if args.checkpoints else None)


if __name__ == "__main__":
    main()
