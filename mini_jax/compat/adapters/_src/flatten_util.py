"""For blackjax."""

from mini_jax.flatten_util import ravel_pytree
