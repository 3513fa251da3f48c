"""NumPy arrays in every layout, through every way in."""

import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp

identity, negated = jax.jit(lambda x: x), jax.jit(lambda x: -x)
ENTRANCES = {
    "array": jnp.array,
    "asarray": jnp.asarray,
    "asarray with a dtype": lambda x: jnp.asarray(x, "float32"),
    "in a list": lambda x: jnp.array([x])[0],
    "device_put": jax.device_put,
    "device_put on a device": lambda x: jax.device_put(x, jax.devices()[1], may_alias=True),
    "operand": lambda x: jnp.float32(0) + x,
    "left operand": lambda x: x + jnp.float32(0),
    "fused": jax.nn.relu,
    "jit": identity,
    "jit that computes": lambda x: -negated(x),
    "closed over": lambda x: jax.jit(lambda y: y + x)(0.0),
    "compiled": lambda x: identity.lower(x).compile()(x),
    "vjp": lambda x: jax.vjp(lambda y: y, x)[0],
    "cond": lambda x: jax.lax.cond(True, identity, negated, x),
    "ref": lambda x: jax.new_ref(x)[...],
}


def read_only(x):
    x.setflags(write=False)
    return x


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = [
    np.asfortranarray,
    lambda x: x[::-1, ::-1],
    lambda x: np.repeat(x, 2, 1)[:, ::2],
    lambda x: np.broadcast_to(x[1], x.shape),
    lambda x: x.astype(">f4"),
    lambda x: np.asfortranarray(x.astype(">f8")),
    read_only,
    unaligned,
    lambda x: x[1, 1, ...],
    lambda x: x.astype(">f4")[1, 1, ...],
    lambda x: x[:0],
]


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("shape", [(2, 3), (150, 120)])
def test_any_layout_gives_the_clean_result(entrance, shape):
    for layout in LAYOUTS:
        x = layout(np.arange(np.prod(shape), dtype="float32").reshape(shape))
        result = ENTRANCES[entrance](x)
        assert result.dtype == "float32"
        assert_close(result, np.array(x, "float32"), 0)


def aligned_ones(size):
    """jaxlib would share the memory of an array that starts at a multiple of 64 bytes."""
    spare = np.ones(size + 16, "float32")
    return spare[-spare.ctypes.data % 64 // 4 :][:size]


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("size", [16, 2**18])
def test_overwriting_an_argument_changes_no_result(entrance, size):
    for _ in range(2 if entrance in ("closed over", "compiled") else 10):
        result = ENTRANCES[entrance](x := aligned_ones(size))
        x[:] = 7
        assert (np.asarray(result) == 1).all()


def test_a_result_cannot_be_overwritten_through_numpy():
    for x in (jnp.ones(3), jnp.ones(20_000)):
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(x)[0] = 2
        np.array(x)[0] = 2
        assert x[0] == 1


@pytest.mark.parametrize("entrance", [name for name in ENTRANCES if name not in ("left operand", "closed over")])
@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.array([{}, 1]), "dtype object|not 'dict'"),
        (np.array([np.ones(1), np.ones(2)], object), "dtype object|sequence"),
        (np.array(["one"]), "dtype <U3|'one'"),
        (np.zeros(2, [("field", "f4")]), "field"),
        (np.array(["2020"], "datetime64[Y]"), "datetime64"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "masked array"),
        (np.ma.masked, "masked array"),
    ],
    ids="object ragged string record date masked masked-constant".split(),
)
def test_what_is_not_plain_numbers_is_refused(entrance, x, words):
    with pytest.raises((TypeError, ValueError), match=words):
        ENTRANCES[entrance](x)


@pytest.mark.parametrize("rows", [[[1], [1, 2]], [np.ones(1), np.ones(2)], [jnp.ones(1), 2]])
def test_ragged_lists_are_refused(rows):
    with pytest.raises(ValueError, match="unequal lengths"):
        jnp.array(rows)
