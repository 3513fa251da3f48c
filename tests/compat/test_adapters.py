import numpy as np
import pytest
from mini_jax.api_util import shaped_abstractify
from mini_jax.extend import core, linear_util
from mini_jax.interpreters import ad, batching, mlir, partial_eval
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import colocated_python, hijax


def test_tables_are_the_rules_that_built_in_primitives_use():
    assert lax.sin_p in ad.primitive_jvps and lax.sin_p not in ad.primitive_transposes
    original = ad.primitive_jvps[lax.sin_p]
    ad.primitive_jvps[lax.sin_p] = lambda primals, tangents: (original(primals, tangents)[0], 7 * tangents[0])
    try:
        assert jax.grad(jnp.sin)(0.0) == 7
    finally:
        del ad.primitive_jvps[lax.sin_p]
    assert jax.grad(jnp.sin)(0.0) == 1


def test_a_primitive_says_which_rule_it_lacks_and_then_works():
    scale_p = core.Primitive("scale")
    steps = [
        (lambda: scale_p.bind(1.0, by=3), "type of its result", lambda: scale_p.def_abstract_eval(lambda x, by: x)),
        (
            lambda: scale_p.bind(1.0, by=3),
            "compilation",
            lambda: mlir.register_lowering(scale_p, mlir.lower_fun(lambda x, by: x * by, False)),
        ),
        (
            lambda: jax.grad(lambda x: scale_p.bind(x, by=3))(1.0),
            "differentiation",
            lambda: ad.deflinear2(scale_p, lambda ct, x, by: [scale_p.bind(ct, by=by)]),
        ),
        (
            lambda: jax.vmap(lambda x: scale_p.bind(x, by=3))(np.ones(1))[0],
            "vmap",
            lambda: batching.defvectorized(scale_p),
        ),
    ]
    for i, (use, lacking, define) in enumerate(steps):
        with pytest.raises(NotImplementedError, match=f"scale has no rule for .*{lacking}"):
            use()
        define()
        assert i == 0 or use() == 3


@pytest.mark.parametrize("order", [1, -1])
def test_a_platforms_own_lowering_wins(order):
    which_p = core.Primitive("which")
    which_p.def_abstract_eval(lambda x: x)
    for platform, fun in [("gpu", jnp.sin), (None, jnp.tanh)][::order]:
        mlir.register_lowering(which_p, mlir.lower_fun(fun, False), platform)
    traced = jax.jit(which_p.bind).trace(1.0)
    assert "sine" in traced.lower(lowering_platforms=["cuda"]).as_text() and "tanh" in traced.lower().as_text()


def test_a_program_can_be_interpreted_under_any_transformation():
    program, x = (
        jax.make_jaxpr(lambda x: lax.scan(lambda c, y: (jax.nn.relu(c) * y, None), 1.0, x)[0])(data(3)),
        data(3, low=1, high=2),
    )

    def interpret(x):
        values = dict(zip(program.jaxpr.invars + program.jaxpr.constvars, [x, *program.consts]))
        for eqn in program.eqns:
            operands = [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in eqn.invars]
            values.update(zip(eqn.outvars, jax.tree.leaves(eqn.primitive.bind(*operands, **eqn.params))))
        return values[program.jaxpr.outvars[0]]

    assert_close(jax.grad(interpret)(x), x.prod() / x)


def test_partial_evaluation_keeps_known_outputs():
    fun = linear_util.wrap_init(jax.jit(lambda known, unknown: [known + 1, known * unknown]))
    values = [partial_eval.PartialVal.known(2.0), partial_eval.PartialVal.unknown(jax.typeof(1.0))]
    jaxpr, (first, second), consts = partial_eval.trace_to_jaxpr_nounits(fun, values)
    assert (first.get_known(), second.is_known(), jax.core.eval_jaxpr(jaxpr, consts, 5.0)) == (3, False, [10])


def test_trace_states():
    outside = core.get_opaque_trace_state()
    assert outside == core.get_opaque_trace_state() and not jax.jit(lambda: outside == core.get_opaque_trace_state())()


@pytest.mark.parametrize("use", [hijax.MutableHiType, hijax.HiPrimitive("p").bind, colocated_python.colocated_python])
def test_names_that_exist_only_for_imports_refuse(use):
    with pytest.raises(NotImplementedError, match="mini_jax does not support"):
        use()


def test_a_lowering_rule_may_delegate_or_call_python():
    double_p, outside_p = core.Primitive("double"), core.Primitive("outside")
    for primitive in double_p, outside_p:
        primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(double_p, lambda ctx, x: mlir.lower_fun(lambda x: x * ctx.avals_in[0].size, False)(ctx, x))
    mlir.register_lowering(
        outside_p,
        lambda ctx, x: mlir.emit_python_callback(
            ctx, lambda x: (np.cumsum(x),), None, [x], ctx.avals_in, ctx.avals_out, has_side_effect=False
        )[0],
    )
    assert_close(jax.jit(lambda x: outside_p.bind(double_p.bind(x)))(jnp.array([1.0, 2.0])), np.float32([2, 6]))


def test_a_product_needs_only_its_two_transposes():
    times_p = core.Primitive("times")
    times_p.def_impl(jnp.multiply)
    times_p.def_abstract_eval(lambda x, y: x)
    ad.defbilinear(times_p, lambda ct, x, y: ct * y, lambda ct, x, y: ct * x)
    batching.defbroadcasting(times_p)
    x, y = jnp.arange(3.0), jnp.float32(5)
    dx, dy = jax.vmap(jax.grad(times_p.bind, (0, 1)), (0, None))(x, y)
    assert dx.tolist() == [5, 5, 5] and dy.tolist() == [0, 1, 2]


def test_dead_code_is_removed_with_the_inputs_that_fed_it():
    wrapped, aval = linear_util.wrap_init(lambda x, y: [jnp.sin(x), jnp.cos(y)]), jax.typeof(1.0)
    jaxpr, used = partial_eval.dce_jaxpr(partial_eval.trace_to_jaxpr_dynamic(wrapped, [aval, aval])[0], [False, True])
    assert used == [False, True] and [eqn.primitive for eqn in jaxpr.eqns] == [lax.cos_p]


@pytest.mark.parametrize(
    ("value", "want"),
    [
        (2.5, ((), "float32", True)),
        (np.ones((2, 3), np.int8), ((2, 3), "int8", False)),
        (jax.ShapeDtypeStruct((4,), "bfloat16"), ((4,), "bfloat16", False)),
    ],
)
def test_shaped_abstractify(value, want):
    aval = shaped_abstractify(value)
    assert (aval.shape, aval.dtype.name, aval.weak_type) == want


def test_instantiate_zeros_makes_only_symbolic_zeros_real():
    x = jnp.ones((2, 3))
    assert hijax.instantiate_zeros(x) is x
    assert_close(hijax.instantiate_zeros(ad.Zero(jax.typeof(x))), np.zeros((2, 3), np.float32))
