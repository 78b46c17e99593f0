"""Times cubinet beside the installed peers and the read floor, on the same GPU in one run.

cubinet and the floor are timed by `cubinet-check --bench`, and each peer here by the same method.
A peer that is not installed, or that refuses a case, is left out with its reason.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import geometric_mean

from bench.programs import DEFAULT_CHECK, Row, markdown_table, require_passed, run_bench

USUAL_FILTERS = [
    "decode/*",
    "append/*",
    "mla/*",
    "int[48]/*",
    "nvfp4/*",
    "fp8/*",
    "w8a8/*",
    "bf16/*",
    "moe/*",
    "sample/*",
    "gdn/*",
    "kda/*",
    "mamba2/*",
    "sparse-mla/*",
    "indexer/*",
]
NOISE = 1.02


def time_cubinet(check: Path, filters: list[str]) -> tuple[str, list[Row]]:
    """Returns the GPU's name, and the results that a peer could be compared with."""
    device, results = run_bench(check, filters)
    require_passed(results)
    rows = [result for result in results if "request" in result]
    if not rows:
        sys.exit("the filters match no case")
    return device, rows


def peer_times(row: Row) -> dict[str, float]:
    """In microseconds, of the peers that ran the case."""
    return {name: peer["us"] for name, peer in row["peers"].items() if "us" in peer}


def fastest_peer_us(row: Row) -> float | None:
    return min(peer_times(row).values(), default=None)


def format_table(rows: list[Row]) -> str:
    """Markdown: each time in microseconds with its error, then the reasons for the gaps."""

    def cell(result: Row) -> str:
        return f"{result['us']:.1f} ({result.get('error', 0):.0e})" if "us" in result else "-"

    names = list(dict.fromkeys(name for row in rows for name in row["peers"]))
    lines = [["case", "floor", "cubinet", *names, "speed-up"]]
    for row in rows:
        fastest = fastest_peer_us(row)
        ratio = "-" if fastest is None else f"{fastest / row['us']:.2f}"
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
    ratios = {row["case"]: us / row["us"] for row in rows if (us := fastest_peer_us(row))}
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
    device, rows = time_cubinet(options.check, options.filter or USUAL_FILTERS)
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
