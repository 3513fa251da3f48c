"""64-bit dtypes that are asked for by name while x64 is off."""

import numpy as np
import pytest
import scipy.special

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._base.config import explicit_x64_dtypes

DATA = np.array([-1.1, 2.2, 3.3])
WIDE = jax.ShapeDtypeStruct((3,), "float64")
REQUESTS = [
    (lambda: jnp.ones(3, "float64"), "float64"),
    (lambda: jnp.int64(1), "int64"),
    (lambda: jnp.array(1j, np.complex128), "complex128"),
    (lambda: jnp.ones(3).astype("uint64"), "uint64"),
    (lambda: lax.iota("int64", 3), "int64"),
    (lambda: lax.argmax(jnp.ones(3), 0, "int64"), "int64"),
    (lambda: lax.bitcast_convert_type(jnp.ones(2), "float64"), "float64"),
    (lambda: jax.random.normal(jax.random.key(0), (2,), "float64"), "float64"),
    (lambda: np.ones(1, jnp.result_type("float64")), "float64"),
]
DEFAULTS = [
    (lambda: jnp.ones(3, float), "float32"),
    (lambda: jnp.arange(3), "int32"),
    (lambda: jnp.array([np.float64(1)]), "float32"),
    (lambda: jnp.zeros_like(DATA), "float32"),
    (lambda: jax.jit(jnp.sin)(DATA), "float32"),
    (lambda: jnp.ones(3) + DATA, "float32"),
    (lambda: jnp.ones(3, "uint32") + jnp.ones(3, "int32"), "int32"),
]


@pytest.mark.parametrize(("make", "dtype"), REQUESTS)
def test_a_named_dtype_is_kept_or_refused(make, dtype):
    with explicit_x64_dtypes("allow"):
        assert make().dtype == dtype
    with explicit_x64_dtypes("error"), pytest.raises(ValueError, match=f"{dtype} was asked for"):
        make()
    with explicit_x64_dtypes("error"), jax.enable_x64():
        assert make().dtype == dtype


@pytest.mark.parametrize("mode", ["allow", "error"])
@pytest.mark.parametrize(("make", "dtype"), DEFAULTS)
def test_defaults_stay_narrow(make, dtype, mode):
    with explicit_x64_dtypes(mode):
        assert make().dtype == dtype


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda x: x * 0.1 + jnp.ones(3), DATA * 0.1 + 1),
        (lambda x: x.astype("int64") / 3, DATA.astype("int64") / 3),
        (jnp.std, DATA.std()),
        (jnp.fft.fft, np.fft.fft(DATA)),
        (lambda x: jnp.linalg.solve(jnp.diag(x), x * x), DATA),
        (jax.nn.selu, 1.0507009873554805 * np.where(DATA > 0, DATA, 1.6732632423543772 * np.expm1(DATA))),
        (jax.nn.logmeanexp, scipy.special.logsumexp(DATA, b=1 / 3)),
        (jax.grad(lambda x: jnp.sin(x).sum()), np.cos(DATA)),
        (lambda x: jax.linear_transpose(lambda v: v / 3, WIDE)(x)[0], DATA / 3),
        (lambda x: jax.pure_callback(np.exp, WIDE, x), np.exp(DATA)),
    ],
)
def test_allowed_arrays_keep_their_precision(fun, expected, tier):
    with explicit_x64_dtypes("allow"):
        x = jnp.array(DATA, "float64")
        for result in (fun(x), jax.jit(fun)(x)):
            assert result.dtype == expected.dtype
            np.testing.assert_allclose(result, expected, rtol=1e-13)


def test_a_jitted_function_follows_the_option():
    make = jax.jit(lambda: jnp.ones(1, "float64"))
    with explicit_x64_dtypes("allow"):
        assert [make().dtype, make().dtype] == ["float64"] * 2
    with pytest.warns(UserWarning, match="float64 was asked for"):
        assert make().dtype == "float32"


def test_random_integers_are_those_of_x64():
    def draw():
        return jax.random.randint(jax.random.key(0), (5,), -(2**40), 2**40, "int64").tolist()

    with explicit_x64_dtypes("allow"):
        allowed = draw()
    with jax.enable_x64():
        assert allowed == draw()
