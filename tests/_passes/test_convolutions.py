"""Each form of a convolution on the CPU gives what the definition gives, in any layout and with any window."""

import itertools
import re

import numpy as np
import pytest

import mini_jax as jax
from mini_jax import lax
from mini_jax._ops.convolution import Convolution
from mini_jax._passes.cpu import convolution
from mini_jax._passes.cpu.convolution import forward, gradients

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def forms(monkeypatch):
    """Lets small convolutions take the forms of large ones, and records those that are taken."""
    taken = set()

    def recording(choose):
        def form(*args):
            found = choose(*args)
            taken.add(found and getattr(found, "func", found).__name__)
            return found

        return form

    monkeypatch.setattr(convolution, "LEAST_WORK", 1)
    monkeypatch.setattr(gradients, "_MOST_COPIED", 2000)
    for module in (forward, gradients):
        monkeypatch.setattr(module, "LEAST_DENSE_WORK", 1)
        monkeypatch.setattr(module, "form", recording(module.form))
    yield taken
    jax.clear_caches()


def definition(x, kernel, weights, strides, padding, lhs_dilation, rhs_dilation, groups):
    """Returns the result, and the gradients of its sum with weights, for features first."""
    space = x.shape[2:]
    x, kernel = x.reshape(len(x), groups, -1, *space), kernel.reshape(groups, -1, *kernel.shape[1:])
    cotangent = weights.reshape(len(x), groups, -1, *weights.shape[2:])
    y, dx, dk = np.zeros_like(cotangent), np.zeros_like(x), np.zeros_like(kernel)
    for offset in itertools.product(*map(range, kernel.shape[3:])):
        pairs = []
        for axis, j in enumerate(offset):
            places = np.arange(y.shape[3 + axis]) * strides[axis] + j * rhs_dilation[axis] - padding[axis][0]
            source, between = np.divmod(places, lhs_dilation[axis])
            (met,) = np.nonzero((between == 0) & (source >= 0) & (source < space[axis]))
            pairs.append((source[met], met))
        source, met = ((..., *np.ix_(*side)) for side in zip(*pairs))
        y[met] += np.einsum("ngi...,goi->ngo...", x[source], kernel[(..., *offset)])
        dx[source] += np.einsum("ngo...,goi->ngi...", cotangent[met], kernel[(..., *offset)])
        flat = [v.reshape(*v.shape[:3], v[0, 0, 0].size) for v in (x[source], cotangent[met])]
        dk[(..., *offset)] = np.einsum("ngip,ngop->goi", *flat)
    return y.reshape(weights.shape), dx.reshape(len(x), -1, *space), dk.reshape(-1, *dk.shape[2:])


def check(x, kernel, strides=1, padding=(1, 1), lhs=1, rhs=1, groups=1, last=True, dtype="float32"):
    """The shapes have their features first. Small integers make every sum exact."""
    rng, rank = np.random.default_rng(0), len(x) - 2
    window = [
        (v,) * rank if np.ndim(v) == depth else v for v, depth in ((strides, 0), (padding, 1), (lhs, 0), (rhs, 0))
    ]
    names = "DHW"[-rank:]
    layouts = (f"N{names}C", f"{names}IO", f"N{names}C") if last else (f"NC{names}", f"OI{names}", f"NC{names}")
    specs = lax.conv_dimension_numbers(x, kernel, layouts)
    first = lax.conv_dimension_numbers(x, kernel, None)
    arrays = [rng.integers(-2, 3, shape) for shape in (x, kernel, Convolution(*window, first).out_shape(x, kernel))]

    def all_three(x, kernel, weights):
        y, back = jax.vjp(lambda *xs: lax.conv_general_dilated(*xs, *window, specs, groups), x, kernel)
        return y, *back(weights)

    got = jax.jit(all_three)(*[v.transpose(np.argsort(spec)).astype(dtype) for v, spec in zip(arrays, specs)])
    for result, want, spec in zip(got, definition(*arrays, *window, groups), (specs[2], *specs[:2])):
        np.testing.assert_array_equal(np.transpose(result, spec), want.astype(dtype), strict=True)


