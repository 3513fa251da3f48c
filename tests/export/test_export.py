import collections
import dataclasses
import hashlib
import json

import numpy as np
import pytest
from support import assert_close, data, run_python

import mini_jax as jax
from mini_jax import export, lax
from mini_jax import numpy as jnp

X = data(3, 3)


def stored(fun, *args, vjp_order=0, **options):
    return export.deserialize(export.export(jax.jit(fun), **options)(*args).serialize(vjp_order))


def test_calls_compose_with_transformations():
    weights = jnp.asarray(data(3, 100))  # Large enough that jit would pass it beside the program.

    def model(x, n):
        return lax.fori_loop(0, 2, lambda _, y: jnp.sin(y), x @ weights).sum() * n

    loaded = stored(model, X, 2, vjp_order=2).call
    uses = [
        lambda f: f(X, 2),
        lambda f: jax.jit(lambda x: f(x, 2) + f(2 * x, 3))(X),
        lambda f: jax.vmap(f, (1, None))(data(3, 2, 3), 2),
        lambda f: jax.grad(f)(X, 2),
        lambda f: jax.grad(lambda x: (jax.grad(f)(x, 2) ** 2).sum())(X),
    ]
    for use in uses:
        assert_close(use(loaded), np.asarray(use(model)), 1e-3)
    with jax.disable_jit():
        assert_close(loaded(X, 2), np.asarray(model(X, 2)), 1e-4)


def test_derivatives_are_there_only_if_stored():
    loaded = stored(jnp.sin, 1.0, vjp_order=1)
    assert loaded.has_vjp() and not loaded.vjp().has_vjp()
    assert export.deserialize(loaded.serialize(1)).vjp().call(0.0, 2.0) == (2,)
    with pytest.raises(ValueError, match="vjp_order"):
        jax.grad(jax.grad(loaded.call))(1.0)


def test_another_process_calls_it(tmp_path):
    (tmp_path / "solve").write_bytes(export.export(jax.jit(jnp.linalg.eigvalsh))(np.eye(5, dtype="f4")).serialize())
    code = f"""
        import pathlib, numpy as np, mini_jax as jax
        loaded = jax.export.deserialize(pathlib.Path({str(tmp_path / "solve")!r}).read_bytes())
        print(loaded.call(np.diag([5.0, 4, 3, 2, 1])))
    """
    assert run_python(code=code).stdout == "[1. 2. 3. 4. 5.]\n"  # LAPACK had to be loaded for it.


def test_trees_keys_and_dtypes_survive():
    Pair = collections.namedtuple("Pair", "a b")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        value: object
        label: str = jax.tree.static()

    key = jax.random.key(1, impl="rbg")
    value = {"p": Pair(key, [None, jnp.bfloat16(1)]), "q": collections.OrderedDict(z=Box(True, "é"), a={2: 1j})}
    exported = export.export(jax.jit(lambda *, value: value))(value=value)
    with pytest.raises(ValueError, match="register_namedtuple_serialization"):
        exported.serialize()
    export.register_namedtuple_serialization(Pair, serialized_name="tests.Pair")
    export.register_pytree_node_serialization(
        Box,
        serialized_name="tests.Box",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(text)),
    )
    result = export.deserialize(exported.serialize()).call(value=value)
    assert jax.tree.map(jax.typeof, result) == jax.tree.map(jax.typeof, value) and result["p"].a == key


def test_each_platform_has_its_own_module():
    def fun(x):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    loaded = stored(fun, X, platforms=["tpu", "cpu"])
    assert loaded.platforms == ("tpu", "cpu") and "cosine" in loaded.mlir_module()
    assert_close(loaded.call(X), np.sin(X))
    with pytest.raises(ValueError, match="exported for cuda, but is used on cpu"):
        stored(fun, X, platforms=["cuda"]).call(X)
    anywhere = stored(fun, X, platforms=["cuda"], disabled_checks=[export.DisabledSafetyCheck.platform()])
    assert_close(anywhere.call(X), np.cos(X))


@pytest.mark.parametrize(
    ("args", "complaint"), [((X[0],), r"args\[0\] must be float32\[3,3\]"), ((X > 0,), "bool"), ((X, X), "structure")]
)
def test_arguments_must_fit(args, complaint):
    with pytest.raises(ValueError, match=complaint):
        stored(jnp.sin, X).call(*args)


def test_what_cannot_be_exported():
    with pytest.raises(ValueError, match="result of jit"):
        export.export(lambda x: x)
    with pytest.raises(NotImplementedError, match="calls back into Python"):
        stored(lambda x: jax.debug.print("{}", x), X)


