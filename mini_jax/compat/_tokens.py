"""JAX's classes of tokens. Here a token is an empty array, which they make and recognise."""

from typing import Any

from mini_jax._core.array import Array, to_array
from mini_jax.compat._recognising import Recognising
from mini_jax.lax._compiler import TOKEN_TYPE as abstract_token


class AbstractToken(metaclass=Recognising):
    """The type of what `lax.create_token` returns."""

    _recognises = staticmethod(lambda aval: aval is abstract_token)

    def __new__(cls) -> Any:
        return abstract_token


class Token(metaclass=Recognising):
    """What `lax.create_token` returns. `Token(buf)` is the empty boolean array `buf` itself."""

    _recognises = staticmethod(lambda x: isinstance(x, Array) and x.aval is abstract_token)

    def __new__(cls, buf: Any) -> Any:
        if not isinstance(token := to_array(buf), Token):
            raise TypeError(f"A token is a {abstract_token}, not a {token.aval}; make one with lax.create_token.")
        return token
