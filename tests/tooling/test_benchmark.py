"""tools/benchmark, on made-up times, and as far as it goes without a GPU."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest

from bench import cliffs, compare, series
from bench.tables import PAGE, cells_of, read_page
from programs import BUILD, CHECK, ROOT, SM, run, simulated, simulates

# Stands in for both programs. $TIMES has each kernel's, by case; "*" stands for the other cases.
STAND_IN = f"""#!{sys.executable}
import json, os, sys
times = json.loads(os.environ["TIMES"])
flags = [word.split("=") for word in sys.argv if "=" in word]
if sys.argv[1] == "list-kernels":
    row = dict(op="gemm", role="gemm", sm="90a", weight="e4m3", dtype="fp16|bf16")
    others = [dict(row, name="int4", weight="int4"), dict(row, name="part", role="combine")]
    sys.exit(print(json.dumps([dict(row, name=name) for name in times] + others)))
kernel, results = dict(flags).get("--kernel", "usual"), []
for case in (value for flag, value in flags if flag == "--filter"):
    us = times[kernel].get(case, times[kernel].get("*"))
    status = "passed" if us and kernel != os.environ.get("WRONG") else "failed"
    result = dict(case=case, status=status, reason="as asked")
    results.append(dict(result, us=us, floor_us=2, kernel=kernel) if us else result)
results = results[: int(os.environ.get("LIMIT", len(results)))]
print(json.dumps(dict(device=os.environ.get("DEVICE", "H1"), results=results)))
"""


def benchmark(*words, **options):
    return run(sys.executable, "tools/benchmark", *words, **options)


@pytest.fixture
def stand_in(tmp_path):
    (tmp_path / "cubinet").write_text(STAND_IN)
    (tmp_path / "cubinet").chmod(0o755)
    return tmp_path / "cubinet"


def saved(folder, *rows):
    """Each row has its case, time, floor and peers. A peer without a time is absent."""
    results = [
        dict(
            case=case,
            us=us,
            floor_us=floor,
            peers={n: {"us": t} if t else {"reason": "absent"} for n, t in peers.items()},
        )
        for case, us, floor, peers in rows
    ]
    (folder / "results").write_text(json.dumps({"device": "H1", "results": results}))
    return folder / "results"


def test_the_table_compares_with_the_fastest_peer_however_inexact():
    peers = {"A": {"us": 12, "error": 0.04}, "B": {"reason": "absent"}, "C": {"us": 15, "error": 0}}
    table = compare.format_table([dict(case="x", floor_us=8, us=10, error=0.002, peers=peers)])
    assert "| 10.0 (2e-03) | 12.0 (4e-02) | - | 15.0 (0e+00) | 1.20 " in table
    assert "- B: absent" in table


def test_the_summary_has_the_geometric_mean_and_the_losses():
    times = {"win": 40, "noise": 9.9, "loss": 5, "alone": None}
    rows = [dict(case=c, us=10, peers={"A": {"us": t} if t else {}}) for c, t in times.items()]
    assert compare.summarise(rows).endswith("of 3 cases: 1.256\n- behind on loss: 0.50")
    assert compare.summarise(rows[3:]) == "No peer ran."


@simulates
@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["compare"], "a simulated GPU has no speed"),
        (["compare", "--filter", "--json; nothing"], "match no case"),
        (["compare", "--check=/nowhere"], "says how to build it"),
        (["sweep"], "a simulated GPU has no speed"),
        (["sweep", "--filter=none"], "match no case"),
        (["chart", "README.md"], "README.md holds no results"),
    ],
)
def test_it_explains_why_it_cannot(words, reason):
    assert reason in benchmark(*words, status=1, **simulated())


def dots_of(*files):
    """Each dot's title, colour and the tick on which it stands."""
    chart = ElementTree.fromstring(benchmark("chart", *files))
    ticks = {label.get("x"): label.text for label in chart.iterfind("{*}text[@y='70']")}
    dots = list(chart.iterfind("{*}circle"))
    legend = {dot.get("fill"): dot[0].text for dot in dots[:3]}
    return [(dot[0].text, legend[dot.get("fill")], ticks[dot.get("cx")]) for dot in dots[3:]]


def test_the_chart_shows_wins_and_losses_on_one_scale(tmp_path):
    rows = ("mla/A&B", 10, 5, {"A": 40, "C": None}), ("fp8/x", 10, 2, {"A": 5}), ("alone", 1, 1, {})
    expected = [("mla/A&B: 4.00", "faster", "4"), ("fp8/x: 0.50", "slower", "0.5")]
    assert dots_of(saved(tmp_path, *rows)) == expected


def test_the_chart_of_models(tmp_path):
    def engine(*times):
        cases = "decode/1x9", "decode/12x9", "prefill/1x9"
        return dict(device="H1", version="V", ms=dict(zip(cases, times, strict=True)))

    report = {"default": engine([3], [2, 2, 9], [9]), "cubinet": engine([2], [2], [10])}
    (tmp_path / "model.json").write_text(json.dumps(report))
    found = [dot[1:] for dot in dots_of(tmp_path / "model.json")]
    assert found == [("decode, one request", "1.5"), ("decode, a batch", "1"), ("prefill", "0.9")]


SKELETON = """Prose stays.

| Family | Cases | Peer | Mean | Least | Most |
|---|---|---|---|---|---|

| `mla/…` | Floor | cubinet | Fastest peer |
|---|---|---|---|
| `a` | ? | ? | ? |
| `b` | | ? | ? |

| `fp8/…/…` | `m1` | `m2` |
|---|---|---|
| `c` | ? | ? |
| `d` | | ? |
"""


