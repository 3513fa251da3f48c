"""The sparse products of `scipy_versions.py`, under `jit`, with the matrix as a `BCSR` or a `BCOO` argument."""

import operator
from typing import Any

import jax
import scipy_versions
import timing
from jax.experimental import sparse
from workloads import compiled


def product(matrix: Any, x: Any) -> dict[str, float]:
    form = sparse.BCSR if matrix.format == "csr" else sparse.BCOO
    return compiled(operator.matmul, form.from_scipy_sparse(matrix), jax.device_put(x))


if __name__ == "__main__":
    timing.main(scipy_versions.workloads(product))
