import gc
import os
import signal

import pytest
from support import run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._base.context import QUIET

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs POSIX.")
PLACES = {
    "host kernel": lambda interrupt: QUIET.copy().run(interrupt),
    "eager grad": lambda interrupt: jax.grad(lambda x: (interrupt(), x * 2)[1])(1.0),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_signal_handler_computes(place):
    x, seen = jnp.arange(3.0), []

    def handler(*_):
        seen.append((float(x.mean()), float(jax.jit(jnp.sum)(x))))

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        PLACES[place](lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert set(seen) == {(1, 3)}


@pytest.mark.parametrize("place", PLACES)
def test_a_finalizer_computes(place):
    x, seen = jnp.arange(3.0), []

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            seen.append(float(x.mean()))

    def collect():
        Cycle()
        gc.collect(0)

    PLACES[place](collect)
    assert set(seen) == {1}


FORK = """
import os, signal, sys, numpy as np, mini_jax as jax, mini_jax.numpy as jnp
small, large, device = jnp.ones(3) + 1, jnp.asarray(np.ones((300, 300), np.float32)), jax.devices()[0]
square = jax.jit(lambda x: (x @ x).sum())
{}
if not os.fork():
    signal.alarm(60)
    for work in (
        lambda: (small + 1).sum(),
        lambda: np.asarray(jnp.asarray(np.asarray(large))).sum(),
        lambda: square(small),
        lambda: square(large),
        lambda: square(jax.device_put(small, device)),
    ):
        try:
            print(int(work()))
        except RuntimeError as error:
            print("spawn" in str(error) and "fork" in str(error) and "refused")
    sys.exit()
print(os.wait()[1], int(square(small)))
"""


@pytest.mark.parametrize(
    ("before", "compiled"), [("", "12 27000000"), ("for x in [small, large] * 2: square(x)", "refused refused")]
)
def test_a_forked_child_works_or_says_why_not(before, compiled):
    done = run_python(code=FORK.format(before))
    assert " ".join(done.stdout.split()) == f"9 90000 {compiled} refused 0 12", done.stderr


FORK_AT_ONCE = """
import os, signal, mini_jax as jax, mini_jax.numpy as jnp
for _ in range(8):  # Each starts its own client, and forks while the others keep the cores busy.
    if not os.fork():
        x = jnp.ones(3)
        if not os.fork():
            signal.alarm(60)
            os._exit(int(jax.jit(jnp.sum)(x)))
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]) % 256)
print(*[os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(8)])
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="It needs Linux.")
def test_a_fork_just_after_the_client_has_started():
    assert run_python(code=FORK_AT_ONCE).stdout.split() == ["3"] * 8
