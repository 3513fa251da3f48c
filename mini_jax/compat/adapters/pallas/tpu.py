"""`experimental.pallas.tpu`, under the name that it has in JAX 0.12."""

from mini_jax.experimental.pallas.tpu import *  # noqa: F403
from mini_jax.experimental.pallas.tpu import __all__
