"""Values, types and lines of Triton's IR.

Triton's tensors have sizes that are powers of two. A value of another shape is held in the next larger one, and its
spare lanes may hold anything: they are masked wherever they could reach memory or another lane.
"""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.types import Shape, ShapedArray, is_static
from mini_jax.experimental.pallas._triton.bounds import Bounds, anything, fits
from mini_jax.experimental.pallas._triton.forms import Forms

# A value lives in the registers of one group of threads. Beyond this, compiling takes minutes.
MOST_ELEMENTS = 2**16
_FLOATS = ("float16", "bfloat16", "float32", "float64")


class NeedsLoop(Exception):
    """Says why a kernel cannot be a native one."""


def held_size(size: int) -> int:
    return 1 << (size - 1).bit_length()


def held_shape(shape: Shape) -> Shape:
    return tuple(map(held_size, shape))


def element_type(dtype: Any) -> str:
    if dtypes.kind(dtype) == "b" or (dtypes.kind(dtype) in dtypes.INTEGER and dtypes.bits(dtype) >= 8):
        return syntax.element_type(dtype).removeprefix("u")
    if dtype.name not in _FLOATS:
        raise NeedsLoop(f"It uses the dtype {dtype}, which has no Triton form here.")
    return syntax.element_type(dtype)


def shaped_type(shape: Shape, element: str) -> str:
    if not is_static(*shape) or 0 in shape:
        raise NeedsLoop(f"It has a value of shape {shape}, which is empty or symbolic.")
    if math.prod(held := held_shape(shape)) > MOST_ELEMENTS:
        raise NeedsLoop(
            f"It has a value of shape {shape}, and registers hold {MOST_ELEMENTS} elements. Use smaller blocks."
        )
    return f"tensor<{'x'.join(map(str, held))}x{element}>" if shape else element


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a tensor in the text, with what is known about its elements."""

    name: str
    shape: Shape
    dtype: Any
    bounds: Bounds
    forms: Forms | None = None

    @property
    def aval(self) -> ShapedArray:
        return ShapedArray(self.shape, self.dtype)

    @property
    def type(self) -> str:
        return shaped_type(self.shape, element_type(self.dtype))

    @property
    def held_bytes(self) -> int:
        return math.prod(held_shape(self.shape)) * self.dtype.itemsize

    @property
    def birth(self) -> int:
        return int(self.name[1:].partition("#")[0])

    replace = dataclasses.replace


class Demand(NamedTuple):
    """A value that may pass through shared memory."""

    role: str  # "load", a product's "factor" or "result", or "exchange" between threads.
    value: Value
    loops: tuple[int, ...]
    time: int


class Writer:
    """Writes the body of one kernel, and notes what that needs of the hardware."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.reach = Bounds.exactly(True)  # Whether each step gets to the current line.
        self.loops: tuple[int, ...] = ()  # The time at which each loop around that line began.
        self.largest = 1  # The most elements in a value.
        self.demands: list[Demand] = []
        self.tables: list[tuple[str, Any]] = []  # Constant arrays, each with the name of the pointer to it.
        self._numbers, self._indent = itertools.count(), "    "
        self._written: dict[str, str] = {}
        self._pure: set[str] = set()

    def now(self) -> int:
        """Returns a number that is larger than any before it. Values are named by these."""
        return next(self._numbers)

    def name(self) -> str:
        return f"%{self.now()}"

    def demand(self, role: str, value: Value) -> None:
        self.demands.append(Demand(role, value, self.loops, self.now()))

    def fresh(self, like: Any, name: str | None = None) -> Value:
        """Returns a value of the same shape and dtype, about which nothing is known."""
        shaped_type(like.shape, element_type(like.dtype))
        self.largest = max(self.largest, math.prod(held_shape(like.shape)))
        return Value(name or self.name(), like.shape, like.dtype, anything(like.dtype))

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def define(self, text: str) -> str:
        """Writes an operation without effects, unless the same one is in scope. Returns its result's name."""
        if text not in self._written:
            self._written[text] = self.name()
            self._pure.add(self._written[text])
            self.line(f"{self._written[text]} = {text}")
        return self._written[text]

    def op(self, text: str, shape: Shape, dtype: Any, bounds: Bounds | None = None) -> Value:
        result = self.fresh(ShapedArray(shape, dtype), self.define(text))
        return result if bounds is None else result.replace(bounds=bounds)

    def results(self, text: str, likes: Sequence[Any]) -> list[Value]:
        """Writes an operation that has effects or regions, or the first line of one."""
        head = self.name()
        self.line(f"{head}:{len(likes)} = {text}" if likes else text)
        return [self.fresh(like, f"{head}#{i}") for i, like in enumerate(likes)]

    def constant(self, value: Any, dtype: Any) -> Value:
        element, stored = element_type(dtype), np.asarray(value).astype(dtype)
        if dtypes.kind(stored.dtype) == "f":
            return self.op(f"arith.constant 0x{stored.tobytes()[::-1].hex().upper()} : {element}", (), stored.dtype)
        text = str(stored).lower() if element == "i1" else f"{stored.view(f'i{stored.itemsize}')} : {element}"
        known = Bounds.exactly(stored)
        return self.op(f"arith.constant {text}", (), stored.dtype, known if fits(known, stored.dtype) else None)

    @contextlib.contextmanager
    def region(self, ending: str = "}", isolated: bool = False) -> Iterator[None]:
        """Indents what is written inside. Its values, and changes to `reach` and `loops`, end with it."""
        saved = self._written, self._indent, self.reach, self.loops
        self._written, self._indent = {} if isolated else dict(self._written), self._indent + "  "
        yield
        self._written, self._indent, self.reach, self.loops = saved
        self.line(ending)

    def body(self) -> list[str]:
        """Returns the lines, without those that define what nothing uses."""
        kept, used = [], set()
        for line in reversed(self.lines):
            if (first := line.split()[0]) in used or first not in self._pure:
                kept.append(line)
                used.update(re.findall(r"%\d+", line))
        return kept[::-1]
