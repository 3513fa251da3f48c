"""Rules for compilation: `register_lowering(p, lower_fun(f))`, or a rule that builds MLIR with jaxlib's bindings."""

from collections.abc import Callable as LoweringRule
from typing import Any as _Any

from mini_jax._sharding.mesh import Mesh
from mini_jax._xla import bindings as _bindings
from mini_jax.compat._effects import lowerable_effects
from mini_jax.compat._lowering import (
    core_call_lowering,
    emit_python_callback,
    jaxpr_subcomp,
    lower_fun,
    register_lowering,
)
from mini_jax.compat._mlir_rules import LoweringRuleContext, ModuleContext, TokenSet
from mini_jax.compat._mlir_values import (
    aval_to_ir_type,
    aval_to_ir_types,
    custom_call,
    dense_int_array,
    dense_int_elements,
    dtype_to_ir_type,
    flatten_ir_values,
    i32_attr,
    i64_attr,
    ir_attribute,
    ir_constant,
    ir_constants,
    make_ir_context,
    module_to_bytecode,
    module_to_string,
    register_constant_handler,
    token_type,
    unflatten_ir_values_like_types,
)

flatten_ir_types = flatten_ir_values


def __getattr__(name: str) -> _Any:
    """MLIR's bindings are slow to import, and few programs need them."""
    if name in ("ir", "hlo"):
        return _bindings.module("mlir.ir" if name == "ir" else "mlir.dialects.hlo")
    if name in ("Value", "Token"):
        return __getattr__("ir").Value
    raise AttributeError(f"mini_jax.interpreters.mlir has no attribute {name!r}")