# fmt: off
CASES = [
    ({"_by_shifts", "_by_rows"}, (4, 8, 6, 3), (16, 1, 3, 3), {"groups": 8, "strides": (2, 1), "rhs": (2, 1)}),
    ({"_by_shifts", "_by_blocks"}, (1, 2, 80), (2, 1, 65), {"groups": 2, "padding": (40, 30), "last": False}),
    ({"_offset_by_offset"}, (4, 8, 13, 3), (8, 1, 2, 1), {"groups": 8, "strides": (2, 1), "rhs": (3, 1)}),
    ({"_in_bands"}, (1, 1, 17, 6), (8, 1, 2, 2), {"dtype": "float64"}),
    ({"_in_bands", "_by_rows"}, (1, 8, 67), (8, 1, 2), {"groups": 8, "padding": (1, 0)}),
    ({"_by_blocks"}, (8, 34, 5), (4, 17, 2), {"groups": 2, "dtype": "float16"}),
    ({"_on_a_plane"}, (2, 3, 9), (5, 3, 2), {"dtype": "float64"}),
    ({"_by_tiles", "_of_adjoint", "_by_product"}, (2, 3, 4, 5), (5, 3, 2, 3),
     {"lhs": (2, 3), "padding": ((0, 2), (2, 1))}),
    ({"_multiply_then_shift"}, (8, 8, 5, 6), (2, 8, 2, 3), {"rhs": (2, 1), "last": False}),
    ({"_with_fewer_axes"}, (4, 2, 5, 4, 3), (5, 2, 3, 2, 2), {"strides": (2, 1, 2), "padding": (1, 0)}),
]
# fmt: on


@pytest.mark.parametrize(("wanted", "x", "kernel", "options"), CASES)
def test_each_form(forms, wanted, x, kernel, options):
    check(x, kernel, **options)
    assert wanted <= forms


@pytest.mark.usefixtures("forms")
def test_random_convolutions(scale):
    for seed in range(scale(1, 300)):
        rng = np.random.default_rng(seed)
        rank, groups = rng.integers(1, 4), int(rng.choice([1, 1, 1, 2, 8, 9]))
        inputs, outputs = rng.choice([1, 1, 2, 9], 2).tolist()
        offsets, strides, lhs, rhs = (
            tuple(rng.choice(values, rank).tolist()) if rng.random() < chance else (1,) * rank
            for values, chance in (([1, 2, 3, 5], 0.9), ([1, 2, 3], 0.4), ([1, 2, 3], 0.3), ([1, 2], 0.2))
        )
        space = rng.integers(11, [90, 20, 13][rank - 1], rank).tolist()
        x, kernel = (int(rng.choice([1, 3, 8])), groups * inputs, *space), (groups * outputs, inputs, *offsets)
        padding = tuple(map(tuple, rng.integers(-1, 4, (rank, 2)).tolist()))
        check(x, kernel, strides, padding, lhs, rhs, groups, rng.random() < 0.5, rng.choice(["float32", "float64"]))


def test_a_gradient_for_each_example(forms):
    rng = np.random.default_rng(0)
    x, kernel, weights = (rng.integers(-2, 3, shape) * 1.0 for shape in ((3, 2, 2, 9), (5, 2, 3), (3, 2, 5, 7)))
    gradient = jax.grad(lambda kernel, x, weights: (lax.conv(x, kernel, (1,), "VALID") * weights).sum())
    want = [definition(u, kernel, v, [1], [(0, 0)], [1], [1], 1)[2] for u, v in zip(x, weights)]
    np.testing.assert_array_equal(jax.jit(jax.vmap(gradient, (None, 0, 0)))(kernel, x, weights), want)
    assert "_set_by_set" in forms


@pytest.mark.usefixtures("forms")
@pytest.mark.parametrize("groups", [2, 8])
def test_an_infinity_stays_in_its_group_and_its_windows(groups):
    x, kernel = np.ones((2, 2 * groups, 9), np.float32), np.ones((groups, 2, 3), np.float32)
    x[0, 0, 0] = np.inf
    y, back = jax.vjp(
        jax.jit(lambda k: lax.conv_general_dilated(x, k, (1,), "VALID", feature_group_count=groups)), kernel
    )
    for result in (y, *back(np.ones(y.shape, np.float32))):
        assert np.flatnonzero(~np.isfinite(result)).tolist() == [0]
        assert result[0, 0, 0] == np.inf


@pytest.mark.usefixtures("forms")
@pytest.mark.parametrize("groups", [1, 8])
def test_a_gradient_leaves_the_examples_on_their_devices(groups):
    rng = np.random.default_rng(0)
    shapes = (4, 8, 9, 4), (8, 8 // groups, 2, 2), (4, 8, 8, 3)
    x, kernel, weights = (rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes)

    def loss(kernel, x, weights):
        return (lax.conv_general_dilated(x, kernel, (1, 1), "VALID", feature_group_count=groups) * weights).sum()

    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))):
        placed = kernel, *jax.device_put((x, weights), jax.P("i"))
        compiled = jax.jit(jax.grad(loss)).lower(*placed).compile()
    want = definition(x, kernel, weights, [1, 1], [(0, 0)] * 2, [1, 1], [1, 1], groups)[2]
    np.testing.assert_array_equal(compiled(*placed), want)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
