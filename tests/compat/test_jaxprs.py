"""Programs in JAX's form: what they hold, and that each equation can be bound again."""

import gc
import weakref

import numpy as np
import pytest
from interpreters import enter_calls, equations, interpret, interpreted
from mini_jax.extend import core, linear_util, source_info_util
from mini_jax.extend.core import primitives
from mini_jax.interpreters import ad
from mini_jax.interpreters import partial_eval as pe
from primitive_cases import all_cases
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax, nn
from mini_jax.scipy import special

X = np.array([[0.9, 0.2, 0.3], [0.1, 0.8, 0.25], [0.35, 0.15, 0.7]], np.float32)
EXPORTED = {value for name, value in vars(primitives).items() if name.endswith("_p")}
# The first six are JAX's too, which does not export them.
OTHERS = {"composite", "custom_vmap_call", "custom_partitioning", "todense", "unreduced_psum", "layout_constraint"}
OTHERS |= {"pcast", "reinterpret", "marked_call", "mark_value"}
BROADCASTING = {"add", "sub", "mul", "div", "max", "min", "pow", "eq", "lt", "gt", "and", "or", "atan2", "igamma"}


def total(fun):
    return lambda x: sum([jnp.sin(y).sum() for y in jax.tree.leaves(fun(x)) if jnp.issubdtype(y.dtype, jnp.floating)])


def test_only_jaxs_primitives_appear(x64):
    unknown = set()
    for case in [case for name, case in all_cases().items() if "pallas" not in name]:
        for eqn in equations(jax.make_jaxpr(case.fun)(*case.args).jaxpr):
            unknown |= set() if eqn.primitive in EXPORTED else {eqn.primitive.name}
            if eqn.primitive.name in BROADCASTING:
                assert len({atom.aval.ndim for atom in eqn.invars} - {0}) <= 1
            if eqn.primitive is lax.select_n_p:
                assert {atom.aval.shape for atom in eqn.invars[1:]} == {eqn.outvars[0].aval.shape}
    assert unknown <= OTHERS


@pytest.mark.parametrize(
    "fun, name, params",
    [
        (jnp.sin, "sin", "accuracy"),
        (lambda x: x * x, "mul", "out_dtype"),
        (jnp.ravel, "reshape", "dimensions new_sizes sharding"),
        (lambda x: x[None], "broadcast_in_dim", "broadcast_dimensions shape sharding"),
        (lambda x: x[0], "squeeze", "dimensions"),
        (lambda x: x @ x, "dot_general", "dimension_numbers out_sharding precision preferred_element_type"),
        (jnp.sum, "reduce_sum", "axes out_sharding"),
        (nn.relu, "custom_jvp_call", "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"),
        (jax.checkpoint(jnp.sin), "remat2", "differentiated jaxpr policy prevent_cse"),
        (lax.linalg.eigh, "eigh", "algorithm lower sort_eigenvalues subset_by_index"),
        (
            lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: y + x, x),
            "while",
            "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
        ),
    ],
)
def test_parameters_have_jaxs_names(fun, name, params):
    (eqn,) = [eqn for eqn in equations(jax.make_jaxpr(fun)(X).jaxpr) if eqn.primitive.name == name]
    assert sorted(eqn.params) == params.split()
    out, effects = eqn.primitive.abstract_eval(*[atom.aval for atom in eqn.invars], **eqn.params)
    assert jax.tree.leaves(out) == [var.aval for var in eqn.outvars] and not effects


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, x), lambda x, ct: (jnp.minimum(ct, x),))


