"""Times the workloads on mini_jax and on JAX, and prints each ratio. Run it on an idle machine.

    python benchmarks/compare.py [--rounds N] [--jax-python PATH] [NAME...]

Every measurement is a fresh process with an empty disk cache. The sides take turns, the best round counts, and their
results must agree. A NAME selects the workloads that start with it.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def run(command: list[str], *args: str) -> dict:
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONPATH": str(HERE.parent), "XDG_CACHE_HOME": cache}
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        done = subprocess.run([*command, str(HERE / "workloads.py"), *args], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join([*command, *args])} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jax-python", default=sys.executable, help="a Python that has jax, if this one does not")
    args = parser.parse_args()
    sides = [args.jax_python], [sys.executable, "-m", "mini_jax"]
    names = [name for name in run(sides[1]) if name.startswith(tuple(args.names or [""]))]
    if not names or args.rounds < 1:
        parser.error(f"nothing to run; the workloads are {', '.join(run(sides[1]))}")

    print("| workload | JAX, ms | mini_jax, ms | time ratio | JAX, temporary kB | mini_jax, temporary kB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        rounds = [[run(side, name) for side in sides] for _ in range(args.rounds)]
        theirs, ours = (min(results, key=lambda result: result["seconds"]) for results in zip(*rounds))
        if not math.isclose(ours["digest"], theirs["digest"], rel_tol=2e-3):
            sys.exit(f"{name}: mini_jax gives {ours['digest']}, but JAX {theirs['digest']}")
        times = [f"{1e3 * result['seconds']:.4g}" for result in (theirs, ours)]
        memory = [f"{result['bytes'] / 1e3:.0f}" if "bytes" in result else "" for result in (theirs, ours)]
        print(
            f"| {' | '.join([name, *times, format(ours['seconds'] / theirs['seconds'], '.2f'), *memory])} |", flush=True
        )


if __name__ == "__main__":
    main()
