"""The pattern of many steps of a loop from that of one, in a number of products that grows as their logarithm."""

from typing import NamedTuple

import numpy as np

from mini_jax.experimental.sparse._derivatives.patterns import Matrix, check_entries, diagonal, product, stacked

_SAMPLES, _SAMPLED_STEPS = 16, 4096


class Steps(NamedTuple):
    """Some steps of a loop.

    The rows of `matrix` are the carry and then each step's results. Its columns are the constants, the carry and then
    each step's inputs.
    """

    matrix: Matrix
    consts: int
    carry: int

    def then(self, later: "Steps") -> "Steps":
        inputs = later.matrix.shape[1] - self.consts - self.carry
        own = self.matrix.copy()
        own.resize(own.shape[0], width := own.shape[1] + inputs)
        handed_on = stacked([diagonal(self.consts, width), own[: self.carry], diagonal(inputs, width, width - inputs)])
        after = product(later.matrix, handed_on)
        return self._replace(matrix=stacked([after[: self.carry], own[self.carry :], after[self.carry :]]))

    def _check_spread(self, count: int) -> None:
        """Follows a few elements of the carry back, to refuse a pattern that fills in before it is worked out."""
        if self.carry == 0:
            return
        step = self.matrix[: self.carry, self.consts : self.consts + self.carry]
        reach = step[np.linspace(0, self.carry - 1, _SAMPLES + 2, dtype=int)[1:-1]]
        for _ in range(min(count - 1, _SAMPLED_STEPS)):
            if (further := reach @ step).nnz <= reach.nnz or further.nnz == _SAMPLES * self.carry:
                return check_entries(further.nnz / _SAMPLES * self.carry)
            reach = further
            check_entries(reach.nnz / _SAMPLES * self.carry)

    def repeated(self, count: int) -> "Steps":
        """Returns these steps taken at least once."""
        self._check_spread(count)
        total = self
        for bit in f"{count:b}"[1:]:
            total = total.then(total)
            total = total.then(self) if bit == "1" else total
        return total

    def any_number(self) -> "Steps":
        """Returns the union over all numbers of steps, none included, of a loop with neither inputs nor results."""
        total = self._replace(matrix=self.matrix + diagonal(self.carry, self.matrix.shape[1], self.consts))
        total._check_spread(_SAMPLED_STEPS)
        while (longer := total.then(total)).matrix.nnz > total.matrix.nnz:
            total = longer
        return total
