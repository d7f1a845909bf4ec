"""Draws the load on each layer's experts. It is plain SVG, as the HTTP process has no time for a plotting library."""

import html
import math
from collections import defaultdict
from collections.abc import Sequence

COLOURS = "#2166ac", "#67a9cf", "#d1e5f0", "#f7f7f7", "#fddbc7", "#ef8a62", "#b2182b"
LABELS = "1/8 or less", "1/4", "1/2", "the layer's mean", "2 times", "4 times", "8 or more"
LEFT, TOP, WIDTH, MOST_ROW_HEIGHT, MOST_TICKS = 56, 34, 960, 14, 16


def heat_map(load: Sequence[Sequence[int]], title: str = "Rows for each expert") -> str:
    """Takes [layers][experts]. A cell's colour is its rows over its layer's mean; a layer without rows stays empty."""
    layers, experts = len(load), len(load[0])
    width, height = WIDTH / experts, min(MOST_ROW_HEIGHT, WIDTH / layers)
    bottom, cells = TOP + layers * height, defaultdict[str, list[str]](list)
    for layer, own in enumerate(load):
        mean = sum(own) / experts
        for expert, rows in enumerate(own if mean else ()):
            cells[_colour(rows / mean)].append(f"M{expert} {layer}h1v1h-1z")
    paths = "".join(f'<path fill="{colour}" d="{"".join(squares)}"/>' for colour, squares in cells.items())
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(LEFT, 20, f"{title}: {sum(map(sum, load)):,} in all", "start"),
        f'<g transform="translate({LEFT} {TOP}) scale({width} {height})" shape-rendering="crispEdges">{paths}</g>',
        *(_text(LEFT - 6, TOP + (layer + 0.5) * height + 4, str(layer), "end") for layer in _ticks(layers)),
        *(_text(LEFT + (expert + 0.5) * width, bottom + 16, str(expert), "middle") for expert in _ticks(experts)),
        _text(LEFT - 6, TOP - 4, "layer", "end"),
        _text(LEFT + WIDTH / 2, bottom + 34, "expert", "middle"),
    ]
    for index, (colour, label) in enumerate(zip(COLOURS, LABELS, strict=True)):
        x = LEFT + index * WIDTH // len(COLOURS)
        parts += [f'<rect x="{x}" y="{bottom + 46}" width="14" height="14" fill="{colour}" stroke="grey"/>']
        parts += [_text(x + 20, bottom + 58, label, "start")]
    size = f'width="{LEFT + WIDTH + 16}" height="{math.ceil(bottom + 72)}"'
    font = 'font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>{"".join(parts)}</svg>'


def _colour(ratio: float) -> str:
    middle = len(COLOURS) // 2
    return COLOURS[middle + round(math.log2(min(max(ratio, 2**-middle), 2**middle)))]


def _ticks(count: int) -> range:
    return range(0, count, 2 ** max(0, math.ceil(math.log2(count / MOST_TICKS))))


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{html.escape(words)}</text>'
