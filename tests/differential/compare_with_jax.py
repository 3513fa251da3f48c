"""Random programs against the real JAX, in one process. `make test-differential` installs it and runs this."""

import re

import jax  # Before mini_jax makes an array.
import numpy as np
import pytest
from random_programs import differences, generate, run

import mini_jax


def jax_accepts(step):
    try:
        return hasattr(jax.jit(lambda arrays: step.run(jax, **arrays)).lower(step.arrays(jax)).out_info, "shape")
    except Exception:
        return False


def not_finite(x):
    return ~np.isfinite(np.asarray(x).astype(np.complex128))


def has_kind(kinds):
    return lambda step, theirs: step.operands["x"].dtype.kind in kinds


# Where docs/differences.md says that the two differ: the functions, and a test of `step` and JAX's result.
INTENDED = {
    "i0|digamma|(jvp|pull).*lgamma|linspace|modf|gelu|mish|silu|softmax|logsumexp|std|trapezoid|sinc|nanquantile": (
        lambda step, theirs: not_finite(theirs)
    ),
    r"(jvp|pull).*(arccosh|nanmean|nanvar)|lax\.conv": lambda step, theirs: not_finite(step.result),
    "(jvp|pull).*ldexp": lambda step, theirs: step.operands["x"] == 0,
    "floor_divide": lambda step, theirs: (np.asarray(theirs) == -2) & (np.asarray(step.result) == -1),
    r"\.power": has_kind("biu"),
    r"nn\.": has_kind("bu"),
    "logaddexp2|reduce_window": has_kind("b"),
    "segment_max": has_kind("c"),
}


def is_intended(step, theirs):
    found = False
    for pattern, test in INTENDED.items():
        if re.search(pattern, step.source):
            found = found | test(step, theirs)
    return found


@pytest.mark.parametrize("seed", range(1000, 1300))
def test_what_jax_accepts_gives_the_same_result(seed):
    with jax.enable_x64(seed % 3 == 0), mini_jax.enable_x64(seed % 3 == 0):
        accepted = {position: step for position, step in enumerate(generate(seed, 20)) if jax_accepts(step)}
        found = [f"{step}: refused" for step in accepted.values() if step.result is None and step.operands["x"].size]
        steps = {position: step for position, step in accepted.items() if step.result is not None}
        found += differences(steps, run(jax, steps, jax.jit), is_intended)
    if found:
        pytest.fail("\n".join(found), pytrace=False)
