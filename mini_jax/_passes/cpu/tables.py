"""The CPU's two tables, which each family's file fills."""

from mini_jax._passes.driver import Rules

FASTER_FORMS, WORKAROUNDS = Rules("faster forms for the CPU"), Rules("workarounds for the CPU")
