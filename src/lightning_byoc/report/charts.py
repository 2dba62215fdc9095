"""The report's pictures, as HTML and SVG that need no script."""

from collections.abc import Mapping, Sequence
from html import escape

from lightning_byoc.report.record import TITLES

PART_COLOURS = ("#9aa5b1", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#0072b2", "#d55e00")
_RUN_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#999999")
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 330, 10, 150


def run_colour(number: int) -> str:
    return _RUN_COLOURS[number % len(_RUN_COLOURS)]


def swatch(colour: str) -> str:
    return f'<i style="background:{colour}"></i>'


def time_bar(seconds: Sequence[float]) -> str:
    total = sum(seconds) or 1
    pieces = [
        f'<span style="width:{share / total:.2%};background:{colour}" title="{title}: {share:.1f} s"></span>'
        for share, colour, title in zip(seconds, PART_COLOURS, TITLES.values(), strict=True)
    ]
    return f'<div class="bar">{"".join(pieces)}</div>'


def line_chart(title: str, lines: Mapping[int, Sequence[tuple[float, float]]]) -> str:
    """`lines` holds the steps and values of each run, by its number."""
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    last, low, high = max(steps) or 1, min(values), max(values)
    shapes = [f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#9aa5b1"/>']
    for number, points in lines.items():
        xs = [_LEFT + (_RIGHT - _LEFT) * step / last for step, _ in points]
        heights = [(value - low) / (high - low) if high > low else 0.5 for _, value in points]
        places = [(x, _BOTTOM - (_BOTTOM - _TOP) * height) for x, height in zip(xs, heights, strict=True)]
        path, colour = " ".join(f"{x:.1f},{y:.1f}" for x, y in places), run_colour(number)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(f'<circle cx="{places[-1][0]:.1f}" cy="{places[-1][1]:.1f}" r="3" fill="{colour}"/>')
    labels = [
        (_LEFT - 5, _TOP + 4, f"{high:.4g}"),
        (_LEFT - 5, _BOTTOM + 4, f"{low:.4g}"),
        (_RIGHT, _BOTTOM + 16, f"step {last:,.0f}"),
    ]
    shapes += [f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>' for x, y, text in labels]
    picture = f'<svg viewBox="0 0 340 172" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}</figure>"
