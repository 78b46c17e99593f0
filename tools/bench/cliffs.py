"""Finds neighbouring shapes whose times differ by more than their work explains."""

from typing import NamedTuple

from bench.programs import Row, markdown_table
from bench.series import Series

# Well above the noise, which is up to 10% for large GEMMs.
CLIFF = 1.15


class Cliff(NamedTuple):
    excess: float  # the slow case's time over what its neighbour lets one expect
    slow: Row
    neighbour: Row


def find_cliffs(all_series: list[Series], results: dict[str, Row]) -> list[Cliff]:
    """The steepest comes first. A case may be slow beside a smaller one, or beside a larger."""
    cliffs = []
    for series in all_series:
        rows = [results[case] for case in series.cases()]
        for i in range(1, len(rows)):
            small, large = rows[i - 1], rows[i]
            cliffs.append(Cliff(large["us"] / small["us"] / series.growth(i), large, small))
            cliffs.append(Cliff(small["us"] / large["us"], small, large))
    return sorted((c for c in cliffs if c.excess > CLIFF), key=lambda cliff: -cliff.excess)


def format_cliffs(cliffs: list[Cliff]) -> str:
    def cells(row: Row) -> list[str]:
        return [row["case"], f"{row['us']:.1f}", row["kernel"]]

    heading = ["excess", "case", "time", "kernel", "neighbour", "time", "kernel"]
    lines = [[f"{c.excess:.2f}", *cells(c.slow), *cells(c.neighbour)] for c in cliffs]
    return markdown_table([heading, *lines])
