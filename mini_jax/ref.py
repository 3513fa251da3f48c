"""Refs: arrays that can be changed in place, under every transformation."""

from mini_jax._core.refs import AbstractRef, Ref
from mini_jax._staged.refs import addupdate, empty_ref, free_ref, freeze, get, new_ref, set, swap

__all__ = ["AbstractRef", "Ref", "addupdate", "empty_ref", "free_ref", "freeze", "get", "new_ref", "set", "swap"]
