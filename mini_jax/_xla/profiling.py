"""jaxlib's profiler."""

import re
from collections.abc import Collection
from typing import Any

from jaxlib import _profile_data, _profiler

Session, Options, Span = _profiler.ProfilerSession, _profiler.ProfileOptions, _profiler.TraceMe
Data, Plane, Event = _profile_data.ProfileData, _profile_data.ProfilePlane, _profile_data.ProfileEvent
Line = _profile_data.ProfileLine
export = getattr(_profiler, "export_to_xprof", None)  # Takes a `Data`. jaxlib 0.10 can export only from a session.
serve, add_subprocess = _profiler.start_server, _profiler.register_subprocess

_NAMED_INSTRUCTION = re.compile(r'^\s*(?:ROOT )?%?(\S+) = (?:.*metadata=\{[^{}]*?op_name="((?:[^"\\]|\\.)*)")?', re.M)


def unescaped(text: str) -> str:
    """Undoes the C escapes with which HLO spells the bytes of a string."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def scope_names(client: Any, modules: Collection[str]) -> dict[tuple[str, str], str]:
    """Returns the scope of each `(module, instruction)` in the loaded executables that have these names.

    A trace tells programs apart by name alone, so an instruction on which namesakes disagree is left out.
    """
    found: dict[tuple[str, str], set[str]] = {}
    for executable in client.live_executables():
        for module in executable.hlo_modules():
            if module.name in modules:
                for instruction, scope in _NAMED_INSTRUCTION.findall(module.to_string()):
                    found.setdefault((module.name, instruction), set()).add(scope)
    return {key: unescaped(scope) for key, (scope, *others) in found.items() if scope and not others}
