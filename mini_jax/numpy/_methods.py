"""Attaches `Array`'s operators and methods: the one place where the core reaches up to this layer."""

from collections.abc import Callable
from typing import Any

from mini_jax._core.array import Array, is_array_like
from mini_jax.numpy import _arithmetic, _conversion


def _operator(function: Callable, reflected: bool = False) -> Callable:
    def method(self: Array, other: Any) -> Any:
        if not is_array_like(other):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


_BINARY = {
    "add": _arithmetic.add,
    "sub": _arithmetic.subtract,
    "mul": _arithmetic.multiply,
    "truediv": _arithmetic.true_divide,
}
for _name, _function in _BINARY.items():
    setattr(Array, f"__{_name}__", _operator(_function))
    setattr(Array, f"__r{_name}__", _operator(_function, reflected=True))
for _name, _method in {"__neg__": _arithmetic.negative, "astype": _conversion.astype}.items():
    setattr(Array, _name, _method)
