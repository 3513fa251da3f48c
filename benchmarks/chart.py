"""The chart of time ratios, as SVG."""

import html
import math

_TICKS = (0.01, 0.03, 0.1, 0.3, 1, 3)
_LABELS, _PLOT, _ROW, _TOP = 330, 420, 15, 48


def _x(ratio: float) -> float:
    low, high = _TICKS[0], _TICKS[-1]
    return _LABELS + _PLOT * math.log(min(max(ratio, low), high) / low) / math.log(high / low)


def ratio_chart(ratios: dict[str, float]) -> str:
    """Draws a bar from 1 to each ratio, on a logarithmic axis."""
    width, height = _LABELS + _PLOT + 50, _TOP + _ROW * len(ratios) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}">',
        "<style>text { font: 11px sans-serif }</style>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{_LABELS}" y="18">Time over JAX\'s; bars to the left of 1 are faster</text>',
    ]
    for tick in _TICKS:
        parts.append(f'<path d="M{_x(tick):.1f} {_TOP - 4}V{height - 6}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{_x(tick):.1f}" y="{_TOP - 9}" text-anchor="middle">{tick}</text>')
    for row, (name, ratio) in enumerate(ratios.items()):
        y, (left, right) = _TOP + _ROW * row, sorted((_x(1), _x(ratio)))
        colour = "#2a72b5" if ratio <= 1 else "#d1602a"
        parts.append(f'<text x="{_LABELS - 8}" y="{y + 10}" text-anchor="end">{html.escape(name)}</text>')
        parts.append(f'<rect x="{left:.1f}" y="{y + 1}" width="{right - left:.1f}" height="11" fill="{colour}"/>')
        parts.append(f'<text x="{right + 4:.1f}" y="{y + 10}">{ratio:.2f}</text>')
    return "\n".join([*parts, "</svg>", ""])
