import collections
import importlib
import pkgutil
import weakref

import numpy as np
import pytest
from mini_jax._src import core, prng, tree_util, util
from mini_jax._src.numpy import util as numpy_util

import mini_jax as jax
from mini_jax.compat._private_modules import SOURCES


@pytest.mark.parametrize(
    ("private", "public"),
    [
        ("api:vmap", ":vmap"),
        ("lax.control_flow.loops:scan", ".lax:scan"),
        ("lax.lax:add_p", ".lax:add_p"),
        ("numpy.einsum:einsum", ".numpy:einsum"),
        ("pjit:jit_p", ".extend.core.primitives:jit_p"),
        ("scipy.stats.norm:logpdf", ".scipy.stats.norm:logpdf"),
        ("debugging:debug_print", ".debug:print"),
        ("dtypes:result_type", ".dtypes:result_type"),
        ("third_party.scipy.linalg:funm", ".scipy.linalg:funm"),
        ("lib.mlir.ir:Module", ".extend.mlir.ir:Module"),
    ],
)
def test_a_private_path_gives_the_public_object(private, public):
    want = pkgutil.resolve_name(f"mini_jax{public}")
    assert pkgutil.resolve_name(f"mini_jax._src.{private}") is want
    assert pkgutil.resolve_name(f"mini_jax:_src.{private.replace(':', '.')}") is want


@pytest.mark.parametrize("name", ["nothing", "lax.nothing", "scipy.nothing", "lib.nothing"])
def test_what_jax_lacks_is_absent(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"mini_jax._src.{name}")
    with pytest.raises(AttributeError):
        pkgutil.resolve_name(f"mini_jax:_src.{name}")


def test_each_name_that_the_table_spells_out_exists():
    for module, sources in SOURCES.items():
        for source in sources:
            if ":" in source:
                name = source.partition("=")[0] if "=" in source else source.partition(":")[2]
                assert hasattr(importlib.import_module(f"mini_jax._src.{module}"), name), source


def test_helpers_for_sequences():
    assert util.unzip2(util.safe_zip("ab", [1, 2])) == (("a", "b"), (1, 2)) and util.unzip3([]) == ((), (), ())
    assert util.split_list(range(4), [1, 2]) == [[0], [1, 2], [3]]
    assert util.merge_lists([1, 0, 1], *util.partition_list([1, 0, 1], "abc")) == list("abc")
    assert util.HashablePartial(util.safe_map, abs) == util.HashablePartial(util.safe_map, abs)
    with pytest.raises(ValueError):
        util.safe_map(pow, [1, 2], [1])


def test_a_cache_tells_options_apart():
    zero = util.cache()(lambda: jax.numpy.zeros(()).dtype)
    with jax.enable_x64():
        assert zero() == np.float64
    assert zero() == np.float32


def test_a_weak_cache_lets_go_of_its_first_argument():
    calls, first = [], lambda: None
    cached = util.weakref_lru_cache(util.wraps(len, "counted_{fun}")(lambda f, x: calls.append(x) or len(calls)))
    assert [cached(first, x) for x in "aab"] == [1, 1, 2] and cached.__name__ == "counted_len"
    alive = weakref.ref(first)
    del first
    assert alive() is None


def test_the_classes_of_keys_and_tokens_recognise_ours():
    key, token = jax.random.key(0), jax.lax.create_token()
    assert isinstance(key, prng.PRNGKeyArray) and isinstance(key.dtype, prng.KeyTy)
    assert isinstance(token, core.Token) and isinstance(jax.typeof(token), core.AbstractToken)
    assert not isinstance(token, prng.PRNGKeyArray) and not isinstance(key, core.Token)


def test_promotion():
    results = numpy_util.promote_args_inexact("f", np.ones((2, 3), int), np.ones(3, bool), 2)
    assert [(x.shape, x.dtype) for x in results] == [((2, 3), "float32"), ((1, 3), "float32"), ((), "float32")]


def test_ready_made_kernels_can_be_imported_but_not_used():
    from mini_jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask

    with pytest.raises(NotImplementedError, match="does not support pallas.ops.tpu.splash_attention"):
        splash_attention_mask.CausalMask((8, 8))


@pytest.mark.parametrize("node", [(1, 2), [1], {"b": 1, "a": [2]}, None, collections.OrderedDict(b=1, a=2)])
def test_the_registry_takes_a_node_apart_and_puts_it_together(node):
    entry = tree_util._registry[type(node)]
    children, data = entry.to_iter(node)
    assert entry.from_iter(data, children) == node and len({data}) == 1 and tree_util._registry.get(int) is None
