import numpy as np
from support import data, edges

from mini_jax import _ops as ops
from mini_jax import devices
from mini_jax._core.dtypes import as_dtype
from mini_jax._sharding.layouts import Layout
from mini_jax.ad_checkpoint import checkpoint_name
from primitive_cases import case


def real(*shape, seed=0, low=None, high=None):
    return data(*shape, dtype="float64", low=low, high=high, seed=seed)


def pairs(dtype):
    return edges(dtype)[:, None], edges(dtype)


Z = data(3, dtype="complex128"), data(2, 3, dtype="complex128")
DOMAINS = {
    **dict.fromkeys("neg square abs sign floor ceil exp expm1 exp2 logistic".split(), (-3, 3)),
    **dict.fromkeys("sin cos atan sinh cosh tanh asinh is_finite signbit exponent".split(), (-3, 3)),
    **dict.fromkeys("log log2 log10 log1p sqrt rsqrt cbrt acosh".split(), (1.2, 4)),
    **dict.fromkeys("tan asin acos atanh".split(), (-0.9, 0.9)),
}
CASES = []
for name, (low, high) in DOMAINS.items():
    op = getattr(ops, name)
    CASES += [case(name, op, real(2, 3, low=low, high=high)), case(f"{name}-edges", op, edges())]
    CASES += [case(f"{name}-complex", op, Z[0])] * ("c" in op.kinds)
for name in "add sub mul steep_mul div rem max min pow atan2 hypot logaddexp logaddexp2 eq ne lt le gt ge".split():
    op = getattr(ops, name)
    CASES += [
        case(name, op, real(2, 1, low=0.5, high=3), real(3, low=0.5, high=3)),
        case(f"{name}-edges", op, *pairs("f4")),
    ]
    CASES += [case(f"{name}-{t}", op, *pairs(t)) for t in ("int8", "uint32") if "i" in op.kinds]
    CASES += [case(f"{name}-complex", op, *Z)] * ("c" in op.kinds and name != "atan2")
for name in "and_ or_ xor shift_left shift_right_logical shift_right_arithmetic".split():
    CASES += [case(f"{name}-{t}", getattr(ops, name), *pairs(t)) for t in ("int8", "uint32")]
for name in "gcd mulhi wrapping_pow".split():
    CASES += [case(f"{name}-{t}", getattr(ops, name), *pairs(t)) for t in ("int8", "uint64")]
for name in "not_ population_count clz sign neg square".split():
    CASES += [case(f"{name}-{t}", getattr(ops, name), edges(t)) for t in ("int8", "uint32")]
for source, target in [
    ("f4", "i4"),
    ("f4", "u1"),
    ("f4", "i8"),
    ("f4", "?"),
    ("i4", "u1"),
    ("f4", "bfloat16"),
    ("bfloat16", "i2"),
]:
    values = edges(source) if source != "f4" else np.append(edges(), np.float32([3e9, -3e9, 1e30, 255.9]))
    CASES.append(case(f"convert-{source}-{target}", lambda x, t=target: ops.convert(x, as_dtype(t)), values))
CASES += [
    *(case(name, getattr(ops, name), Z[1]) for name in ("real", "imag", "conj")),
    *(case(f"integer_pow-{y}", lambda x, y=y: ops.integer_pow(x, y), real(3)) for y in (-3, 0, 2, 5)),
    *(case(f.__name__, f, real(2, 3)) for f in (ops.round_even, ops.round_away)),
    *(case(f"{f.__name__}-edges", f, edges()) for f in (ops.round_even, ops.round_away)),
    case("complex", ops.complex, real(3), real(2, 1)),
    case("ldexp", ops.ldexp, real(2, 1), np.int32([-3, 0, 5])),
    case("ldexp-edges", ops.ldexp, edges()[:, None], np.int32([-(2**31), -140, -1, 0, 127, 2**31 - 1]), tol=0),
    case("with_sign_of", ops.with_sign_of, real(3, low=1, high=2), real(2, 1, low=1, high=2)),
    case("add-bfloat16", ops.add, *pairs("bfloat16")),
    case("max-bool", ops.max, *pairs(bool)),
    case("nextafter", ops.nextafter, data(4, dtype="float16"), data(4, dtype="float16", seed=1), tol=0),
    case("clamp", ops.clamp, real(5) - 0.5, real(5, seed=1), real(5, seed=2) + 0.5),
    case("select", ops.select, data(2, 3, dtype=bool), real(3), real()),
    case("select_n", ops.select_n, np.int32([-1, 0, 1, 2, 9]), real(5), real(5, seed=1), real()),
    case("convert-real-complex", lambda x: ops.convert(x, as_dtype("c16")), real(3)),
    case("convert-complex-real", lambda x: ops.convert(x, as_dtype("f8")), Z[0]),
    *(case(f"bitcast-{t}", lambda x, t=t: ops.bitcast(x, t), data(3, 2, dtype="int32")) for t in ("u4", "i2", "i8")),
    case("name", lambda x: checkpoint_name(x, "label"), real(3)),
    case("copy", ops.copy, real(3)),
    case("stop_gradient", ops.stop_gradient, data(3)),
    case("to_memory", lambda x: ops.to_memory_p.bind(x, kind="pinned_host"), real(3)),
    case("layout_constraint", lambda x: ops.in_layout(x, Layout((1, 0)), "test"), real(3, 2)),
    case("device_put", lambda x: ops.place(x, devices()[0], "test"), real(3)),
]
