"""The program that computes a Jacobian's entries from the products that a colouring asks for."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero
from mini_jax._ops.families import batch_at
from mini_jax._transforms.batching import Axis, batch
from mini_jax._transforms.jvp import jvp
from mini_jax._transforms.partial_eval import linearize
from mini_jax._transforms.transpose import backward_pass
from mini_jax.experimental.sparse._derivatives.colouring import Colouring
from mini_jax.experimental.sparse._derivatives.facts import Facts
from mini_jax.experimental.sparse._derivatives.guards import Guard, Value
from mini_jax.experimental.sparse._derivatives.patterns import Matrix

# Seeds of up to so many elements are constants of the program, and larger ones are made in each call.
_LARGEST_STORED = 2**22


class Function(NamedTuple):
    """A program from other values and then inputs, to outputs and then auxiliary results."""

    program: ClosedJaxpr
    num_inputs: int
    num_outputs: int

    @property
    def inputs(self) -> list[ShapedArray]:
        return self.program.in_avals[len(self.program.in_avals) - self.num_inputs :]

    @property
    def outputs(self) -> list[ShapedArray]:
        return self.program.out_avals[: self.num_outputs]

    def at(self, args: Sequence[Any]) -> tuple[Callable, list[Array]]:
        """Returns the function of the inputs alone, and those, given all of the program's arguments."""
        others, inputs = cut(args, len(args) - self.num_inputs)
        return functools.partial(self.program, *others), inputs

    def derivative(self) -> ClosedJaxpr:
        """Returns the program from the arguments and the inputs' tangents to the outputs' tangents."""

        def push(*args: Array) -> list[Array]:
            primals, tangents = cut(args, len(self.program.in_avals))
            return list(map(ops.instantiate, jvp(*self.at(primals), tangents)[1][: self.num_outputs]))

        return without_dead_code(trace_to_jaxpr(push, self.program.in_avals + self.inputs))[0]


def _each(fun: Callable, seeds: Sequence[Array], count: int) -> list[Array]:
    results, dims = batch(lambda *xs: list(map(ops.instantiate, fun(*xs))), Axis(None, count), seeds, [0] * len(seeds))
    return [batch_at(x, dim, count) for x, dim in zip(results, dims)]


def _products(function: Function, counts: tuple[int, int], *args: Array) -> list[Array]:
    """From the arguments and the seeds to the auxiliary results, and the forward and the reverse products."""
    primals, forward, reverse = cut(args, len(function.program.in_avals), function.num_inputs)
    fun, inputs, aux = *function.at(primals), []

    def outputs_of(*xs: Array) -> list[Array]:
        outputs, rest = cut(fun(*xs), function.num_outputs)
        aux.extend(state.trace.unpair(rest)[0])
        return outputs

    if not counts[1]:
        pushed = _each(lambda *seeds: jvp(outputs_of, inputs, seeds)[1], forward, counts[0])
        return [*aux, *pushed]
    _, nonzero, linear = linearize(outputs_of, inputs, "a sparse derivative")
    pushed = _each(
        lambda *seeds: merge(nonzero, map(Zero, omit(nonzero, function.outputs)), linear(*seeds)), forward, counts[0]
    )
    pulled = _each(
        lambda *seeds: backward_pass(linear.jaxpr, linear.consts, pick(nonzero, seeds))[0], reverse, counts[1]
    )
    return [*aux, *pushed, *pulled]


def _seeds(colours: np.ndarray, count: int, avals: Sequence[ShapedArray]) -> list[Value]:
    """Returns, for each array, the stack of its parts of the sums of the unit vectors of each colour."""
    seeds = []
    for aval, own in zip(avals, np.split(colours, _starts(avals)[1:])):
        stack = aval.with_dim(0, count)
        if stack.size <= _LARGEST_STORED:
            seed: Array = from_numpy(
                (own == np.arange(count)[:, None]).reshape(stack.shape), aval.dtype, aval.weak_type
            )
        else:  # Without the fence, XLA makes each element again for every neighbour that reads it.
            chosen = ops.eq(from_numpy(own.reshape(aval.shape), dtypes.int32), ops.iota(dtypes.int32, stack.shape, 0))
            seed = ops.fence(ops.convert(chosen, aval.dtype, aval.weak_type))
        seed = ops.typed_like(seed, stack)
        seeds.append(Value(seed, None, ops.ne(seed, 0)))
    return seeds


