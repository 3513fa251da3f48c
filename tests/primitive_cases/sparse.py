import numpy as np
from support import data

from mini_jax.experimental.sparse import todense
from mini_jax.experimental.sparse._segments import sparse_product
from primitive_cases import case

VALUES, COLUMNS = data(6, dtype="float64"), np.int32([2, 0, 3, -1, 2, 1])

CASES = [
    case("todense", todense, VALUES),
    case("product", lambda *xs: sparse_product(*xs, 4), VALUES, np.int32([3, 0, 0, 1, 3, 4]), COLUMNS, VALUES[:3]),
    case(
        "product-compressed",
        lambda values, x: sparse_product(values, np.int32([1, 3, 3, 5]), COLUMNS, x, 3, True),
        VALUES,
        data(3, 2, dtype="float64"),
    ),
]
