"""Saving a jitted function as StableHLO, to be called later, elsewhere, or on arrays of other sizes."""

from mini_jax._ops.sizes.dimensions import SymbolicScope, is_symbolic_dim, symbolic_dim_bounds
from mini_jax._ops.sizes.specs import symbolic_args_specs, symbolic_shape
from mini_jax.export._exported import (
    DisabledSafetyCheck,
    Exported,
    deserialize,
    maximum_supported_calling_convention_version,
    minimum_supported_calling_convention_version,
)
from mini_jax.export._exporting import default_export_platform, export
from mini_jax.export._trees import register_namedtuple_serialization, register_pytree_node_serialization

__all__ = [
    "DisabledSafetyCheck", "Exported", "SymbolicScope", "default_export_platform", "deserialize", "export",
    "is_symbolic_dim", "maximum_supported_calling_convention_version", "minimum_supported_calling_convention_version",
    "register_namedtuple_serialization", "register_pytree_node_serialization", "symbolic_args_specs",
    "symbolic_dim_bounds", "symbolic_shape",
]  # fmt: skip