def _starts(avals: Sequence[ShapedArray]) -> np.ndarray:
    return np.cumsum([0, *[aval.size for aval in avals]], dtype=np.int64)


def _places(avals: Sequence[ShapedArray], count: int, colours: np.ndarray, elements: np.ndarray) -> np.ndarray:
    """Returns where elements of the arrays of these types lie among their products, laid end to end."""
    starts = _starts(avals)
    leaf = np.searchsorted(starts, elements, "right") - 1
    return (count - 1) * starts[leaf] + colours * np.diff(starts)[leaf] + elements


def _blocks(function: Function, pattern: Matrix, colouring: Colouring) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the coordinates of the entries for each output and input, and their places among the products."""
    (forward, reverse), by_row = colouring.counts, colouring.by_row
    entries, inputs, outputs = pattern.tocoo(), function.inputs, function.outputs
    rows, columns = entries.row, entries.col
    places = _places(outputs, forward, colouring.columns[columns], rows)
    mirrored = colouring.rows[rows[by_row]], columns[by_row]
    if colouring.is_symmetric:
        places[by_row] = _places(outputs, forward, *mirrored)
    else:
        places[by_row] = forward * pattern.shape[0] + _places(inputs, reverse, *mirrored)
    blocks = []
    for (out, top), (x, left) in itertools.product(zip(outputs, _starts(outputs)), zip(inputs, _starts(inputs))):
        first, last = pattern.indptr[[top, top + out.size]]
        own = first + np.flatnonzero((columns[first:last] >= left) & (columns[first:last] < left + x.size))
        coordinates = np.empty((len(own), out.ndim + x.ndim), np.int32)
        for axes, aval, flat in [
            (slice(out.ndim), out, rows[own] - top),
            (slice(out.ndim, None), x, columns[own] - left),
        ]:
            if aval.ndim and len(own):
                coordinates[:, axes] = np.transpose(np.unravel_index(flat, aval.shape))
        blocks.append((coordinates, places[own]))
    return blocks


def entries_program(function: Function, pattern: Matrix, colouring: Colouring) -> tuple[ClosedJaxpr, list[Array]]:
    """Returns the program from the arguments to each block's values and the auxiliary results, and the coordinates."""
    counts, blocks = colouring.counts, _blocks(function, pattern, colouring)
    counts = (counts[0] or int(not counts[1]), counts[1])  # The auxiliary results need a pass even if no entry does.

    def entries(*args: Array) -> list[Array]:
        seeds = _seeds(colouring.columns, counts[0], function.inputs)
        seeds += _seeds(colouring.rows, counts[1], function.outputs) if counts[1] else []
        avals = [x.aval for x in (*args, *[seed.array for seed in seeds])]
        program = without_dead_code(trace_to_jaxpr(functools.partial(_products, function, counts), avals))[0]
        results = Guard().run(program, [*[Value(x, Facts()) for x in args], *seeds])
        aux, products = cut(
            [x.array for x in results],
            len(program.out_avals) - function.num_outputs - function.num_inputs * bool(counts[1]),
        )

        @functools.cache
        def table(dtype: Any) -> Array:
            # Fused with the reshape or the gather, a stencil would be computed one element at a time.
            parts = [ops.reshape(ops.fence(ops.convert(x, dtype)), (x.size,)) for x in products if x.size]
            return ops.fence(ops.concatenate(parts)) if len(parts) > 1 else parts[0]

        def read(places: np.ndarray, dtype: Any) -> Array:
            if not len(places):
                return ops.full((0,), 0, dtype)
            indices = from_numpy(places[:, None], ops.index_dtype(table(dtype).size))
            return ops.gather(table(dtype), indices, ops.GatherDimensionNumbers((), (0,), (0,)), (1,))

        types = [out.dtype for out in function.outputs for _ in function.inputs]
        return [*[read(places, dtype) for (_, places), dtype in zip(blocks, types)], *aux]

    program = without_dead_code(trace_to_jaxpr(entries, function.program.in_avals))[0]
    return program, [from_numpy(coordinates, dtypes.int32) for coordinates, _ in blocks]
