"""For flax and numpyro."""

from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray
from mini_jax.compat._tracing import trace_state_clean
