"""Reading and writing source maps (ECMA-426)."""

import dataclasses
import json
import string
from collections.abc import Sequence
from typing import Any

# For each generated line, its segments: (column[, source, line, column[, name]]). Each number is the change since the
# last segment that had it, except that a line's first column stands for itself.
Mappings = Sequence[Sequence[tuple[int, ...]]]

_DIGITS = string.ascii_uppercase + string.ascii_lowercase + string.digits + "+/"
_VALUES = {digit: value for value, digit in enumerate(_DIGITS)}
_MORE = 32  # A digit holds five bits of a number, and this one if more digits follow.
_LIMIT = 2**31
_LENGTHS = (1, 4, 5)
_FIELDS = ("generated column", "source index", "line", "column", "name index")


def _encode(number: int) -> str:
    rest, digits = 2 * abs(number) + (number < 0), ""
    while rest >= _MORE:
        rest, low = divmod(rest, _MORE)
        digits += _DIGITS[_MORE + low]
    return digits + _DIGITS[rest]


def _decode(segment: str) -> tuple[int, ...]:
    numbers, total, shift = [], 0, 0
    for digit in segment:
        if digit not in _VALUES:
            raise ValueError(f"The source map's mappings hold {digit!r}, which is not a base64 digit.")
        more, bits = divmod(_VALUES[digit], _MORE)
        total, shift = total + (bits << shift), shift + 5
        if total >= 2 * _LIMIT:
            raise ValueError(f"The source map's segment {segment:.40} has a number of more than 32 bits.")
        if not more:
            numbers.append(-(total // 2) if total % 2 else total // 2)
            total = shift = 0
    if shift:
        raise ValueError(f"The source map's segment {segment:.40} ends in the middle of a number.")
    return tuple(numbers)


def _check(mappings: Mappings, sources: int, names: int) -> None:
    position, limits = [0] * 5, (_LIMIT, sources, _LIMIT, _LIMIT, names)
    for number, line in enumerate(mappings, 1):
        position[0] = 0
        for segment in line:
            if len(segment) not in _LENGTHS:
                raise ValueError(
                    f"Line {number} of the source map has a segment of {len(segment)} numbers, not 1, 4 or 5."
                )
            for field, change in enumerate(segment):
                position[field] += change
                if not 0 <= position[field] < limits[field]:
                    raise ValueError(
                        f"Line {number} of the source map has the {_FIELDS[field]} {position[field]}, "
                        f"which is not in range({limits[field]})."
                    )


def _strings(fields: dict[str, Any], key: str) -> list[Any]:
    values = [] if fields.get(key) is None else fields[key]
    if not isinstance(values, list) or not all(isinstance(value, str | None) for value in values):
        raise ValueError(f"The source map's {key!r} must be a list of strings.")
    return values


@dataclasses.dataclass(frozen=True)
class SourceMap:
    """Where each piece of a generated text came from. `mappings` are relative, as in the file, and count from 0."""

    version: int
    sources: Sequence[str]
    sources_content: Sequence[str]
    names: Sequence[str]
    mappings: Mappings

    @classmethod
    def from_json(cls, json_data: str | bytes) -> "SourceMap":
        """Reads a source map, or raises a ValueError that says what is wrong with it."""
        try:
            fields = json.loads(json_data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The source map is not JSON: {error}") from None
        if not isinstance(fields, dict) or fields.get("version") != 3:
            raise ValueError('A source map is a JSON object with "version": 3.')
        if "sections" in fields:
            raise ValueError("Index maps are not supported; read the map of each of their sections.")
        text, root = fields.get("mappings"), fields.get("sourceRoot") or ""
        if not (isinstance(text, str) and isinstance(root, str)):
            raise ValueError("The source map's 'mappings' and 'sourceRoot' must be strings.")
        sources, names = _strings(fields, "sources"), _strings(fields, "names")
        if root:
            sources = [name and f"{root.removesuffix('/')}/{name}" for name in sources]
        mappings = [list(map(_decode, line.split(","))) if line else [] for line in text.split(";")]
        _check(mappings, len(sources), len(names))
        return cls(3, sources, _strings(fields, "sourcesContent"), names, mappings)

    def to_json(self) -> str:
        """Returns the text of a `.map` file."""
        _check(self.mappings, len(self.sources), len(self.names))
        text = ";".join(",".join("".join(map(_encode, segment)) for segment in line) for line in self.mappings)
        lists = {"sources": self.sources, "sourcesContent": self.sources_content, "names": self.names}
        return json.dumps({"version": self.version, **{key: list(x) for key, x in lists.items()}, "mappings": text})


class MappingsGenerator:
    """Builds a source map's relative mappings from absolute positions."""

    def __init__(self) -> None:
        self._lines: list[list[tuple[int, ...]]] = []
        self._last = [0] * 5

    def new_group(self) -> None:
        """Begins the next generated line."""
        self._lines.append([])
        self._last[0] = 0

    def new_segment(self, *seg: int) -> None:
        """Adds `column[, source index, line, column[, name index]]` to the current line."""
        if not self._lines:
            raise RuntimeError("new_segment needs a line to add to; call new_group first.")
        if len(seg) not in _LENGTHS:
            raise ValueError(f"new_segment takes 1, 4 or 5 numbers, not {seg}.")
        self._lines[-1].append(tuple(now - before for now, before in zip(seg, self._last)))
        self._last[: len(seg)] = seg

    def mappings(self) -> Mappings:
        """Returns the lines so far."""
        return [list(line) for line in self._lines]
