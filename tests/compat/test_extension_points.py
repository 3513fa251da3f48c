"""Wrapped functions, types that `vmap` and `jit` learn from libraries, and generators of one's own."""

import dataclasses
import inspect

import numpy as np
import pytest
from mini_jax._src.api_util import infer_argnums_and_argnames
from mini_jax.extend import backend, core
from mini_jax.extend import linear_util as lu
from mini_jax.extend import random as extend_random
from mini_jax.interpreters import ad, batching, pxla, xla
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import api_util, random


@lu.transformation
def shifted(by, x):
    yield -(yield (x + by,), {})


@lu.transformation2
def scaled(f, by, x):
    return f(x * by)


@lu.transformation_with_aux
def with_argument(x):
    yield (yield (x,), {}), x


@lu.transformation_with_aux2
def with_result(f, store, x):
    store.store(result := f(x))
    return result


def test_transformations_nest_and_keep_their_extra_results():
    fun, argument = with_argument(lu.wrap_init(pow, {"exp": 2}))
    fun, result = with_result(shifted(fun, 1))
    with pytest.raises(lu.StoreException, match="until"):
        result()
    assert scaled(fun, 3).call_wrapped(2) == -49 and (argument(), result()) == (7, -49)
    with pytest.raises(lu.StoreException, match="only once"):
        fun.call_wrapped(2)
    assert lu.merge_linear_aux(with_result(fun)[1], argument) == (False, 7)
    with pytest.raises(lu.StoreException, match="but 2 did"):
        lu.merge_linear_aux(result, argument)


def test_a_generator_is_closed_when_its_function_raises():
    closed = []

    @lu.transformation
    def guarded():
        try:
            yield (yield (), {})
        finally:
            closed.append(True)

    with pytest.raises(ZeroDivisionError):
        guarded(lu.wrap_init(lambda: 1 / 0)).call_wrapped()
    assert closed


def test_the_cache_tells_transformations_apart_and_fills_stores():
    calls = []
    run = lu.cache(lambda fun, x: fun.call_wrapped(x))

    def f(x):
        calls.append(x)
        return x

    for by in 2, 2, 3:
        fun, result = with_result(scaled(lu.wrap_init(f), by))
        assert run(fun, 5) == result() == 5 * by
    assert calls == [10, 15]


def test_arguments_are_fixed_flattened_and_named():
    def f(a, mode, *rest, scale):
        return {"sum": (a["x"] + rest[0]) * scale, "mode": mode}

    args, kwargs = ({"x": 1}, 7, 2), {"scale": 10}
    info = api_util.debug_info("mine", f, args, kwargs, static_argnums=[1])
    assert (info.func_name, info.arg_names) == ("f", ("a['x']", "args[0]", "scale"))
    fun, dynamic = api_util.argnums_partial(lu.wrap_init(f, debug_info=info), (0, -1), args)
    leaves, in_tree = jax.tree.flatten((dynamic, kwargs))
    flat, out_tree = api_util.flatten_fun(fun, in_tree)
    assert flat.call_wrapped(*leaves) == [7, 30] and out_tree().unflatten([7, 30]) == f(*args, **kwargs)
    assert api_util.donation_vector([1], ["scale"], in_tree) == (False, True, True)
    assert api_util.rebase_donate_argnums([0, 2, 5], [1, 3]) == (0, 1, 3)
    assert api_util.flatten_axes("axes", in_tree, (None, 1)) == [None, None, 1]
    assert infer_argnums_and_argnames(inspect.signature(f), None, "mode") == ((1,), ("mode",))
    with pytest.raises(ValueError, match="cannot be hashed"):
        api_util.argnums_partial(lu.wrap_init(f), 1, args)


@dataclasses.dataclass
class Labelled:
    names: list
    array: object


def to_element(cont, get_index, x, name):
    names = [other for other in x.names if other != name]
    return Labelled(names, cont(x.array, x.names.index(name)) + 100 * get_index())


def from_element(cont, size, x, name):
    return Labelled([*x.names, name], cont(size, x.array, -1))


def test_vmap_asks_a_registered_type_for_its_elements():
    batching.register_vmappable(Labelled, str, int, to_element, from_element, None)
    try:
        x, y = data(2, 3), data(3)

        def f(pair, *, shift):
            assert pair["x"].names == ["row"]
            return Labelled(["row"], pair["x"].array * pair["y"]), shift + 1

        mapped = jax.vmap(f, ({"x": "column", "y": 0},), ("new", 0))
        out, shifts = mapped({"x": Labelled(["row", "column"], x), "y": y}, shift=y)
        assert out.names == ["row", "new"]
        assert_close((out.array, shifts), ((x + 100 * np.arange(3, dtype=np.float32)) * y, y + 1))
        assert_close(jax.vmap(jnp.sum, 1)(x), x.sum(0))
    finally:
        batching.unregister_vmappable(Labelled)
    with pytest.raises(TypeError, match="in_axes"):
        jax.vmap(f, "column")


