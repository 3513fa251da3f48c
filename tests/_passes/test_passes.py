"""What each general pass does, and that the optional ones change no result."""

import numpy as np
import pytest
from random_programs import differences, generate, run
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._base import config
from mini_jax._core.primitive import Target
from mini_jax._passes.driver import Apply, Rules, Run, Scope
from mini_jax._passes.splits import Splits

X = data(4, 4)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(1000, 1200 if metafunc.config.getoption("--full-size") else 1006))


def sines(x, times=2):
    return lax.fori_loop(0, times, lambda i, x: jnp.sin(x), x)


def printing(x):
    return lax.cond(x[0, 0] > 0, lambda: (jax.debug.callback(lambda: None), x)[1], lambda: x)


# A function, an operation, and how often that is printed with the optional passes and without them.
COUNTS = {
    "a repeated operation": (lambda x: jnp.sin(x * 2) + jnp.sin(x * 2), "sine", 1, 2),
    "zeros of either sign": (lambda x: jnp.sin(x * 0.0) + jnp.sin(x * -0.0), "sine", 2, 2),
    "across a call": (lambda x: jax.jit(jnp.sin)(x) + jnp.sin(x), "sine", 1, 2),
    "equal loops": (lambda x: sines(x) + sines(x), "while", 1, 2),
    "loops of other lengths": (lambda x: sines(x) + sines(x, 3), "while", 2, 2),
    "branches with effects": (lambda x: printing(x) + printing(x), "case", 2, 2),
    "a checkpoint's recomputation": (
        jax.value_and_grad(lambda x: jax.checkpoint(lambda x: jnp.exp(x).sum())(x)),
        "exponential",
        2,
        2,
    ),
    "scalars": (lambda x: x * (jnp.float32(2) * 3 - 5), "multiply", 0, 2),
    "adding zero, which changes -0": (lambda x: x + 0.0, "add", 1, 1),
    "subtracting zero": (lambda x: x - 0.0, "subtract", 0, 1),
    "transposes": (lambda x: x.T.T + 1, "transpose", 0, 2),
    "reshapes": (lambda x: x.reshape(16).reshape(2, 8), "reshape", 1, 2),
    "a known branch": (lambda x: lax.cond(jnp.int32(1) > 0, jnp.sin, jnp.cos, x), "cosine", 0, 1),
}


@pytest.mark.parametrize("name", COUNTS)
def test_what_is_left(name):
    fun, operation, *expected = COUNTS[name]
    counts, results = [], []
    for optional in (True, False):
        with config.optional_passes(optional):
            counts.append(jax.jit(fun).lower(X).as_text().count(f'"stablehlo.{operation}"'))
            results.append(jax.jit(fun)(X))
    assert counts == expected
    assert_close(*results, 0)


def test_two_draws_of_the_stateful_generator_differ():
    draw = jax.jit(lambda: lax.rng_uniform(0.0, 1.0, (8,)))
    assert np.any(jax.jit(lambda: (draw() != draw()) & (draw.__wrapped__() != draw.__wrapped__()))())


def test_a_long_function_that_is_called_twice_is_written_once():
    layer = jax.jit(lambda x: sum(jnp.sin(x + i) for i in range(10)))
    assert jax.jit(lambda x: layer(layer(x))).lower(X).as_text().count("stablehlo.sine") == 10


def test_a_rule_matches_several_equations_in_a_loop_and_is_traced_once():
    table, traces = Rules("a test"), []

    def doubled(x):
        traces.append(x.aval)
        return ops.add(x, x)

    @table.rule(ops.log)
    def cancel(node):
        earlier = node.producer(0)
        return Apply(doubled, earlier.operands) if earlier and earlier.primitive is ops.exp else None

    def step(_, x):
        return jnp.log(jnp.exp(jnp.log(jnp.exp(x)))) + jnp.log(jnp.ones_like(x))

    program = jax.make_jaxpr(lambda x: lax.fori_loop(0, 2, step, x))(X)
    rewritten, _ = Run([table], Target("cpu")).rewrite(program, Scope(False), Splits())
    assert_close(rewritten(X), [16 * X])
    assert len(traces) == 1


def test_the_program_is_printed_after_each_pass(capsys):
    with config.print_passes(True):
        jax.jit(lambda x: jnp.square(x).sum()).lower(data(16, 16))
    before, *stages = capsys.readouterr().out.split("After ")
    titles = ["expansion and simplification", "dead code", "moves between memories", "tiles of scores"]
    titles += ["patterns for the CPU", "short axes", "the rules for cpu", "reads before writes"]
    assert [stage.partition(":")[0] for stage in stages] == titles
    assert "square" in before and "mul" in stages[0] and "no change" in stages[1] and "stablehlo.reduce" in stages[-2]


def test_random_programs_agree_without_the_optional_passes(seed):
    with jax.enable_x64(seed % 3 == 0):
        steps = {position: step for position, step in enumerate(generate(seed, 20)) if step.result is not None}
        with config.optional_passes(False):
            plain = {position: steps[position]._replace(result=x) for position, x in run(jax, steps, jax.jit).items()}
        found = differences(plain, run(jax, steps, jax.jit))
    if found:
        pytest.fail("\n".join(found), pytrace=False)
