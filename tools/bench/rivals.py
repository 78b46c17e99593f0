"""Times the kernels that selection passed over, to find wrong choices and idle variants."""

import math
from pathlib import Path

from bench.programs import Row, json_of, markdown_table, require_passed, run_bench

NOISE = 1.02

# Rivals differ in their tile or their method, and in none of these.
SHARED = ("op", "sm", "kv_dtype", "weight", "act_dtype", "head_dim")
MAIN_ROLES = ("decode", "append", "latent", "gemm")


def are_rivals(a: Row, b: Row) -> bool:
    def largest(value: object) -> object:
        return value["max"] if isinstance(value, dict) else value

    return (
        a is not b
        and b["role"] in MAIN_ROLES
        and not set(a["dtype"].split("|")).isdisjoint(b["dtype"].split("|"))
        and all(largest(a.get(key)) == largest(b.get(key)) for key in SHARED)
    )


def time_rivals(check: Path, results: dict[str, Row]) -> None:
    """Gives each result `rivals`: the time of every other kernel that takes its case."""
    table = {row["name"]: row for row in json_of(check.with_name("cubinet"), "list-kernels")}
    for result in results.values():
        result["rivals"] = {}
    for name, kernel in table.items():
        cases = [case for case, row in results.items() if are_rivals(table[row["kernel"]], kernel)]
        # A kernel that refuses a case gives it no time.
        timed = [row for row in run_bench(check, cases, name)[1] if "us" in row] if cases else []
        require_passed(timed)
        for row in timed:
            results[row["case"]]["rivals"][name] = row["us"]


def format_wrong_choices(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        name, us = min(row["rivals"].items(), key=lambda rival: rival[1], default=("", math.inf))
        if row["us"] > NOISE * us:
            cells = [row["case"], f"{row['us']:.1f}", row["kernel"], f"{us:.1f}", name]
            lines.append([f"{row['us'] / us:.2f}", *cells])
    lines.sort(key=lambda line: -float(line[0]))
    return markdown_table([["excess", "case", "time", "chosen", "time", "fastest"], *lines])


def format_idle_variants(rows: list[Row]) -> str:
    """A variant's lead is the time of the best other kernel over its own, in its best case."""
    leads: dict[str, tuple[float, str]] = {}
    for row in rows:
        times = {row["kernel"]: row["us"], **row["rivals"]}
        for name, us in times.items():
            best_other = min((t for other, t in times.items() if other != name), default=math.inf)
            leads[name] = max(leads.get(name, (0, "")), (best_other / us, row["case"]))
    idle = sorted((lead, name, case) for name, (lead, case) in leads.items() if lead < NOISE)
    lines = [[f"{lead:.2f}", name, case] for lead, name, case in idle]
    return markdown_table([["lead", "kernel", "its best case"], *lines])
