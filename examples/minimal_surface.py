"""Finds the soap film on a square of wire by Newton's method, with `sparse_jacobian` and `spsolve`, and plots it.

The film's height u solves (1 + u_y²) u_xx - 2 u_x u_y u_xy + (1 + u_x²) u_yy = 0. The wire follows Scherk's surface,
log(cos y / cos x), which is therefore the exact solution.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.experimental import sparse
from mini_jax.experimental.sparse.linalg import spsolve

HALF_WIDTH, TOLERANCE, MOST_STEPS = 1.3, 1e-10, 50


def residual(inside: jax.Array, wire: jax.Array) -> jax.Array:
    """The equation at the inner points of the grid, in central differences, times the square of the spacing."""
    side = len(wire)
    u, spacing = wire.at[1:-1, 1:-1].set(inside.reshape(side - 2, side - 2)), 2 * HALF_WIDTH / (side - 1)
    centre, east, west, north, south = u[1:-1, 1:-1], u[2:, 1:-1], u[:-2, 1:-1], u[1:-1, 2:], u[1:-1, :-2]
    u_x, u_y = (east - west) / (2 * spacing), (north - south) / (2 * spacing)
    twist = (u[2:, 2:] - u[2:, :-2] - u[:-2, 2:] + u[:-2, :-2]) / 4
    bends = (1 + u_y**2) * (east - 2 * centre + west) + (1 + u_x**2) * (north - 2 * centre + south)
    return (bends - 2 * u_x * u_y * twist).ravel()


@jax.jit
def newton_step(inside: jax.Array, wire: jax.Array) -> tuple[jax.Array, jax.Array, sparse.BCOO]:
    """Returns the next heights, their residual's norm and the Jacobian. The step is halved as often as helps."""
    jacobian = sparse.sparse_jacobian(residual)(inside, wire)
    rows = sparse.BCSR.from_bcoo(jacobian)
    step = spsolve(rows.data, rows.indices, rows.indptr, residual(inside, wire))
    trials = inside - 0.5 ** jnp.arange(8)[:, None] * step
    norms = jax.vmap(lambda trial: jnp.linalg.norm(residual(trial, wire)))(trials)
    return trials[norms.argmin()], norms.min(), jacobian


def plot(path: Path, grid: np.ndarray, film: np.ndarray, jacobian: sparse.BCOO, norms: list[float]) -> None:
    figure = Figure((13, 4), layout="constrained")
    figure.add_subplot(131, projection="3d", title="The film").plot_surface(*grid, film, cmap="viridis")
    corner = 4 * (len(film) - 2)
    rows, columns = np.asarray(jacobian.indices).T
    shown = np.maximum(rows, columns) < corner
    axes = figure.add_subplot(132, title=f"The Jacobian's first {corner} rows", aspect=1, ylim=(corner, 0))
    axes.plot(columns[shown], rows[shown], "s", markersize=200 / corner)
    axes = figure.add_subplot(133, title="Newton's method", xlabel="step", ylabel="norm of the residual")
    axes.semilogy(range(1, len(norms) + 1), norms, "o-")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=100, help="points along each side of the grid")
    parser.add_argument("--plot", type=Path, default=Path("minimal_surface.png"))
    args = parser.parse_args()
    if args.side < 3:
        parser.error("--side must be at least 3")
    jax.config.update("jax_enable_x64", True)

    grid = np.array(np.meshgrid(*[np.linspace(-HALF_WIDTH, HALF_WIDTH, args.side)] * 2, indexing="ij"))
    exact = np.log(np.cos(grid[1]) / np.cos(grid[0]))
    # The first guess is a saddle that is as high as the wire at the middle of each side.
    saddle = (grid[0] ** 2 - grid[1] ** 2) * exact.max() / HALF_WIDTH**2
    inside, norms = jnp.asarray(saddle[1:-1, 1:-1].ravel()), []
    for step in range(1, MOST_STEPS + 1):
        inside, norm, jacobian = newton_step(inside, exact)
        norms.append(float(norm))
        print(f"step {step:2}  residual {norms[-1]:.1e}")
        if norms[-1] < TOLERANCE:
            break

    film = exact.copy()
    film[1:-1, 1:-1] = inside.reshape(args.side - 2, -1)
    print(f"The Jacobian stores {jacobian.nse:,} of its {jacobian.size:,} entries.")
    print(f"Largest difference from Scherk's surface: {np.abs(film - exact).max():.1e}")
    plot(args.plot, grid, film, jacobian, norms)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
