"""The private names that JAX's pickles refer to, in JAX 0.10 and before."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax._core import dtypes
from mini_jax._core.array import ArrayImpl, narrowed, restore, to_array
from mini_jax._sharding.partition_spec import UNCONSTRAINED, PartitionSpec
from mini_jax._sharding.shardings import NamedSharding
from mini_jax.compat._recognising import Recognising
from mini_jax.numpy import _sets
from mini_jax.numpy.linalg import _factorizations, _systems
from mini_jax.random._generators import GENERATORS, Generator
from mini_jax.random._keys import KeyType, is_typed, key_dtype


def _array(make: Callable, args: tuple, contents: tuple, details: dict[str, Any]) -> ArrayImpl:
    """The first three are how NumPy pickles the value."""
    value: np.ndarray = make(*args)
    value.__setstate__(contents)
    return narrowed(value, dtypes.as_dtype(value.dtype), details.get("weak_type", False))


class _BuiltIn(str):
    """Stands for one function of a generator that comes with JAX, such as `threefry_split`, and can be called."""

    def __call__(self, *args: Any) -> Any:
        (field,) = [field for field in ("seed", "split", "random_bits", "fold_in") if self.endswith(field)]
        name = self.removesuffix(field).strip("_")
        generator = GENERATORS["threefry2x32" if name == "threefry" else name]
        return getattr(generator, field)(to_array(args[0]), *args[1:])


class _Generator(metaclass=Recognising):
    _recognises = staticmethod(lambda x: isinstance(x, Generator))

    def __new__(cls, *fields: Any) -> Any:
        generator = Generator(*fields)
        if not isinstance(generator.seed, _BuiltIn):
            return generator
        (ours,) = [each for each in GENERATORS.values() if each.tag == generator.tag]
        return ours


class _KeyType(KeyType, metaclass=Recognising):
    """Pickle makes the object before it says which dtype that is, so it can only equal the one instance."""

    _recognises = staticmethod(lambda x: isinstance(x, KeyType))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(key_dtype(state["_impl"])))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeyType) and other._impl == self._impl

    def __hash__(self) -> int:
        return hash(key_dtype(self._impl))


class _Keys(ArrayImpl, metaclass=Recognising):
    """Pickle makes the object before it has the data, and then it becomes an ordinary array."""

    __slots__ = ()
    _recognises = staticmethod(is_typed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtype, words = key_dtype(state.get("_impl") or state["impl"]), np.asarray(state["_base_array"])
        keys = restore(words, dtype, False)
        for name in ("aval", *ArrayImpl.__slots__):
            setattr(self, name, getattr(keys, name))
        self.__class__ = ArrayImpl  # type: ignore[assignment]


def _spec(partitions: tuple, unreduced: Any = (), reduced: Any = ()) -> PartitionSpec:
    return PartitionSpec(*partitions, unreduced=unreduced, reduced=reduced)


class _Unconstrained:
    def __new__(cls) -> Any:
        return UNCONSTRAINED


_NAMES: dict[str, Any] = {
    "_reconstruct_array": _array,
    "reconstruct_device_array": _array,
    "PRNGImpl": _Generator,
    "KeyTy": _KeyType,
    "PRNGKeyArray": _Keys,
    "PRNGKeyArrayImpl": _Keys,
    "unpickle_pspec": _spec,
    "_get_default_unconstrained": _Unconstrained,
    "UnconstrainedSingleton": _Unconstrained,
    "_UnconstrainedPartitionSingleton": _Unconstrained,
    "_unpickle_named_sharding": lambda mesh, spec, kind, *_: NamedSharding(mesh, spec, memory_kind=kind),
    **{name: getattr(_factorizations, name) for name in ("EigResult", "EighResult", "QRResult", "SVDResult")},
    **{f"_Unique{name}Result": getattr(_sets, f"Unique{name}Result") for name in ("All", "Counts", "Inverse")},
    "SlogdetResult": _systems.SlogdetResult,
}


def find(name: str) -> Any:
    """Returns what stands for a name in any of the modules that `_alias.py` makes up, or None."""
    is_generator = name.endswith(("_seed", "_split", "_random_bits", "_fold_in"))
    return _BuiltIn(name) if is_generator else _NAMES.get(name)
