import itertools

import numpy as np
import pytest
import scipy.signal
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._backend.executable import Executable
from mini_jax._backend.lowering import Lowering
from mini_jax._backend.sites import Site
from mini_jax._sharding.devices import default_placement

NHWC = ("NHWC", "HWIO", "NHWC")


def spread(x, factors):
    out = np.zeros([(n - 1) * k + 1 for n, k in zip(x.shape, factors)], x.dtype)
    out[tuple(slice(None, None, k) for k in factors)] = x
    return out


def reference(x, kernel, strides, padding, lhs_dilation, rhs_dilation, feature_groups=1, batch_groups=1):
    groups = feature_groups * batch_groups
    parts = np.split(x, feature_groups, 1) if batch_groups == 1 else np.split(x, batch_groups, 0)
    planes = [
        [
            scipy.signal.correlate(
                np.pad(spread(example, (1, *lhs_dilation)), [(0, 0), *padding]),
                spread(weights, (1, *rhs_dilation)),
                "valid",
            )[(0, *(slice(None, None, stride) for stride in strides))]
            for example in part
        ]
        for part, group in zip(parts, np.split(kernel, groups))
        for weights in group
    ]
    return np.swapaxes(planes, 0, 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions_match_scipy(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    groups = [(1, 1), (2, 1), (1, 2), (4, 1)][seed % 4]
    x, kernel = data(4, 4, *rng.integers(5, 7, rank)), data(4, 4 // groups[0], *rng.integers(1, 4, rank))
    strides, lhs_dilation, rhs_dilation = rng.integers(1, 3, (3, rank))
    window = strides, rng.integers(0, 3, (rank, 2)), lhs_dilation, rhs_dilation
    orders = [rng.permutation(rank + 2) for _ in range(3)]
    numbers = lax.ConvDimensionNumbers(*map(np.argsort, orders))
    check(
        lambda x, w: lax.conv_general_dilated(*map(jnp.transpose, (x, w), orders), *window, numbers, *groups),
        lambda x, w: reference(x, w, *window, *groups).transpose(orders[2]),
        x, kernel, tol=1e-4,
    )  # fmt: skip


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(1, 0), (2, 1)]])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (3, 2), (2, 3)])
def test_conv_transpose_is_the_gradient(size, stride, padding):
    y, kernel, strides = data(1, 4, 5, 3), data(size, size, 2, 3), (stride, stride)
    got = lax.conv_transpose(y, kernel, strides, padding, transpose_kernel=True, use_consistent_padding=True)
    pull_back = jax.vjp(lambda x: lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=NHWC), got)[1]
    assert_close(got, pull_back(y)[0])
    plain = lax.conv_transpose(y, kernel.swapaxes(2, 3), strides, padding)
    assert plain.shape == lax.conv_transpose_shape_tuple(y.shape, (size, size, 3, 2), strides, padding, NHWC)


def test_patches_and_local_weights_agree_with_the_convolution():
    x, kernel, window = data(2, 6, 5, 3), data(2, 3, 3, 4), ((2, 1), "SAME")
    options = {"rhs_dilation": (2, 1), "dimension_numbers": NHWC}
    want = lax.conv_general_dilated(x, kernel, *window, **options)
    matrix = kernel.transpose(2, 0, 1, 3).reshape(18, 4)
    assert_close(lax.conv_general_dilated_patches(x, (2, 3), *window, **options) @ matrix, want)
    assert_close(lax.conv_general_dilated_local(x, np.tile(matrix, (3, 5, 1, 1)), *window, (2, 3), **options), want)
    assert want.shape == lax.conv_general_shape_tuple(x.shape, kernel.shape, *window, NHWC)


def test_patches_keep_infinities_to_themselves():
    patches = lax.conv_general_dilated_patches(np.float32([[[1, np.inf, 3]]]), (2,), (1,), "VALID")
    assert_close(patches, [[[1, np.inf], [np.inf, 3]]])


