import numpy as np
from support import data

from mini_jax import _ops as ops
from mini_jax._ops import GatherDimensionNumbers as Gather
from mini_jax._ops import Mode
from mini_jax._ops import ScatterDimensionNumbers as Scatter
from primitive_cases import case
from primitive_cases.structural import PAIR

X, PAIRS = data(4, 3, 5, dtype="float64"), data(4, 3, 5, 2, dtype="int32")
# Starts that repeat, overlap and stick out on both sides; dimension numbers; window sizes; the shape of all windows.
WINDOWS = {
    "rows": (np.int32([[1], [3], [1], [4], [-1]]), ((1, 2), (0,), (0,)), (1, 3, 5), (5, 3, 5)),
    "overlapping": (np.int8([[1, 0], [2, 1], [4, 0], [0, 1]]), ((0, 2), (1,), (2, 0)), (2, 1, 3), (2, 4, 3)),
    "batched": (
        np.uint32([[[0], [4], [2]], [[0], [2**32 - 1], [1]]]),
        ((1,), (2,), (2,), (1,), (1,)),
        (4, 1, 1),
        (2, 4, 3),
    ),
    "no-start": (np.zeros((2, 0), "int32"), ((1, 2, 3), (), ()), (2, 3, 1), (2, 2, 3, 1)),
    "no-rows": (np.zeros((0, 1), "int64"), ((1, 2), (0,), (0,)), (1, 3, 5), (0, 3, 5)),
}
ROWS = WINDOWS["rows"][0]


def gather(name, **options):
    return lambda x, starts: ops.gather(x, starts, Gather(*WINDOWS[name][1]), WINDOWS[name][2], **options)


def scatter(op, name, **options):
    return lambda x, starts, updates: op(x, starts, updates, Scatter(*WINDOWS[name][1]), **options)


def scatter_case(op, name, mode, dtype="float64", **options):
    starts, shape = WINDOWS[name][0], WINDOWS[name][3]
    operands = data(*X.shape, dtype=dtype), starts, data(*shape, dtype=dtype, seed=1)
    return case(f"{op.name}-{name}-{mode.name}-{dtype}", scatter(op, name, mode=mode), *operands, **options)


def on_pairs(fun):
    """Reads each operand of rank 4 as an array of pairs."""
    return lambda *args: ops.to_storage(fun(*[ops.from_storage(x, PAIR) if x.ndim == 4 else x for x in args]))


def window(x, i, j):
    return ops.dynamic_slice(x, [i, j, j], (2, 3, 2))


def overwrite(x, update, i, j):
    return ops.dynamic_update_slice(x, update, [i, j, j])


CASES = [
    *(
        case(f"gather-{name}-{mode.name}", gather(name, mode=mode, fill=7), X, WINDOWS[name][0])
        for name in WINDOWS
        for mode in (Mode.CLIP, Mode.FILL_OR_DROP)[name.startswith("no") :]
    ),
    case("gather-negative-zero", gather("rows", mode=Mode.FILL_OR_DROP, fill=-0.0), X, ROWS),
    case("gather-default-fill", gather("rows", mode=Mode.FILL_OR_DROP), data(4, 3, 5, dtype="int8"), ROWS),
    case("gather-extended", on_pairs(gather("rows", mode=Mode.FILL_OR_DROP)), PAIRS, ROWS),
    *(scatter_case(op, name, Mode.FILL_OR_DROP) for op in (ops.scatter, ops.scatter_add) for name in WINDOWS),
    *(
        scatter_case(op, "overlapping", Mode.CLIP)
        for op in (ops.scatter, ops.scatter_sub, ops.scatter_min, ops.scatter_max)
    ),
    scatter_case(ops.scatter_max, "rows", Mode.FILL_OR_DROP, "complex64"),
    scatter_case(ops.scatter_add, "rows", Mode.FILL_OR_DROP, "bool"),
    scatter_case(ops.scatter_mul, "rows", Mode.CLIP, "int8"),
    case("scatter_mul-unique", scatter(ops.scatter_mul, "rows", unique=True), X, ROWS[1:], X + 1),
    case(
        "scatter_add-bfloat16",
        lambda x, starts, ones: ops.scatter_add(x, starts, ones, Scatter((), (0,), (0,))),
        data(2, dtype="bfloat16"),
        np.zeros((1000, 1), "int32"),
        np.ones(1000).astype("bfloat16"),
    ),
    *(
        case(
            f"{op.name}-zeros",
            lambda x, starts, updates, op=op: op(x, starts, updates, Scatter((), (0,), (0,))),
            np.float32([0, -0.0, np.nan, 1]),
            np.int32([[0], [1], [2], [3]]),
            np.float32([-0.0, 0, 1, np.nan]),
        )
        for op in (ops.scatter_min, ops.scatter_max)
    ),
    case("scatter-extended", on_pairs(scatter(ops.scatter, "rows")), PAIRS, ROWS[1:], PAIRS + 1),
    case("dynamic_slice", window, X, np.int32(1), np.int32(9)),
    case("dynamic_slice-unsigned", window, X, np.uint8(200), np.uint8(1)),
    case("dynamic_slice-extended", on_pairs(window), PAIRS, np.int32(-1), np.int32(1)),
    case("dynamic_update_slice", overwrite, X, X[:2, :, :2] + 1, np.int64(-1), np.int64(9)),
    case("dynamic_update_slice-extended", on_pairs(overwrite), PAIRS, PAIRS[:2, :, :2] + 1, np.int8(1), np.int8(1)),
]
