"""What the benchmark scripts share: running the built programs, and printing a table."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_CHECK = ROOT / "build" / "bin" / "cubinet-check"
GEMM_TIMINGS = ROOT / "tools" / "bench" / "gemm_timings.jsonl"


def json_of(program: Path, *arguments: str) -> Any:
    try:
        command = [str(program), *arguments, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    except (OSError, ValueError) as error:
        sys.exit(f"{program} gave no results ({error}); docs/building.md says how to build it")


def run_bench(check: Path, filters: list[str], kernel: str = "") -> tuple[str, list[Row]]:
    """Returns the GPU's name and the results of `cubinet-check --bench`."""
    forced = [f"--kernel={kernel}"] if kernel else []
    report = json_of(check, "--bench", *forced, *(f"--filter={glob}" for glob in filters))
    return report["device"], report["results"]


def require_passed(results: list[Row]) -> None:
    for result in results:
        if result["status"] != "passed":
            kernel = f" with {result['kernel']}" if "kernel" in result else ""
            sys.exit(f"{result['case']} {result['status']}{kernel}: {result['reason']}")


def markdown_table(lines: list[list[str]]) -> str:
    """The first line is the heading."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled)
