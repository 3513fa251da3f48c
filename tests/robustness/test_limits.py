"""What is past a limit is refused, and the process goes on working."""

import itertools
import sys

import numpy as np
import pytest
from support import run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._base import memory


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, item):
        self.item = item

    def tree_flatten(self):
        return (self.item,), None

    @classmethod
    def tree_unflatten(cls, _, items):
        return cls(*items)


def nested(depth, wrap=lambda x: [x]):
    tree = 1.0
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def endless_trees():
    row, table, box = [1.0], {"weight": jnp.ones(2)}, Box(None)
    row.append(row)
    table["parent"], box.item = table, box
    twice = []
    twice += [twice, twice]
    return [row, twice, table, box, nested(50_000), nested(50_000, lambda x: {"a": 0, "b": x})]


def room():
    """Returns, roughly, how deep C code may still recurse."""
    for hundreds in itertools.count():
        try:
            repr(nested(100 * hundreds))
        except RecursionError:
            return hundreds


@pytest.mark.parametrize(
    "use",
    [
        jax.tree.leaves,
        jax.tree.leaves_with_path,
        lambda tree: jax.tree.map(abs, tree, is_leaf=lambda node: node is None),
        jax.device_put,
        jax.grad(lambda tree: 1.0),
        lambda tree: jax.jit(lambda: tree)(),
        lambda tree: jax.jit(lambda tree: 1)(tree),
        lambda tree: jax.jit(lambda n, tree: 1, static_argnums=0)(1, tree=tree),
        lambda tree: jax.lax.scan(lambda carry, _: (carry, None), tree, length=1),
    ],
)
def test_a_cyclic_or_too_deep_tree_is_refused_and_costs_no_recursion(use):
    before = room()
    for tree in endless_trees():
        with pytest.raises(RecursionError, match="contains itself, or is nested"):
            use(tree)
        assert abs(room() - before) <= 1


def test_two_hundred_levels_work_everywhere():
    def loss(tree):
        return jax.tree.leaves(jax.lax.cond(True, lambda: tree, lambda: tree))[0] ** 2

    tree = nested(200, lambda x: {"a": x})
    slopes = jax.jit(jax.vmap(lambda _, tree: jax.grad(loss)(tree), (0, None)))(np.ones(1), jax.device_put(tree))
    assert jax.tree.leaves(jax.tree.broadcast(slopes, tree)) == [2]
    fun = jnp.sin
    for _ in range(30):
        fun = jax.jit(lambda x, inner=fun: inner(x))
    assert jax.grad(fun)(0.0) == 1


@pytest.mark.parametrize("shape", [(2**31, 2**31), (2**70,), (0, 2**62, 2**62)])
def test_a_size_that_xla_cannot_count_is_refused(shape):
    with pytest.raises(ValueError, match="too large"):
        jax.jit(lambda: jnp.zeros(shape)).lower()


def test_what_exceeds_the_machine_is_refused_before_it_is_allocated(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda: 10**6)
    outer = jax.jit(lambda x: jnp.sort(x[:, None] * x)[0, 0])
    outer.lower(np.ones(1024)).compile()  # That much is allowed, to read its memory analysis.
    for make in (
        lambda: jnp.zeros(2**20),
        lambda: jnp.asarray(np.broadcast_to(1, 10**6)),
        lambda: outer(np.ones(1024)),
    ):
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.* needs .* GiB"):
            make()
    assert outer(np.ones(10)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_an_allocation_that_fails_is_an_error():
    done = run_python(
        code="""
        import math, resource, numpy as np, mini_jax as jax, mini_jax.numpy as jnp
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
        jax._base.memory.capacity = lambda: math.inf
        outer, n = jax.jit(lambda x: x[:, None] * x), 2**20
        for make in (lambda: jnp.zeros((n, n)), lambda: outer(jnp.ones(n)), lambda: outer(jnp.ones(n)).sum()):
            for read in (np.asarray, np.from_dlpack, jax.block_until_ready, lambda x: x.unsafe_buffer_pointer()):
                try:
                    read(make())
                except jax.errors.JaxRuntimeError as error:
                    print("Out of memory" in str(error))
        print(outer(jnp.ones(200)).sum() == 40_000)
        """
    )
    assert done.stdout.split() == ["True"] * 13, done.stderr
