"""Gives the alias to a child process, and then runs the `sitecustomize` that this file has hidden."""

import os
import sys

if __name__ == "sitecustomize":
    _here = os.path.dirname(os.path.abspath(__file__))
    if sys.version_info >= (3, 11):  # noqa: UP036  A child may be any Python.
        # Another environment keeps the real jax unless it has a mini_jax of its own.
        _is_same = os.environ.get("MINI_JAX_PARENT_PREFIX") == sys.prefix
        _home = os.path.normpath(os.path.join(_here, "..", "..", ".."))
        __import__("_mini_jax_hook").wait_for_jax(_home if _is_same else None)

    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
        sys.modules[__name__] = _this
