"""Types, tracers and the evaluation of programs."""

from mini_jax._backend.eager import ensure_compile_time_eval
from mini_jax._base.errors import InconclusiveDimensionOperation, JaxprTypeError
from mini_jax._core.jaxpr import Atom, check_jaxpr, eval_jaxpr
from mini_jax._core.primitive import Effect
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._core.types import AbstractValue, ShapedArray, max_dim, min_dim
from mini_jax.compat._tracing import (
    concrete_or_error,
    eval_context,
    find_top_trace,
    get_opaque_trace_state,
    is_concrete,
    jaxprs_in_params,
    mapped_aval,
    subjaxprs,
    unmapped_aval,
)
