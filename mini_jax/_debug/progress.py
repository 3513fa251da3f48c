"""Progress bars for compiled loops."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray
from mini_jax._staged.callbacks import DebugEffect, debug_callback_p
from mini_jax._staged.control_flow.while_loop import while_flat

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


class Progress(NamedTuple):
    """The parameter of a scan that shows a bar."""

    label: str

    def backward(self) -> "Progress":
        return Progress(f"{self.label} (backward)")

    def loop(self, advance: Callable, state: Sequence[Array], stride: int, limit: int, total: int) -> list[Array]:
        """Advances the count `state[0]` by `stride` until `limit`, and reports it now and then.

        It is a loop of loops, since a test or a callback in the body would make a short body many times slower.
        The few steps from `limit` to `total`, which the caller unrolls, are reported with the last stretch.
        """
        reporter, stretch = _Reporter(self.label, limit, total), -(-limit // (stride * MOST_UPDATES)) * stride

        def reported(count: Array, *rest: Array) -> list[Array]:
            # The loop goes on with the count that comes back, which keeps the reports in step with the work.
            params = {"callback": reporter, "results": (count.aval,), "effect": DebugEffect(), "vmap_method": None}
            return [*debug_callback_p.bind(count, **params), *rest]

        def one_stretch(*state: Array) -> list[Array]:
            end = ops.add(state[0], ops.min(ops.sub(limit, state[0]), stretch))
            return reported(*while_flat(lambda count, *_: ops.lt(count, end), advance, state))

        return while_flat(lambda count, *_: ops.lt(count, limit), one_stretch, reported(*state))
