"""Draws cubinet's speed-ups as an SVG chart.

The results of `compare --json` give a line for each family of kernels, with a dot for each case.
Those of `engine --json` give a line for each file, named after it, with a dot for each step.
"""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any
from xml.sax.saxutils import escape

from bench.compare import NOISE, by_family, speed_up

PLOT_START, PLOT_END, WIDTH, LINE = 250, 780, 800, 22  # in pixels
INK, GRID = "#222", "#ddd"
COLOURS = ["#0072b2", "#999999", "#d55e00"]
TICKS = [0.25, 0.35, 0.5, 0.7, 0.8, 0.9, 1, 1.1, 1.3, 1.5, 2, 3, 4, 6, 8]
OUTCOMES = ["faster", "level", "slower"]
STEPS = ["decode, one request", "decode, a batch", "prefill"]


@dataclass
class Dot:
    name: str
    speed_up: float
    kind: int  # its place in the legend


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y + 4}" text-anchor="{anchor}">{escape(words)}</text>'


def rule(x1: float, y1: float, x2: float, y2: float, colour: str = GRID) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{colour}"/>'


def marker(x: float, y: float, kind: int, title: str) -> str:
    circle = f'<circle cx="{x:.1f}" cy="{y}" r="5" fill="{COLOURS[kind]}" fill-opacity="0.7">'
    return f"{circle}<title>{escape(title)}</title></circle>"


def draw(title: str, legend: list[str], lines: dict[str, list[Dot]]) -> str:
    ratios = [1, *(dot.speed_up for dots in lines.values() for dot in dots)]
    least, most = min(ratios) / 1.04, max(ratios) * 1.04

    def x_of(ratio: float) -> float:
        return PLOT_START + (PLOT_END - PLOT_START) * math.log(ratio / least, most / least)

    parts, top, bottom = [text(10, LINE, title)], 3 * LINE, (4 + len(lines)) * LINE
    for kind, name in enumerate(legend):
        x = PLOT_START + 160.0 * kind
        parts += [marker(x, 2 * LINE, kind, name), text(x + 10, 2 * LINE, name)]
    for tick in (tick for tick in TICKS if least <= tick <= most):
        x = x_of(tick)
        parts.append(text(x, top, f"{tick:g}", "middle"))
        parts.append(rule(x, top + LINE / 2, x, bottom - LINE / 2, INK if tick == 1 else GRID))
    for place, (name, dots) in enumerate(lines.items(), 1):
        y = top + place * LINE
        parts += [text(PLOT_START - 10, y, name, "end"), rule(PLOT_START, y, PLOT_END, y)]
        parts += [marker(x_of(d.speed_up), y, d.kind, f"{d.name}: {d.speed_up:.2f}") for d in dots]

    size = f'width="{WIDTH}" height="{bottom}"'
    style = f'font-family="sans-serif" font-size="13" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def chart_of_kernels(reports: dict[str, Any]) -> str:
    def dot(case: str, ratio: float) -> Dot:
        return Dot(case, ratio, 0 if ratio > NOISE else 2 if ratio * NOISE < 1 else 1)

    (report,) = reports.values()
    lines = {
        name: [dot(row["case"], speed_up(row)) for row in rows]
        for name, rows in by_family(report["results"]).items()
    }
    title = f"Each kernel case on an {report['device']}: the fastest peer's time over cubinet's"
    return draw(title, OUTCOMES, lines)


def chart_of_models(reports: dict[str, Any]) -> str:
    def dot(case: str, report: Any) -> Dot:
        default, own = (median(report[engine]["ms"][case]) for engine in ("default", "cubinet"))
        kind = 2 if case.startswith("prefill") else 0 if case.startswith("decode/1x") else 1
        return Dot(case, default / own, kind)

    lines = {
        name: [dot(case, report) for case in report["default"]["ms"]]
        for name, report in reports.items()
    }
    ((version, device),) = {
        (r["default"]["version"], r["default"]["device"]) for r in reports.values()
    }
    return draw(f"{version} on an {device}: its default's time over cubinet's", STEPS, lines)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, nargs="+", help="of one compare, or of engine runs")


def run(options: argparse.Namespace) -> None:
    try:
        reports = {path.stem: json.loads(path.read_text()) for path in options.results}
        has_kernels = any("results" in report for report in reports.values())
        chart = (chart_of_kernels if has_kernels else chart_of_models)(reports)
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        names = ", ".join(map(str, options.results))
        sys.exit(f"{names} holds no results of one compare, or of engines on one card ({error!r})")
    sys.stdout.buffer.write(chart.encode())
