"""The context that a lowering rule receives."""

from mini_jax.compat._mlir_rules import LoweringRuleContext
