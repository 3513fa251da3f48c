"""How programs, meshes and shardings appear in notebooks. Colours are translucent, so they suit any theme."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

import numpy as np

from mini_jax._base import source
from mini_jax._core.printer import Printer, program_in

_MOST_EQUATIONS, _MOST_ITEMS, _MOST_CHARACTERS, _MOST_SIDE = 1000, 12, 80, 32

_STYLE = """<style>
.mini-jax {font: 13px/1.55 ui-monospace, Menlo, Consolas, monospace; overflow-x: auto; text-align: left}
.mini-jax .mj-row {display: flex; flex-wrap: wrap; justify-content: space-between; column-gap: 2em; padding: 0 .3em}
.mini-jax .mj-row:hover {background: #8882}
.mini-jax .mj-faint {opacity: .72}
.mini-jax .mj-line {opacity: .72; font-size: 90%; margin-left: auto}
.mini-jax .mj-op {font-weight: bold; color: color-mix(in srgb, #1f7fe8 65%, currentColor)}
.mini-jax .mj-body {margin-left: .7em; padding-left: .9em; border-left: 2px solid #8885}
.mini-jax details {margin-left: 1.2em}
.mini-jax summary {display: list-item; cursor: pointer}
.mini-jax .mj-grid {display: inline-grid; gap: 3px; margin: .4em 1.5em .4em 0; text-align: center; white-space: nowrap}
.mini-jax .mj-cell {padding: .7em .8em; border-radius: 4px}
.mini-jax .mj-label {opacity: .72; align-self: center; padding: 0 .4em}
</style>"""


def _tag(kind: str, text: str, element: str = "span") -> str:
    return f'<{element} class="mj-{kind}">{escape(text)}</{element}>'


def _page(parts: Sequence[str]) -> str:
    # The other classes keep MathJax from reading a name with dollar signs as a formula.
    return f'{_STYLE}<div class="mini-jax tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…"


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items[:_MOST_ITEMS]) + (f", … {len(items) - _MOST_ITEMS} more" if len(items) > _MOST_ITEMS else "")


def _summary(value: Any) -> str:
    """Returns a constant's values if they are few and at hand, and otherwise their number."""
    host = value if isinstance(value, np.ndarray) else getattr(value, "_host", None)
    size = getattr(value, "size", 0)
    return _short(np.array2string(host, precision=4)) if host is not None and size <= 8 else f"{size} elements"


class _ProgramView(Printer):
    def __init__(self) -> None:
        super().__init__()
        self.room = _MOST_EQUATIONS

    def declared(self, variables: Sequence[Any]) -> str:
        return _listed([escape(self.names[v]) + _tag("faint", f":{v.aval.str_short(True)}") for v in variables])

    def used(self, atoms: Sequence[Any]) -> str:
        return _listed([escape(self.atom(atom)) for atom in atoms])

    def rows(self, eqn: Any, depth: int) -> Iterator[str]:
        settings, inner = [], []
        for name, value in sorted(eqn.printed_params().items()):
            if program_in(value) is not None:
                inner.append((name, value))
            elif isinstance(value, tuple) and any(program_in(item) is not None for item in value):
                inner += [(f"{name}[{i}]", item) for i, item in enumerate(value) if item is not None]
            else:
                settings.append(f"{name}={_short(self.parameter(value, ''))}")
        results, brackets = self.declared(eqn.outvars), (f"[{' '.join(settings)}]" if settings else "")
        call = f"{_tag('op', str(eqn.primitive))}{_tag('faint', brackets)} {self.used(eqn.invars)}"
        text = f"{results} = {call}" if results else call
        yield f'<div class="mj-row"><span>{text}</span>{_line(eqn.line)}</div>'
        for name, program in inner:
            count = len(program.eqns)
            title = f"{name}: {count} equation{'s' if count != 1 else ''}"
            yield f"<details{' open' if depth == 0 and count <= 12 else ''}><summary>{escape(title)}</summary>"
            yield from self.block(program, depth + 1)
            yield "</details>"

    def block(self, program: Any, depth: int = 0) -> Iterator[str]:
        jaxpr, values = program_in(program), getattr(program, "consts", [])
        yield f"<div><b>lambda</b> {self.declared(jaxpr.invars)}</div><div class='mj-body'>"
        for var, value in itertools.zip_longest(jaxpr.constvars[:_MOST_ITEMS], values[:_MOST_ITEMS]):
            shown = "" if value is None else _tag("faint", _summary(value))
            yield f'<div class="mj-row"><span>{self.declared([var])} = <b>const</b> {shown}</span></div>'
        if len(jaxpr.constvars) > _MOST_ITEMS:
            yield _tag("faint", f"… {len(jaxpr.constvars) - _MOST_ITEMS} more constants", "div")
        for done, eqn in enumerate(jaxpr.eqns):
            if self.room <= 0:
                yield _tag("faint", f"… {len(jaxpr.eqns) - done} more equations, which print() shows", "div")
                break
            self.room -= 1
            yield from self.rows(eqn, depth)
        yield f"</div><div><b>return</b> {self.used(jaxpr.outvars)}</div>"


def _line(line: Any) -> str:
    if not line:
        return ""
    place = source.describe(line)
    brief = os.path.basename(place.rpartition(" in ")[0] if line[0].co_name != "<module>" else place)
    text = f"{_short(source.text(line))}  # {brief}{', backward' if type(line) is source.Backward else ''}"
    return f'<span class="mj-line" title="{escape(place)}">{escape(text)}</span>'


def program_view(program: Any) -> str:
    return _page(list(_ProgramView().block(program)))


def _cell(devices: Sequence[Any]) -> str:
    """A coloured cell. Its hue is that of its first device, in every view."""
    ids = sorted(device.id for device in devices)
    text = f"{devices[0].platform.upper()} {','.join(map(str, ids[:4]))}{f' +{len(ids) - 4}' if len(ids) > 4 else ''}"
    return (
        f'<div class="mj-cell" style="background: hsl({(210 + ids[0] * 137) % 360} 70% 55% / .35)">{escape(text)}</div>'
    )


def _grids(title: str, labels: Sequence[str], sizes: Sequence[int], holders: dict[tuple, list[Any]]) -> str:
    """Draws the last two axes as a grid, and one such grid for each position along the others."""
    blank = max(2 - len(sizes), 0)
    labels, sizes = [""] * blank + list(labels), [1] * blank + list(sizes)
    rows, columns = (range(min(size, _MOST_SIDE)) for size in sizes[-2:])

    def label(axis: int, i: int) -> str:
        return _tag("label", f"{_short(labels[axis])} {i}" if labels[axis] else "", "div")

    parts, drawn = [f"<div>{escape(title)}</div>"], 0
    for outer in itertools.islice(np.ndindex(*sizes[:-2]), _MOST_SIDE**2 // (len(rows) * len(columns))):
        corner = ", ".join(f"{_short(name)} {i}" for name, i in zip(labels, outer) if name)
        parts.append(f'<div class="mj-grid" style="grid-template-columns: repeat({len(columns) + 1}, auto)">')
        parts += [_tag("label", corner, "div"), *(label(-1, j) for j in columns)]
        for i in rows:
            parts += [label(-2, i), *(_cell(holders[(*outer, i, j)[blank:]]) for j in columns)]
        parts.append("</div>")
        drawn += len(rows) * len(columns)
    if drawn < math.prod(sizes):
        parts.append(_tag("faint", f"… {math.prod(sizes) - drawn} more", "div"))
    return _page(parts)


def mesh_view(mesh: Any) -> str | None:
    holders = {position: [device] for position, device in np.ndenumerate(mesh.devices)}
    return None if mesh.empty else _grids(repr(mesh), list(map(str, mesh.axis_names)), mesh.axis_sizes, holders)


def sharding_view(sharding: Any) -> str | None:
    """Draws the blocks of an array, each with the devices that hold it."""
    if hasattr(sharding, "mesh") and (not hasattr(sharding.mesh, "devices") or sharding.mesh.empty):
        return None
    ndim = len(getattr(sharding, "spec", ()))
    counts, holders = sharding._counts(ndim), {}  # type: ignore[var-annotated]
    for device, tile in zip(sharding._devices, sharding._tiles(ndim)):
        holders.setdefault((*tile, 0) if ndim == 1 else tile, []).append(device)
    labels = [f"axis {dim}, block" if count > 1 else "" for dim, count in enumerate(counts)]
    column = ndim == 1  # The first axis runs downwards, whatever the array's rank.
    return _grids(repr(sharding), labels + [""] * column, counts + (1,) * column, holders)
