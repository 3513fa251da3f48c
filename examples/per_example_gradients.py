"""The gradient of every example at once, with `vmap(grad)`: here it finds the mislabelled points in a data set."""

import mini_jax
import mini_jax.numpy as mnp


def loss(weights: mini_jax.Array, point: mini_jax.Array, label: mini_jax.Array) -> mini_jax.Array:
    """The logistic loss of one point, whose label is 1 or -1."""
    return mini_jax.nn.softplus(-label * (point @ weights))


def main() -> None:
    points = mini_jax.random.normal(mini_jax.random.key(0), (200, 3))
    margins = points @ mnp.array([3.0, -2.0, 1.0])
    flipped = mnp.argsort(abs(margins))[-3:]
    labels = mnp.sign(margins).at[flipped].multiply(-1)

    # `grad` differentiates the loss of one point; `vmap` maps that over points and labels, but not weights.
    per_example = mini_jax.jit(mini_jax.vmap(mini_jax.grad(loss), in_axes=(None, 0, 0)))
    weights = mnp.zeros(3)
    for _ in range(200):
        weights -= per_example(weights, points, labels).mean(axis=0)

    gradients = per_example(weights, points, labels)
    suspects = mnp.argsort(mnp.linalg.norm(gradients, axis=1))[-3:]
    print(f"Gradients of shape {gradients.shape}: one row for each point")
    print(f"Flipped labels:    {sorted(flipped.tolist())}")
    print(f"Largest gradients: {sorted(suspects.tolist())}")

    looped = mnp.stack([mini_jax.grad(loss)(weights, point, label) for point, label in zip(points, labels)])
    print(f"Largest difference from a loop: {abs(gradients - looped).max():.1e}")


if __name__ == "__main__":
    main()
