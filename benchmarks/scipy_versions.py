"""Products of sparse matrices of a million entries with dense arrays. As a program it times them in SciPy."""

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import timing

ENTRIES = 10**6


def at_random(size: int) -> scipy.sparse.csr_array:
    places = timing.RNG.integers(0, size, (2, ENTRIES), np.int32)
    return scipy.sparse.csr_array((timing.normal(ENTRIES), tuple(places)), shape=(size, size))


def stencil(side: int) -> scipy.sparse.csr_array:
    line = scipy.sparse.diags_array([-1, 2, -1], offsets=[-1, 0, 1], shape=(side, side), dtype=np.float32)
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line), dtype=np.float32)


MATRICES = {
    "100 a row": partial(at_random, 10**4),
    "10 a row": partial(at_random, 10**5),
    "1 a row": partial(at_random, 10**6),
    "stencil": partial(stencil, 448),
}


def workloads(measure: Callable) -> dict[str, Callable]:
    """Returns the workloads that call `measure` with a SciPy matrix in COO or CSR form, and a dense array."""

    def run(make: Callable, form: str, columns: tuple) -> Any:
        matrix = make().asformat(form.lower())
        return measure(matrix, timing.normal(matrix.shape[1], *columns))

    cases = itertools.product(("CSR", "COO"), MATRICES.items(), {"a vector": (), "32 columns": (32,)}.items())
    return {
        f"sparse: {form}, {name}, times {operand}": partial(run, make, form, columns)
        for form, (name, make), (operand, columns) in cases
    }


if __name__ == "__main__":
    timing.main(workloads(lambda a, x: timing.warm(partial(operator.matmul, a, x), lambda result: [result])))
