"""Compiles the kernels in `ffi_kernels.cc`, and calls them."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
from mini_jax.extend.core import Primitive
from mini_jax.interpreters import mlir
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import ffi

X, EPS = data(2, 3, 4), np.float32(1e-3)
METHODS = [None, "sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized"]


@pytest.fixture(scope="module", autouse=True)
def library(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("ffi") / "kernels.so", Path(__file__).with_name("ffi_kernels.cc")
    subprocess.run(
        ["c++", "-std=c++17", "-w", "-shared", "-fPIC", "-I", ffi.include_dir(), source, "-o", path], check=True
    )
    loaded = ctypes.CDLL(path)
    for name in ("normalize", "accumulate", "copy", "echo"):
        ffi.register_ffi_target(name, ffi.pycapsule(getattr(loaded, name)))
    return loaded


def normalize(x, **options):
    return ffi.ffi_call("normalize", x, **options)(x, eps=EPS)


def reference(x):
    return x / (x * x + EPS).mean(-1, keepdims=True) ** 0.5


def calls_during(library, run):
    counter = ctypes.c_int64.in_dll(library, "calls")
    before = counter.value
    jax.block_until_ready(run())
    jax.effects_barrier()
    return counter.value - before


def test_eagerly_and_under_jit():
    assert_close([normalize(X), jax.jit(normalize)(X)], [reference(X)] * 2)


@pytest.mark.parametrize("method", METHODS)
def test_vmap(library, method):
    batched = jax.jit(jax.vmap(jax.vmap(lambda x: normalize(x, vmap_method=method), 1)))
    assert_close(batched(X), reference(X.swapaxes(1, 2)))
    assert calls_during(library, lambda: batched(X)) == (8 if (method or "seq").startswith("seq") else 1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_an_aliased_operand_keeps_its_value_for_others(method, axes):
    def add(total, x):
        return ffi.ffi_call("accumulate", total, input_output_aliases={0: 0}, vmap_method=method)(total, x)

    operands = [jnp.asarray(X[0] if axis == 0 else X[1, 0]) for axis in axes]
    assert_close(jax.vmap(add, axes)(*operands), X[0] + X[1, 0])
    assert_close(operands[0] + operands[1], X[0] + X[1, 0])


@pytest.mark.parametrize("method", ["sequential", "expand_dims"])
def test_layouts_list_axes_from_major_to_minor(method):
    flat = jax.ShapeDtypeStruct((24,), "float32")
    read = ffi.ffi_call("copy", flat, input_layouts=[(2, 0, 1)], vmap_method=method)
    write = ffi.ffi_call("copy", X, output_layouts=(2, 0, 1), vmap_method=method)
    stack = np.stack([X, -X])
    stored = stack.transpose(0, 3, 1, 2).reshape(2, 24)
    assert_close([jax.vmap(read)(stack), jax.vmap(write)(stored)], [stored, stack])


def test_attributes_arrive_exactly():
    text = 'é"}\\\n%0'
    call = ffi.ffi_call("echo", (np.zeros(6, "float32"), np.zeros(len(text.encode()), "uint8")))
    given = {"flag": True, "small": np.uint8(200), "list": np.int32([5, 6]), "nested": {"x": np.float32(-np.inf)}}
    numbers, letters = call(whole=-(2**40), real=0.25, text=text, **given)
    assert (numbers.tolist(), letters.tobytes().decode()) == ([-(2**40), 0.25, 1, 200, 6, -np.inf], text)


@pytest.mark.parametrize("has_side_effect", [False, True])
def test_an_unused_call_runs_only_for_its_side_effect(library, has_side_effect):
    fun = jax.jit(lambda x: (normalize(x, has_side_effect=has_side_effect), x + 1)[1])
    assert calls_during(library, lambda: [fun(X), fun(X).block_until_ready()]) == 2 * has_side_effect


def test_state(library):
    library.count_type_id.restype = library.count_type_info.restype = ctypes.c_void_p
    addresses = {"type_id": library.count_type_id(), "type_info": library.count_type_info()}
    ffi.register_ffi_type("count", {key: ffi.pycapsule(ctypes.c_void_p(x)) for key, x in addresses.items()})
    stages = {"instantiate": ffi.pycapsule(library.start_count), "execute": ffi.pycapsule(library.tick)}
    ffi.register_ffi_target("tick", stages)
    tick = jax.jit(ffi.ffi_call("tick", np.float32(0), has_side_effect=True))
    assert [float(tick()) for _ in range(3)] == [1, 2, 3]


def test_a_custom_derivative():
    smooth = jax.custom_vjp(normalize)
    smooth.defvjp(lambda x: (normalize(x), x), lambda x, g: jax.vjp(reference, x)[1](g))
    assert_close(jax.grad(lambda x: smooth(x)[0].sum())(X), jax.grad(lambda x: reference(x)[0].sum())(X))


def test_a_primitive_on_sharded_arrays():
    def rule(ctx, x):
        sharded = {"mhlo.frontend_attributes": {"num_batch_dims": "1"}}
        return ffi.ffi_lowering("normalize", extra_attributes=sharded)(ctx, x, eps=EPS)

    primitive = Primitive("normalize")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, rule, platform="cpu")
    ffi.register_ffi_target_as_batch_partitionable("normalize")
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    x = jax.device_put(X, sharding := jax.NamedSharding(mesh, jax.P("i")))
    for fun in (primitive.bind, jax.shard_map(normalize, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))):
        compiled = jax.jit(fun, out_shardings=sharding).lower(x).compile()
        assert_close(compiled(x), reference(X))
        assert "all-gather" not in compiled.as_text()
    copy = ffi.ffi_call("copy", X[:1], has_side_effect=True)
    assert_close(jax.shard_map(copy, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(x), X)
    with pytest.raises(NotImplementedError, match="inside shard_map"):
        copy(x)


@pytest.mark.parametrize(
    ("misuse", "error", "reason"),
    [
        (lambda: ffi.ffi_call("absent", X)(X), jax.errors.JaxRuntimeError, "absent"),
        (lambda: normalize(np.float32(1)).block_until_ready(), jax.errors.JaxRuntimeError, "needs an axis"),
        (lambda: ffi.ffi_call("normalize", X)(X, eps=1.0).block_until_ready(), jax.errors.JaxRuntimeError, "F32"),
        (lambda: jax.grad(lambda x: normalize(x).sum())(X), ValueError, "custom_jvp"),
        (lambda: jax.jit(lambda e: ffi.ffi_call("normalize", X)(X, eps=e))(EPS), TypeError, "eps is traced"),
        (lambda: ffi.ffi_call("copy", X)(X, a=None), TypeError, "attribute a"),
        (lambda: ffi.ffi_call("copy", X)(X, a=["b"]), TypeError, "attribute a"),
        (lambda: ffi.ffi_call("copy", X)(X, a=2**63), OverflowError, "int64"),
        (lambda: ffi.ffi_call("copy", [X, (2,)]), ValueError, "result_shape_dtypes"),
        (lambda: normalize(X, vmap_method="loop"), ValueError, "vmap_method"),
        (lambda: normalize(X, input_layouts=[(0, 1, 1)]), ValueError, "each axis once"),
        (lambda: normalize(X, input_layouts=(0, 1, 2)), ValueError, "1 entries"),
        (lambda: normalize(X, input_output_aliases={1: 0}), ValueError, "Operand 1"),
        (lambda: ffi.ffi_call("copy", X[0], input_output_aliases={0: 0})(X), ValueError, "one type"),
        (lambda: normalize(X, legacy_backend_config="a"), ValueError, "below 4"),
        (lambda: normalize(X, custom_call_api_version=2), ValueError, "version 4"),
        (lambda: ffi.pycapsule(print), TypeError, "ctypes"),
        (lambda: ffi.register_ffi_target("a", print, "cuda"), TypeError, "pycapsule"),
    ],
)
def test_misuse(misuse, error, reason):
    with pytest.raises(error, match=reason):
        misuse()
