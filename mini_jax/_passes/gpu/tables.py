"""The GPU's table, which each family's file fills."""

from mini_jax._passes.driver import Rules

FASTER_FORMS = Rules("faster forms for GPUs")
