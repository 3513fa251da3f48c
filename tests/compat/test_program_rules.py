"""What the rules of a primitive that holds a program, or has several results, are written with."""

import numpy as np
import pytest
from mini_jax.extend import core
from mini_jax.extend import linear_util as lu
from mini_jax.interpreters import ad, batching, mlir
from mini_jax.interpreters import partial_eval as pe
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp

X, Y = data(3), data(3, low=1, high=2)


def f(x, y):
    return [jnp.sin(x) * y, jnp.exp(y)]


def test_forward_mode_keeps_symbolic_zeros():
    zero = ad.Zero(jax.typeof(Y))
    _, (first, second), aux = ad.jvp(lambda x, y: (f(x, y), x), (X, Y), (Y, zero), has_aux=True, instantiate=False)
    assert_close((first, aux), (np.cos(X) * Y * Y, X))
    assert isinstance(second, ad.Zero)
    program, nonzero = ad.jvp_jaxpr(jax.make_jaxpr(f)(X, Y), [True, False], False)
    assert nonzero == [True, False]
    assert_close(program(X, Y, Y)[2], first)


def test_a_linearized_function_is_transposed():
    _, zeros, linear, consts = ad.linearize(lambda x: f(x, Y), (X,))
    assert zeros == [False, True]
    assert_close(ad.backward_pass(linear, False, consts, [ad.UndefinedPrimal(jax.typeof(X))], [Y]), [np.cos(X) * Y * Y])


def test_a_program_is_divided():
    known, unknown, flags, residuals = pe.partial_eval_jaxpr_nounits(jax.make_jaxpr(f)(X, Y), [True, False], False)
    first, *saved = known(Y)
    assert flags == [True, False] and len(saved) == len(residuals)
    assert_close([*unknown(*saved, X), first], [np.sin(X) * Y, np.exp(Y)])


def test_a_program_is_batched():
    program, axis, xs = jax.make_jaxpr(f)(X, Y), batching.AxisData(None, 2), data(2, 3)
    batched, flags = batching.batch_jaxpr(program, axis, [True, False], False)
    assert flags == [True, False]
    assert_close(batched(xs, Y), [np.sin(xs) * Y, np.exp(Y)])
    batched, _ = batching.batch_jaxpr_axes(program, axis, [1, None], [1, 0])
    assert_close(batched(xs.T, Y), [(np.sin(xs) * Y).T, np.exp([Y, Y])])
    fun, dims = batching.batch_subtrace(lu.wrap_init(f), None, axis, (0, None))
    assert fun.call_wrapped(xs, Y)[0].shape == (2, 3) and dims() == (0, None)


LINEAR = {
    "dot_general": lambda x: jnp.dot(x, Y),
    "cumsum": jax.lax.cumsum,
    "broadcast_in_dim": lambda x: jax.lax.broadcast_in_dim(x, (3, 2), (0,)),
    "reduce_sum": jnp.sum,
    "slice": lambda x: jax.lax.slice(x, [1], [3]),
    "jit": jax.jit(lambda x: x[::-1] * 2),
}


@pytest.mark.parametrize("name", LINEAR)
def test_built_in_rules_take_an_equations_parameters(name):
    fun, xs = LINEAR[name], data(2, 3)
    (eqn,) = (program := jax.make_jaxpr(fun)(X)).eqns
    p, others = eqn.primitive, program.consts
    assert p.name == name

    def only(result):
        return result[0] if p.multiple_results else result

    _, tangent = ad.primitive_jvps[p]([X, *others], [Y, *map(ad.Zero.from_primal_value, others)], **eqn.params)
    assert_close(only(tangent), fun(Y))
    cotangent = ad.primitive_transposes[p](tangent, ad.UndefinedPrimal(jax.typeof(X)), *others, **eqn.params)[0]
    assert_close(jnp.vdot(cotangent, Y), jnp.sum(fun(Y) ** 2))
    rule, dims = batching.fancy_primitive_batchers[p], [0] + [None] * len(others)
    out, dim = rule(batching.AxisData(None, 2), [xs, *others], dims, **eqn.params)
    assert_close(jnp.moveaxis(only(out), only(dim), 0), np.stack([fun(x) for x in xs]))


