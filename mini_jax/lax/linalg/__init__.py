"""Matrix factorisations and solves. Matrices lie along the last two axes, and any others are a batch."""

from mini_jax.lax.linalg._cholesky import *
from mini_jax.lax.linalg._condensed import *
from mini_jax.lax.linalg._eig import *
from mini_jax.lax.linalg._eigh import *
from mini_jax.lax.linalg._householder import *
from mini_jax.lax.linalg._lu import *
from mini_jax.lax.linalg._qdwh import *
from mini_jax.lax.linalg._qr import *
from mini_jax.lax.linalg._schur import *
from mini_jax.lax.linalg._svd import *
from mini_jax.lax.linalg._triangular import *
from mini_jax.lax.linalg._tridiagonal_solve import *
