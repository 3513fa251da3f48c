"""Trains a small network to read scikit-learn's handwritten digits, with `jit`, `grad` and `vmap`."""

import itertools
import time

import numpy as np
from sklearn.datasets import load_digits

import mini_jax as jax
import mini_jax.numpy as jnp

LAYER_SIZES = (64, 128, 10)
TRAINING_IMAGES, BATCH_SIZE, EPOCHS = 1400, 50, 30
LEARNING_RATE, MOMENTUM = 0.05, 0.9

Params = list[dict[str, jax.Array]]


def initialize(key: jax.Array) -> Params:
    shapes = list(itertools.pairwise(LAYER_SIZES))
    draw, keys = jax.nn.initializers.he_normal(), jax.random.split(key, len(shapes))
    return [{"w": draw(k, shape), "b": jnp.zeros(shape[1])} for k, shape in zip(keys, shapes)]


def logits(params: Params, image: jax.Array) -> jax.Array:
    """Scores one image; `vmap` makes that a batch."""
    *hidden, last = params
    for layer in hidden:
        image = jax.nn.relu(image @ layer["w"] + layer["b"])
    return image @ last["w"] + last["b"]


def loss(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.vmap(lambda image, label: -jax.nn.log_softmax(logits(params, image))[label])(images, labels).mean()


@jax.jit(donate_argnames=("params", "velocity"))
def step(params: Params, velocity: Params, images: jax.Array, labels: jax.Array) -> tuple[Params, Params, jax.Array]:
    value, gradient = jax.value_and_grad(loss)(params, images, labels)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradient)
    return jax.tree.map(lambda p, v: p - LEARNING_RATE * v, params, velocity), velocity, value


@jax.jit
def accuracy(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    return (jax.vmap(logits, in_axes=(None, 0))(params, images).argmax(axis=1) == labels).mean()


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    images, start = pixels / 16, time.perf_counter()
    split_key, weights_key, order_key = jax.random.split(jax.random.key(0), 3)
    train, test = np.split(np.asarray(jax.random.permutation(split_key, len(images))), [TRAINING_IMAGES])
    print(f"Training on {len(train)} images, on {jax.devices()[0]}")

    params = initialize(weights_key)
    velocity = jax.tree.map(jnp.zeros_like, params)
    for epoch in range(1, EPOCHS + 1):
        order, losses = np.asarray(jax.random.permutation(jax.random.fold_in(order_key, epoch), train)), []
        for batch in order.reshape(-1, BATCH_SIZE):
            params, velocity, value = step(params, velocity, images[batch], labels[batch])
            losses.append(value)
        if epoch == 1 or epoch % 5 == 0:
            seconds = time.perf_counter() - start
            print(f"epoch {epoch:2}/{EPOCHS}  loss {jnp.stack(losses).mean():.4f}  {seconds:.1f} s", flush=True)
    print(f"Test accuracy: {accuracy(params, images[test], labels[test]):.1%} of {len(test)} unseen images")


if __name__ == "__main__":
    main()
