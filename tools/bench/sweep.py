"""Times shapes off the usual cases, and lists the cliffs between neighbours.

A cliff is a fault in selection, or a tile that is missing.
"""

import argparse
import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from bench.cliffs import CLIFF, find_cliffs, format_cliffs
from bench.programs import DEFAULT_CHECK, Row, markdown_table, require_passed, run_bench
from bench.rivals import NOISE, format_idle_variants, format_wrong_choices, time_rivals
from bench.series import ALL_SERIES


def time_cases(check: Path, cases: list[str]) -> tuple[str, dict[str, Row]]:
    device, rows = run_bench(check, cases)
    results = {row["case"]: row for row in rows}
    if unknown := [case for case in cases if case not in results]:
        sys.exit(f"{check} does not know the case {unknown[0]}")
    require_passed(rows)
    return device, {case: results[case] for case in cases}


def format_times(rows: list[Row]) -> str:
    lines = [
        [row["case"], f"{row['us']:.1f}", f"{row['us'] / row['floor_us']:.2f}", row["kernel"]]
        for row in rows
    ]
    return markdown_table([["case", "time", "over the floor", "kernel"], *lines])


def section(title: str, table: str) -> None:
    print(f"\n## {title}\n\n{table}", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--filter", action="append", metavar="GLOB", help="only the series that have such a case"
    )
    parser.add_argument("--rivals", action="store_true", help="also times the kernels not chosen")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also writes the results here")
    parser.add_argument("--check", type=Path, default=DEFAULT_CHECK, help="path of cubinet-check")


def run(options: argparse.Namespace) -> None:
    globs = options.filter or ["*"]
    chosen = [s for s in ALL_SERIES if any(fnmatchcase(c, g) for c in s.cases() for g in globs)]
    if not chosen:
        sys.exit("the filters match no case")
    cases = list(dict.fromkeys(case for series in chosen for case in series.cases()))
    device, results = time_cases(options.check, cases)
    rows = list(results.values())

    print(f"{device}; microseconds for a call.")
    section("Times", format_times(rows))
    section(f"Cliffs of over {CLIFF - 1:.0%}", format_cliffs(find_cliffs(chosen, results)))
    if options.rivals:
        time_rivals(options.check, results)
        section(f"Choices that lose over {NOISE - 1:.0%}", format_wrong_choices(rows))
        section(f"Variants that never win by {NOISE - 1:.0%}", format_idle_variants(rows))
    if options.json:
        options.json.write_text(json.dumps({"device": device, "results": rows}, indent=1) + "\n")
