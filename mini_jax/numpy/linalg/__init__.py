"""NumPy's linear algebra. Matrices lie along the last two axes, and a factorisation that fails gives NaN."""

from mini_jax.numpy.linalg._norms import *
