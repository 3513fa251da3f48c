"""Names that exist only so that other libraries can be imported. `docs/ecosystem.md` lists them."""

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported(name: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"mini_jax does not support {name}. {instead}")

    return refuse
