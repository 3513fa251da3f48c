"""Functions with their own rules for differentiation."""

from mini_jax._staged.custom.custom_call import custom_jvp_call_p, custom_vjp_call_p
from mini_jax._staged.custom.custom_jvp import SymbolicZero, custom_jvp, zero_from_primal
from mini_jax._staged.custom.custom_vjp import (
    CustomVJPPrimal,
    closure_convert,
    custom_gradient,
    custom_vjp,
    custom_vjp_primal_tree_values,
)
from mini_jax._staged.custom.solves import linear_call
