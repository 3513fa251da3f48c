"""Making a library's kernels known to XLA."""

import ctypes
from collections.abc import Mapping
from typing import Any

from mini_jax._xla import kernels

_wrapped: list[Any] = []  # XLA keeps only the addresses.


def include_dir() -> str:
    """Returns the folder to give the C++ compiler with `-I`, for `#include "xla/ffi/api/ffi.h"`."""
    return kernels.include_folder()


def pycapsule(funcptr: Any) -> Any:
    """Returns a function of a library loaded with `ctypes` as the capsule that `register_ffi_target` takes."""
    if not isinstance(funcptr, ctypes._CFuncPtr | ctypes._Pointer | ctypes.c_void_p):  # type: ignore[attr-defined]
        raise TypeError(f"pycapsule takes a function from ctypes, such as CDLL(path).Kernel, not {funcptr!r:.60}.")
    _wrapped.append(funcptr)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return prototype(("PyCapsule_New", ctypes.pythonapi))(ctypes.cast(funcptr, ctypes.c_void_p), None, None)


def _require_capsules(caller: str, given: Any) -> None:
    """Checks now, since an accelerator's registrations wait until it starts."""
    for value in given.values() if isinstance(given, Mapping) else [given]:
        if type(value).__name__ != "PyCapsule":
            raise TypeError(f"{caller} takes capsules, not {value!r:.60}. Wrap a ctypes function with ffi.pycapsule.")


def register_ffi_target(name: str, fn: Any, platform: str = "cpu", api_version: int = 1, **kwargs: Any) -> None:
    """Gives a kernel the name by which `ffi_call` finds it on a platform, whether or not that has started.

    Args:
        fn: A capsule, or a dict of them by stage: "instantiate", "prepare", "initialize" and "execute".
        api_version: 1 for a handler of the typed interface, or 0 for the untyped one that preceded it.
        kwargs: `traits`, jaxlib's flags for the handler.
    """
    _require_capsules("register_ffi_target", fn)
    kernels.register(name, fn, platform, api_version, **kwargs)


def register_ffi_type(name: str, type_registration: Mapping[str, Any], platform: str = "cpu") -> None:
    """Registers the C++ type of a kernel's state, given capsules under the keys "type_id" and "type_info"."""
    _require_capsules("register_ffi_type", type_registration)
    kernels.register_type(name, type_registration, platform)


def register_ffi_type_id(name: str, obj: Any, platform: str = "cpu") -> None:
    """An older form of `register_ffi_type`, which XLA no longer accepts."""
    raise ValueError("XLA needs more of a type than its id: call register_ffi_type with 'type_id' and 'type_info'.")


def register_ffi_target_as_batch_partitionable(name: str) -> None:
    """Lets XLA run a kernel on each device's part of a batch. `docs/tools.md` shows how a call states its batch."""
    kernels.register_batch_partitionable(name)
