"""Classes of JAX's that mini_jax has no instances of, and that libraries pass to `isinstance`."""

from collections.abc import Callable
from typing import Any


class Recognising(type):
    """The metaclass of a class whose instances are the values that its `_recognises` accepts."""

    _recognises: Callable[[Any], bool]

    def __instancecheck__(cls, instance: Any) -> bool:
        return cls._recognises(instance)
