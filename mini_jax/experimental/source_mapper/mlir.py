"""The source map of StableHLO text."""

import re
from typing import Any

from mini_jax.experimental.source_mapper._format import SourceMap
from mini_jax.experimental.source_mapper.common import (
    Pass,
    SourceMapDump,
    _indent,
    _Origin,
    _source_map,
    _traced,
    register_pass,
)

__all__ = ["create_mlir_sourcemap"]

_ALIAS = re.compile(r"^(#loc\w*) = (.*)", re.M)
# Every string is matched, so that nothing inside one is taken for syntax.
_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*)"?(?::(\d{1,9}):(\d{1,9}))?|(#loc\w*)|(\bloc\()')


def _unescaped(text: str) -> str:
    def byte(found: re.Match) -> bytes:
        return bytes.fromhex(found[1].decode()) if found[1] else found[2]

    data = text.encode(errors="replace")
    return re.sub(rb"\\(?:([0-9A-Fa-f]{2})|(.))", byte, data).decode(errors="replace")


def _last_location(line: str) -> list[_Origin | str]:
    """Returns the positions and aliases in a line's last `loc(...)`, from the innermost call outwards."""
    parts: list[_Origin | str] = []
    for text, number, column, alias, opening in _TOKEN.findall(line):
        if opening:
            parts = []
        elif number or alias:
            parts.append(alias or _Origin(_unescaped(text), int(number), int(column)))
    return parts


def _resolved(parts: list[_Origin | str], aliases: dict[str, _Origin | None]) -> _Origin | None:
    return next(filter(None, (aliases.get(part) if isinstance(part, str) else part for part in parts)), None)


def create_mlir_sourcemap(mlir_dump: str) -> SourceMap:
    """Returns the source map of MLIR text with locations, such as `lowered.as_text(debug_info=True)` gives."""
    aliases: dict[str, _Origin | None] = {}
    for name, definition in _ALIAS.findall(mlir_dump):  # Each is defined before another refers to it.
        aliases[name] = _resolved(_last_location(definition), aliases)
    marks, openers = [], dict[int, int]()
    for number, line in enumerate(mlir_dump.split("\n")):
        if line.lstrip().startswith(("#", "^")):
            continue
        indent = _indent(line)
        if not line.lstrip().startswith("}"):  # An operation with regions has its location after the last of them.
            openers[indent] = number
        if not line.endswith("{") and (origin := _resolved(_last_location(line), aliases)):
            marks.append((openers.get(indent, number), indent, origin))
    return _source_map(mlir_dump, marks)


def _dump(traced: Any, /, **options: Any) -> SourceMapDump:
    text = traced.lower().as_text(debug_info=True)
    return SourceMapDump(create_mlir_sourcemap(text), text, "hlo:stable-hlo")


register_pass(Pass("hlo:stable-hlo", _traced, _dump))
