import numpy as np
import pytest

import mini_jax as jax
from mini_jax._core import dtypes
from mini_jax._core.array import from_numpy

NAMES = """bool int2 int4 int8 int16 int32 int64 uint4 uint8 uint64 float4_e2m1fn float8_e4m3fn float8_e5m2
    float8_e4m3b11fnuz bfloat16 float16 float32 float64 complex64 complex128""".split()


def test_every_dtype_passes_through_buffers_and_constants(x64):
    values = [np.array([[1, 0, 1], [-1, 1, 0]]).astype(dtypes.as_dtype(name)) for name in NAMES]
    values += [value[1, 0] for value in values] + [np.float32([np.nan, -0.0, 1e-45, np.inf]), np.zeros((0, 2), "f4")]
    as_arguments, as_constants = jax.jit(lambda xs: (xs, values))(values)
    for value, *results in zip(values, as_arguments, as_constants, strict=True):
        for result in map(np.asarray, results):
            assert (result.dtype, result.shape, result.tobytes()) == (value.dtype, value.shape, value.tobytes())


def test_a_view_outlives_its_buffer():
    x = from_numpy(np.arange(20_000), dtypes.int32)
    view = np.asarray(x)
    x.delete()
    assert x.is_deleted() and view[-1] == 19_999


def test_a_dtype_that_xla_cannot_hold_is_refused():
    with pytest.raises(TypeError, match="XLA cannot hold"):
        jax.jit(lambda x: x)(np.ones(2, dtypes.as_dtype("float6_e2m3fn")))
