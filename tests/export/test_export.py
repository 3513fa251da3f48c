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
