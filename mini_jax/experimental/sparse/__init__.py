"""Sparse arrays."""

from mini_jax.experimental.sparse._base import JAXSparse
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._derivatives.functions import sparse_hessian, sparse_jacobian
from mini_jax.experimental.sparse._formats import BCSR, COO, CSC, CSR

__all__ = ["BCOO", "BCSR", "COO", "CSC", "CSR", "JAXSparse", "sparse_hessian", "sparse_jacobian"]
