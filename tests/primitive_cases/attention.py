"""Cases for attention as one operation. `nn/test_attention.py` checks the forms that it is lowered to."""

import numpy as np
from support import data

import mini_jax as jax
from mini_jax.nn._attention.plain import Form
from mini_jax.nn._attention.primitives import attention_p
from primitive_cases import case

FORM = Form((True,) * 6 + (False, True), 2, 1, None, None)
ARRAYS = [data(*shape, dtype="float64") for shape in [(2, 3, 2), (1, 4, 2), (1, 4, 3), (1, 1, 1), (1, 3, 4)]]
MASK, LENGTHS = data(2, 1, 4, dtype=bool), np.full((1, 1, 1), 3, np.int32)


def attend(*arrays):
    return attention_p.bind(*arrays, MASK, LENGTHS, form=FORM)[0]


def derivatives(query, bias):
    def fun(query, bias):
        return attend(query, *ARRAYS[1:4], bias)

    out, tangent = jax.jvp(fun, (query, bias), (query, bias))
    return [tangent, *jax.vjp(fun, query, bias)[1](out)]


CASES = [case("attention", attend, *ARRAYS), case("derivatives", derivatives, ARRAYS[0], ARRAYS[4])]
