"""The source map of a printed Jaxpr."""

from typing import Any

from mini_jax._base import source
from mini_jax._core.printer import Printer
from mini_jax.experimental.source_mapper.common import Pass, SourceMapDump, _Origin, _source_map, _traced, register_pass

__all__: list[str] = []


class _RecordingPrinter(Printer):
    def __init__(self) -> None:
        super().__init__()
        self.printed: list[list[Any]] = []  # The source and the first line of each equation, in the text's order.

    def equation(self, eqn: Any, indent: str) -> str:
        self.printed.append(entry := [eqn.line])
        text = super().equation(eqn, indent)
        entry.append(text.partition("\n")[0])
        return text


def _dump(traced: Any, /, **options: Any) -> SourceMapDump:
    printer = _RecordingPrinter()
    text = printer.program(traced.jaxpr.jaxpr, "")
    marks, line, offset = [], 0, 0
    for origin, beginning in printer.printed:
        previous, offset = offset, text.index(beginning, offset + 1)
        line += text.count("\n", previous, offset)
        if origin is not None:
            column = offset - text.rfind("\n", 0, offset) - 1
            marks.append((line, column, _Origin(*source.position(origin), source.column(origin))))
    return SourceMapDump(_source_map(text, marks), text, "jaxpr")


register_pass(Pass("jaxpr", _traced, _dump))
