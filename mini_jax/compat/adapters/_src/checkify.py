"""For flax."""

from typing import TypeVar

from mini_jax.experimental.checkify import Error, checkify, user_checks
from mini_jax.experimental.checkify import ErrorCategory as JaxException

Out = TypeVar("Out")
