"""Reading and writing files, bytes and text. NumPy does the work, once, at the time of the call or the trace."""

import functools
import io
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, for_numpy
from mini_jax._core.typing import DTypeLike
from mini_jax.numpy._conversion import asarray

__all__ = ["frombuffer", "fromfile", "fromiter", "fromstring", "load", "save", "savez"]


def _labelled(data: Any) -> Any:
    """The .npy format has no code for fp8, int4 and the like, so they become records whose one field names the type."""
    value = np.asanyarray(for_numpy(data))
    if value.dtype.name == "bfloat16" or value.dtype.name not in dtypes.ML_DTYPE_NAMES:
        return value
    return value.view([(value.dtype.name, "V1")])


def _unlabelled(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype == "V2":
            return value.view(dtypes.as_dtype("bfloat16"))
        for name in value.dtype.names or ():
            if name in dtypes.ML_DTYPE_NAMES and value.dtype == [(name, "V1")]:
                return value.view(dtypes.as_dtype(name))
    return value


def save(file: Any, arr: Any, allow_pickle: bool = True) -> None:
    """Writes an array in NumPy's .npy format. bfloat16, fp8 and int4 are stored as raw bytes that `load` recognises."""
    np.save(file, _labelled(arr), allow_pickle=allow_pickle)


def savez(file: Any, *args: Any, allow_pickle: bool = True, **kwds: Any) -> None:
    """Writes arrays to one .npz archive, under their keywords or as arr_0, arr_1 and so on."""
    refusal = {} if allow_pickle else {"allow_pickle": False}  # Older NumPy would store it as one more array.
    np.savez(file, *map(_labelled, args), **{name: _labelled(x) for name, x in kwds.items()}, **refusal)


def _read(read: Callable[[], Any], contents: Callable[[], bytes]) -> Any:
    """NumPy and JAX write float8_e5m2 with the code "<f1", which they then refuse to read."""
    try:
        return _unlabelled(read())
    except ValueError as error:
        if "'<f1'" not in str(error):
            raise
    return np.load(io.BytesIO(contents().replace(b"'<f1'", b"'|V1'", 1))).view(dtypes.as_dtype("float8_e5m2"))


class _Archive(np.lib.npyio.NpzFile):
    def __getitem__(self, key: str) -> Any:
        member = f"{key.removesuffix('.npy')}.npy"
        return _read(functools.partial(super().__getitem__, key), lambda: self.zip.read(member))  # type: ignore[union-attr]


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the array in a .npy file, or a mapping from names to NumPy arrays for a .npz archive.

    It takes the options of `numpy.load`. Pairs of raw bytes are read as bfloat16. Whatever an `Array` cannot hold stays
    a NumPy array: text, records, and the unnamed bytes as which NumPy stores int4 and most of fp8 (use `.view(dtype)`).
    """
    start = file.tell() if hasattr(file, "read") else None

    def contents() -> bytes:
        if start is None:
            with open(file, "rb") as opened:
                return opened.read()
        file.seek(start)
        return file.read()

    value = _read(lambda: np.load(file, *args, **kwargs), contents)
    if isinstance(value, np.lib.npyio.NpzFile):
        value.__class__ = _Archive
    holds_numbers = isinstance(value, np.ndarray) and dtypes.is_supported(value.dtype)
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
    return asarray(np.fromiter(map(for_numpy, iter), dtypes.requested(dtype, "fromiter"), count))