@pytest.fixture
def tables(tmp_path, stand_in):
    results = saved(tmp_path, ("mla/a", 5, 3, {"X": 9, "Y": 4}), ("fp8/c/m2", 8, 3, {"Z": 16}))
    times = json.dumps({"usual": {"*": 7, "fp8/d/m2": 1234.2}})

    def rewrite(check=stand_in, text=SKELETON, **options):
        page = tmp_path / "page"
        page.write_text(text)
        said = benchmark(
            "tables", results, "--page", page, "--check", check, TIMES=times, **options
        )
        assert not said or page.read_text() == text
        return said or page.read_text()

    return rewrite


def test_each_cell_gets_its_own_case(tables):
    page = tables()
    assert "| MLA | 1 | Y | 0.80 | 0.80 | 0.80 |\n| FP8 GEMM | 1 | Z | 2.00 | 2.00 | 2.00 |" in page
    assert "| `a` | 3.0 | 5.0 | 4.0 Y |\n| `b` | | 7.0 | - |\n" in page
    assert page.endswith("| `c` | 7.0 | 8.0 / 16.0 |\n| `d` | | 1234 |\n")
    assert tables("/nowhere", page) == page and page.startswith("Prose stays.\n\n| Family")


def test_the_manual_names_only_cases_that_exist():
    parts = [part for part in read_page(PAGE) if not isinstance(part, str)]
    cases = {cell.case for table in parts for cell in cells_of(table)}
    words = "--bench", "--json", *(f"--filter={case}" for case in cases)
    listed = json.loads(run(CHECK, *words, CUDA_VISIBLE_DEVICES=""))["results"]
    assert len(cases) > 200 and {result["case"] for result in listed} == cases


@simulates
def test_a_refusal_leaves_the_page(tables, tmp_path):
    assert "failed with usual: as asked" in tables(status=1, WRONG="usual")
    assert "of an H1, but this is an H2" in tables(status=1, DEVICE="H2")
    real = SKELETON.replace("`b`", "`bf16/16q/p64/1x64`")
    assert "has no speed" in tables(CHECK, real, status=1, **simulated())
    assert "has the column Roof" in tables(text=SKELETON.replace("Floor", "Roof"), status=1)
    (tmp_path / "results").write_text("[]")
    assert "holds no results" in tables(status=1)


@pytest.fixture
def sweep(stand_in):
    cases = [f"fp8/4096x{k}/m12" for k in (512, 528, 1792, 2048, 2064, 10944)]
    times = {
        "usual": [4, 4.1, 9, 7, 7.1, 30],
        "quick": [5, 5, 6, 8, 8, 40],
        "idle": [4, 5, 7, 8, 8, 40],
        "picky": [None] * 6,
    }
    times = json.dumps({name: dict(zip(cases, us, strict=True)) for name, us in times.items()})
    words = "sweep", "--rivals", "--check", stand_in, "--filter", cases[0]
    return lambda *more, **options: benchmark(*words, *more, TIMES=times, **options)


def test_the_sweep_shows_cliffs_wrong_choices_and_idle_variants(sweep, tmp_path):
    sections = sweep("--json", tmp_path / "all").replace(" ", "").split("##")[2:]
    assert [section.strip().splitlines()[4:] for section in sections] == [
        ["|1.29|fp8/4096x1792/m12|9.0|usual|fp8/4096x2048/m12|7.0|usual|"],
        ["|1.50|fp8/4096x1792/m12|9.0|usual|6.0|quick|"],
        ["|1.00|idle|fp8/4096x512/m12|"],
    ]
    assert '"quick": 6' in (tmp_path / "all").read_text()


def test_the_sweep_notices_a_case_that_the_harness_leaves_out(sweep):
    assert "does not know the case" in sweep("--filter=fp8/*", status=1, LIMIT=6)


@pytest.mark.parametrize("kernel", ["usual", "idle"])
def test_a_wrong_result_stops_the_sweep(sweep, kernel):
    assert f"failed with {kernel}" in sweep(status=1, WRONG=kernel)


@pytest.mark.parametrize(("power", "expected"), [(0, [3]), (1, [1.5]), (2, [])])
def test_a_cliff_is_what_the_work_does_not_explain(power, expected):
    results = {"10": {"us": 1}, "20": {"us": 3}}
    found = cliffs.find_cliffs([series.Series("{}", [10, 20], power)], results)
    assert [cliff.excess for cliff in found] == expected


@pytest.mark.skipif(
    SM != 90
    or not (BUILD / "lib/libcubinet-model.so").exists()
    or "CUBINET_SPARE_TILES:BOOL=ON" not in (BUILD / "CMakeCache.txt").read_text(),
    reason="needs the model for sm_90, with its spare tiles",
)
def test_the_fit_keeps_the_committed_numbers_and_mends_spoilt_ones(tmp_path):
    pytest.importorskip("scipy")
    committed, costs = (ROOT / "loader/ops/gemm/costs.c").read_text(), tmp_path / "costs.c"
    costs.write_text(committed)
    assert "The numbers stand" in benchmark("fit", "--costs", costs)
    costs.write_text(re.sub(r"\.split = [0-9.]+", ".split = 9000.0", committed))
    assert "Rewrote" in benchmark("fit", "--costs", costs)
    assert "9000.0" not in costs.read_text()
