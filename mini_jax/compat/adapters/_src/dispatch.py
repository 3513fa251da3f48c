"""For equinox."""

from mini_jax._backend.executable import effects_barrier as wait_for_tokens
