"""Controlling and inspecting what `checkpoint` saves."""

from mini_jax._staged.checkpoint import (
    Offloadable,
    Recompute,
    Saveable,
    checkpoint_name,
    checkpoint_policies,
    print_saved_residuals,
)
