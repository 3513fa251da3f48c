"""Random sequences of calls, between which the values that a function reads are rebound, against NumPy in float64."""

import numpy as np

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax


def test_rebound_values_are_seen(scale):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    uses = [
        lambda f, x: lax.map(f, x),
        lambda f, x: lax.map(f, x, batch_size=3),
        lambda f, x: jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(x),
        lambda f, x: lax.platform_dependent(x, default=f),
        lambda f, x: lax.composite(f, "my.layer")(x),
        lambda f, x: jax.vjp(lambda x: lax.map(f, x), x)[0],
        lambda f, x: jax.vmap(lambda rows: lax.map(f, rows))(x[None])[0],
    ]
    for seed in range(scale(2, 30)):
        rng = np.random.default_rng(seed)
        width = (3, 80)[seed % 2]  # On both sides of the size above which a constant is not written into a program.
        x, model = rng.normal(size=(4, width)).astype(np.float32), {}
        draws = {
            "weights": lambda rng, width: jnp.asarray(rng.normal(size=width), np.float32),
            "bias": lambda rng, width: rng.normal(size=width).astype(np.float32),
            "rate": lambda rng, width: [0.5, 2.0, -1.0][rng.integers(3)],
            "activation": lambda rng, width: ["sin", "tanh"][rng.integers(2)],
        }
        model.update({name: draw(rng, width) for name, draw in draws.items()})

        def layer(x, xp=jnp, model=model):
            return getattr(xp, model["activation"])(x * xp.asarray(model["weights"]) + model["bias"]) * model["rate"]

        jax.eval_shape(layer, x)
        for use in np.repeat(rng.permutation(len(uses)), 3):
            name = rng.choice(list(draws))
            model[name] = draws[name](rng, width)
            expected = layer(x.astype(np.float64), np)
            np.testing.assert_allclose(uses[use](layer, x), expected, atol=1e-5, err_msg=f"seed {seed}, use {use}")
