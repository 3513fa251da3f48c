"""Types, tracers and the evaluation of programs."""

import importlib as _importlib
from typing import Any as Value

from mini_jax._backend.eager import ensure_compile_time_eval
from mini_jax._core.array import TYPES as pytype_aval_mappings
from mini_jax._core.jaxpr import Atom, eval_jaxpr
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._core.types import AbstractValue, ShapedArray, max_dim, min_dim
from mini_jax.compat._tokens import abstract_token
from mini_jax.compat._tracing import eval_context, is_concrete
from mini_jax.compat._type_queries import ParamDict, is_constant_dim, is_constant_shape

# What JAX has moved to `extend.core`, and JAX 0.10 still offers here.
_MOVED = """CallPrimitive DebugInfo DropVar Effect Effects InconclusiveDimensionOperation JaxprTypeError check_jaxpr
    concrete_or_error find_top_trace gensym get_opaque_trace_state jaxprs_in_params mapped_aval new_jaxpr_eqn no_effects
    nonempty_axis_env_DO_NOT_USE primal_dtype_to_tangent_dtype subjaxprs unmapped_aval
    unsafe_am_i_under_a_jit_DO_NOT_USE unsafe_am_i_under_a_vmap_DO_NOT_USE unsafe_get_axis_names_DO_NOT_USE
    valid_jaxtype TraceTag call_impl set_current_trace take_current_trace""".split()


def __getattr__(name: str) -> Value:
    if name in _MOVED:
        return getattr(_importlib.import_module("mini_jax.extend.core"), name)
    raise AttributeError(f"mini_jax.core has no attribute {name!r}")
