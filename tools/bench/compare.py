"""Times cubinet beside the installed peers and the read floor, on the same GPU in one run.

cubinet and the floor are timed by `cubinet-check --bench`, and each peer here by the same method.
A peer that is not installed, or that refuses a case, is left out with its reason.
"""

import argparse
import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import geometric_mean

from bench.programs import DEFAULT_CHECK, Row, markdown_table, require_passed, run_bench

# A case belongs to the first family whose glob it matches.
FAMILIES = {
    "decode, 16-bit cache": "decode/??16/*",
    "decode, 8-bit cache": "decode/*",
    "prefill": "append/*",
    "MLA": "mla/*",
    "sparse MLA": "sparse-mla/*",
    "indexer": "indexer/*",
    "GDN": "gdn/*",
    "KDA": "kda/*",
    "Mamba-2": "mamba2/*",
    "W4A16 GEMM": "int4/*",
    "W8A16 GEMM": "int8/*",
    "NVFP4 GEMM": "nvfp4/*",
    "FP8 GEMM": "fp8/*",
    "int8 W8A8 GEMM": "w8a8/*",
    "bf16 GEMM": "bf16/*",
    "MoE experts": "moe/*",
    "sampling": "sample/*",
}
NOISE = 1.02


def time_cubinet(check: Path, filters: list[str]) -> tuple[str, list[Row]]:
    """Returns the GPU's name, and the results that a peer could be compared with."""
    device, results = run_bench(check, filters)
    require_passed(results)
    rows = [result for result in results if "request" in result]
    if not rows:
        sys.exit("the filters match no case")
    return device, rows


def rival_of(row: Row) -> str | None:
    """The fastest peer that ran the case, even if it is less accurate."""
    times = {name: peer["us"] for name, peer in row.get("peers", {}).items() if "us" in peer}
    return min(times, key=times.__getitem__, default=None)


def speed_up(row: Row) -> float:
    return float(row["peers"][rival_of(row)]["us"] / row["us"])


def by_family(rows: list[Row]) -> dict[str, list[Row]]:
    """Of the cases that a peer ran."""
    families: dict[str, list[Row]] = {name: [] for name in [*FAMILIES, "others"]}
    for row in filter(rival_of, rows):
        names = (name for name, glob in FAMILIES.items() if fnmatchcase(row["case"], glob))
        families[next(names, "others")].append(row)
    return {name: members for name, members in families.items() if members}


def format_table(rows: list[Row]) -> str:
    """Markdown: each time in microseconds with its error, then the reasons for the gaps."""

    def cell(result: Row) -> str:
        return f"{result['us']:.1f} ({result.get('error', 0):.0e})" if "us" in result else "-"

    names = list(dict.fromkeys(name for row in rows for name in row["peers"]))
    lines = [["case", "floor", "cubinet", *names, "speed-up"]]
    for row in rows:
        ratio = f"{speed_up(row):.2f}" if rival_of(row) else "-"
        peers = [cell(row["peers"].get(name, {})) for name in names]
        lines.append([row["case"], f"{row['floor_us']:.1f}", cell(row), *peers, ratio])
    reasons = dict.fromkeys(
        f"- {name}: {peer['reason']}"
        for row in rows
        for name, peer in row["peers"].items()
        if "reason" in peer
    )
    return "\n".join([markdown_table(lines), "", *reasons]).rstrip()


def summarise(rows: list[Row]) -> str:
    """Of the cases that a peer ran: the mean speed-up, and the losses, worst first."""
    ratios = {row["case"]: speed_up(row) for row in filter(rival_of, rows)}
    if not ratios:
        return "No peer ran."
    losses = sorted((ratio, case) for case, ratio in ratios.items() if ratio * NOISE < 1)
    mean = geometric_mean(ratios.values())
    lines = [f"Speed-up over the fastest peer, geometric mean of {len(ratios)} cases: {mean:.3f}"]
    return "\n".join(lines + [f"- behind on {case}: {ratio:.2f}" for ratio, case in losses])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--filter", action="append", metavar="GLOB", help="as in cubinet-check")
    parser.add_argument("--peers", default="*", metavar="GLOB", help="only those of these names")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also writes the results here")
    parser.add_argument("--check", type=Path, default=DEFAULT_CHECK, help="path of cubinet-check")


def time_peers(row: Row, wanted: str) -> dict[str, Row]:
    from bench.peers import attention, experts, gemm, latent, recurrent, sampling, sparse

    families = {"decode": attention, "append": attention, "mla": latent, "moe": experts}
    families |= {"sample": sampling, "gdn": recurrent, "kda": recurrent, "mamba2": recurrent}
    families |= {"sparse-mla": sparse, "indexer": sparse}
    family = families.get(row["case"].partition("/")[0])
    if family is None and "weight" not in row["request"]:
        return {}
    times: dict[str, Row] = (family or gemm).time_peers(row["request"], int(row["bytes"]), wanted)
    return times


def run(options: argparse.Namespace) -> None:
    device, rows = time_cubinet(options.check, options.filter or list(FAMILIES.values()))
    try:
        from bench import timing
    except ImportError as error:
        sys.exit(f"timing the peers needs PyTorch ({error})")
    for row in rows:
        row["peers"] = time_peers(row, options.peers)
        print(format_table([row]).splitlines()[2], file=sys.stderr)  # a run can take minutes

    versions = timing.versions()
    print(f"{device}; " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    print("Microseconds for a call, with the largest relative error of a sampled row.\n")
    print(format_table(rows), summarise(rows), sep="\n\n")
    if options.json:
        report = {"device": device, "versions": versions, "results": rows}
        options.json.write_text(json.dumps(report, indent=1) + "\n")
