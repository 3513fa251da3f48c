import numpy as np
from support import data

from mini_jax import _ops as ops
from mini_jax import lax
from primitive_cases import case


def words(*shape, seed):
    return data(*shape, dtype="uint32", high=2**32, seed=seed)


def encrypt(cipher):
    return lambda key, block: cipher.bind(*[key] * cipher.key_width, *[block] * cipher.width)


STATE = words(4, seed=0)
CASES = [
    *(
        case(f"{cipher.name}-{size}", encrypt(cipher), words(2, 1, seed=1), words(size, seed=2))
        for cipher in (ops.threefry2x32_p, ops.threefry4x32_p, ops.philox2x32_p, ops.philox4x32_p)
        for size in (3, 100)  # The host has one method for few blocks and another for many.
    ),
    # These two do not batch as a loop would, so their own operands are fixed. `random/test_keys.py` maps over them.
    case("rng_bit_generator", lambda x: ops.xor(x, lax.rng_bit_generator(STATE, (3,))[1]), words(3, seed=1)),
    case("rng_uniform", lambda x: ops.add(x, lax.rng_uniform(np.int32(4), np.int32(5), (3,))), np.int32([1, 2, 3])),
    case("multiply_add", ops.multiply_add, *(data(*shape, dtype="float64") for shape in [(2, 3), (3,), ()])),
]
