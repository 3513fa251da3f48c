"""For chex, which asks whether the CPU's client has started."""

from mini_jax._xla.clients import _clients as _backends
