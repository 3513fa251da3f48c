"""Times the workloads on mini_jax and on JAX, and prints each ratio. Run it on an idle machine.

The workloads are those of every `*workloads.py` here. NumPy and SciPy run their own versions of some, as does PyTorch
if installed. Unless they run together, each is a fresh process with an empty disk cache, on the default backend. The
sides take turns, the best round counts, and their results must agree. A NAME selects the workloads that start with it.
"""

import argparse
import itertools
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
Side = list[str]  # The command that runs a file of workloads.


def run(side: Side, *names: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": paths, "JAX_COMPILATION_CACHE_DIR": cache}
        env["MINI_JAX_ALIAS"] = "0"  # Only the side that asks for the alias gets it, even if the switch is on.
        if "mini_jax" not in side:  # JAX has no disk cache by default.
            del env["JAX_COMPILATION_CACHE_DIR"]
        done = subprocess.run([*side, *names], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join([*side, *names])} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(names: list[str], sides: dict[str, Side], rounds: int) -> dict[str, dict[str, dict]]:
    """Returns each side's best figures for each name, having checked its result against JAX's."""
    results = zip(*[[run(side, *names) for side in sides.values()] for _ in range(rounds)])
    best: dict[str, dict[str, dict]] = {name: {} for name in names}
    for (side, found), name in itertools.product(zip(sides, results), names):
        best[name][side] = ours = {key: min(each[name][key] for each in found) for key in found[0][name]}
        if not math.isclose(ours["digest"], best[name]["JAX"]["digest"], rel_tol=ours.get("tolerance", 2e-3)):
            sys.exit(f"{name}: {side} gives {ours['digest']}, but JAX {best[name]['JAX']['digest']}")
    return best


def cells(best: dict[str, dict]) -> dict[str, str]:
    """Returns a workload's figures, by their headings."""
    jax, ours, *_ = best.values()
    found = {f"{side}, ms": f"{1e3 * result['seconds']:.4g}" for side, result in best.items()}
    found |= {f"to {side}": f"{ours['seconds'] / x['seconds']:.2f}" for side, x in best.items() if x is not ours}
    if "first" in ours:
        found |= {"JAX's first call, s": f"{jax['first']:.2f}", "ours to that": f"{ours['first'] / jax['first']:.2f}"}
    if "bytes" in ours:
        found["temporary kB, JAX and mini_jax"] = f"{jax['bytes'] / 1e3:.0f}, {ours['bytes'] / 1e3:.0f}"
    return found


def print_table(rows: dict[str, dict[str, str]]) -> None:
    headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
    print(f"| workload | {' | '.join(headings)} |\n|---|{'--:|' * len(headings)}")
    for name, row in rows.items():
        print(f"| {' | '.join([name, *[row.get(heading, '') for heading in headings]])} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--without", action="append", default=[], metavar="NAME", help="workloads to leave out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--together", action="store_true", help="run each file's workloads in one process, to be quick")
    parser.add_argument("--jax-python", default=sys.executable, help="a Python that has jax, if this one does not")
    parser.add_argument("--torch-python", default=sys.executable, help="the same for torch, which is optional")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    args = parser.parse_args()
    ours, peers = [sys.executable, "-m", "mini_jax"], {"NumPy": [sys.executable, str(HERE / "numpy_versions.py")]}
    peers["SciPy"] = [sys.executable, str(HERE / "scipy_versions.py")]
    has_torch = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
    if not subprocess.run([args.torch_python, "-c", has_torch]).returncode:
        peers["PyTorch"] = [args.torch_python, str(HERE / "torch_versions.py")]
    files = {str(file): run([*ours, str(file)]) for file in sorted(HERE.glob("*workloads.py"))}
    wanted, unwanted = tuple(args.names or [""]), tuple(args.without)
    chosen = {
        file: [x for x in names if x.startswith(wanted) and not x.startswith(unwanted)] for file, names in files.items()
    }
    if not any(chosen.values()) or args.rounds < 1:
        parser.error(f"nothing to run; the workloads are {', '.join(sum(files.values(), []))}")
    offered, ratios = {peer: set(run(side)) for peer, side in peers.items()}, {}
    for file, names in filter(lambda item: item[1], chosen.items()):
        sides = {"JAX": [args.jax_python, file], "mini_jax": [*ours, file]}
        sides |= {peer: side for peer, side in peers.items() if offered[peer].issuperset(names)}
        groups = [names] if args.together else [[name] for name in names]
        found = {name: best for group in groups for name, best in measure(group, sides, args.rounds).items()}
        print_table({name: cells(best) for name, best in found.items()})
        ratios |= {name: best["mini_jax"]["seconds"] / best["JAX"]["seconds"] for name, best in found.items()}
    if args.chart:
        args.chart.write_text(ratio_chart(ratios), encoding="utf-8")


if __name__ == "__main__":
    main()
