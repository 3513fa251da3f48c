"""Reading and writing files, bytes and text. NumPy does the work, once, at the time of the call or the trace."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.context import state
from mini_jax._core.typing import DTypeLike
from mini_jax.numpy._conversion import asarray

__all__ = ["frombuffer", "fromfile", "fromiter", "fromstring", "load", "save", "savez"]


def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    """Writes an array in NumPy's .npy format, which stores bfloat16 as pairs of bytes that `load` recognises."""
    np.save(file, arr, allow_pickle=allow_pickle)


def savez(file: Any, *args: Any, allow_pickle: bool = True, **kwds: Any) -> None:
    """Writes arrays to one .npz archive, under their keywords or as arr_0, arr_1 and so on."""
    refusal = {} if allow_pickle else {"allow_pickle": False}  # Older NumPy would store it as one more array.
    np.savez(file, *args, **kwds, **refusal)


def _with_bfloat16(value: Any) -> Any:
    is_byte_pairs = isinstance(value, np.ndarray) and value.dtype == "V2"
    return value.view(dtypes.as_dtype("bfloat16")) if is_byte_pairs else value


class _Archive(np.lib.npyio.NpzFile):
    def __getitem__(self, key: str) -> Any:
        return _with_bfloat16(super().__getitem__(key))


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the array in a .npy file, or a mapping from names to NumPy arrays for a .npz archive.

    It takes the options of `numpy.load`. Pairs of raw bytes are read as bfloat16. Whatever an `Array` cannot hold stays
    a NumPy array: text, records, and the raw bytes as which fp8 and int4 are stored (`.view(dtype)` restores those).
    """
    value = _with_bfloat16(np.load(file, *args, **kwargs))
    if isinstance(value, np.lib.npyio.NpzFile):
        value.__class__ = _Archive
    holds_numbers = isinstance(value, np.ndarray) and (value.dtype.kind in dtypes.ANY or value.dtype.name == "bfloat16")
    return asarray(value) if holds_numbers else value


def frombuffer(buffer: Any, dtype: DTypeLike = float, count: int = -1, offset: int = 0) -> Array:
    """Returns a copy of raw bytes as a vector. They are read at the width of `dtype` (8 bytes for `float`)."""
    return asarray(np.frombuffer(buffer, _stored_dtype(dtype), count, offset))


def fromstring(string: str, dtype: DTypeLike = float, count: int = -1, *, sep: str) -> Array:
    """Returns the numbers in a text, between which `sep` stands, as a vector."""
    return asarray(np.fromstring(string, _stored_dtype(dtype), count, sep=sep))


def _stored_dtype(spec: Any) -> np.dtype:
    """Returns the dtype of outside data, whose width and byte order must be kept until it has been read."""
    dtypes.as_dtype(spec)  # Teaches NumPy the names of bfloat16 and its like.
    return np.dtype(spec)


def _check_streaming(caller: str, source: str, like: Any) -> None:
    if like is not None and not isinstance(like, Array):
        raise TypeError(f"{caller} returns an Array, so like= must be one or None, not a {type(like).__name__}.")
    if state.trace.stages:
        raise NotImplementedError(
            f"{caller} uses up its {source}, which a traced function would do only once. Call it outside, and pass "
            "the array in."
        )


def fromfile(
    file: Any, dtype: DTypeLike = float, count: int = -1, sep: str = "", offset: int = 0, *, like: Any = None
) -> Array:
    """Returns a file's raw bytes, or with `sep` its text, as a vector. It cannot be called under `jit`."""
    _check_streaming("fromfile", "file", like)
    return asarray(np.fromfile(file, _stored_dtype(dtype), count, sep, offset))


def fromiter(iter: Iterable[Any], dtype: DTypeLike, count: int = -1, *, like: Any = None) -> Array:
    """Returns the items of an iterable as a vector. It cannot be called under `jit`."""
    _check_streaming("fromiter", "iterable", like)
    return asarray(np.fromiter(iter, dtypes.requested(dtype, "fromiter"), count))
