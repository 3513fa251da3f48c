"""For flax, equinox and jaxtyping, which keep their frames out of tracebacks."""

from types import FrameType

from mini_jax._base.source import _excluded as _exclude_paths
from mini_jax._base.source import is_library, register_exclusion
from mini_jax._base.tracebacks import api_boundary


def include_frame(frame: FrameType) -> bool:
    return not is_library[frame.f_code.co_filename]
