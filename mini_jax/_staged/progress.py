"""Progress bars for compiled loops."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core.types import ShapedArray
from mini_jax._staged.callbacks import DebugEffect, debug_callback_p
from mini_jax._staged.loop import emit_loop

MOST_UPDATES = 100


@functools.cache
def bar_class() -> Any:
    """Returns tqdm's widget in a notebook that has widgets, and otherwise its text bar."""
    return importlib.import_module("tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm").tqdm


class _Reporter:
    """The callback that is told how many steps are done, and hands that number back."""

    __name__ = "A progress bar"

    def __init__(self, label: str, last: int, total: int) -> None:
        self.open = functools.partial(bar_class(), desc=label, total=total, miniters=1)
        self.last, self.total = last, total
        self.bar: Any = None

    def __call__(self, values: Sequence[np.ndarray], out_avals: Sequence[ShapedArray]) -> list[np.ndarray]:
        done, bar = int(values[0]), self.bar
        # Under `shard_map` every device reports, and an interrupted run leaves its bar open.
        if done == 0 and (bar is None or bar.n):
            if bar is not None:
                bar.close()
            bar = self.bar = self.open()
        if bar is not None and done >= self.last:
            self.bar = None
            bar.update(self.total - bar.n)
            bar.close()
        elif bar is not None and done > bar.n:
            bar.update(done - bar.n)
        return [np.array(values[0])]


def emit_with_progress(
    emit: Emitter,
    state: Sequence[Value],
    advance: Callable[..., Sequence[Value]],
    stride: int,
    limit: int,
    label: str,
    total: int,
    ordered: bool,
) -> list[Value]:
    """Writes a loop that advances the count `state[0]` by `stride` until `limit`, and reports it now and then.

    It is a loop of loops, since a test or a callback in the body would make a short body many times slower.
    The few steps from `limit` to `total`, which the caller unrolls, are reported with the last stretch.
    """
    reporter, stretch = _Reporter(label, limit, total), -(-limit // (stride * MOST_UPDATES)) * stride
    emit.module.reports_progress = True

    def report(count: Value) -> Value:
        # The loop goes on with the count that comes back, which keeps the reports in step with the work.
        params = {"callback": reporter, "effect": DebugEffect()}
        return debug_callback_p.lower(emit, [count.aval], count, **params)[0]

    def below(end: Value) -> Callable[..., Value]:
        return lambda count, *_: emit.apply(ops.lt, count, end)

    def one_stretch(count: Value, *rest: Value) -> list[Value]:
        end = emit.apply(lambda i: ops.add(i, ops.min(ops.sub(limit, i), stretch)), count)
        count, *others = emit_loop(emit, [count, *rest], below(end), advance, ordered)
        return [report(count), *others]

    start = [report(state[0]), *state[1:]]
    last = emit.constant(limit, state[0].aval.dtype)
    return emit_loop(emit, start, below(last), one_stretch, ordered)
