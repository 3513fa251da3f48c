import pickle

import numpy as np
import pytest
from support import run_python

import mini_jax as jax
from mini_jax import _ops as ops
from mini_jax import lax, random
from mini_jax import numpy as jnp

KEY = random.key(0)
PI = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]


# The known-answer vectors that are published with Random123.
@pytest.mark.parametrize(
    ("cipher", "key", "block", "want"),
    [
        (ops.threefry2x32_p, [0, 0], [0, 0], [0x6B200159, 0x99BA4EFE]),
        (ops.threefry2x32_p, [2**32 - 1] * 2, [2**32 - 1] * 2, [0x1CB996FC, 0xBB002BE7]),
        (ops.threefry2x32_p, PI[2:4], PI[:2], [0xC4923A9C, 0x483DF7A0]),
        (ops.threefry4x32_p, [0] * 4, [0] * 4, [0x9C6CA96A, 0xE17EAE66, 0xFC10ECD4, 0x5256A7D8]),
        (ops.philox2x32_p, [0], [0, 0], [0xFF1DAE59, 0x6CD10DF2]),
        (ops.philox4x32_p, PI[4:], PI[:4], [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]),
    ],
)
@pytest.mark.parametrize("count", [1, 200])
def test_ciphers_give_the_published_answers(cipher, key, block, want, count):
    got = cipher.bind(*map(np.uint32, key), *[np.full(count, word, np.uint32) for word in block])
    assert [set(words.tolist()) for words in got] == [{word} for word in want]


def test_keys_behave_as_arrays():
    keys = random.split(KEY, (2, 3))
    assert (keys.shape, str(keys.dtype), keys.dtype.type) == ((2, 3), "key<fry>", jax.dtypes.prng_key)
    assert random.key_impl(keys) == "threefry2x32"
    assert (random.wrap_key_data(random.key_data(keys)) == keys).all()
    assert (keys == keys[1, 2]).sum() == 1
    assert random.clone(KEY) == KEY
    assert random.key(3, dtype=random.key_dtype("rbg")).dtype is random.key(4, impl="rbg").dtype
    assert random.key_data(jnp.full(2, 7, KEY.dtype)).tolist() == [[7, 7]] * 2


def test_raw_keys_stay_raw_and_give_the_same_numbers():
    raw = random.PRNGKey(0)
    np.testing.assert_array_equal(random.split(raw), random.key_data(random.split(KEY)))
    np.testing.assert_array_equal(random.fold_in(np.asarray(raw), 9), random.key_data(random.fold_in(KEY, 9)))
    assert random.normal(raw) == random.normal(KEY)


def test_legacy_keys_can_be_reported():
    with jax.legacy_prng_key("warn"), pytest.warns(UserWarning, match="raw uint32 key"):
        random.normal(random.PRNGKey(0))
    with jax.legacy_prng_key("error"), pytest.raises(ValueError, match="raw uint32 key"):
        random.split(random.PRNGKey(0))


@pytest.mark.parametrize(
    ("seed", "narrow", "wide"),
    [(7, [0, 7], [0, 7]), (-1, [0, 2**32 - 1], [2**32 - 1] * 2), (2**33 + 1, [0, 1], [2, 1])],
)
def test_seeds(seed, narrow, wide):
    assert random.PRNGKey(seed).tolist() == narrow
    with jax.enable_x64():
        assert random.PRNGKey(seed).tolist() == wide


def test_pickles_name_only_the_public_generator():
    keys = random.split(random.key(1, impl="philox2x32"))
    assert (pickle.loads(pickle.dumps(keys)) == keys).all()
    assert pickle.loads(b"cmini_jax.random\nkey_dtype\n(Vthreefry2x32\ntR.") is KEY.dtype
    assert b"_keys" not in pickle.dumps(keys)