def test_named_paddings():
    sizes = (5, 6, 4), (2, 3, 1), (1, 2, 3)
    assert lax.padtype_to_pads(*sizes, "VALID") == [(0, 0)] * 3
    assert lax.padtype_to_pads(*sizes, "same") == [(0, 1), (0, 1), (0, 0)]
    assert lax.padtype_to_pads(*sizes, "SAME_LOWER") == [(1, 0), (1, 0), (0, 0)]


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_sequences_match_numpy(name):
    for m, n, mode in itertools.product((1, 4, 5), (2, 3, 6), ("full", "same", "valid")):
        a, v = data(m, dtype="complex64"), data(n, dtype="complex64")
        assert_close(getattr(jnp, name)(a, v, mode), getattr(np, name)(a, v, mode))
    small = np.int8([100, 100])
    assert getattr(jnp, name)(small, small).dtype == np.float32
    assert getattr(jnp, name)(small, small, "valid", preferred_element_type="int32").tolist() == [20000]


def convolution(layout, strides=(1, 1), **options):
    return lambda x, w: lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=layout, **options)


@pytest.mark.parametrize(
    ("fun", "shapes", "avoided"),
    [
        (convolution(NHWC, feature_group_count=16), [(2, 24, 24, 16), (3, 3, 1, 16)], "stablehlo.convolution"),
        (
            convolution(None, (2, 1), rhs_dilation=(1, 2), feature_group_count=8),
            [(3, 8, 41, 40), (16, 1, 2, 2)],
            "batch_group_count = 8",
        ),
        (convolution(None, (2, 1)), [(2, 3, 6, 5), (4, 3, 3, 2)], "[b, f, 0, 1]"),
        (
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 3), (1, 2, 3), "SAME"),
            [(2, 5, 8)],
            "select_and_scatter",
        ),
        (jnp.matmul, [(2, 3, 4), (4, 5)], "contracting_dimensions = [0, 1]"),
    ],
)
def test_cpu_forms_equal_the_portable_ones(fun, shapes, avoided):
    def with_gradients(*args):
        out, pull_back = jax.vjp(fun, *args)
        return out, pull_back(jnp.cos(out))

    args = [jnp.asarray(data(*shape).round()) for shape in shapes]  # Whole numbers, so that windows have ties.
    program = jax.make_jaxpr(with_gradients)(*args)
    site = Site(default_placement())
    special, portable = (Lowering(program, "forms", platform, site=site) for platform in ("cpu", "portable"))
    assert avoided in portable.text and avoided not in special.text
    assert_close(*(Executable(form)(args) for form in (special, portable)), 1e-3)


X, W = data(2, 4, 5), data(6, 4, 3)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lax.conv(X, W[:, :3], (1,), "SAME"), ValueError, "has 4 features, but the kernel takes 3"),
        (lambda: lax.conv(X, W[0], (1,), "SAME"), TypeError, "same number of axes"),
        (lambda: lax.conv(X, W.astype("f2"), (1,), "SAME"), TypeError, "one dtype"),
        (lambda: lax.conv(X, W, (1, 1), "SAME"), ValueError, "window_strides needs one entry"),
        (lambda: lax.conv(X, W, (0,), "SAME"), ValueError, "must be positive"),
        (lambda: lax.conv(X, W, 1, "SAME"), TypeError, "one integer for each axis"),
        (lambda: lax.conv(X, W, (1,), "FULL"), RuntimeError, "'SAME_LOWER'"),
        (lambda: lax.conv(X, W, (1,), (1, 1)), ValueError, "before, after"),
        (lambda: lax.conv(X, W, (1,), [(-3, -3)]), ValueError, "removes more"),
        (lambda: lax.conv_general_dilated(X, W, (1,), "SAME", (2,)), ValueError, "conv_transpose"),
        (lambda: lax.conv_general_dilated(X, W[:, :1], (1,), "SAME", feature_group_count=4), ValueError, "4 groups"),
        (lambda: lax.conv_dimension_numbers(X.shape, W.shape, ("NCW", "OIH", "NCH")), TypeError, "'NCW' must have"),
        (lambda: jnp.convolve(X, X), ValueError, "1-d arrays"),
        (lambda: jnp.correlate(X[0, 0], X[0, 0], "all"), ValueError, "mode is"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
