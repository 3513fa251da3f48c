"""Prints the worst relative errors of the special functions, the distributions and their first derivatives.

    python benchmarks/accuracy.py [--points N] [--verbose] [NAME ...]

`docs/accuracy.md` describes the method and holds the table.
"""

import argparse
import operator
import zlib

import mpmath as mp
import numpy as np
from accuracy_references import FUNCTIONS, SIGNAL

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.scipy import linalg, ndimage, special, stats

mp.mp.dps = 80
STEP = mp.mpf(10) ** -25  # The relative step of the reference's difference quotient.
LARGE = 2**14  # From this many elements, every function has the form that it has for large arrays.


# The functions that take vectors or static arguments, as functions of scalars.
ADAPTED = {
    "linalg.logm": lambda a, b, c, d: linalg.logm(jnp.array([[a, b], [-c, d]]))[0, 1].real,
    "ndimage.gaussian_filter": lambda sigma, height: ndimage.gaussian_filter(height * SIGNAL, sigma, radius=20)[2],
    "ndimage.map_coordinates": lambda x, height: ndimage.map_coordinates(height * SIGNAL, [x], 3, "mirror"),
    "multigammaln": lambda a: special.multigammaln(a, 3),
    "dirichlet.logpdf": lambda x, y, *alpha: stats.dirichlet.logpdf(jnp.stack([x, y]), jnp.stack(alpha)),
    "multinomial.logpmf": lambda i, j, p: stats.multinomial.logpmf(jnp.stack([i, j]), i + j, jnp.stack([p, 1 - p])),
    "multivariate_normal.logpdf": lambda x, y, r: stats.multivariate_normal.logpdf(
        jnp.stack([x, y]), jnp.zeros(2, x.dtype), jnp.array([[1, r], [r, 1]])
    ),
}


def implementation(name):
    """Returns the function called `name`. A trailing "[i]" picks one of its results."""
    if name in ADAPTED:
        return jax.vmap(ADAPTED[name])
    path, _, index = name.split()[0].rstrip("]").partition("[")
    function = operator.attrgetter(path)(stats if "." in path else special)
    return (lambda *args: function(*args)[int(index)]) if index else function


def exact(reference, point, wrt, value=None):
    """Returns the reference's value, or its derivative in argument `wrt`, or None if that is too small to resolve."""
    point = [mp.mpmathify(x) for x in point]
    value = reference(*point) if value is None else value
    if wrt is None:
        return value
    step = STEP * (abs(point[wrt]) or 1)
    change = reference(*point[:wrt], point[wrt] + step, *point[wrt + 1 :]) - value
    return change / step if abs(change) > abs(value) * 1e-42 else None


def near_zero_or_pole(reference, point, wrt, want, smooth):
    """Whether the quantity turns its sign when an argument moves by a hundredth of itself, and at most 0.05."""
    for index in smooth:
        for side in (-1, 1):
            moved = list(point)
            moved[index] += side * min(abs(point[index]) / 100, 0.05)
            try:
                other = exact(reference, moved, wrt)
            except (ValueError, TypeError, ZeroDivisionError):
                continue
            if other is not None and type(other) is type(want) and mp.re(other / want) < 0:
                return True
    return False


def sweep(name, reference, ranges, dtype, count):
    """Returns `(error, where)` for the worst value, and for the worst derivative."""
    rng, limits = np.random.default_rng(zlib.crc32(name.encode())), np.finfo(dtype)
    columns = []
    for span in ranges:
        drawn = span.draw(rng, count, columns)
        columns.append(drawn.astype({"f": dtype, "c": np.result_type(dtype, 1j), "i": np.int32}[drawn.dtype.kind]))
    smooth, function = [index for index, span in enumerate(ranges) if span.smooth], implementation(name)

    def value_and_slopes(*args):
        def slope(i):
            return jax.jvp(lambda x: function(*args[:i], x, *args[i + 1 :]), [args[i]], [jnp.ones_like(args[i])])[1]

        return [function(*args), *map(slope, smooth)]

    with jax.enable_x64(dtype == np.float64):
        runs = [
            jax.jit(value_and_slopes)(*[np.resize(x, size) for x in columns]) for size in (count, max(count, LARGE))
        ]
    results = [(wrt, np.asarray(y)[:count].tolist()) for run in runs for wrt, y in zip([None, *smooth], run)]
    errors = [[], []]
    for row, point in enumerate(zip(*[column.tolist() for column in columns])):
        value = exact(reference, point, None)
        wanted = {wrt: exact(reference, point, wrt, value) for wrt in [None, *smooth] if mp.isfinite(value)}
        for wrt, got in results:
            want = wanted.get(wrt)
            if want is not None and float(limits.tiny / limits.eps) < abs(want) < float(limits.max):
                error = float(abs(got[row] / want - 1)) if np.isfinite(got[row]) else np.inf
                errors[wrt is not None].append((error, point, wrt, want, got[row]))
    ranked = [sorted(found, key=lambda entry: -entry[0]) for found in errors]
    return [next((e for e in found if not near_zero_or_pole(reference, *e[1:4], smooth)), None) for found in ranked]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="a function or distribution; by default, all")
    parser.add_argument("--points", type=int, default=100, help="points for each function and dtype")
    parser.add_argument("--verbose", action="store_true", help="also say where each error above its aim occurs")
    options = parser.parse_args()
    if unknown := set(options.names) - {title.split()[0] for title in FUNCTIONS}:
        parser.error(f"no function or distribution is named {', '.join(sorted(unknown))}")
    print("| function | arguments | float32 | its slopes | float64 | its slopes |\n|---|---|---|---|---|---|")
    for title, members in FUNCTIONS.items():
        if options.names and title.split()[0] not in options.names:
            continue
        cells, notes = [], []
        for dtype, aim in ((np.float32, 1e-5), (np.float64, 1e-12)):
            found = {name: sweep(name, *entry, dtype, options.points) for name, entry in members.items()}
            for kind in (0, 1):
                worst = max((pair[kind][0] for pair in found.values() if pair[kind]), default=None)
                text = "-" if worst is None else f"{worst:.0e}" if worst > 1e-20 else "0"
                cells.append(f"**{text}**" if worst and worst > aim else text)
                for name, pair in found.items():
                    if pair[kind] and pair[kind][0] > aim:
                        error, point, wrt, want, got = pair[kind]
                        notes.append(
                            f"  {name}{point} {dtype.__name__} wrt={wrt}: {got} for {mp.nstr(want, 17)} ({error:.0e})"
                        )
        arguments = "; ".join(span.text for span in next(iter(members.values()))[1])
        print(f"| {title} | {arguments} | {' | '.join(cells)} |", *notes * options.verbose, sep="\n", flush=True)


if __name__ == "__main__":
    main()
