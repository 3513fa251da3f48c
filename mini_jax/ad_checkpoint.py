"""Controlling and inspecting what `checkpoint` saves."""

from mini_jax._staged.checkpoint import (
    Recompute,
    Saveable,
    checkpoint_name,
    checkpoint_policies,
    print_saved_residuals,
)
from mini_jax._transforms.partial_eval import Offloadable

checkpoint_name_fwd = checkpoint_name  # For the forward rule of a `custom_vjp`, where JAX 0.12 tells the two apart.
