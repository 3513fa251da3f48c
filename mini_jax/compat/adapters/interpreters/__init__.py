"""The rule tables of the transformations."""

from mini_jax.interpreters import ad, batching, mlir, partial_eval, pxla, xla
