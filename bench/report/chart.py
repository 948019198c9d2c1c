"""The comparison as an SVG: a panel of bars for each figure.

It brings its own background, so it can be read even where a page's theme is not the browser's.
"""

from html import escape
from statistics import median

from .results import NAMES, Results, Row, figure

COLUMNS = 2
MARGIN, TOP = 20, 52
PANEL_WIDTH, PANEL_HEIGHT = 410, 145
LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, BAR_STEP = 66, 270, 14, 21

STYLE = """
svg { font: 13px system-ui, sans-serif; }
text { fill: #1f2328; }
.card { fill: #ffffff; stroke: #d1d9e0; }
.title, text.keystile { font-weight: 600; }
.note { fill: #59636e; }
rect.peer { fill: #a5afba; }
rect.keystile { fill: #0969da; }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc; }
  .card { fill: #0d1117; stroke: #3d444d; }
  .note { fill: #9198a1; }
  rect.peer { fill: #656c76; }
  rect.keystile { fill: #4493f8; }
}
"""


def render(results: Results) -> str:
    rows = [row for row in results.rows if row.charted]
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = TOP + -(-len(rows) // COLUMNS) * PANEL_HEIGHT
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
        "<title>What Keystile and other proxies spend on the same work</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6"/>',
        text(MARGIN, 28, "note", "Shorter is better. Each panel has its own scale, from zero."),
    ]
    for index, row in enumerate(rows):
        down, across = divmod(index, COLUMNS)
        lines += panel(row, MARGIN + across * PANEL_WIDTH, TOP + down * PANEL_HEIGHT)
    return "\n".join([*lines, "</svg>\n"])


def panel(row: Row, x: int, y: int) -> list[str]:
    values = {name: median(runs) for name, runs in row.samples.items()}
    longest = max(*values.values(), 1e-9)
    lines = [text(x, y + 10, "title", row.title)]
    for index, (name, value) in enumerate(values.items()):
        kind = "keystile" if name == "keystile" else "peer"
        left, top = x + LABEL_WIDTH, y + 20 + index * BAR_STEP
        length = max(1, round(BAR_WIDTH * value / longest))
        lines += [
            text(x, top + 12, kind, NAMES[name]),
            f'<rect class="{kind}" x="{left}" y="{top}" width="{length}" height="{BAR_HEIGHT}"/>',
            text(left + length + 6, top + 12, kind, figure(value)),
        ]
    return lines


def text(x: int, y: int, kind: str, words: str) -> str:
    return f'<text class="{kind}" x="{x}" y="{y}">{escape(words)}</text>'
