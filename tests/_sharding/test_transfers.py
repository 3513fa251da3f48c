"""What `device_put` does with the memory that it is given."""

import numpy as np
import pytest
from support import data

import mini_jax as jax
from mini_jax import NamedSharding, P
from mini_jax.sharding import Mesh

X = data(256, 128)


def pointers(x):
    return {shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}


@pytest.fixture
def places(mesh):
    first, second = jax.devices()[:2]
    turned = Mesh(np.array(jax.devices()[::-1]), "i")
    on_meshes = [(mesh, P("x")), (mesh, P("x", None)), (mesh, P("y", "x")), (turned, P("i")), (Mesh([first], "i"), P())]
    return [first, second, *[NamedSharding(*pair) for pair in on_meshes]]


def test_may_alias_and_donate(places):
    for source in places[::2]:
        for target in [None, *places]:
            x = jax.device_put(X, source)
            copied = jax.device_put(x, target, may_alias=False, src=source)
            assert pointers(copied).isdisjoint(before := pointers(x))
            kept, (taken, again) = jax.device_put((copied, (x, x)), target, donate=(False, True))
            assert x.is_deleted() and not copied.is_deleted()
            assert all(np.array_equal(y, X) for y in (kept, taken, again))
            assert target not in (None, source) or pointers(taken) == before


def test_donation_spares_a_functions_constant():
    x = jax.device_put(X)
    (constant := jax.jit(lambda: x * 1))()
    jax.jit(lambda y: y + 1, donate_argnums=0)(jax.device_put(x, donate=True))
    assert np.array_equal(constant(), X)


def test_mistakes(places):
    with pytest.raises(ValueError, match="src is"):
        jax.device_put(jax.device_put(X, places[0]), src=places[1])
    with pytest.raises(ValueError, match="contradict"):
        jax.device_put(X, donate=True, may_alias=True)
