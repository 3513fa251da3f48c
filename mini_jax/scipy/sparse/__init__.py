"""Linear algebra for operators that are given by their action on vectors."""

from mini_jax.scipy.sparse import linalg

__all__ = ["linalg"]
