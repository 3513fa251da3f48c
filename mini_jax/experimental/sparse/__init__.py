"""Sparse arrays, whose time and memory follow their entries."""

from mini_jax.experimental.sparse import _cpu_products, linalg
from mini_jax.experimental.sparse._base import JAXSparse
from mini_jax.experimental.sparse._derivatives.functions import sparse_hessian, sparse_jacobian
from mini_jax.experimental.sparse.ad import *
from mini_jax.experimental.sparse.api import *
from mini_jax.experimental.sparse.bcoo import *
from mini_jax.experimental.sparse.bcsr import *
from mini_jax.experimental.sparse.coo import *
from mini_jax.experimental.sparse.csr import *
from mini_jax.experimental.sparse.random import *
from mini_jax.experimental.sparse.transform import *
from mini_jax.experimental.sparse.util import *
