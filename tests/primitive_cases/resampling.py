from fractions import Fraction

import numpy as np
from support import data

from mini_jax.image._weighing import weigh
from primitive_cases import case

SPOILED = np.float32([[1, np.nan, 2, 3], [np.inf, 1, 2, -np.inf], [1, 2, 3, 4]])
BAND = np.float32([[1, 0, 0, 2, 0], [0, 1, 0, 0, 0], [-1, 2, 0, 0, 1], [0, 0, 0, 3, -1]])

CASES = [
    case("weigh", lambda x, w: weigh(x, w, 1), data(2, 4, 3, dtype="float64"), data(4, 5, dtype="float64")),
    case(
        "weigh-stack", lambda x, w: weigh(x, w, 1), data(2, 4, 3, dtype="complex128"), data(2, 4, 5, dtype="complex128")
    ),
    case("weigh-band", lambda x, w: weigh(x, w, 1, None, Fraction(8)), SPOILED, BAND, signed_zeros=False),
    case("weigh-spoiled", lambda x, w: weigh(x, w, 1), SPOILED, BAND, signed_zeros=False),
    case(
        "weigh-spoiled-stack",
        lambda x, w: weigh(x, w, 1),
        SPOILED,
        np.stack([BAND, BAND[::-1], -BAND]),
        signed_zeros=False,
    ),
]
