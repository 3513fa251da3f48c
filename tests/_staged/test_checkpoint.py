import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._staged.checkpoint import saved_residuals
from mini_jax.ad_checkpoint import checkpoint_name, print_saved_residuals

POLICIES = jax.checkpoint_policies
W, X = data(4, 4), data(4)


def layers(w, x):
    hidden = checkpoint_name(jnp.sin(w @ x), "hidden")
    return jnp.sin(checkpoint_name(jax.jit(jnp.dot)(w, hidden), "out")).sum()


@pytest.mark.parametrize(
    ("policy", "kept"),
    [
        (None, []),
        (POLICIES.dots_saveable, ["dot_general", "jit"]),
        (POLICIES.dots_with_no_batch_dims_saveable, ["dot_general", "jit"]),
        (POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host"), ["jit", "to_memory"]),
        (POLICIES.save_only_these_names("out"), ["'out'"]),
        (POLICIES.save_any_names_but_these("out"), ["'hidden'"]),
        (
            POLICIES.save_from_both_policies(*map(POLICIES.save_only_these_names, ("out", "hidden"))),
            ["'hidden'", "'out'"],
        ),
        (POLICIES.everything_saveable, ["'hidden'", "cos", "cos"]),
    ],
)
def test_a_policy_decides_what_is_kept_and_not_the_gradient(policy, kept):
    f = jax.checkpoint(layers, policy=policy)
    origins = [origin for _, origin in saved_residuals(f, W, X) if "argument" not in origin]
    assert sorted(origin.split(" from ")[0].split()[-1] for origin in origins) == kept
    assert_close(jax.grad(f, (0, 1))(W, X), jax.grad(layers, (0, 1))(W, X))


def test_print_saved_residuals_names_arguments_and_lines(capsys):
    print_saved_residuals(lambda x: jnp.sin(x) * x, X)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("f32[4] from the argument x", "output of cos from", "test_checkpoint.py"))


def test_checkpoint_lowers_temporary_memory():
    def temporary_bytes(wrap):
        step = wrap(lambda h, _: (jnp.sin(jnp.sin(jnp.sin(jnp.sin(h)))), None))
        gradient = jax.jit(jax.grad(lambda h: lax.scan(step, h, length=50)[0].sum()))
        return gradient.lower(np.ones(1000, "f4")).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jax.checkpoint) < 0.4 * temporary_bytes(lambda f: f)


def test_static_arguments_need_not_be_hashable():
    f = jax.checkpoint(lambda x, options: x ** options["power"], static_argnums=1)
    assert jax.grad(f)(2.0, {"power": 3}) == 12


def test_a_print_is_not_repeated():
    seen = []
    jax.jit(jax.grad(jax.checkpoint(lambda x: jax.debug.callback(seen.append, x) or jnp.sin(x))))(1.0)
    jax.effects_barrier()
    assert len(seen) == 1
