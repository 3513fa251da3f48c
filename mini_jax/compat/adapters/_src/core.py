"""For flax and numpyro, and for JAX's pickles."""

from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct
from mini_jax._sharding.mesh_types import ManualAxisType
from mini_jax.compat._tracing import trace_state_clean
