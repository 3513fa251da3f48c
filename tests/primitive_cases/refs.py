import numpy as np
from support import data

import mini_jax as jax
from mini_jax._ops.ref_access import maxupdate_p, minupdate_p
from mini_jax.experimental import pallas as pl
from mini_jax.experimental.pallas import triton
from primitive_cases import case


def recorded(use):
    """Applies `use` to a ref from outside a program, in which its reads and writes are therefore equations."""

    def fun(x, *args):
        ref = jax.new_ref(x)
        return [*jax.tree.leaves(jax.checkpoint(use)(ref, *args)), jax.freeze(ref)]

    return fun


def column_sums_of_squares(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jax.numpy.where(pl.program_id(1) == 0, 0, out_ref[...]) + x_ref[...] ** 2

    blocks = {
        "in_specs": [pl.BlockSpec((None, 2), lambda j, i: (i, j))],
        "out_specs": pl.BlockSpec((2,), lambda j, i: j),
    }
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((5,), x.dtype), grid=(3, 3), **blocks)(x)


TABLE, ROWS, PICKS = data(3, 5, dtype="float64"), data(3, 5, dtype="float64", seed=1), np.array([2, 0, 2])
MASK = np.arange(15).reshape(3, 5) % 4 > 0

CASES = [
    case("get", recorded(lambda ref, i: ref.T.at[1:][pl.ds(i, 2), ::2]), TABLE, np.array(1)),
    case("set", recorded(lambda ref, i, x: ref.swap(x, (i, slice(1, 4)))), TABLE, np.array(2), ROWS[0, :3]),
    case("addupdate", recorded(lambda ref, i, x: ref.addupdate(x, i)), TABLE, PICKS, ROWS),
    case("minupdate", recorded(minupdate_p.bind), TABLE, ROWS),
    case("maxupdate", recorded(maxupdate_p.bind), TABLE, ROWS),
    case("atomic_min", recorded(triton.atomic_min), TABLE, PICKS, ROWS),
    case("atomic_max", recorded(triton.atomic_max), TABLE, PICKS, ROWS),
    case("masked_get", recorded(lambda ref, x: triton.load(ref, mask=MASK, other=x)), TABLE, ROWS),
    case("masked_set", recorded(lambda ref, x: triton.store(ref, x, mask=MASK)), TABLE, ROWS),
    case("atomic_rmw", recorded(lambda ref, i, x: triton.atomic_add(ref, i, x, mask=MASK)), TABLE, PICKS, ROWS),
    case("atomic_cas", recorded(triton.atomic_cas), PICKS, np.array([2, 1, 1]), np.array([7, 8, 9])),
    case("pallas_call", column_sums_of_squares, TABLE),
    case("pallas_loop", lambda x: jax.jvp(column_sums_of_squares, (x,), (x,))[1], TABLE),
]
