"""Lowers every primitive for GPUs and TPUs. What the CPU's compiler can take of those programs is also run."""

import contextlib
import importlib
import re

import numpy as np
import primitive_cases
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._backend.executable import Executable
from mini_jax._core.array import to_array
from mini_jax._core.primitive import REGISTRY
from mini_jax._xla import artifacts, channels, compiler
from mini_jax.experimental import io_callback
from mini_jax.lax import linalg
from mini_jax.lax._special_primitive import Special

CASES = primitive_cases.all_cases()
REWRITTEN = {"Qr", "Eigh", "ProductOfElementaryHouseholderReflectors"}  # XLA expands these for the CPU too.
ALLOWED = {
    "cuda": r"cu(solver|sparse|hybrid)?_\w+|xla_ffi_python_gpu_callback|annotate_device_placement|LayoutConstraint",
    "rocm": "xla_ffi_python_gpu_callback|annotate_device_placement|LayoutConstraint",
    "tpu": "|".join([*REWRITTEN, "LuDecomposition", "ApproxTopK", "annotate_device_placement", "LayoutConstraint"]),
}


def lower(fun, platform, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,))


def check_texts(fun, *args):
    """Returns the text for each platform, which is valid and calls only that platform's kernels."""
    traced = jax.jit(fun).trace(*args)
    texts = {platform: traced.lower(lowering_platforms=(platform,)).as_text() for platform in ALLOWED}
    for text in set(texts.values()):
        compiler.parse(text)
        if "sdy." not in text:
            compiler.to_hlo(text)
    for platform, text in texts.items():
        assert [name for name in artifacts.custom_call_targets(text) if not re.fullmatch(ALLOWED[platform], name)] == []
    return texts


def run_here(lowered, *args):
    return Executable(lowered._lowering)([to_array(x) for x in args])


@pytest.mark.parametrize("name", CASES)
def test_every_primitive(name):
    case = CASES[name]
    with jax.enable_x64():
        text = check_texts(case.fun, *case.args)["tpu"]
        is_portable = "stablehlo.send" not in text and set(artifacts.custom_call_targets(text)) <= REWRITTEN
        is_portable &= not re.search(r"dot_general.*i[24]>", text)  # The CPU multiplies only whole bytes.
        if is_portable and text != lower(case.fun, "cpu", *case.args).as_text():
            got = run_here(lower(case.fun, "tpu", *case.args), *case.args)
            assert_close(got, jax.tree.leaves(case.fun(*map(to_array, case.args))), case.tol)


def test_special_functions_need_no_float64_on_an_accelerator():
    for library in ("special", "stats"):  # They define most of these primitives.
        importlib.import_module(f"mini_jax.scipy.{library}")
    for op in [op for op in REGISTRY.values() if isinstance(op, Special)]:
        operand, text = jax.ShapeDtypeStruct((2,), "float32" if "f" in op.kinds else "complex64"), None
        for count in range(1, 6):  # Only its kernel knows how many operands it takes.
            with contextlib.suppress(TypeError):
                text = text or lower(op.bind, "tpu" if op.is_delicate else "cuda", *[operand] * count).as_text()
        assert text and "f64" not in text and "custom_call" not in text, op
        compiler.parse(text)


LARGE = jax.ShapeDtypeStruct((8, 4, 64, 64), "float32")


