"""NumPy's linear algebra. Matrices lie along the last two axes, and a factorisation that fails gives NaN."""

from mini_jax.numpy.linalg._factorizations import *
from mini_jax.numpy.linalg._norms import *
from mini_jax.numpy.linalg._products import *
from mini_jax.numpy.linalg._pseudoinverse import *
from mini_jax.numpy.linalg._systems import *
