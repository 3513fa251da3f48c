"""Rules for compilation: `register_lowering(p, lower_fun(f))`."""

from mini_jax.compat._lowering import LoweringRuleContext, emit_python_callback, lower_fun, register_lowering
