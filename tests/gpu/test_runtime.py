"""What only a device's own runtime can show: transfers, callbacks, its libraries, and stored programs."""

import pickle

import numpy as np
import pytest
import scipy.linalg
from support import assert_close, data, run_python

import mini_jax as jax
import mini_jax.numpy as jnp
import mini_jax.scipy.linalg

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="It needs a GPU.")

pytestmark = pytest.mark.usefixtures("stores_every_executable")


@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint8", "int32", "float8_e4m3fn", "bfloat16", "float32", "complex64"]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7001)])
def test_values_go_to_the_device_and_back(dtype, shape):
    x = data(*shape, dtype=dtype)
    placed = jax.device_put(x.T, jax.devices()[0])
    computed = jax.jit(jnp.transpose)(placed)
    assert computed.devices() == {jax.devices()[0]}
    for got in (computed, jax.device_put(computed, jax.devices("cpu")[-1]), pickle.loads(pickle.dumps(computed))):
        assert np.asarray(got).tobytes() == x.tobytes()


def test_warm_calls_take_scalars_numpy_arrays_and_donations():
    step, total = jax.jit(lambda total, x, scale: total + scale * x, donate_argnums=0), jnp.zeros(20_000)
    for i in range(5):
        given, total = total, step(total, np.full(20_000, i, np.float32), 2.0)
        assert given.is_deleted()
    assert_close(total, np.full(20_000, 20))


def test_random_streams_are_the_cpus():
    def draw():
        first, second = jax.random.split(jax.random.key(7))
        return jax.random.bits(first, (1001,)), jax.random.permutation(second, 50), jax.random.normal(second, (99,))

    with jax.default_device(jax.devices("cpu")[0]):
        want = draw()
    assert_close(draw(), want)


def test_callbacks_run_in_order_inside_a_loop():
    seen = []

    def body(total, x):
        jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
        return total + jax.pure_callback(np.square, x, x), None

    assert jax.jit(lambda xs: jax.lax.scan(body, 0, xs)[0])(jnp.arange(5)) == 30
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3, 4]


def products(*factors):
    return np.linalg.multi_dot([np.asarray(x) for x in factors])


def diagonalised(values, vectors):
    return products(vectors, np.diag(values), np.linalg.inv(vectors))


# Each has a function of a general matrix and a positive definite one, and what makes of its results the last.
FACTORISATIONS = {
    "cholesky": (lambda a, p: [jnp.linalg.cholesky(p)], lambda l: l @ l.conj().T, "p"),
    "lu": (lambda a, p: jax.scipy.linalg.lu(a), products, "a"),
    "qr": (lambda a, p: jnp.linalg.qr(a), products, "a"),
    "svd": (lambda a, p: jnp.linalg.svd(a), lambda u, s, vh: products(u, np.diag(s), vh), "a"),
    "eigh": (lambda a, p: jnp.linalg.eigh(p), diagonalised, "p"),
    "eig": (lambda a, p: jnp.linalg.eig(a), diagonalised, "a"),
    "inv": (lambda a, p: [jnp.linalg.inv(p)], np.linalg.inv, "p"),
    "schur": (lambda a, p: jax.scipy.linalg.schur(a), lambda t, z: products(z, t, z.conj().T), "a"),
    "expm": (lambda a, p: [jax.scipy.linalg.expm(p)], scipy.linalg.logm, "p"),
    "fft": (lambda a, p: [jnp.fft.fft2(a)], np.fft.ifft2, "a"),
}


@pytest.mark.filterwarnings("ignore:logm result")
@pytest.mark.parametrize("name", FACTORISATIONS)
def test_batches_of_matrices_are_put_together_again(name, scale):
    fun, undo, which = FACTORISATIONS[name]
    for size, dtype in scale([(20, "float32")], [(5, "float32"), (40, "complex64"), (150, "float32")]):
        a = data(2, size, size, dtype=dtype) / np.float32(size**0.5)
        p = a @ a.conj().mT / 4 + np.eye(size, dtype=dtype)
        with jax.default_matmul_precision("highest"):
            results = jax.device_get(jax.jit(jax.vmap(fun))(a, p))
        np.testing.assert_allclose([undo(*parts) for parts in zip(*results)], a if which == "a" else p, atol=1e-3)


def test_an_export_runs_on_the_device():
    x, (rows,) = data(6, 5), jax.export.symbolic_shape("rows")
    exported = jax.export.export(jax.jit(jax.nn.softmax))(jax.ShapeDtypeStruct((rows, 5), "float32"))
    assert_close(jax.export.deserialize(exported.serialize()).call(x), np.exp(x) / np.exp(x).sum(1, keepdims=True))


@on_gpu
def test_a_second_process_loads_the_executable(tmp_path):
    code = """
        import numpy as np, mini_jax as jax
        jax.monitoring.register_event_listener(lambda event: print(event.rpartition("/")[2]))
        print(round(float(jax.jit(lambda x: jax.numpy.linalg.det(x @ x))(np.diag(np.float32([1, 2] * 3))))))
    """
    runs = [run_python(code=code, JAX_COMPILATION_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [run.stdout.split() for run in runs] == [["cache_misses", "64"], ["cache_hits", "64"]], runs


@on_gpu
def test_running_out_of_memory_is_an_error_that_passes():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.jit(lambda x: jnp.full((2**20, 2**18), x))(1.0).block_until_ready()
    assert jnp.ones(5).sum() == 5


@on_gpu
def test_arrays_are_shared_with_pytorch():
    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(jnp.arange(6.0) * 2)
    assert tensor.is_cuda
    assert_close(back := jnp.from_dlpack(tensor + 1), np.arange(6) * 2 + 1)
    assert back.devices() == {jax.devices()[0]}
