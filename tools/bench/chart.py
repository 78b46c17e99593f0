"""Draws the results of `tools/benchmark compare --json` as an SVG chart.

Each case is a line, on which the floor and the peers stand at their time over cubinet's.
"""

import argparse
import json
import math
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from bench.compare import fastest_peer_us, peer_times
from bench.programs import Row

# In pixels. The columns are the case, cubinet's time, the plot and the speed-up.
TIME_END, PLOT_START, PLOT_END, WIDTH = 400, 420, 840, 920
LINE, LEGEND_COLUMN = 18, 150
LEGEND_COLUMNS = WIDTH // LEGEND_COLUMN
INK, GRID, LOSS = "#222", "#ddd", "#c00"
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999933", "#882255"]


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = INK) -> str:
    place = f'x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(words)}</text>'


def rule(x: float, top: float, bottom: float, colour: str) -> str:
    return f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}" stroke="{colour}"/>'


def marker(x: float, y: float, name: str, names: list[str]) -> str:
    colour = "none" if name == "floor" else COLOURS[(names.index(name) - 1) % len(COLOURS)]
    circle = f'<circle cx="{x:.1f}" cy="{y}" r="4.5" fill="{colour}" stroke="{INK}">'
    return f"{circle}<title>{escape(name)}</title></circle>"


def ratios(row: Row) -> dict[str, float]:
    times = {"floor": row["floor_us"], **peer_times(row)}
    return {name: us / row["us"] for name, us in times.items()}


def draw(device: str, rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in ratios(row)))
    powers = [math.log2(ratio) for row in rows for ratio in ratios(row).values()]
    least, most = min(-1, math.floor(min(powers))), max(1, math.ceil(max(powers)))

    def x_of(power: float) -> float:
        return PLOT_START + (PLOT_END - PLOT_START) * (power - least) / (most - least)

    parts = [text(10, LINE, f"Time over cubinet's on an {device}. Right of 1, cubinet is faster.")]
    y = 0
    for i, name in enumerate(names):
        x, y = 15 + i % LEGEND_COLUMNS * LEGEND_COLUMN, (2 + i // LEGEND_COLUMNS) * LINE
        parts += [marker(x, y, name, names), text(x + 10, y, name)]

    y += 2 * LINE
    bottom = y + (len(rows) + 1) * LINE
    parts += [text(TIME_END, y, "cubinet, µs", "end"), text(WIDTH - 10, y, "speed-up", "end")]
    for power in range(least, most + 1):
        parts.append(rule(x_of(power), y + LINE / 2, bottom - LINE / 2, GRID if power else INK))
        parts.append(
            text(x_of(power), y, f"1/{2**-power}" if power < 0 else f"{2**power}", "middle")
        )

    for row in rows:
        y += LINE
        parts += [text(10, y, row["case"]), text(TIME_END, y, f"{row['us']:.1f}", "end")]
        parts += [marker(x_of(math.log2(r)), y, name, names) for name, r in ratios(row).items()]
        if fastest := fastest_peer_us(row):
            colour = LOSS if fastest < row["us"] else INK
            parts.append(text(WIDTH - 10, y, f"{fastest / row['us']:.2f}", "end", colour))

    size = f'width="{WIDTH}" height="{bottom}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def chart_of(report: dict[str, Any], globs: list[str]) -> str:
    rows = [row for row in report["results"] if any(fnmatchcase(row["case"], g) for g in globs)]
    if not rows:
        sys.exit("the filters match no case")
    return draw(report["device"], rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="written by tools/benchmark compare --json")
    parser.add_argument("--filter", action="append", metavar="GLOB", help="only these cases")


def run(options: argparse.Namespace) -> None:
    try:
        chart = chart_of(json.loads(options.results.read_text()), options.filter or ["*"])
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        sys.exit(f"{options.results} holds no results of tools/benchmark compare ({error!r})")
    sys.stdout.buffer.write(chart.encode())