def test_damage_is_always_noticed():
    blob = export.export(jnp.sin)(X).serialize()
    for position in range(len(blob)):
        with pytest.raises(ValueError, match="truncated"):
            export.deserialize(blob[:position])
        with pytest.raises(ValueError, match="damaged|truncated|not an export"):
            export.deserialize(blob[:position] + bytes([blob[position] ^ 4]) + blob[position + 1 :])
    with pytest.raises(TypeError, match="read_bytes"):
        export.deserialize("model.bin")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [(b"\x1a\x01\0", b"\x1a\x63\0", "newer mini_jax"), (b"sine_v", b"sine_w", "newer jaxlib")],
)
def test_a_newer_file_says_what_to_upgrade(old, new, complaint):
    body = export.export(jnp.sin)(X).serialize()[:-32].replace(old, new, 1)
    with pytest.raises(ValueError, match=complaint):
        export.deserialize(body + hashlib.sha256(body).digest())


def test_an_export_of_exports_keeps_their_functions_apart():
    """Each level has functions of the same names, which must not capture each other's calls."""
    step = jnp.sin
    for _ in range(3):
        inner = stored(lambda x, step=step: step(jax.jit(jnp.cos)(x)) + 1, X).call
        step = inner
    assert_close(step(X), np.sin(np.cos(np.cos(np.cos(X)))) + 3)


@pytest.mark.parametrize("shape", ["2, 2", "2*größe, 2"])
def test_names_stay_text(shape):
    name = 'a "b" \\ c\n}é€ @main'
    mesh = jax.make_mesh((2,), (name,), (jax.sharding.AxisType.Auto,))

    def fun(**arrays):
        with jax.named_scope(name):
            return {name: lax.with_sharding_constraint(jnp.sin(arrays[name]), x.sharding)}

    fun.__name__, x = name, jax.device_put(data(2, 2), jax.NamedSharding(mesh, jax.P(name)))
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(shape), x.dtype, sharding=x.sharding)
    loaded = export.deserialize(export.export(jax.jit(fun))(**{name: spec}).serialize(1))
    assert loaded.fun_name == name and loaded.in_shardings_jax(mesh) == (x.sharding,)
    assert_close(jax.grad(lambda x: loaded.call(**{name: x})[name].sum())(x), np.cos(data(2, 2)))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_shardings_survive(axis_type):
    abstract, x = jax.sharding.AbstractMesh((2,), "x", (axis_type,)), data(4, 4)
    rows, columns = (jax.NamedSharding(abstract, spec) for spec in (jax.P("x"), jax.P(None, "x")))
    exported = export.export(jax.jit(jnp.sin, out_shardings=columns))(
        jax.ShapeDtypeStruct(x.shape, "f4", sharding=rows)
    )
    loaded = export.deserialize(exported.serialize(1))
    assert (loaded.nr_devices, loaded.in_avals) == (2, exported.in_avals)
    assert loaded.out_shardings_hlo[0].tile_assignment_dimensions() == [1, 2]
    mesh = jax.sharding.Mesh(jax.devices()[1::-1], "y", (axis_type,))  # Other devices, under another name.
    assert loaded.in_shardings_jax(mesh) == (jax.NamedSharding(mesh, jax.P("y")),)
    placed = jax.device_put(x, loaded.in_shardings_jax(mesh)[0])
    result = loaded.call(placed)
    assert_close(result, np.sin(x))
    assert result.sharding.is_equivalent_to(loaded.out_shardings_jax(mesh)[0], 2)
    with jax.set_mesh(mesh):
        assert_close(jax.grad(lambda x: loaded.call(x).sum())(placed), np.cos(x))
    with pytest.raises(ValueError, match="exported for 2 devices|no devices to run on"):
        loaded.call(x)


def test_an_export_for_one_device_runs_on_several():
    loaded, x = stored(jnp.sin, X, vjp_order=1), data(2, 3, 3)
    assert_close(jax.pmap(jax.grad(lambda x: loaded.call(x).sum()))(x), np.cos(x))


@pytest.mark.skipif(jax._xla.JAXLIB_SERIES == (0, 11), reason="It is refused there, as the compiler crashes.")
def test_shard_map_with_symbolic_sizes():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    x = jax.device_put(data(6, 2), jax.NamedSharding(mesh, jax.P("x")))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def fun(x):
        passed = lax.ppermute(jnp.sin(x @ data(2, 2)), "x", [(0, 1), (1, 0)])
        return passed * x.shape[0] + lax.psum(x[1:].sum(), "x") * lax.axis_index("x")

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("2*b, 2"), x.dtype, sharding=x.sharding)
    loaded = stored(fun, spec, vjp_order=1).call
    assert_close(loaded(x), np.asarray(fun(x)))
    assert_close(jax.grad(lambda x: loaded(x).sum())(x), np.asarray(jax.grad(lambda x: fun(x).sum())(x)))
