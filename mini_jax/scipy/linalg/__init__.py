"""SciPy's linear algebra. Leading axes are a batch, and a factorisation that fails gives NaN.

Arrays are never overwritten and their values never checked, so `overwrite_a`, `check_finite`, `lwork` and the like
change nothing.
"""

from mini_jax.scipy.linalg._eigenvalues import *
from mini_jax.scipy.linalg._exponential import *
from mini_jax.scipy.linalg._factorizations import *
from mini_jax.scipy.linalg._matrix_functions import *
from mini_jax.scipy.linalg._named_matrices import *
from mini_jax.scipy.linalg._structured_matrices import *
from mini_jax.scipy.linalg._systems import *
