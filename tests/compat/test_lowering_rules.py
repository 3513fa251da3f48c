"""Lowering rules that build MLIR, and effects on a user's primitive."""

import functools

import numpy as np
import pytest
from mini_jax._src import effects
from mini_jax.extend import core
from mini_jax.extend.mlir import ir
from mini_jax.extend.mlir.dialects import func, mhlo, stablehlo
from mini_jax.interpreters import mlir, xla
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax


def primitive(rule, infer=lambda x, *others, **params: x):
    p = core.Primitive("mine")
    p.def_abstract_eval(infer)
    p.def_impl(functools.partial(xla.apply_primitive, p))
    mlir.register_lowering(p, rule)
    return p


def plain(ctx, x, y):
    return [mhlo.add(stablehlo.multiply(x, x), y)]


def with_constant(ctx, x, y):
    return stablehlo.MulOp(y, mlir.ir_constant(np.arange(4, dtype=ctx.avals_in[0].dtype))).results


def around_python(ctx, x, y):
    table = jnp.arange(400, dtype=ctx.avals_in[0].dtype)  # Too large to be written into a program otherwise.
    (inner,) = mlir.lower_fun(lambda a, b: a * b + lax.slice(table, [1], [5]), False)(ctx, stablehlo.add(x, x), y)
    return [stablehlo.subtract(inner, y)]


def with_own_function(ctx, x, y):
    helper = func.FuncOp("helper", ([x.type], [x.type]), ip=ir.InsertionPoint(ctx.module_context.module.body))
    with ir.InsertionPoint(block := helper.add_entry_block()):
        func.ReturnOp([stablehlo.add(*[block.arguments[0]] * 2)])
    return func.CallOp(helper, [y]).results


def with_python_in_a_region(ctx, x, y):
    branches = stablehlo.IfOp([x.type], mlir.ir_constant(False))
    for region, fun in (branches.true_branch, jnp.add), (branches.false_branch, jnp.maximum):
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_(mlir.lower_fun(fun, False)(ctx, x, y))
    return branches.results


def with_callback(ctx, x, y):
    results, _, _ = mlir.emit_python_callback(
        ctx, lambda a: [a[::-1]], None, [stablehlo.add(x, y)], ctx.avals_in[:1], ctx.avals_out, has_side_effect=False
    )
    return results


def with_program(ctx, x, y):
    program = jax.make_jaxpr(jnp.minimum)(*ctx.avals_in)
    args = (ctx.module_context, program.jaxpr, ctx.name_stack, ctx.tokens_in, [], stablehlo.add(x, x), y)
    return mlir.jaxpr_subcomp(*args, dim_var_values=ctx.dim_var_values)[0]


RULES = {
    plain: lambda x, y: x * x + y,
    with_constant: lambda x, y: y * np.arange(4),
    around_python: lambda x, y: 2 * x * y + np.arange(1, 5) - y,
    with_own_function: lambda x, y: 2 * y,
    with_python_in_a_region: np.maximum,
    with_callback: lambda x, y: (x + y)[::-1],
    with_program: lambda x, y: np.minimum(2 * x, y),
}


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_builds_mlir_for_each_use(rule):
    p, want = primitive(rule), RULES[rule]
    x, y = np.float32([3, -1, 4, 1]), np.float32([2, 7, -1, 8])
    got = jax.jit(lambda x, y: lax.fori_loop(0, 2, lambda _, z: p.bind(x, z), p.bind(x, y)))(x, y)
    assert_close(got, want(x, want(x, want(x, y))).astype(np.float32))


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "complex64"])
def test_a_rule_runs_eagerly_in_any_dtype(dtype):
    x = jnp.arange(4).astype(dtype)
    assert primitive(around_python).bind(x, x).tolist() == [1, 3, 9, 19]


