"""The CPU's tables, which each family's file fills."""

from mini_jax._passes.driver import Rules

FASTER_FORMS, WORKAROUNDS = Rules("faster forms for the CPU"), Rules("workarounds for the CPU")
# Optional rules that look at several equations, and so have a pass of their own before any of those is legalized.
PATTERNS = Rules("patterns for the CPU")
