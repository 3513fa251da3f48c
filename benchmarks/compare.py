"""Times the workloads on mini_jax and on JAX, and prints each ratio. Run it on an idle machine.

    python benchmarks/compare.py [--rounds N] [--jax-python PATH] [--torch-python PATH] [--chart FILE] [NAME...]

The workloads are those of every `*workloads.py` here, and PyTorch runs its own versions of some if it is installed.
Every measurement is a fresh process with an empty disk cache, on the default backend. The sides take turns, the best
round counts, and their results must agree. A NAME selects the workloads that start with it.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from chart import ratio_chart

HERE = Path(__file__).resolve().parent
TORCH_FILE = HERE / "torch_versions.py"


def run(command: list[str], file: Path, *args: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONPATH": str(HERE.parent), "XDG_CACHE_HOME": cache}
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
        done = subprocess.run([*command, str(file), *args], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join([*command, str(file), *args])} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(name: str, sides: dict[str, tuple[list[str], Path]], rounds: int) -> dict[str, dict]:
    """Returns each side's best round, having checked its result against JAX's."""
    results = zip(*[[run(*side, name) for side in sides.values()] for _ in range(rounds)])
    best = {side: min(found, key=lambda result: result["seconds"]) for side, found in zip(sides, results)}
    for side, result in best.items():
        if not math.isclose(result["digest"], best["JAX"]["digest"], rel_tol=result.get("tolerance", 2e-3)):
            sys.exit(f"{name}: {side} gives {result['digest']}, but JAX {best['JAX']['digest']}")
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jax-python", default=sys.executable, help="a Python that has jax, if this one does not")
    parser.add_argument("--torch-python", default=sys.executable, help="the same for torch, which is optional")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    args = parser.parse_args()
    ours = [sys.executable, "-m", "mini_jax"]
    files = {name: file for file in sorted(HERE.glob("*workloads.py"), reverse=True) for name in run(ours, file)}
    names = [name for name in files if name.startswith(tuple(args.names or [""]))]
    if not names or args.rounds < 1:
        parser.error(f"nothing to run; the workloads are {', '.join(files)}")
    has_torch = not subprocess.run([args.torch_python, "-c", "import torch"], capture_output=True).returncode
    in_torch = run([args.torch_python], TORCH_FILE) if has_torch else []

    print("| workload | JAX, ms | mini_jax, ms | ratio | PyTorch, ms | temporary kB, JAX and mini_jax |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = {}
    for name in names:
        sides = {"JAX": ([args.jax_python], files[name]), "mini_jax": (ours, files[name])}
        best = measure(
            name, sides | ({"PyTorch": ([args.torch_python], TORCH_FILE)} if name in in_torch else {}), args.rounds
        )
        ratios[name] = best["mini_jax"]["seconds"] / best["JAX"]["seconds"]
        times = [f"{1e3 * result['seconds']:.4g}" for result in best.values()] + [""]
        memory = ", ".join(f"{best[side]['bytes'] / 1e3:.0f}" for side in sides if "bytes" in best[side])
        print(f"| {' | '.join([name, *times[:2], format(ratios[name], '.2f'), times[2], memory])} |", flush=True)
    if args.chart:
        args.chart.write_text(ratio_chart(ratios), encoding="utf-8")


if __name__ == "__main__":
    main()
