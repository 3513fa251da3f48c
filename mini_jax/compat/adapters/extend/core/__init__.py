"""Primitives and programs."""

from mini_jax._base.errors import InconclusiveDimensionOperation, JaxprTypeError
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, check_jaxpr
from mini_jax._core.primitive import NO_EFFECTS as no_effects
from mini_jax._core.primitive import Effect, Primitive
from mini_jax.compat._tracing import (
    concrete_or_error,
    find_top_trace,
    get_opaque_trace_state,
    jaxpr_as_fun,
    jaxprs_in_params,
    mapped_aval,
    subjaxprs,
    unmapped_aval,
    valid_jaxtype,
)
from mini_jax.extend.core import primitives
