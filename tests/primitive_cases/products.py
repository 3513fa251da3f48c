import numpy as np
from support import data, edges

import mini_jax as jax
from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax.lax._grouped_product import grouped_product
from primitive_cases import case


def wide(*shape):
    return data(*shape, dtype="float64")


def conv(strides, padding, **options):
    return lambda x, kernel: lax.conv_general_dilated(x, kernel, strides, padding, **options)


def pool(op, start, *window):
    return lambda x: lax.reduce_window(x, start, op, *window)


def log_add(a, b):
    return lax.log(lax.exp(a) + lax.exp(b))


def larger_pair(a, b):
    return tuple(ops.select(a[0] >= b[0], x, y) for x, y in zip(a, b))


IMAGE = wide(5, 6)
WINDOWS = {
    "tiles": ((2, 3), (2, 3), [(0, 0), (1, 0)]),
    "overlapping": ((3, 2), (2, 1), "SAME"),
    "dilated": ((2, 2), (3, 1), [(2, -1), (0, 2)], (2, 1), (1, 2)),
}
TIES = np.float32([1, 1, np.nan, 2, 2, np.nan, 0, -0.0, -np.inf, -np.inf, 3])

CASES = [
    case(
        "dot-merged",
        lambda x, y: lax.dot_general(x, y, (((3, 4), (0, 1)), ((0,), (2,)))),
        wide(2, 3, 2, 3, 2),
        wide(3, 2, 2, 2, 3),
    ),
    case("dot-int4", lax.dot, data(2, 3, dtype="int4"), data(3, dtype="int4")),
    case("dot-uint4", lambda x: lax.dot(x, x, preferred_element_type="int32"), data(3, dtype="uint4")),
    case("dot-mixed", lax.dot, data(3, dtype="int8"), wide(3, 2)),
    case(
        "conv-strided",
        conv((2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")),
        wide(2, 5, 4, 2),
        wide(3, 2, 2, 3),
    ),
    case(
        "conv-dilated",
        conv((3,), [(-1, 2)], lhs_dilation=(2,), rhs_dilation=(2,), dimension_numbers=("CWN", "IOW", "WNC")),
        wide(2, 6, 3),
        wide(2, 4, 2),
    ),
    case("conv-feature-groups", conv((1,), "VALID", feature_group_count=2), wide(2, 4, 5), wide(6, 2, 2)),
    case("conv-batch-groups", conv((2,), [(1, 1)], batch_group_count=2), wide(6, 2, 5), wide(4, 2, 3)),
    case("conv-no-spatial-axes", conv((), ()), wide(2, 3), wide(4, 3)),
    case("conv-empty", conv((1,), "VALID"), wide(1, 2, 2), wide(1, 2, 3)),
    *(
        case(f"conv-{t}", conv((1,), "SAME"), data(1, 2, 4, dtype=t), data(2, 2, 2, dtype=t))
        for t in ("bool", "int8", "bfloat16", "complex128")
    ),
    *(case(f"sum-pool-{name}", pool(lax.add, 0, *window), IMAGE) for name, window in WINDOWS.items()),
    case("max-pool", pool(lax.max, -np.inf, *WINDOWS["overlapping"]), IMAGE),
    case("max-pool-dilated", pool(lax.max, -np.inf, (2, 2), (1, 2), "SAME", None, (2, 3)), IMAGE),
    case("max-pool-large", pool(lax.max, -np.inf, (4, 3), (4, 3), "SAME"), IMAGE),
    case("min-pool", pool(lax.min, np.inf, *WINDOWS["tiles"]), IMAGE),
    case("max-pool-ties", pool(lax.max, -np.inf, (2,)), TIES),
    case("max-pool-int", pool(lax.max, -np.inf, (2,), (1,), "SAME"), edges("int8")),
    case("sum-pool-empty", pool(lax.add, 0, (7, 1)), IMAGE),
    *(
        case(
            f"pool-{name}-{stride}",
            lambda x, rule=rule, stride=stride: rule(pool(lax.max, -np.inf, (2,), (stride,), "SAME"), x),
            x,
        )
        for name, rule, x in [
            ("gather", lambda f, x: jax.jvp(f, [x], [x * x])[1], wide(7)),
            ("scatter", lambda f, x: jax.vjp(f, x)[1](f(x))[0], wide(7)),
            ("scatter-ties", lambda f, x: jax.grad(lambda x: ops.reduce_sum(f(x), [0]))(x), TIES),
        ]
        for stride in (1, 2)
    ),
    case("reduce", lambda x, start: lax.reduce(x, start, log_add, (0, 2)), wide(7, 2, 3), np.float64(-1)),
    case("reduce-pair", lambda x, y: lax.reduce((x, y), (-np.inf, 0), larger_pair, (1,)), IMAGE, IMAGE[::-1]),
    case(
        "reduce_window",
        lambda x, start: lax.reduce_window(x, start, log_add, *WINDOWS["dilated"]),
        IMAGE,
        np.float64(-1),
    ),
    case("reduce_window-large", pool(lax.mul, 1, (4, 3), (2, 2), "SAME"), IMAGE),
    case(
        "reduce_window-pair",
        lambda x, y: lax.reduce_window((x, y), (-np.inf, 0), larger_pair, (2, 2)),
        IMAGE,
        IMAGE[::-1],
    ),
    case("ragged", lambda x, y: lax.ragged_dot(x, y, np.int32([2, 0, 2])), IMAGE, wide(3, 6, 2)),
    case("ragged-sums", lambda x, y: grouped_product(x, y, np.int32([1, 0, 3]), None, None), IMAGE, IMAGE[:, :2]),
    case("barrier", lambda x, y, n: lax.optimization_barrier((x * y, n, y)), IMAGE, wide(6), np.int32([1, 2])),
    case("composite", lambda x, y: lax.composite(log_add, "my.log_add")(x, y), IMAGE, IMAGE[::-1]),
    *(
        case(
            f"reduce_precision-{bits}",
            lambda x, bits=bits: lax.reduce_precision(x, *bits),
            np.float32([*edges(), 1e-5, 6.2e-5, 65520, 1.3, 1.125, 1.375]),
            tol=0,
        )
        for bits in [(5, 10), (3, 2), (8, 0), (1, 30)]
    ),
]
