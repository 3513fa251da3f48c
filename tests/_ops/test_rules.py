"""Walks every primitive, and checks each of its rules against the others."""

import textwrap

import numpy as np
import primitive_cases
import pytest
from support import assert_close, data, run_python

import mini_jax as jax
from mini_jax._base import config
from mini_jax._core.array import to_array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax.experimental.jet import jet

CASES = primitive_cases.all_cases()
SMOOTH = {
    name: case for name, case in CASES.items() if any(x.dtype.name in ("float64", "complex128") for x in case.args)
}

pytestmark = pytest.mark.usefixtures("x64")


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def run(case, *args):
    return jax.tree.leaves(case.fun(*map(to_array, args)))


@pytest.fixture
def recorded(monkeypatch):
    """The set of primitives that have become an equation."""
    seen, make = set(), JaxprEqn.__init__

    def record(eqn, primitive, *args, **kwargs):
        seen.add(primitive)
        make(eqn, primitive, *args, **kwargs)

    monkeypatch.setattr(JaxprEqn, "__init__", record)
    return seen


# These have no values to compare, or need what only their own tests set up.
TESTED_ELSEWHERE = {
    "described": "It stands for an argument that has no data.",
    "use_keys": "_debug/test_key_reuse.py",
    "check": "experimental/test_checkify.py",
    "inspect_sharding": "_staged/spmd/test_sharded_jit.py",
    "dim_as_value": "export/test_symbolic_shapes.py",
    "spliced": "compat/test_lowering_rules.py",
    "widen": "_passes/test_padding.py",
    "polymorphic_call": "_staged/jit/test_polymorphic.py",
    "call_exported": "export/test_export.py",
    "ffi_call": "test_ffi.py",
}


def test_every_primitive_has_a_case(recorded):
    listing = f"""
        import gc, importlib, pkgutil, mini_jax
        from mini_jax._core.primitive import Primitive
        for module in pkgutil.walk_packages(mini_jax.__path__, "mini_jax."):
            if "jax2tf" not in module.name:  # It needs TensorFlow, and has its own tests.
                importlib.import_module(module.name)
        for p in gc.get_objects():
            # The special functions share all of their rules, and their own tests check each kernel against SciPy.
            if isinstance(p, Primitive) and type(p).__name__ != "Special" and p.name not in {list(TESTED_ELSEWHERE)}:
                if not type(p).__module__.startswith("mini_jax.compat._jaxprs"):  # See compat/test_jaxprs.py.
                    print(type(p).__module__, p.name)
    """
    everything = set(run_python(code=textwrap.dedent(listing)).stdout.splitlines())
    jax.clear_caches()
    for name, case in CASES.items():
        jax.jit(lambda *args: run(case, *args)).lower(*case.args)  # noqa: B023
        if name in SMOOTH and name.startswith("staged"):  # Some primitives are made only by the rules of others.
            fun, point, _ = smooth_part(case)
            jax.make_jaxpr(jax.jacrev(fun))(*point)
            pairs = [np.stack([x, x]) for x in case.args]
            jax.make_jaxpr(jax.vmap(case.fun))(*pairs)
    assert len(everything) > 150
    assert sorted(everything - {f"{type(p).__module__} {p.name}" for p in recorded}) == []


@each(CASES)
def test_type_rule_host_and_xla_agree(case):
    with config.eager_on_host(True):
        on_host = run(case, *case.args)
    compiled = jax.jit(lambda *args: run(case, *args))(*case.args)
    for aval, x, y in zip(jax.make_jaxpr(case.fun)(*case.args).out_avals, on_host, compiled, strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.shape, x.dtype) == (y.shape, y.dtype) == (aval.shape, aval.dtype)
        assert_close(x, y, case.tol)
        if aval.kind == "f" and case.signed_zeros:
            np.testing.assert_array_equal(np.signbit(x) & (x == 0) & (y == 0), np.signbit(y) & (x == 0) & (y == 0))


def smooth_part(case):
    """Returns the case as a function from its float64 arguments to its inexact results, a point and a direction."""
    chosen = [i for i, x in enumerate(case.args) if x.dtype.name in ("float64", "complex128")]

    def fun(*values):
        given = dict(enumerate(case.args)) | dict(zip(chosen, values))
        return [y for y in run(case, *given.values()) if y.aval.kind in "fc"]

    point = [case.args[i] for i in chosen]
    return fun, point, [data(*x.shape, dtype=x.dtype, seed=i + 1) for i, x in enumerate(point)]


@each(SMOOTH)
def test_jvp_matches_finite_differences(case):
    fun, point, direction = smooth_part(case)
    ahead, behind = (fun(*[x + step * v for x, v in zip(point, direction)]) for step in (1e-6, -1e-6))
    slopes = [(np.asarray(a) - np.asarray(b)) / 2e-6 for a, b in zip(ahead, behind)]
    assert_close(jax.jvp(fun, point, direction)[1], slopes, 1e-6)


def test_jet_matches_two_jvps(scale):
    for case in list(SMOOTH.values())[:: scale(40, 1)]:
        fun, point, direction = smooth_part(case)
        slopes = jax.jvp(lambda *xs: jax.jvp(fun, xs, direction)[1], point, direction)  # noqa: B023
        assert_close(jet(fun, point, [[v, 0.0] for v in direction])[1], list(zip(*slopes)), 1e-8)


@each(SMOOTH)
def test_transpose_keeps_inner_products(case):
    fun, point, direction = smooth_part(case)
    outputs, pushed = jax.jvp(fun, point, direction)
    weights = [data(*y.shape, dtype=y.dtype, seed=i + 9) for i, y in enumerate(outputs)]
    pulled = jax.vjp(fun, *point)[1](weights)

    def inner(xs, ys):
        return sum(np.sum(np.asarray(x) * np.asarray(y)).real for x, y in zip(xs, ys))

    assert inner(weights, pushed) == pytest.approx(inner(pulled, direction), rel=1e-9, abs=1e-12)


@each(CASES)
def test_batching_matches_a_loop(case):
    count = len(case.args)
    layouts = {(0,) * count, (-1,) * count, tuple(-(i % 2) for i in range(count))}
    layouts |= {tuple(-1 if i == mapped else None for i in range(count)) for mapped in range(count)}
    # The second element of the batch is as valid as the first: nearby floats, or the same indices reversed.
    others = [x * x.dtype.type(0.9375) if x.dtype.kind in "fc" else np.flip(x, 0) if x.ndim else x for x in case.args]
    for axes in layouts:
        second = [x if axis is None else other for x, other, axis in zip(case.args, others, axes)]
        batched = [x if axis is None else np.stack([x, y], axis) for x, y, axis in zip(case.args, second, axes)]
        looped = [np.stack(pair) for pair in zip(run(case, *case.args), run(case, *second))]
        assert_close(jax.vmap(lambda *args: run(case, *args), axes)(*batched), looped, case.tol)
