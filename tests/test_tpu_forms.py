"""The operations that a TPU gets in a form of its own. The CPU runs what it can of them."""

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._backend.executable import Executable
from mini_jax._xla import compiler
from mini_jax.lax.linalg import _dividing


def for_tpu(fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=("tpu",))


def spectra(n):
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=n),
        np.geomspace(1e-9, 1, n) * 1e25,
        np.resize([-1.0, 0, 1], n) * 1e-25,
        1 + rng.normal(size=n) * 1e-5,
        np.r_[np.zeros(n - 1), 1],
        np.ones(n),
        np.zeros(n),
    ]


def test_eigh_by_divide_and_conquer(monkeypatch, scale):
    monkeypatch.setattr(_dividing, "LARGEST_UNDIVIDED", scale(16, 256))
    n = scale(30, 300)
    for dtype in scale(["float32"], ["float32", "complex64"]):
        basis = np.linalg.qr(data(n, n, dtype=dtype).astype(np.result_type(dtype, float)))[0]
        matrices = [basis * values @ basis.conj().T for values in spectra(n)]
        matrices += [np.diag(np.arange(n) % 5), np.eye(n, k=1) + np.eye(n, k=-1), np.ones((n, n))]
        a = np.array([*matrices, np.full((n, n), np.nan)], dtype)
        v, w = map(np.asarray, Executable(for_tpu(lax.linalg.eigh, a)._lowering)([jnp.asarray(a)]))
        assert np.isnan(w[-1]).all()
        for matrix, vectors, values in zip(matrices, v.astype(complex), w.astype(float)):
            size = np.linalg.norm(matrix, 2) or 1
            assert_close(values / size, np.linalg.eigvalsh(matrix) / size, 1e-4)
            assert_close(matrix @ vectors / size, vectors * values / size, 1e-4)
            assert_close(vectors.conj().T @ vectors, np.eye(n), 1e-4)


@pytest.mark.parametrize(("n", "method", "is_divided"), [(256, None, False), (257, None, True), (257, "jacobi", False)])
def test_only_large_matrices_are_divided(n, method, is_divided):
    lowered = for_tpu(lambda a: lax.linalg.eigh(a, implementation=method), jax.ShapeDtypeStruct((n, n), "float32"))
    assert ("stablehlo.while" in lowered.as_text()) == is_divided


def test_a_ragged_product_and_its_gradients_are_three_operations():
    def loss(x, y, sizes):
        return jnp.sin(lax.ragged_dot(x, y, sizes, "highest")).sum()

    text = for_tpu(jax.grad(loss, (0, 1)), data(16, 8), data(3, 8, 4), np.int32([5, 0, 9])).as_text()
    compiler.parse(text)
    assert text.count('"chlo.ragged_dot"') == 3 and "dot_general" not in text
    assert compiler.to_hlo(text).as_hlo_text().count("ragged-dot(") == 3


@pytest.mark.parametrize("options", [{}, {"aggregate_to_topk": False, "reduction_input_size_override": 8192}])
@pytest.mark.parametrize(("fun", "dtype"), [(lax.approx_max_k, "float32"), (lax.approx_min_k, "bfloat16")])
def test_the_approximate_search_has_the_shapes_that_xla_works_out(fun, dtype, options):
    lowered = for_tpu(lambda x: fun(x, 8, 0, 0.9, **options), data(4096, 4, dtype=dtype))
    hlo, count = compiler.to_hlo(lowered.as_text()).as_hlo_text(), lowered.out_info[1].shape[0]
    assert "PartialReduce" in hlo and f"s32[{count},4]" in hlo.partition("\n")[0]


@pytest.mark.parametrize(("left", "right"), [("bfloat16", "int8"), ("int8", "int8"), ("bfloat16", "float32")])
def test_a_products_operands_are_not_widened(left, right):
    x, y = data(4, 8, dtype=left), data(8, 4, dtype=right)
    lowered = for_tpu(lambda x, y: lax.dot(x, y, preferred_element_type="float32"), x, y)
    assert "stablehlo.convert" not in lowered.as_text()
    assert_close(Executable(lowered._lowering)([jnp.asarray(x), jnp.asarray(y)])[0], x.astype(float) @ y.astype(float))
