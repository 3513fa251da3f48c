import copy
import pickle

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: jnp.asarray(1.0), "Array(1., dtype=float32, weak_type=True)"),
        (lambda: jnp.arange(4).reshape(2, 2), "Array([[0, 1],\n       [2, 3]], dtype=int32)"),
        (lambda: jnp.zeros((0, 3), bool), "Array([], shape=(0, 3), dtype=bool)"),
        (lambda: jnp.arange(2000), "Array([   0,    1,    2, ..., 1997, 1998, 1999], dtype=int32)"),
        (lambda: jnp.ones(2, jnp.bfloat16), "Array([1, 1], dtype=bfloat16)"),
        (lambda: jax.random.key(7), "Array((), dtype=key<fry>) overlaying:\n[0 7]"),
    ],
)
def test_repr_survives_copying_and_pickling(make, text, tier):
    x = make()
    assert repr(x) == repr(copy.deepcopy(x)) == repr(pickle.loads(pickle.dumps(x))) == text


@pytest.mark.parametrize("size", [3, 20_000])
def test_numpy_cannot_write_to_an_array(size):
    x = jnp.zeros(size)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 1
    np.array(x)[0] = 1
    assert not x.any()


def test_python_conversions():
    assert (int(jnp.float32(2.5)), float(jnp.int8(2)), "abc"[jnp.int32(1)], f"{jnp.float32(0.5):.2f}") == (
        2,
        2,
        "b",
        "0.50",
    )
    with pytest.raises(ValueError, match=r"\.any\(\)"):
        bool(jnp.ones(2))
    assert jax.jit(lambda x: isinstance(x, jax.Array))(1) and not isinstance(np.ones(1), jax.Array)


def test_printed_program():
    program = jax.make_jaxpr(lambda x: jax.lax.cond(x > 0, jnp.sin, jnp.negative, 2 * x))(np.float32(1))
    assert str(program) == (
        "{ lambda ; a:f32[]. let\n"
        "    b:bool[] = gt a 0.0:f32[]\n"
        "    c:f32[] = mul 2.0:f32[] a\n"
        "    d:i32[] = convert_element_type[new_dtype=int32 weak_type=False] b\n"
        "    e:f32[] = cond[\n"
        "      branches=(\n"
        "        { lambda ; f:f32[]. let g:f32[] = neg f in (g,) }\n"
        "        { lambda ; h:f32[]. let i:f32[] = sin h in (i,) }\n"
        "      )\n"
        "    ] d c\n"
        "  in (e,) }"
    )


def test_eval_shape_computes_nothing():
    huge = jax.ShapeDtypeStruct((10**6, 10**6), "float16")
    result = jax.eval_shape(lambda a, n: {"y": (a @ a).sum(0) * n}, huge, n=2)
    assert result == {"y": jax.ShapeDtypeStruct((10**6,), "float16")}


def test_pretty_print():
    program = jax.make_jaxpr(jax.named_call(lambda x: jnp.sin(x), name="wave"))(1.0)
    assert program.pretty_print(use_color=False) == program.jaxpr.pretty_print() == str(program)
    assert (
        program.pretty_print(print_shapes=False, print_effects=True) == "{ lambda ; a. let b = sin a in (b,) : {  } }"
    )
    line = program.pretty_print(source_info=True, name_stack=True).splitlines()[1]
    assert f"sin a  # {__file__}:" in line and line.endswith("[wave]")
