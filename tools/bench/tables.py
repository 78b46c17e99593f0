"""Rewrites the tables of kernel times in docs/performance.md from one run of the benchmark.

Cases that the results lack are timed first, and added to that file. A table's first heading says
what it holds, and an empty cell stays empty:

- A case with one … is a list. Each row fills the gap, and the other headings name what to show.
- A case with two is a grid. The row fills the first gap and the column the second.
- `Family` is the summary of all cases that a peer ran.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from bench.compare import by_family, rival_of, speed_up
from bench.programs import DEFAULT_CHECK, ROOT, Row, require_passed, run_bench

PAGE = ROOT / "docs" / "performance.md"
GAP = "…"
EXACT_ERROR = 2e-2  # a peer beyond it rounds queries or activations to 8 bits


def figure(us: float) -> str:
    return f"{us:.1f}" if us < 999.95 else f"{us:.0f}"


def peer_time(row: Row) -> str:
    if (name := rival_of(row)) is None:
        return "-"
    peer = row["peers"][name]
    return figure(peer["us"]) + ("†" if peer.get("error", 0) > EXACT_ERROR else "")


def time_and_peer(row: Row) -> str:
    return f"{figure(row['us'])} / {peer_time(row)}".removesuffix(" / -")


COLUMNS: dict[str, Callable[[Row], str]] = {
    "Floor": lambda row: figure(row["floor_us"]),
    "Copy": lambda row: figure(row["floor_us"]),
    "cubinet": lambda row: figure(row["us"]),
    "Fastest peer": lambda row: f"{peer_time(row)} {rival_of(row) or ''}".strip(),
}


@dataclass
class Cell:
    cells: list[str]  # of its row
    column: int
    show: Callable[[Row], str]
    case: str


Table = list[list[str]]


def cells_of(table: Table) -> Iterator[Cell]:
    heading, _, *rows = table
    if not (heading[0].startswith("`") and GAP in heading[0]):
        return
    for cells in rows:
        if len(cells) != len(heading):
            sys.exit(f"the row {cells[0]} has {len(cells)} cells, and should have {len(heading)}")
        case = heading[0].replace(GAP, cells[0], 1)
        for column, title in enumerate(heading[1:], 1):
            if GAP not in case and title not in COLUMNS:
                sys.exit(f"a list has the column {title}; accepted: {', '.join(COLUMNS)}")
            if cells[column]:
                show = time_and_peer if GAP in case else COLUMNS[title]
                yield Cell(cells, column, show, case.replace(GAP, title).replace("`", ""))


def summary(rows: list[Row]) -> Table:
    def line(name: str, members: list[Row]) -> list[str]:
        ratios = [speed_up(row) for row in members]
        peer = Counter(map(rival_of, members)).most_common(1)[0][0]
        numbers = geometric_mean(ratios), min(ratios), max(ratios)
        return [name, str(len(members)), str(peer), *(f"{number:.2f}" for number in numbers)]

    return [line(*family) for family in by_family(rows).items()]


def time_missing(report: dict[str, Any], cases: list[str], check: Path) -> dict[str, Row]:
    """Adds them to the report, apart from those with peers, and returns all results by case."""
    others = report.setdefault("without_peers", [])
    known = {row["case"] for row in report["results"] + others}
    if missing := [case for case in dict.fromkeys(cases) if case not in known]:
        device, rows = run_bench(check, missing)
        require_passed(rows)
        if device != report["device"]:
            sys.exit(f"the results are of an {report['device']}, but this is an {device}")
        if unknown := set(missing) - {row["case"] for row in rows}:
            sys.exit(f"{check} does not know the case {min(unknown)}")
        others += rows
    return {row["case"]: row for row in others + report["results"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="written by tools/benchmark compare --json")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to rewrite")
    parser.add_argument("--check", type=Path, default=DEFAULT_CHECK, help="path of cubinet-check")


def read_page(page: Path) -> list[str | Table]:
    parts: list[str | Table] = []
    lines = page.read_text(encoding="utf-8").split("\n")
    for is_table, run in groupby(lines, lambda line: line.startswith("|")):
        if is_table:
            parts.append([[cell.strip() for cell in line.split("|")[1:-1]] for line in run])
        else:
            parts += run
    return parts


def format_part(part: str | Table) -> str:
    if isinstance(part, str):
        return part
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in cells) for cells in part]
    return "\n".join([lines[0], lines[1].replace(" ", ""), *lines[2:]])


def run(options: argparse.Namespace) -> None:
    parts = read_page(options.page)
    tables = [part for part in parts if not isinstance(part, str)]
    cells = [cell for table in tables for cell in cells_of(table)]
    try:
        report = json.loads(options.results.read_text())
        rows = time_missing(report, [cell.case for cell in cells], options.check)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f"{options.results} holds no results of tools/benchmark compare ({error!r})")
    options.results.write_text(json.dumps(report, indent=1) + "\n")

    for cell in cells:
        cell.cells[cell.column] = cell.show(rows[cell.case])
    for table in tables:
        if table[0][0] == "Family":
            table[2:] = summary(report["results"])
    options.page.write_text("\n".join(map(format_part, parts)), encoding="utf-8")