def test_a_rule_runs_on_shards_and_is_exported():
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    p, x = primitive(around_python), jax.device_put(data(8), jax.NamedSharding(mesh, jax.P("i")))
    want = RULES[around_python](*[np.reshape(np.asarray(x), (2, 4))] * 2).ravel().astype(np.float32)
    assert_close(jax.jit(jax.shard_map(p.bind, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i")))(x, x), want)
    assert_close(jax.jit(lambda x: p.bind(x[:4], x[:4]))(x), want[:4])
    head = np.asarray(x)[:4]
    assert_close(jax.export.export(jax.jit(p.bind))(head, head).call(head, head), want[:4])


def test_a_rule_that_only_hands_over_takes_symbolic_sizes():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    p = primitive(lambda ctx, x, y: mlir.lower_fun(jnp.add, False)(ctx, x, y))
    assert jax.export.export(jax.jit(p.bind))(spec, spec).call(jnp.ones(3), jnp.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(NotImplementedError, match="symbolic sizes"):
        jax.export.export(jax.jit(primitive(plain).bind))(spec, spec)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda ctx, x: [mlir.ir_constant(np.int32(1))], r"returns \['tensor<i32>'\], but .* \['tensor<2xf32>'\]"),
        (lambda ctx, x: [x, x], "but its abstract evaluation"),
        (lambda ctx, x: [np.ones(2)], "MLIR values, not the ndarray"),
    ],
)
def test_a_wrong_result_is_refused(rule, message):
    with pytest.raises(TypeError, match=message):
        primitive(rule).bind(jnp.ones(2))


def test_a_kernel_is_called_by_hand():
    def rule(ctx, x):
        types = [x.type, mlir.aval_to_ir_type(ctx.module_context, jax.core.ShapedArray((), np.int32))]
        call = mlir.custom_call(
            "lapack_spotrf_ffi",
            result_types=types,
            operands=[x],
            backend_config={"uplo": np.uint8(ord("L"))},
            operand_layouts=[(0, 1)],
            result_layouts=[(0, 1), ()],
            operand_output_aliases={0: 0},
        )
        return call.results[:1]

    a = np.float32([[4, 2], [2, 10]])
    assert_close(np.tril(primitive(rule).bind(a)), np.linalg.cholesky(a))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (3, "3 : i64"),
        (True, "true"),
        (np.float32(0.5), "5.000000e-01 : f32"),
        ({"a": ["b", np.uint8(1)]}, '{a = ["b", 1 : ui8]}'),
        (np.int32([1, 2]), "dense<[1, 2]> : tensor<2xi32>"),
    ],
)
def test_attributes(value, text):
    with mlir.make_ir_context(), ir.Location.unknown():
        assert str(mlir.ir_attribute(value)) == text


class Logging(core.Effect):
    pass


class OrderedLogging(Logging):
    pass


effects.ordered_effects.add_type(OrderedLogging)


def logger(effect, log, builds_mlir):
    def rule(ctx, x):
        token = ctx.tokens_in.get(effect) if effect.ordered else None
        operands = [stablehlo.abs(x) if builds_mlir else x]
        _, token, _ = mlir.emit_python_callback(
            ctx, lambda x: log.append(int(x)), token, operands, ctx.avals_in, [], has_side_effect=True
        )
        ctx.set_tokens_out(mlir.TokenSet({effect: token} if effect.ordered else {}))
        return []

    p = core.Primitive("log")
    p.multiple_results = True
    p.def_effectful_abstract_eval(lambda x: ([], {effect} if x.dtype == np.int32 else set()))
    mlir.register_lowering(p, rule)
    return p


@pytest.mark.parametrize("builds_mlir", [False, True])
@pytest.mark.parametrize("effect", [Logging(), OrderedLogging()])
def test_an_effect_keeps_its_equation_and_its_order(effect, builds_mlir):
    p = logger(effect, log := [], builds_mlir)

    def f(n):
        p.bind(n)
        p.bind(9.0)  # It has no effect on floats, and so is dropped.
        lax.scan(lambda _, i: (None, p.bind(i)), None, jnp.arange(2, 5))
        p.bind(n + 4)

    assert jax.make_jaxpr(f)(1).effects == {effect}
    jax.jit(f)(1)
    jax.effects_barrier()
    p.bind(6)
    jax.effects_barrier()
    assert (log if effect.ordered else sorted(log)) == [1, 2, 3, 4, 5, 6]


def test_an_ordered_rule_must_pass_on_its_token():
    p = primitive(lambda ctx, x: [x])
    p.def_effectful_abstract_eval(lambda x: (x, {OrderedLogging()}))
    with pytest.raises(ValueError, match="set_tokens_out"):
        p.bind(1.0)


def test_a_subclass_may_define_its_rules_as_methods():
    class Twice(core.Primitive):
        def impl(self, x):
            return 2 * x

        def abstract_eval(self, x):
            return x, core.no_effects

    p = Twice("twice")
    mlir.register_lowering(p, mlir.lower_fun(p.impl, False))
    assert p.bind(2) == jax.jit(p.bind)(2) == 4 and not jax.make_jaxpr(p.bind)(2).effects