def test_unused_constants_and_inputs_are_dropped():
    table = jnp.arange(3.0)
    program = jax.make_jaxpr(lambda x, y: (x * table, -y))(X, Y)
    jaxpr, consts, inputs = pe.dce_jaxpr_consts(program.jaxpr, [False, True])
    assert (consts, inputs) == ([False], [False, True])
    assert_close(jax.core.eval_jaxpr(jaxpr, [], Y), [-Y])
    fun = lu.wrap_init(lambda y: [-y, jnp.sin(y)][:1])
    jaxpr, *_ = pe.trace_to_jaxpr_dynamic(fun, program.in_avals, keep_inputs=[False, True], auto_dce=True)
    assert len(jaxpr.invars) == 2 and [eqn.primitive.name for eqn in jaxpr.eqns] == ["neg"]


@pytest.fixture
def doubling():
    """A primitive that doubles each of its operands, and the numbers of operands that it was compiled for."""
    p, compiled = core.Primitive("double_each"), []
    p.multiple_results = True
    p.def_abstract_eval(lambda *avals: avals)
    p.def_impl(lambda *xs: [2 * x for x in xs])
    mlir.register_lowering(p, mlir.lower_fun(lambda *xs: compiled.append(len(xs)) or p.impl(*xs)))
    ad.primitive_transposes[p] = lambda cts, *xs: p.bind(*cts)

    def jvp(primals, tangents):  # One equation for both halves, which reverse mode must part again.
        both = p.bind(*primals, *map(ad.instantiate_zeros, tangents))
        return both[: len(primals)], both[len(primals) :]

    ad.primitive_jvps[p] = jvp
    return p, compiled


def kept(eqn, flags):
    return eqn.replace(**{name: np.array(getattr(eqn, name))[flags].tolist() for name in ("invars", "outvars")})


def test_a_rule_removes_part_of_an_equation(doubling):
    p, compiled = doubling
    pe.dce_rules[p] = lambda used, eqn: (used, kept(eqn, used))
    assert jax.jit(lambda x: p.bind(x, x + 1, x + 2)[1])(1) == 4 and compiled == [1]


def test_a_call_is_pruned_inside():
    params = {"call_jaxpr": jax.make_jaxpr(f)(X, Y).jaxpr}
    eqn = core.new_jaxpr_eqn([1, 2], [3, 4], core.Primitive("call"), params, core.no_effects)
    used, pruned = pe.dce_jaxpr_call_rule([False, True], eqn)
    assert (used, pruned.invars, pruned.outvars) == ([False, True], [2], [4])
    assert [inner.primitive.name for inner in pruned.params["call_jaxpr"].eqns] == ["exp"]


@pytest.mark.parametrize("by_recipe", [False, True])
def test_rules_divide_an_equation(doubling, by_recipe):
    p, _ = doubling

    def one(trace, x):
        if x.is_known() or not by_recipe:
            return trace.default_process_primitive(p, [x], {})[0]
        out = pe.JaxprTracer(trace, pe.PartialVal.unknown(x.aval), None)
        out.recipe = pe.new_eqn_recipe(trace, [trace.instantiate_const(x)], [out], p, {}, core.no_effects, None)
        return out

    def by_tracers(trace, *tracers):
        return [one(trace, x) for x in tracers]

    def by_equations(policy, unknown, staged, eqn):
        return kept(eqn, np.logical_not(unknown)), kept(eqn, unknown) if any(unknown) else None, unknown, unknown, []

    def g(x):
        return jnp.sin(p.bind(x)[0])

    with pytest.raises(ValueError, match="depends on a tangent"):
        jax.grad(g)(1.0)
    pe.custom_partial_eval_rules[p], pe.partial_eval_jaxpr_custom_rules[p] = by_tracers, by_equations
    for fun in g, jax.checkpoint(g):
        assert_close(jax.value_and_grad(fun)(1.0), (np.float32(np.sin(2)), np.float32(2 * np.cos(2))))
