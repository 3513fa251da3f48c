"""For flax, equinox and jaxtyping, which keep their frames out of tracebacks."""

from mini_jax._core.source import _excluded as _exclude_paths
from mini_jax._core.source import register_exclusion
from mini_jax._core.tracebacks import api_boundary