def on_mesh(x):
    def block(row):
        return lax.psum(row * X[0], "i") + lax.all_gather(row, "i").sum(0) * lax.axis_index("i")

    mesh = jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(block, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(x[:2])


def through_a_ref(x):
    ref = jax.new_ref(x)

    def step(i, _):
        ref[i] = ref[i] * x[0]

    lax.fori_loop(0, 2, step, None)
    return ref[...]


FUNCTIONS = {
    "broadcasting": lambda x: jnp.where(x[0] > 0.5, x * x[1], 0) + jnp.clip(x, x[2], 0.8),
    "indexing": lambda x: x.at[np.array([2, 0])].add(x[::-2, 1:2])[np.array([1, 5])],
    "compound": lambda x: jnp.hypot(x, x[0]) + jnp.log2(x) + jnp.linalg.norm(x, axis=0) + jnp.ldexp(x % 0.4, 3),
    "activations": lambda x: nn.softmax(x) + nn.gelu(x) * nn.softplus(x) + nn.relu(x - 0.5) + nn.logsumexp(x),
    "special": lambda x: special.ndtr(x) + special.xlogy(x, x[0]),
    "matrices": lambda x: jnp.linalg.solve(x[1:, 1:], x[0, 1:]) + jnp.linalg.slogdet(x[1:, 1:])[1],
    "while": lambda x: lax.while_loop(lambda y: y.sum() < 9 * x[0, 0], lambda y: y + x[1], x),
    "scan and cond": lambda x: lax.scan(lambda c, y: (lax.cond(y[0] > 0.5, jnp.sin, jnp.cos, c * x[0]), c), x[1], x),
    "platform": lambda x: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin),
    "checkpoint": jax.checkpoint(lambda x: clipped(x * X)),
    "random": lambda x: x * jax.random.normal(jax.random.key(0), (3,)),
    "shard_map": on_mesh,
    "refs": through_a_ref,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_equations_are_bound_again_under_transformations(name):
    fun = FUNCTIONS[name]
    batch = np.stack([X, X.T])
    core.check_jaxpr(jax.make_jaxpr(fun)(X).jaxpr)

    def ways(f):
        return jax.vmap(jax.value_and_grad(total(f)))(batch)

    found = jax.jit(lambda: [ways(f) for f in (fun, interpreted(fun), interpreted(fun, enter_calls))])()
    assert_close(found[1:], found[:1] * 2, 1e-4)


def test_an_index_that_a_reader_follows_picks_the_platforms_branch():
    def follow(eqn, values):
        if eqn.primitive is lax.cond_p:
            return interpret(eqn.params["branches"][int(values[0])], values[1:])
        return eqn.primitive.bind(*values, **eqn.params)

    assert_close(interpreted(FUNCTIONS["platform"], follow)(X), [np.sin(X)])


def test_elementwise_equations_go_through_lax():
    def through_lax(eqn, values):
        is_plain = eqn.primitive.name in ("sin", "mul", "add", "integer_pow", "select_n", "gt", "max")
        return (getattr(lax, eqn.primitive.name) if is_plain else eqn.primitive.bind)(*values, **eqn.params)

    def fun(x):
        return jnp.where(x[0] > 0.5, jnp.sin(x) * x[1], jnp.maximum(x[2], x) ** 2 + 1)

    assert_close(interpreted(fun, through_lax)(X), [fun(X)])


def test_binding_a_call_again_keeps_our_accuracy_and_derivatives():
    norm = interpreted(jnp.linalg.norm)
    assert_close(norm(np.array([3e30, 4e30], np.float32))[0] / 1e30, np.float32(5))
    assert_close(jax.grad(lambda x: norm(x)[0])(np.zeros(2, np.float32)), np.zeros(2, np.float32))


def test_an_unchanged_program_compiles_as_its_function_does():
    def fun(x):
        return [jnp.where(x[0] > 0.5, jnp.median(x), x[1])]

    texts = [jax.jit(lambda x: f(x)).lower(X).as_text() for f in (fun, jax.make_jaxpr(fun)(X))]  # noqa: B023
    assert texts[0] == texts[1]


def test_a_program_that_is_changed_in_place_runs_as_changed():
    program = jax.make_jaxpr(lambda x: jax.jit(lambda y: jnp.sin(y))(x))(X)
    assert_close(program(X), [np.sin(X)])
    program.eqns[0].params["jaxpr"].eqns[0].primitive = lax.cos_p
    assert_close(program(X), [np.cos(X)])


def test_a_program_is_written_by_hand():
    aval = jax.core.ShapedArray((3, 3), np.float32)
    x, y, z = core.Var(aval), core.Var(aval), core.Var(aval.update((9,)))
    two = core.Literal(2.0, aval.update(()))
    eqns = [
        core.new_jaxpr_eqn([x, two], [y], lax.mul_p, {"out_dtype": None}, core.no_effects),
        core.new_jaxpr_eqn([y], [core.DropVar(aval)], lax.neg_p, {}, core.no_effects),
        core.new_jaxpr_eqn([y], [z], lax.reshape_p, dict(new_sizes=(9,), dimensions=(1, 0), sharding=None), set()),
    ]
    program = core.ClosedJaxpr(core.Jaxpr([], [x], [z], eqns, core.no_effects), [])
    assert_close(jax.jit(core.jaxpr_as_fun(program))(X), [2 * X.T.ravel()])
    assert_close(lax.cond_p.bind(0, X, branches=(program,)), [2 * X.T.ravel()])
    assert "_:f32[3,3] = neg" in str(program)


def test_unread_results_are_dropped_variables():
    (eqn,) = jax.make_jaxpr(lambda x: lax.top_k(x, 1)[0])(X).eqns
    assert [type(var) for var in eqn.outvars] == [core.Var, core.DropVar]


def test_dead_code_is_removed_inside_calls():
    flat = linear_util.wrap_init(lambda x, y: jax.jit(lambda a, b: [jnp.sin(a), b * 2])(x, y))
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(flat, [jax.typeof(X)] * 2)
    pruned, used = pe.dce_jaxpr(jaxpr, [False, True])
    assert used == [False, True] and pruned.eqns[0].params["donated_invars"] == (False,)
    assert_close(jax.core.eval_jaxpr(pruned, consts, X), [2 * X])


KEY = jax.random.key(3)


@pytest.mark.parametrize(
    "primitive, args, params, expected",
    [
        ("slice", [X], dict(start_indices=(1, 0), limit_indices=(3, 2), strides=None), X[1:, :2]),
        ("mul", [np.int8(100), np.int8(3)], dict(out_dtype=np.dtype("int32")), np.int32(300)),
        ("add_jaxvals", [X, X], {}, 2 * X),
        ("lt_to", [np.float32([-0.0, 1, np.inf]), np.float32([0, 1, np.nan])], {}, np.array([True, False, True])),
        ("random_bits", [KEY], dict(bit_width=32, shape=(2,)), jax.random.bits(KEY, (2,))),
        ("closed_call", [X], dict(subfuns=(linear_util.wrap_init(lambda x: [-x]),)), [-X]),
        ("pure_callback", [X], dict(callback=lambda x: [-x], result_avals=(jax.typeof(X),), sharding=None), [-X]),
    ],
)
def test_primitives_take_jaxs_parameters(primitive, args, params, expected):
    bind = getattr(primitives, f"{primitive}_p").bind
    assert_close(bind(*args, **params), expected)
    assert_close(jax.jit(interpreted(lambda *xs: bind(*xs, **params)))(*args), jax.tree.leaves(expected))


def test_a_rule_table_takes_an_equations_parameters():
    (eqn,) = jax.make_jaxpr(jnp.ravel)(X).eqns
    assert_close(
        ad.primitive_transposes[lax.reshape_p](jnp.ravel(X), ad.UndefinedPrimal(jax.typeof(X)), **eqn.params), [X]
    )


def test_a_primitive_of_ones_own_may_share_a_name_with_jaxs():
    primitive = core.Primitive("mul")
    primitive.def_impl(lambda x, out_dtype: -x)
    primitive.def_abstract_eval(lambda x, out_dtype: x)
    assert_close(interpreted(lambda x: primitive.bind(x, out_dtype=1))(X), [-X])


def test_the_thunks_of_a_custom_derivative_give_programs():
    (relu,), (clip,) = (jax.make_jaxpr(fun)(X).eqns for fun in (nn.relu, clipped))
    jaxpr, consts, out_zeros = relu.params["jvp_jaxpr_fun"].call_wrapped(False)
    assert out_zeros == [False]
    assert_close(jax.core.eval_jaxpr(jaxpr, consts, X - 0.5, X)[1], X * (X > 0.5))

    wrapped = linear_util.transformation2(lambda f, *args: f(*args))
    for eqn, name, slope in (relu, "jvp_jaxpr_fun", np.ones_like(X)), (clip, "fwd_jaxpr_thunk", X):
        changed = eqn.params | {name: wrapped(eqn.params[name])}
        assert_close(jax.grad(lambda x: eqn.primitive.bind(x, **changed)[0].sum())(X), slope)  # noqa: B023


def test_a_program_dies_with_its_last_reference():
    program = jax.make_jaxpr(lambda x: jax.jit(lambda y: y + X)(x))(X)
    program(X)
    watched = weakref.ref(program.eqns[0].params["jaxpr"])
    del program
    gc.collect()
    assert watched() is None


def test_equations_know_their_scopes_and_lines():
    def layer(x):
        with jax.named_scope("outer"), source_info_util.extend_name_stack("inner") as stack:
            assert str(stack) == "outer/inner" == str(source_info_util.current().name_stack)
            return jnp.sin(x)

    stacks = [str(eqn.source_info.name_stack) for eqn in jax.make_jaxpr(jax.grad(layer))(1.0).eqns]
    assert stacks[0] == "outer/inner" and stacks[-1] == "transpose(jvp(outer))/inner"
    (eqn,) = jax.make_jaxpr(layer)(1.0).eqns
    line = layer.__code__.co_firstlineno + 3
    assert source_info_util.summarize(eqn.source_info).startswith(f"{__file__}:{line}:19 (")

    def elsewhere(x):
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=eqn.source_info.name_stack[1:]):
            with source_info_util.transform_name_stack("mine"), jax.named_scope("a"):
                return -x

    (moved,) = jax.make_jaxpr(elsewhere)(1.0).eqns
    assert str(moved.source_info.name_stack) == "inner/mine(a)"
    assert moved.source_info.traceback.frames[0].line_num == line
