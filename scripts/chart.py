#!/usr/bin/env python3
"""Generates docs/ratios.svg from the tables in docs/performance.md. With --check, fails if it is stale."""

import itertools
import sys
from html import escape
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# For each group of bars: the heading above its table, the column to plot, and its title in the chart.
GROUPS = [
    ("Capacity", "Ratio", "Keys in the same RAM"),
    ("Misses", "Ratio", "Fewer misses on real traces"),
    ("Speed of strings", "Ratio", "Requests for each CPU second"),
    ("A full cache", "CPU ratio", "The same, in a full cache of compressed values"),
]
WIDTH = 760
MARGIN = 20
BARS_LEFT = 290
BARS_WIDTH = 400
LINE_HEIGHT = 20
BETTER_COLOR = "#2a7f62"
WORSE_COLOR = "#c8553d"
TEXT_COLOR = "#1f2328"
MUTED_COLOR = "#656d76"


def parse_ratios(markdown: str, heading: str, column: str) -> list[tuple[str, float]]:
    """Returns each row's name and its value in `column`, from the first table under `heading`."""
    lines = markdown.split(f"\n## {heading}\n")[1].splitlines()
    from_table = itertools.dropwhile(lambda line: not line.startswith("|"), lines)
    table = itertools.takewhile(lambda line: line.startswith("|"), from_table)
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    return [(strip_parenthetical(row[0]), float(row[header.index(column)])) for row in rows]


def strip_parenthetical(name: str) -> str:
    before, _, rest = name.partition(" (")
    return before + rest.partition(")")[2]


def render_text(x: float, y: int, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(content)}</text>'


def render_chart(markdown: str) -> str:
    groups = [(title, parse_ratios(markdown, heading, column)) for heading, column, title in GROUPS]
    pixels_per_unit = BARS_WIDTH / max(ratio for _, rows in groups for _, ratio in rows)
    title = "How many times better Larder is than the best peer"
    elements = [render_text(MARGIN, 32, title, 'font-size="17" font-weight="bold"')]
    baseline_x = BARS_LEFT + pixels_per_unit
    y = 34
    for group_title, rows in groups:
        y += LINE_HEIGHT + 10
        elements.append(render_text(MARGIN, y, group_title, 'font-weight="bold"'))
        top = y + 5
        for name, ratio in rows:
            y += LINE_HEIGHT
            bar_attributes = f'width="{ratio * pixels_per_unit:.0f}" height="14" fill="{BETTER_COLOR if ratio >= 1 else WORSE_COLOR}"'
            elements.append(render_text(BARS_LEFT - 10, y, name, 'text-anchor="end"'))
            elements.append(f'<rect x="{BARS_LEFT}" y="{y - 12}" {bar_attributes}/>')
            elements.append(render_text(BARS_LEFT + max(ratio, 1) * pixels_per_unit + 6, y, f"{ratio:.2f}"))
        elements.append(
            f'<path d="M{baseline_x:.0f} {top}V{y + 5}" stroke="{TEXT_COLOR}" stroke-dasharray="3 2"/>'
        )
    y += LINE_HEIGHT + 2
    elements.append(
        render_text(
            baseline_x, y, "1 = level with the best peer", f'text-anchor="middle" fill="{MUTED_COLOR}"'
        )
    )
    dimensions = f'width="{WIDTH}" height="{y + MARGIN}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{TEXT_COLOR}"'
    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {dimensions} viewBox="0 0 {WIDTH} {y + MARGIN}" {font}>'
    )
    return "\n".join(
        [opening_tag, f"<title>{title}</title>", f'<rect {dimensions} fill="#fff"/>', *elements, "</svg>\n"]
    )


chart_path = DOCS_DIRECTORY / "ratios.svg"
svg = render_chart((DOCS_DIRECTORY / "performance.md").read_text())
if "--check" not in sys.argv:
    chart_path.write_text(svg)
elif chart_path.read_text() != svg:
    sys.exit("docs/ratios.svg does not match the tables in docs/performance.md: run scripts/chart.py")