def test_transformations_agree_with_a_loop():
    def draw(seed):
        return random.bits(random.fold_in(random.split(random.key(seed))[1], seed), (2,))

    np.testing.assert_array_equal(jax.jit(jax.vmap(draw))(np.arange(3)), [draw(seed) for seed in range(3)])


def test_a_longer_draw_begins_with_the_shorter_one():
    np.testing.assert_array_equal(random.bits(KEY, (40, 500)).ravel()[:300], random.bits(KEY, (300,)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.normal(0), TypeError, r"normal needs a key, not an integer.*random.key\(seed\)"),
        (lambda: random.split(42), TypeError, "split needs a key, not an integer"),
        (lambda: random.uniform(None), TypeError, "uniform needs a key .* not None"),
        (lambda: random.uniform((2, 3), KEY), TypeError, r"uniform needs a key .* not \(2, 3\)"),
        (lambda: random.bits(np.zeros(3, np.uint32)), TypeError, r"uint32\[2\] data .* got uint32\[3\]"),
        (lambda: random.normal(random.split(KEY)), ValueError, r"single key.*shape \(2,\).*vmap"),
        (lambda: random.fold_in(random.split(random.PRNGKey(0)), 1), ValueError, "single key"),
        (lambda: random.key(1.5), TypeError, "seed must be an integer"),
        (lambda: random.key(KEY), TypeError, "seed must be one integer"),
        (lambda: random.key(np.arange(2)), TypeError, "vmap"),
        (lambda: random.key(2**64), OverflowError, "64-bit"),
        (lambda: random.key(0, impl="mersenne"), ValueError, "'threefry2x32'"),
        (lambda: random.key(0, impl="rbg", dtype=KEY.dtype), ValueError, "only one"),
        (lambda: random.fold_in(KEY, -1), OverflowError, "from 0 to"),
        (lambda: lax.rng_bit_generator(np.zeros(2, np.uint32), (2,)), TypeError, r"uint32\[4\]"),
        (lambda: lax.rng_bit_generator(np.zeros(4, np.uint32), (2,), "float32"), TypeError, "unsigned"),
        (lambda: lax.rng_uniform(np.zeros(2), np.ones(2), (2,)), ValueError, "scalars"),
    ],
)
def test_bad_keys_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_rng_bit_generator_advances_its_key_and_batches_from_the_first():
    keys = np.arange(8, dtype=np.uint32).reshape(2, 4)
    philox = lax.RandomAlgorithm.RNG_PHILOX
    after, bits = lax.rng_bit_generator(keys[0], (2, 5), algorithm=philox)
    mapped_keys, mapped = jax.vmap(lambda key: lax.rng_bit_generator(key, (5,), algorithm=philox))(keys)
    assert (after != keys[0]).any()
    np.testing.assert_array_equal(mapped, bits)
    np.testing.assert_array_equal(mapped_keys, [after, keys[1]])


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_rng_uniform_fills_each_interval(dtype):
    lows = np.array([0, 50], dtype)
    offsets = np.asarray(jax.vmap(lambda low: lax.rng_uniform(low, low + 10, (2000,)))(lows)) - lows[:, None]
    assert offsets.min() >= 0 and offsets.max() <= 10
    np.testing.assert_allclose(offsets.mean(1), 5, atol=1)


def test_small_draws_start_no_compiler_and_no_scipy():
    result = run_python(
        code="""
        import sys
        import mini_jax as jax
        from mini_jax._backend import executable

        executable.Executable.__init__ = None
        key, other = jax.random.split(jax.random.fold_in(jax.random.key(0), 1))
        x = jax.nn.initializers.he_normal()(other, (8, 8)) @ jax.random.normal(key, (8,))
        jax.nn.softmax(jax.nn.gelu(x)) @ jax.nn.one_hot(jax.random.permutation(key, 8), 8)
        jax.random.categorical(key, x) + jax.random.randint(key, (), 0, 5)
        assert "scipy" not in sys.modules
        """,
        JAX_EAGER_ON_HOST=None,
    )
    assert result.returncode == 0, result.stderr
