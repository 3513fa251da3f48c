"""For lineax."""

from mini_jax._ops.conversion import stop_gradient_p
