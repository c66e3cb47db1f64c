"""Turn the comparisons in a results file into the chart and the table of docs/performance.md.

python -m benchmarks.report benchmark-data/results.json docs/performance.svg
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

_LEFT, _WIDTH, _ROW = 470, 880, 21
_TICKS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)


def _x(ratio: float) -> float:
    return round(_LEFT + 46 * math.log2(min(max(ratio, _TICKS[0]), _TICKS[-1]) / _TICKS[0]), 1)


def _pairs(results: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any], dict[str, Any]]]:
    for job, sides in results.items():
        if "shardstream" in sides:
            yield from (
                (job, peer, sides["shardstream"], theirs) for peer, theirs in sides.items() if "ratio" in theirs
            )


def chart(results: dict[str, Any]) -> str:
    rows = [(job, peer, theirs) for job, peer, _, theirs in _pairs(results) if theirs["target"]]
    bottom = 50 + _ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 28}" font-family="sans-serif" '
        'font-size="12" fill="#1c2330">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-size="14" font-weight="bold">Records a second, over the peer\'s. '
        "A black mark is the target, and an orange bar misses it.</text>",
    ]
    for tick in _TICKS:
        parts.append(f'<path d="M{_x(tick)} 40V{bottom}" stroke="{"#667" if tick == 1 else "#e3e6ec"}"/>')
        parts.append(f'<text x="{_x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:g}×</text>')
    for number, (job, peer, theirs) in enumerate(rows):
        y, (start, end) = 46 + _ROW * number, sorted([_x(1), _x(theirs["ratio"])])
        colour = "#2f6fde" if theirs["ratio"] >= theirs["target"] else "#e08a1e"
        parts += [
            f'<text x="{_LEFT - 10}" y="{y + 12}" text-anchor="end">{escape(job)} · {escape(peer)}</text>',
            f'<rect x="{start}" y="{y + 1}" width="{end - start:.1f}" height="14" fill="{colour}"/>',
            f'<path d="M{_x(theirs["target"])} {y - 1}v18" stroke="#000" stroke-width="2"/>',
            f'<text x="{_WIDTH - 14}" y="{y + 12}" text-anchor="end">{theirs["ratio"]:.2f}×</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


def table(results: dict[str, Any]) -> str:
    lines = ["| job | peer | ratio | target | thousand records a second | CPU seconds | peak MB |", "|---" * 7 + "|"]
    for job, peer, ours, theirs in _pairs(results):
        missed = theirs["target"] and theirs["ratio"] < theirs["target"]
        cells = [job, peer, f"{theirs['ratio']:.2f}", f"{theirs['target'] or ''}{' **missed**' if missed else ''}"]
        cells.append(" / ".join(f"{side['rate'] / 1000:,.{int(side['rate'] < 1e5)}f}" for side in (ours, theirs)))
        cells += [f"{ours[key]} / {theirs[key]}" for key in ("cpu_seconds", "peak_mb")]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    measured = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(chart(measured))
    print(table(measured))
