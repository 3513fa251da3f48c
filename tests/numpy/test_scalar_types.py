import itertools

import numpy as np
import pytest
from support import run_python

import mini_jax as jax
import mini_jax.numpy as jnp

STANDARD = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64 complex64
    complex128"""


@pytest.mark.parametrize("name", [*STANDARD.split(), "int4", "uint2", "float8_e5m2"])
def test_a_scalar_type_is_a_dtype_and_makes_arrays(name, x64):
    cls = getattr(jnp, name)
    dtype = np.dtype(cls)
    assert dtype.name == name and cls == dtype.type and dtype == cls and hash(cls) == hash(dtype.type)
    assert isinstance(dtype.type(1), cls)
    assert (cls([1, 0]).dtype, cls(1).weak_type, cls([1, 0]).tolist()) == (dtype, False, [1, 0])


def test_naming_dtypes_does_not_import_ml_dtypes():
    code = "import sys, mini_jax.numpy as jnp; jnp.finfo(jnp.float32); print('ml_dtypes' in sys.modules)"
    assert run_python(code=code).stdout.strip() == "False"


def test_promotion_is_a_join():
    types = [getattr(jnp, name) for name in STANDARD.split()]
    with jax.enable_x64():
        for a, b in itertools.product(types, repeat=2):
            joined = jnp.promote_types(a, b)
            assert joined == jnp.promote_types(b, a) == jnp.promote_types(joined, a) == jnp.result_type(a, b)
            if np.dtype(a).kind in "biu" and np.dtype(b).kind in "biu":
                assert joined == np.promote_types(a, b)


@pytest.mark.parametrize(
    ("args", "want"),
    [
        ((1, 2.0), "float32"),
        (("int8", 1000), "int8"),
        (("int32", "float16"), "float16"),
        (("bfloat16", "float16"), "float32"),
        ((np.ones(1),), "float32"),
        ((True, 1), "int32"),
        (("float8_e5m2", "int32", 1.0), "float8_e5m2"),
    ],
)
def test_result_type(args, want):
    assert jnp.result_type(*args).name == want


def test_a_dtype_can_be_stored_as_one_type_and_differentiated_as_another():
    quantized = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float32)
    assert quantized == jax.experimental.primal_tangent_dtype("int8", "float32")

    @jax.custom_vjp
    def halve(w):
        return w.astype("int8") * jnp.float32(0.5)

    halve.defvjp(lambda w: (halve(w), None), lambda _, cotangent: (cotangent / 2,))
    weights = jnp.int8([2, 6]).astype(quantized)
    for transform in jax.jit, lambda fun: fun:
        values, pull = jax.vjp(transform(halve), weights)
        (slopes,) = pull(jnp.ones(2))
        assert (values.tolist(), slopes.tolist(), slopes.dtype) == ([1, 3], [0.5, 0.5], np.float32)
    assert jnp.int8(3).astype(quantized).astype("int8") == 3
    with pytest.raises(ValueError, match="cannot be converted"):
        weights.astype("float32")


def test_kinds():
    assert jnp.issubdtype(jnp.bfloat16, jnp.floating) and jnp.issubdtype(jnp.uint4, jnp.unsignedinteger)
    assert not jnp.issubdtype(jnp.bool_, jnp.number) and not jnp.issubdtype(jnp.bfloat16, jnp.float16)
    assert jnp.isdtype(jnp.bfloat16, "real floating") and jnp.isdtype("int8", ("bool", jnp.int8))
    assert not jnp.isdtype(bool, "numeric") and not jnp.isdtype("U3", "integral")
    assert (jnp.finfo(jnp.bfloat16).nmant, jnp.iinfo(jnp.int4).min, jnp.finfo(jnp.ones(1)).bits) == (7, -8, 32)
    assert [jnp.isscalar(x) for x in (1, jnp.int8(1), np.ones(()), np.ones(1), [1], None)] == [True] * 3 + [False] * 3
    assert [jnp.iscomplexobj(x) for x in (0j, [1j], jnp.complex64(1), 1.0, None)] == [True] * 3 + [False] * 2
    with pytest.raises(ValueError, match="none of the kinds"):
        jnp.isdtype(jnp.int8, "integer")
    with pytest.raises(jax.dtypes.TypePromotionError, match="astype"):
        jnp.promote_types("int4", "int8")


def test_narrow_dtypes_have_names_before_ml_dtypes_is_imported():
    code = """
        import sys, numpy as np, mini_jax.numpy as jnp
        print("ml_dtypes" in sys.modules, jnp.dtype("bfloat16"), jnp.dtype is np.dtype)
    """
    assert run_python(code=code).stdout == "False bfloat16 True\n"


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int4"])
def test_lists_of_narrow_scalars(name):
    one = getattr(jnp, name)(1)
    nested = jnp.array([[one, 2], jnp.stack([one, one])])
    assert (nested.dtype, nested.tolist()) == (name, [[1, 2], [1, 1]])
    assert jnp.fromiter([one, one], name).tolist() == jnp.asarray((one, one), float).tolist() == [1, 1]
