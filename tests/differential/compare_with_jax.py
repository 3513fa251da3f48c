"""Random programs against the real JAX, in one process. `make test-differential` installs it and runs this."""

import jax  # Before mini_jax makes an array.
import pytest
from random_programs import differences, generate, run

import mini_jax


def jax_accepts(step):
    try:
        return hasattr(jax.eval_shape(lambda arrays: step.run(jax, **arrays), step.arrays(jax)), "shape")
    except Exception:
        return False


def is_intended(step, theirs):
    """Returns where docs/differences.md says that the two differ."""
    return False


@pytest.mark.parametrize("seed", range(1000, 1300))
def test_what_jax_accepts_gives_the_same_result(seed):
    with jax.enable_x64(seed % 3 == 0), mini_jax.enable_x64(seed % 3 == 0):
        accepted = {position: step for position, step in enumerate(generate(seed, 20)) if jax_accepts(step)}
        found = [f"{step}: refused" for step in accepted.values() if step.result is None]
        steps = {position: step for position, step in accepted.items() if step.result is not None}
        found += differences(steps, run(jax, steps, jax.jit), is_intended)
    if found:
        pytest.fail("\n".join(found), pytrace=False)
