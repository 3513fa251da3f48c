"""Primitives and programs."""

from mini_jax._base.errors import InconclusiveDimensionOperation, JaxprTypeError
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, Literal, Var, check_jaxpr
from mini_jax._core.primitive import NO_EFFECTS as no_effects
from mini_jax._core.primitive import Effect, Primitive
from mini_jax.compat._effects import Effects
from mini_jax.compat._equations import DropVar, JaxprEqn, gensym, new_jaxpr_eqn
from mini_jax.compat._jaxprs.traces import CallPrimitive, call_impl
from mini_jax.compat._tokens import AbstractToken, Token
from mini_jax.compat._tracing import (
    TraceTag,
    concrete_or_error,
    find_top_trace,
    get_opaque_trace_state,
    jaxpr_as_fun,
    jaxprs_in_params,
    mapped_aval,
    set_current_trace,
    subjaxprs,
    take_current_trace,
    unmapped_aval,
    valid_jaxtype,
)
from mini_jax.compat._type_queries import array_types, primal_dtype_to_tangent_dtype
from mini_jax.compat._type_queries import nonempty_axis_env as nonempty_axis_env_DO_NOT_USE
from mini_jax.compat._type_queries import unsafe_am_i_under_a_jit as unsafe_am_i_under_a_jit_DO_NOT_USE
from mini_jax.compat._type_queries import unsafe_am_i_under_a_vmap as unsafe_am_i_under_a_vmap_DO_NOT_USE
from mini_jax.compat._type_queries import unsafe_get_axis_names as unsafe_get_axis_names_DO_NOT_USE
from mini_jax.compat._wrapped import DebugInfo
from mini_jax.extend.core import primitives
