"""The source maps of XLA's own text, before and after it optimises."""

import re
from typing import Any

from mini_jax._staged.jit.stages import Lowered
from mini_jax._xla.profiling import unescaped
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

__all__: list[str] = []

_FIELD = re.compile(r'(\w+)=(?:(\d+)|"((?:[^"\\]|\\.)*)")')


def _fields(text: str) -> dict[str, str]:
    return {key: number or string for key, number, string in _FIELD.findall(text)}


def _table(text: str, title: str) -> dict[str, str]:
    """Returns the numbered rows under one of the headings that precede a module's computations."""
    rows = text.partition(f"\n{title}\n")[2].partition("\n\n")[0]
    return dict(re.findall(r"^(\d+) (.*)", rows, re.M))


def _map_of(text: str) -> SourceMap:
    files, places, frames = (_table(text, title) for title in ("FileNames", "FileLocations", "StackFrames"))
    marks = []
    for number, line in enumerate(text.split("\n")):
        fields = _fields(line.partition("metadata={")[2])
        if "stack_frame_id" in fields:
            place = _fields(places[_fields(frames[fields["stack_frame_id"]])["file_location_id"]])
            name, row, column = files[place["file_name_id"]][1:-1], place["line"], place["column"]
        else:
            name, row, column = (fields.get(f"source_{key}", "0") for key in ("file", "line", "column"))
        if int(row) and name != "-":  # That is the StableHLO text itself, for an operation that has no line.
            marks.append((number, _indent(line), _Origin(unescaped(name), int(row), int(column))))
    return _source_map(text, marks)


def _original(traced: Any, /, **options: Any) -> SourceMapDump:
    text = traced.lower().as_text("hlo", debug_info=True)
    return SourceMapDump(_map_of(text), text, "hlo:original")


def _optimized(traced: Any, /, **options: Any) -> SourceMapDump:
    text = Lowered(traced._spec, traced._spec.placement.platform, with_lines=True).compile().as_text()
    return SourceMapDump(_map_of(text), text, "hlo:optimized")


register_pass(Pass("hlo:original", _traced, _original))
register_pass(Pass("hlo:optimized", _traced, _optimized))
