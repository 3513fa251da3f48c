import numpy as np
from support import data, edges

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from primitive_cases import case


class Pair(dtypes.ExtendedDType):
    name, storage_dtype, storage_shape = "pair", np.dtype("int32"), (2,)


PAIR = Pair()
X, Y = data(2, 3, 4, dtype="float64"), data(4, 2, 5, dtype="float64")
MOVES = {
    "broadcast": lambda x: ops.broadcast_in_dim(ops.reshape(x, (2, 1, 12)), (2, 3, 2, 12), (0, 2, 3)),
    "reshape": lambda x: ops.reshape(x, (4, 6)),
    "transpose": lambda x: ops.transpose(x, (2, 0, 1)),
    "rev": lambda x: ops.rev(x, (0, 2)),
    "slice": lambda x: ops.slice(x, (0, 1, 1), (2, 3, 4), (1, 3, 2)),
    "slice-empty": lambda x: ops.slice(x, (0, 2, 0), (2, 2, 4), (1, 2, 1)),
    "concatenate": lambda x: ops.concatenate([x, ops.slice_axis(x, 0, 1, 1)], 1),
    "split": lambda x: ops.split(x, (1, 0, 3), 2)[2],
    "squeeze": lambda x: ops.squeeze_p.bind(ops.slice_axis(x, 1, 2, 1), dimensions=(1,)),
    "tile": lambda x: ops.tile(x, (2, 1, 2)),
    "stack": lambda x: ops.stack([x, ops.rev(x, (0,))], 1),
    "unstack": lambda x: ops.unstack(x, 1)[2],
    "select": lambda x: ops.select(np.array([True, False, True, True]), x, ops.rev(x, (0,))),
}


def on_pairs(move):
    return lambda stored: ops.to_storage(move(ops.from_storage(stored, PAIR)))


CASES = [
    case("joint_fence", ops.joint_fence_p.bind, data(2, 3, dtype="float64"), data(4, dtype="float64")),
    case("fence", ops.fence, data(2, 3, dtype="float64")),
    *(case(name, move, X) for name, move in MOVES.items()),
    *(case(f"{name}-extended", on_pairs(move), data(2, 3, 4, 2, dtype="int32")) for name, move in MOVES.items()),
    case(
        "eq-extended",
        lambda x, y: ops.eq(ops.from_storage(x, PAIR), ops.from_storage(y, PAIR)),
        np.int32([[1, 2], [1, 3]]),
        np.int32([1, 2]),
    ),
    case("pad", lambda x, fill: ops.pad(x, fill, [(1, 0, 0), (-1, 2, 1), (-3, -2, 2)]), X, np.float64(1.5)),
    case("pad-empty", lambda x, fill: ops.pad(x, fill, [(1, 2, 3)]), X[0, 0, :0], np.float64(1.5)),
    case("concatenate-many", lambda x, y: ops.concatenate([x, y] * 9), X, X + 1),
    case("iota", lambda x: ops.add(x, ops.iota("float64", (3, 4), 1)), X),
    *(
        case(op.name, lambda x, op=op: op(x, (0, 2)), X)
        for op in (ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min)
    ),
    case("reduce_prod-zero", lambda x: ops.reduce_prod(x, (0,)), np.array([2.0, 0.0, 3.0, 5.0, 1.5])),
    case("reduce_sum-empty", lambda x: ops.reduce_sum(x, (1,)), X[:, :0]),
    case("reduce_sum-bfloat16", lambda x: ops.reduce_sum(x, (0,)), np.ones(5000, dtypes.as_dtype("bfloat16"))),
    case("reduce_max-complex", lambda x: ops.reduce_max(x, (0,)), data(4, dtype="complex128")),
    case("reduce_peak", lambda x: ops.reduce_peak(x, (0,)), data(4, 3, dtype="float64")),
    *(
        case(f"{op.name}-zeros", lambda x, op=op: op(x, (1,)), np.float32([[0, -0.0], [-0.0, 0], [-0.0, -0.0], [0, 0]]))
        for op in (ops.reduce_max, ops.reduce_min)
    ),
    *(
        case(f"{op.name}-{t}", lambda x, op=op: op(x, (1,)), data(2, 3, dtype=t))
        for op in (ops.reduce_and, ops.reduce_or, ops.reduce_xor)
        for t in ("bool", "uint8")
    ),
    *(
        case(f"{op.name}-{i}", lambda x, op=op: op(x, 0, "int32"), x)
        for op in (ops.argmax, ops.argmin)
        for i, x in enumerate([X, edges(), np.full(3, -np.inf, "f4"), np.int8([3, 1, 3, 1])])
    ),
    case("dot-batch", lambda x, y: ops.dot_general(x, y, (((2,), (0,)), ((0,), (1,)))), X, Y),
    case("dot-two-axes", lambda x, y: ops.dot_general(x, y, (((2, 0), (0, 1)), ((), ()))), X, Y),
    case("dot-outer", lambda x, y: ops.dot_general(x, y, (((), ()), ((), ()))), X[0], Y[0, 0]),
    *(
        case(
            f"dot-{t}",
            lambda x, y: ops.dot_general(x, y, (((1,), (0,)), ((), ()))),
            data(2, 3, dtype=t),
            data(3, dtype=t),
        )
        for t in ("bool", "int8", "bfloat16", "complex128")
    ),
    case(
        "dot-widening",
        lambda x, y: ops.dot_general(x, y, (((0,), (0,)), ((), ())), None, dtypes.int32),
        np.int8([100, 100]),
        np.int8([100, 9]),
    ),
]
