"""Rewrites the tables of kernel times in docs/performance.md from one run of the benchmark.

Cases that the results lack are timed first, and added to that file. The page says which rows a
table has, and an empty cell stays empty.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.programs import DEFAULT_CHECK, ROOT, Row, require_passed, run_bench

PAGE = ROOT / "docs" / "performance.md"

Shower = Callable[[Row], str]


def figure(us: float) -> str:
    return f"{us:.1f}" if us < 999.95 else f"{us:.0f}"


def time(row: Row) -> str:
    return figure(row["us"])


def floor(row: Row) -> str:
    return figure(row["floor_us"])


def time_and_floor(row: Row) -> str:
    return f"{time(row)} ({floor(row)})"


def peer(name: str) -> Shower:
    def show(row: Row) -> str:
        result = row.get("peers", {}).get(name, {})
        return figure(result["us"]) if "us" in result else "-"

    return show


def time_and_peer(name: str) -> Shower:
    return lambda row: f"{time(row)} / {peer(name)(row)}".removesuffix(" / -")


# A column of names, or else how to show which case. The nearest name to the left goes into the
# braces. A name is `SHAPE`, or "the same" as above, followed by any `OPTION`s.
Column = tuple[Shower, str] | None


def of_one_case(case: str, *showers: Shower) -> list[Column]:
    return [(show, case) for show in showers]


def by_tokens(show: Shower, layer: str, *tokens: int) -> list[Column]:
    return [(show, f"{layer}/m{m}") for m in tokens]


def side_by_side(show: Shower, case: str) -> list[Column]:
    return [None, (show, case)] * 2


LLAMA = "bf16/32q8kv/d128/p64"
XQA, FLASHINFER, CUDNN = peer("XQA"), peer("FlashInfer"), peer("cuDNN (contiguous)")

# By the first two cells of their headings.
TABLES: dict[str, list[Column]] = {
    "`decode/bf16/…` | Floor": [
        None,
        *of_one_case("decode/bf16/{}", floor, time, XQA, FLASHINFER, CUDNN),
    ],
    "`decode/e4m3/…` | Floor": [None, *of_one_case("decode/e4m3/{}", floor, time, XQA, FLASHINFER)],
    "`decode/…` | Time": side_by_side(time_and_floor, "decode/{}"),
    f"`decode/{LLAMA}/…` | Time": side_by_side(time_and_floor, f"decode/{LLAMA}/{{}}"),
    f"`append/{LLAMA}/…` | cubinet": [
        None,
        *of_one_case(f"append/{LLAMA}/{{}}", time, FLASHINFER, CUDNN),
    ],
    "Others of those | Time": side_by_side(time, f"append/{LLAMA}/{{}}"),
    "`1x4096/q4096` with | Time": side_by_side(time, "append/{}/1x4096/q4096"),
    "`mla/…` | bf16 cache": [
        None,
        *of_one_case("mla/bf16/{}", time_and_floor, FLASHINFER),
        (time_and_floor, "mla/e4m3/{}"),
    ],
    "`mla/…` | Time": side_by_side(time, "mla/{}"),
    "Case | Time": [None, (time_and_floor, "{}")],
    "`int4/g128/…` | Floor": [
        None,
        (floor, "int4/g128/{}/m1"),
        *by_tokens(time, "int4/g128/{}", 1, 4, 16, 64),
        (peer("cuBLAS bf16"), "int4/g128/{}/m1"),
        *by_tokens(peer("PyTorch int4"), "int4/g128/{}", 1, 16),
    ],
    "n x k | `int8/channel`: floor": [
        None,
        (floor, "int8/channel/{}/m1"),
        *by_tokens(time, "int8/channel/{}", 1, 4, 16, 64),
        (floor, "nvfp4/{}/m1"),
        *by_tokens(time, "nvfp4/{}", 1, 16),
    ],
    "Other cases of `28672x4096` | m1": [None, *by_tokens(time, "{}/28672x4096", 1, 16, 64, 1024)],
    "`fp8/…` | Floor": [
        None,
        (floor, "fp8/{}/m1"),
        *by_tokens(time_and_peer("cuBLASLt FP8"), "fp8/{}", 1, 16, 64, 128, 1024, 4096),
    ],
}


@dataclass
class Cell:
    line: int
    column: int
    show: Shower
    case: str


def split_row(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def cells_of(lines: list[str], heading: str, columns: list[Column]) -> Iterator[Cell]:
    starts = [i for i, line in enumerate(lines) if line.startswith(f"| {heading} |")]
    if len(starts) != 1:
        sys.exit(f"the page has {len(starts)} tables headed {heading}, and should have one")
    shapes: dict[int, str] = {}
    for i in range(starts[0] + 2, len(lines)):
        if not lines[i].startswith("|"):
            return
        texts = split_row(lines[i])
        if len(texts) != len(columns):
            sys.exit(f"line {i + 1} has {len(texts)} cells, and should have {len(columns)}")
        for j, (text, column) in enumerate(zip(texts, columns, strict=True)):
            if text and column is None:
                options = re.findall("`(.*?)`", text)
                shapes[j] = shape = shapes[j] if text.startswith("the same") else options.pop(0)
            elif text and column:
                yield Cell(i, j, column[0], "/".join([column[1].format(shape), *options]))


def time_missing(report: dict[str, Any], cases: list[str], check: Path) -> dict[str, Row]:
    """Adds them to the report, apart from those with peers, and returns all results by case."""
    others = report.setdefault("without_peers", [])
    known = {row["case"] for row in report["results"] + others}
    if missing := [case for case in dict.fromkeys(cases) if case not in known]:
        device, results = run_bench(check, missing)
        if unknown := set(missing) - {result["case"] for result in results}:
            sys.exit(f"{check} does not know the case {min(unknown)}")
        require_passed(results)
        if device != report["device"]:
            sys.exit(f"the results are of an {report['device']}, but this is an {device}")
        others += results
    return {row["case"]: row for row in others + report["results"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="written by tools/benchmark compare --json")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page to rewrite")
    parser.add_argument("--check", type=Path, default=DEFAULT_CHECK, help="path of cubinet-check")


def run(options: argparse.Namespace) -> None:
    lines = options.page.read_text(encoding="utf-8").split("\n")
    cells = [cell for table in TABLES.items() for cell in cells_of(lines, *table)]
    try:
        report = json.loads(options.results.read_text())
        rows = time_missing(report, [cell.case for cell in cells], options.check)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        sys.exit(f"{options.results} holds no results of tools/benchmark compare ({error!r})")
    options.results.write_text(json.dumps(report, indent=1) + "\n")

    for cell in cells:
        texts = split_row(lines[cell.line])
        texts[cell.column] = cell.show(rows[cell.case])
        lines[cell.line] = "|" + "".join(f" {text} |" if text else " |" for text in texts)
    options.page.write_text("\n".join(lines), encoding="utf-8")
