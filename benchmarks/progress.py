"""What a progress bar adds to a loop that takes a second. Run it on an idle machine; the target is under 5%."""

import contextlib
import io
import time
from collections.abc import Callable

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

LOOPS: dict[str, tuple[Callable, jax.Array]] = {
    "a scalar": (lambda i, x: jnp.sin(x) + 1, jnp.float32(0)),
    "1,000 elements": (lambda i, x: jnp.sin(x) + 1, jnp.zeros(1000)),
    "a matrix product": (lambda i, x: jnp.tanh(x @ x), jnp.eye(200)),
}


def timer(body: Callable, start: jax.Array, steps: int, progress: bool) -> Callable[[], float]:
    loop = jax.jit(lambda x: lax.fori_loop(0, steps, body, x, progress=progress))

    def seconds() -> float:
        with contextlib.redirect_stderr(io.StringIO()):
            begin = time.perf_counter()
            loop(start).block_until_ready()
            return time.perf_counter() - begin

    seconds()
    return seconds


if __name__ == "__main__":
    for name, (body, start) in LOOPS.items():
        steps = 100
        while (taken := timer(body, start, steps, False)()) < 0.1:
            steps *= 8
        steps = int(steps / taken)
        timers = [timer(body, start, steps, progress) for progress in (False, True)]
        plain, shown = map(min, zip(*[[seconds() for seconds in timers] for _ in range(5)]))
        print(f"{name}: {steps:,} steps take {plain:.3f} s, and {shown:.3f} s with a bar ({shown / plain - 1:+.1%})")