def pooled(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").sum()


def depthwise(x):
    return lax.conv_general_dilated(x, x[:4, :1, :3, :3], (1, 1), "SAME", feature_group_count=4)


@pytest.mark.parametrize(
    ("fun", "operations"),
    [
        (lambda x: lax.sort(x.ravel()), {"sort": 1, "if": 0}),
        (lambda x: lax.cumsum(x.ravel()), {"reduce_window": 1, "while": 0}),
        (jax.grad(pooled), {"select_and_scatter": 1}),
        (depthwise, {"convolution": 1}),
        (lambda x: lax.dot_general(x, x, (((2, 3), (2, 3)), ((), ()))), {"dot_general": 1, "reshape": 0}),
    ],
)
def test_the_cpus_rewrites_stay_on_the_cpu(fun, operations):
    for text in check_texts(fun, LARGE).values():
        assert {name: text.count(f'"stablehlo.{name}"') for name in operations} == operations
        assert "f64" not in text


def staged(x):
    def step(carry, row):
        ref = jax.new_ref(carry)
        ref[0] += jax.checkpoint(jnp.sin)(row[0])
        return lax.cond(row[1] > 0, jax.nn.relu, jnp.cos, ref[...]), None

    start = jax.random.normal(jax.random.key(0), (2,)) * jax.random.gamma(jax.random.key(1), 2.0)
    return lax.while_loop(lambda y: y < 9, lambda y: y * y + 1, lax.scan(step, start, x)[0].sum())


def test_control_flow_refs_and_sampling():
    assert "f64" not in check_texts(jax.vmap(jax.grad(staged)), data(2, 3, 2))["tpu"]


def test_collectives_and_callbacks_on_a_mesh():
    def local(x):
        jax.debug.print("{}", x)
        moved = lax.ppermute(jax.pure_callback(np.sin, x, x), "i", [(0, 1), (1, 0)])
        return lax.psum_scatter(lax.all_gather(moved, "i"), "i") + lax.psum(x, "i") + lax.axis_index("i")

    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    mapped = jax.shard_map(local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    check_texts(lambda x: jax.pure_callback(np.cos, x, mapped(x)), x := data(4))
    sines = jax.shard_map(
        lambda x: jax.pure_callback(np.sin, x, x), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")
    )
    assert_close(jax.jit(sines)(x), np.sin(x))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_the_tpus_eigh_in_single_precision(dtype, scale):
    a = data(2, 5, 5, dtype=dtype)
    a = a + a.conj().swapaxes(1, 2)
    lowered = lower(linalg.eigh, "tpu", a)
    assert artifacts.custom_call_targets(lowered.as_text()) == ["Eigh"]
    v, w = map(np.asarray, run_here(lowered, a * np.float32(scale)))
    assert_close([w / scale, (v * (w / scale)[:, None]) @ v.conj().swapaxes(1, 2)], [np.linalg.eigvalsh(a), a], 1e-4)


def test_the_tpus_lu():
    types = "(tensor<2x5x3xf32>) -> (tensor<2x5x3xf32>, tensor<2x3xi32>, tensor<2x5xi32>)"
    assert f'"LuDecomposition", backend_config = ""}} : {types}' in lower(linalg.lu, "tpu", data(2, 5, 3)).as_text()


def test_a_tpu_calls_python_through_channels():
    heard = []

    def fun(x):
        io_callback(lambda: heard.append("first"), None, ordered=True)
        return io_callback(lambda none, x: (2 * x, none), (x, x[:0]), x[:0], x, ordered=True)

    x = data(3)
    text = check_texts(fun, x)["tpu"]
    first, second = calls = lower(fun, "tpu", x)._lowering.callbacks
    found = re.findall(r'stablehlo.(send|recv)".*handle = (\d), type = (\d).*_rendezvous = "\2"', text)
    assert found == [("send", "2", "2"), ("recv", "3", "3"), ("send", "4", "2"), ("recv", "5", "3")]
    assert [list(table) for call in calls for table in call[1:]] == [[2], [3], [4], [5]]
    assert first.function(np.float32(0)) == (0,) and heard == ["first"]
    assert_close(second.function(x), [2 * x])
    assert [type(each).__name__ for each in channels.for_client(calls, jax.devices()[0].client)] == ["PyCapsule"] * 2


@pytest.mark.parametrize("fun", [linalg.schur, linalg.eig])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_what_only_lapack_has_goes_to_the_host(fun, dtype):
    with jax.enable_x64():
        a = data(2, 3, 3, dtype=dtype)
        (call,), want = lower(fun, "tpu", a)._lowering.callbacks, list(fun(a))
    assert_close(call.function(a), want)  # The thread that calls back knows nothing of the context.


def test_callbacks_compute_on_the_cpu_whatever_the_default_is():
    seen = []
    with jax.default_device(jax.devices()[1]):
        jax.debug.callback(lambda x: seen.append((x + 1).device), 1.0)
    assert seen == [jax.devices()[0]]
