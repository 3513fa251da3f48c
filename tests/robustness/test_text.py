"""Users' names stay text, whatever they contain."""

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._xla import compiler
from mini_jax.sharding import Mesh, NamedSharding
from mini_jax.sharding import PartitionSpec as P

NAMES = [
    'say "hi")} loc("',
    "back\\slash\\22\\",
    "two\nlines\r\t",
    "größe_λ_名前_🙂",
    "%0 @main {} {0} %s",
    "nul\0",
    "7",
    "\udc80",
]
pytestmark = pytest.mark.parametrize("name", NAMES, ids=ascii)


def named(fun, name):
    fun.__name__ = fun.__qualname__ = name
    return fun


def locations(text):
    """Returns the names in each operation's location, as MLIR reads them back."""
    found, module = [], compiler.parse(text)
    for op in module.body.operations[0].regions[0].blocks[0].operations:
        location = op.location
        if hasattr(location, "name_str"):
            found += [location.name_str, getattr(location.child_loc, "filename", None)]
    return found


def test_function_scope_key_and_file_names(name):
    def fun(tree):
        with jax.named_scope(name):
            return {name: inner(tree[name]) * 2}

    filename = name.replace("\0", "") + ".py"  # Python allows no NUL there.
    fun.__code__ = fun.__code__.replace(co_filename=filename, co_name=name)
    inner = jax.jit(named(lambda x: jax.checkpoint(named(lambda y: y + 1, name))(x), name))
    jitted, x = jax.jit(named(fun, name)), {name: jnp.ones(2)}
    assert jitted(x)[name].tolist() == jitted(x)[name].tolist() == [4, 4]
    found = locations(jitted.lower(x).as_text(debug_info=True))
    for wanted in (f"{name}/mul", filename):
        assert wanted.encode(errors="backslashreplace").decode() in found


def test_keyword_names(name):
    def fun(x, **options):
        jax.debug.callback(lambda: seen.extend(options.items()))
        return x

    seen = []
    jax.jit(fun, static_argnames=[name])(1.0, **{name: name})
    jax.effects_barrier()
    assert seen == [(name, name)]


def test_axis_names(name):
    x = np.arange(4.0)
    assert jax.jit(jax.vmap(lambda y: lax.psum(y, name), axis_name=name))(x).tolist() == [6] * 4
    mesh = Mesh(np.array(jax.devices()[:2]), (name,))
    total = jax.shard_map(lambda y: lax.psum(y, name), mesh=mesh, in_specs=P(name), out_specs=P())
    split = jax.device_put(x, NamedSharding(mesh, P(name)))
    summed, doubled = jax.jit(lambda y: (total(y), y * 2))(split)
    assert (summed.tolist(), doubled.tolist(), doubled.sharding.spec) == ([2, 4], [0, 2, 4, 6], P(name))