def test_a_registered_class_is_an_argument(monkeypatch):
    monkeypatch.setitem(xla.canonicalize_dtype_handlers, Labelled, lambda x: x.array)
    monkeypatch.setitem(jax.core.pytype_aval_mappings, Labelled, lambda x: jax.typeof(x.array))
    x = Labelled([], np.arange(3))
    assert jax.jit(lambda x: x + 1)(x).tolist() == [1, 2, 3] and jax.typeof(x).shape == (3,)


def test_a_reduction_and_a_slope_from_the_result():
    p = core.Primitive("log_sum_exp")
    p.def_impl(lambda x, axes: jax.nn.logsumexp(x, axes))
    batching.defreducer(p)
    ad.defjvp2(p, lambda t, out, x, axes: jnp.sum(t * jnp.exp(x - jnp.expand_dims(out, axes)), axes))
    x = data(2, 3, 4)
    for dim in range(3):
        assert_close(jax.vmap(lambda x: p.bind(x, axes=(1,)), dim)(x), np.log(np.exp(np.moveaxis(x, dim, 0)).sum(2)))
    assert_close(jax.grad(lambda x: p.bind(x, axes=(0,)))(x[0, 0]), np.exp(x[0, 0]) / np.exp(x[0, 0]).sum())
    assert p in list(ad.primitive_jvps) and ad.primitive_jvps.pop(p) and p not in ad.primitive_jvps


def test_a_generator_of_ones_own():
    def count(key, shape):
        return key[0] + jnp.arange(np.prod(shape, dtype=int), dtype="uint32").reshape(shape)

    counting = extend_random.define_prng_impl(
        key_shape=(1,),
        seed=lambda seed: jnp.uint32(seed)[None],
        split=lambda key, shape: 10 * count(key, shape)[..., None],
        random_bits=lambda key, width, shape: count(key, shape).astype(f"uint{width}"),
        fold_in=lambda key, data: key + data,
        tag="count",
    )
    key = random.key(3, impl=counting)
    assert str(key.dtype) == "key<count>" and random.key_impl(key) == counting
    draw = jax.jit(jax.vmap(lambda key: random.bits(random.fold_in(key, 5), (2,))))
    assert draw(random.split(key)).tolist() == [[35, 36], [45, 46]]
    seeds = np.arange(6).reshape(2, 3)
    assert random.key_data(extend_random.random_seed(seeds, counting))[..., 0].tolist() == seeds.tolist()


def test_a_key_may_have_several_axes_of_words():
    fry = extend_random.threefry_prng_impl
    columns = extend_random.define_prng_impl(
        key_shape=(2, 1),
        seed=lambda seed: fry.seed(seed)[:, None],
        split=lambda key, shape: fry.split(key[:, 0], shape)[..., None],
        random_bits=lambda key, width, shape: fry.random_bits(key[:, 0], width, shape),
        fold_in=lambda key, data: fry.fold_in(key[:, 0], data)[:, None],
    )

    def draw(impl):
        keys = random.wrap_key_data(random.key_data(random.split(random.key(1, impl=impl), 3)), impl=impl)
        return jax.vmap(random.normal)(keys[::-1])

    assert_close(jax.jit(draw, static_argnums=0)(columns), draw(fry))


def test_threefry_gives_its_published_answer():
    """From the known-answer tests of Random123, by D. E. Shaw Research."""
    key, block = np.uint32([0x13198A2E, 0x03707344]), np.uint32([0x243F6A88, 0x85A308D3])
    assert extend_random.threefry_2x32(key, block).tolist() == [0xC4923A9C, 0x483DF7A0]
    odd = extend_random.threefry_2x32(key, np.uint32([block[0], 7, block[1]]))
    assert odd[::2].tolist() == [0xC4923A9C, 0x483DF7A0]


def test_a_registered_cache_is_cleared_with_the_others():
    run = lu.cache(lambda fun: object())
    backend.register_backend_cache(run, "a test")
    first, x = run(lu.wrap_init(test_a_generator_of_ones_own)), jnp.ones(2)
    backend.clear_backends()
    assert run(lu.wrap_init(test_a_generator_of_ones_own)) is not first and x.sum() == 2


def test_the_running_transformations_can_be_asked_for():
    def ask(_=None):
        return core.unsafe_get_axis_names_DO_NOT_USE() == ["i"], core.unsafe_am_i_under_a_jit_DO_NOT_USE()

    assert np.array([ask(), jax.jit(ask)()]).tolist() == [[False, False], [False, True]]
    assert np.ravel(jax.vmap(ask, axis_name="i")(jnp.ones(1))).tolist() == [True, False]


def test_the_entered_mesh_can_be_asked_for():
    assert pxla.thread_resources.env.physical_mesh.empty
    with jax.sharding.Mesh(jax.devices()[:1], ("i",)) as mesh:
        assert pxla.thread_resources.env.physical_mesh is mesh
