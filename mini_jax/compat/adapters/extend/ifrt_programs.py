"""Programs for Pathways' runtime, which mini_jax does not support. Orbax imports it."""

import types as _types

from mini_jax.compat._unsupported import unsupported as _unsupported

_refuse = _unsupported("extend.ifrt_programs", "It runs on PJRT devices only.")
ifrt_programs = _types.SimpleNamespace(make_plugin_program=_refuse, make_plugin_compile_options=_refuse)
