"""Hermitian eigenproblems by spectral divide and conquer (Nakatsukasa and Higham, 2013), which is mostly products.

The sign of a shifted block gives a projector onto the eigenvectors below the shift. In a basis of its range and of the
rest, the block falls into two. XLA needs static shapes, so a block is worked on in the least window that holds it.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax.lax._length import length, yardstick
from mini_jax.lax.linalg._matrices import adjoint, cast, diagonal, epsilon, hermitian_part, identity, product, real
from mini_jax.lax.linalg._qdwh import qdwh
from mini_jax.lax.linalg._qr import qr

LARGEST_UNDIVIDED = 256  # The size up to which Jacobi's method is the quicker on a TPU, as in JAX.
_COUPLING = 20  # A split may drop this many times epsilon of the whole matrix's norm, or it is tried again.


class _State(NamedTuple):
    matrix: Array  # In the basis found so far. Only its diagonal blocks are kept up to date.
    basis: Array
    blocks: Array  # A stack of the start and the size of each block that is not yet diagonal.
    waiting: Array  # The number of those.
    step: Array


def _noise(like: Array, seed: Array) -> Array:
    """Returns a matrix of values in [-1, 1) without structure, by hashing their positions."""
    bits = ops.reshape(ops.iota(dtypes.uint32, [like.size]), like.shape) + ops.convert(seed, dtypes.uint32) * 0x3C6EF35F
    for factor in (0x7FEB352D, 0x2C1B3C6D, 0x297A2D39):
        bits = (bits ^ (bits >> 15)) * factor
    return cast(ops.convert(bits >> 8, dtypes.float32) * 2.0**-23 - 1, like)


def _centred(block: Array, size: Array, inside: Array) -> Array:
    for _ in range(2):  # The second round removes what rounding left of a mean that is far larger than the spread.
        mean = ops.reduce_sum(diagonal(block), [0]) / cast(size, block)
        block = block - ops.select(inside, identity(block) * mean, 0)
    return block


def _split(block: Array, size: Array, step: Array, tolerance: Array) -> tuple[Array, Array, Array]:
    """Returns a basis, the block in it, and the size of the first of its two parts: `size` if the split failed."""
    rows, columns = (ops.iota(dtypes.int32, block.shape, axis) for axis in (0, 1))
    inside = (rows < size) & (columns < size)
    centred = _centred(block, size, inside)
    centred = centred / cast(yardstick(length(centred, [0, 1])), block)
    # There are eigenvalues further than this from their mean on both sides. Each try shifts differently, since one at
    # the shift has no sign.
    reach = length(centred, [0, 1]) / cast(size, tolerance)
    shift = reach * ((cast(step + 1, tolerance) * (math.sqrt(5) - 1) / 2) % 1 - 0.5)
    signs = qdwh(centred + identity(block) * ops.select(inside, cast(-shift, block), 1))[0]
    projector = ops.select(inside, (identity(block) - signs) * 0.5, 0)
    rank = ops.convert(ops.reduce_sum(real(diagonal(projector)), [0]) + 0.5, dtypes.int32)

    def refine(_: Array, basis: Array) -> Array:  # Reflections leave the padding's rows and columns alone.
        return qr(ops.select(columns < rank, product(projector, basis), 0))[0]

    basis = lax.fori_loop(0, 2, refine, _noise(block, step))
    turned = hermitian_part(product(adjoint(basis), block, basis))
    coupling = length(ops.select((rows < rank) & (columns >= rank), turned, 0), [0, 1])
    is_split = (coupling <= tolerance) & (rank > 0) & (rank < size)
    return (
        ops.select(is_split, basis, identity(block)),
        ops.select(is_split, turned, block),
        ops.select(is_split, rank, size),
    )


def _work_on_block(width: int, jacobi: Callable, noise_floor: Array, state: _State) -> _State:
    """Splits or diagonalises the block on top of the stack, in a window of this width."""
    top, n = state.waiting - 1, len(state.matrix)
    start, size = state.blocks[top]
    corner = ops.min(start, n - width)
    positions = ops.iota(dtypes.int32, [width])
    # The block is brought to the window's top left corner, and taken back afterwards.
    there, back = (positions + (start - corner)) % width, (positions - (start - corner)) % width
    inside = (positions < size)[:, None] & (positions < size)
    window = lax.dynamic_slice(state.matrix, (corner, corner), (width, width))[there][:, there]
    block, nothing = ops.select(inside, window, 0), ops.full_like(size, 0)
    if width <= LARGEST_UNDIVIDED:
        basis, values = jacobi(block)
        block, parts = identity(block) * cast(values, block), (nothing, nothing)
    else:

        def split() -> tuple:
            basis, turned, first = _split(block, size, state.step, _COUPLING * noise_floor)
            return basis, turned, (first, size - first)

        is_diagonal = length(block - identity(block) * block, [0, 1]) <= noise_floor
        basis, block, parts = lax.cond(is_diagonal, lambda: (identity(block), block, (nothing, nothing)), split)
    basis, window = (ops.select(inside, x, y)[back][:, back] for x, y in ((basis, identity(block)), (block, window)))
    vectors = product(lax.dynamic_slice_in_dim(state.basis, corner, width, 1), basis)
    blocks, count = state.blocks, top
    for begin, part in zip((start, start + parts[0]), parts):
        blocks, count = blocks.at[count].set(ops.stack([begin, part], 0)), count + cast(part > 1, count)
    return _State(
        lax.dynamic_update_slice(state.matrix, window, (corner, corner)),
        lax.dynamic_update_slice_in_dim(state.basis, vectors, corner, 1),
        blocks,
        count,
        state.step + 1,
    )


def divide_and_conquer(a: Array, jacobi: Callable[[Array], list[Array]]) -> list[Array]:
    """Returns a matrix's eigenvectors, its ascending eigenvalues, and a status that is 0 on success.

    `jacobi` gives the first two for a small matrix, in such an order that padding with zeros stays at the end.
    """
    n, unit = len(a), yardstick(ops.reduce_max(ops.abs(a), [0, 1]))
    a, widths = a / cast(unit, a), [n]
    while widths[-1] > LARGEST_UNDIVIDED:  # A little over half, since splits are seldom even.
        widths.append(max(widths[-1] * 9 // 16 // 8 * 8, LARGEST_UNDIVIDED))
    noise_floor = length(a, [0, 1]) * epsilon(a)
    workers = [functools.partial(_work_on_block, width, jacobi, noise_floor) for width in widths]

    def step(state: _State) -> _State:
        size = state.blocks[state.waiting - 1, 1]
        return lax.switch(sum(cast(size <= width, size) for width in widths) - 1, workers, state)

    one = ops.scalar(1, dtypes.int32)
    state = _State(a, identity(a), ops.full((n, 2), 0, dtypes.int32).at[0, 1].set(n), one, one)
    state = lax.while_loop(lambda state: (state.waiting > 0) & (state.step < 2 * n), step, state)
    values, order = ops.sort([real(diagonal(state.matrix)), ops.iota(dtypes.int32, [n])], 0)
    return [state.basis[:, order], values * unit, state.waiting]
