"""The ratios of a report as a bar chart."""

from collections.abc import Sequence

from paired.measure import Comparison

COLOURS = {"nginx": "#2f9e6e", "haproxy": "#3b7ddd", "envoy": "#b267d4"}
LEFT, UNIT, BAR, GAP = 100, 300, 15, 10


def svg(comparisons: Sequence[Comparison]) -> str:
    shapes, y, last = [], 30, None
    for pair in comparisons:
        if pair.case != last:
            y, last = y + GAP, pair.case
            shapes.append(f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{last}</text>')
        width, colour = round(UNIT * pair.ratio), COLOURS[pair.peer.name]
        label = f"{pair.ratio:.2f} of {pair.peer.name}"
        shapes += [
            f'<rect x="{LEFT}" y="{y}" width="{width}" height="{BAR - 2}" fill="{colour}"/>',
            f'<text x="{LEFT + max(width, UNIT) + 6}" y="{y + 11}">{label}</text>',
        ]
        y += BAR
    right = LEFT + 130 + round(UNIT * max(1, *(pair.ratio for pair in comparisons)))
    title = "CPU per request. Short of the line, nearside is cheaper."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" height="{y + GAP}"'
            ' font-family="sans-serif" font-size="12" fill="#1b2028">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="{LEFT}" y="20" font-weight="bold">{title}</text>',
            *shapes,
            f'<path d="M{LEFT + UNIT},32V{y + 4}" stroke="#1b2028"/>',
            "</svg>\n",
        ]
    )
