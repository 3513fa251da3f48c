"""Indices into refs. They are those of arrays, except that what is known to be out of range is refused."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax._core.types import AnyRef, Shape
from mini_jax._ops.index_parsing import Index, Slice, parse_index


class RefIndexError(IndexError, ValueError):
    """An index that does not fit its ref. Arrays raise the one class for that, and JAX's refs the other."""


def parse_ref_index(shape: Shape, index: Any, title: Callable[[], str]) -> Index:
    """`parse_index`, where a `Slice` from 0 or a traced start may be longer than its axis, for use with a mask."""
    index = index.indices if isinstance(index, NDIndexer) else index
    try:
        return parse_index(shape, index, strict=True)
    except IndexError as error:
        named = RefIndexError(f"In an index into {title()}: {error.args[0]}")
        vars(named).update(vars(error))  # The message has the user's line already.
        raise named from None


class NDIndexer:
    """An index in normal form: for each axis of `shape`, a `Slice`, an integer or an integer array."""

    def __init__(self, indices: tuple, shape: Shape, int_indexer_shape: Shape) -> None:
        self.indices, self.shape, self.int_indexer_shape = indices, shape, int_indexer_shape

    @staticmethod
    def _parse(items: tuple, shape: Shape) -> Index:
        """Parses an index for its layout alone, to which only the shapes of its arrays matter."""
        outlines = [np.zeros(x.shape, int) if isinstance(x, AnyRef) or np.ndim(x) else x for x in items]
        return parse_ref_index(shape, tuple(outlines), lambda: f"the shape {shape}")

    @classmethod
    def from_indices_shape(cls, indices: Any, shape: Shape) -> "NDIndexer":
        """Returns the normal form of what stands between the brackets of `ref[...]`, for a ref of this shape."""
        items, shape = indices if isinstance(indices, tuple) else (indices,), tuple(shape)
        picks = [x for x in items if x is not ... and not isinstance(x, slice | Slice)]
        if any(x is None or np.issubdtype(getattr(x, "dtype", type(x)), bool) for x in picks):
            raise ValueError("An NDIndexer has one entry for each axis, so it cannot hold None or a boolean mask.")
        if len(picks) > 1 and any(isinstance(x, AnyRef) for x in picks):
            raise NotImplementedError("A ref can be part of an NDIndexer only beside slices; read it with ref[...].")
        parsed, remaining = cls._parse(items, shape), iter(picks)
        normal = [
            Slice(0 if start is None else start, span.size, span.step) if span else next(remaining)
            for span, start in zip(parsed.layout.spans, parsed.starts)
        ]
        return cls(tuple(normal), shape, parsed.layout.picked)

    def get_indexer_shape(self) -> Shape:
        """Returns the shape of the elements that the index names."""
        return self._parse(self.indices, self.shape).layout.shape

    def __repr__(self) -> str:
        return f"NDIndexer(indices={self.indices}, shape={self.shape}, int_indexer_shape={self.int_indexer_shape})"
