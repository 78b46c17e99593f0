"""The cubinet program."""

import hashlib
import json
import re
import subprocess

import pytest

from programs import CHECK, CLI, SCENARIOS, SM, cubinet, rows, run, simulated, simulates


def names(filters):
    return [row["name"] for row in rows(filters)]


def test_help_is_everywhere():
    assert "list-kernels" in cubinet("--help") and "cache_write" in cubinet("--help")
    assert "--head-dim" in cubinet("match --help")
    assert re.fullmatch(r"cubinet [0-9.]+\n", cubinet("--version"))


def test_the_table_has_every_row():
    *lines, count = cubinet("list-kernels").splitlines()[1:]
    assert [line.split()[0] for line in lines] == names("")
    assert count == f"{len(lines)} of {len(lines)} kernels"
    keys = {"name", "op", "sm", "threads", "shared_bytes", "cubin_bytes", "sha256"}
    assert all(keys <= row.keys() and isinstance(row["sm"], str) for row in rows())


@pytest.mark.parametrize(
    ("filters", "every", "some"),
    [
        (f"--sm {SM} --dtype bf16 --head-dim 256 --page-size 0", "_bf16_(kvbf16|d)", "attention"),
        ("--dtype fp16 --kv-dtype any", "fp16|e4m3_e4m3|int8_int8|route", "_fp16_kve4m3_"),
        ("--op gemm --weight mxfp4 --dtype fp16 --m 300", "(tiled|hopper)_fp4_fp16_", "tiled"),
        ("--op gemm --act-dtype nvfp4", "_fp4_", "narrow"),
        ("--op gemm --weight int4 --group-size 256 --portable", "narrow|tiled", "narrow"),
    ],
)
def test_filters(filters, every, some):
    found = names(filters)
    assert all(re.search(every, name) for name in found) and any(some in name for name in found)


def test_an_unserved_gpu_has_no_rows():
    assert rows("--sm 70") == []


def test_spellings_give_the_same_output():
    expected = cubinet(f"match attention --sm {SM} --dtype bf16 --kv-dtype e4m3 --json")
    assert json.loads(expected)["kernel"]["name"].startswith("attention_decode_bf16_kve4m3_d128")
    for line in (
        f"attention --sm=SM_{SM} --dtype BFloat16 --kv-dtype=fp8 --json",
        f"--json attention --sm {SM / 10} --kv_dtype float8_e4m3fn",
        f"--op attention --sm sm{SM}a --kv-dtype FP8_E4M3 --json",
    ):
        assert cubinet(f"match {line}") == expected


MIXED = (
    "attention --q-len 512 --ragged --tree --kv-dtype int8 --kv-scales per_token --out-dtype fp8"
)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        (f"match {MIXED}", 0, "kernel     attention_append_bf16_kvint8_d128"),
        (f"match {MIXED}", 0, "attention_decode_bf16_kvint8_d128"),
        ("match Cache-Write --kv-dtype int4 --kv-scales channel", 0, "cache_write_bf16_d256"),
        ("match attention --head-dim 576 --q-per-kv 128", 0, "latent_bf16_kvbf16_d576x512"),
        ("match attention --head-dim 576 --own-v", 0, "append_bf16_kvbf16_d576x576"),
        ("match cache_write --latent --kv-dtype fp8", 0, "cache_write_bf16_d576"),
        ("match merge --dtype half", 0, "merge_fp16"),
        ("match gemm --weight int4 --m 1 --n 464 --k 232 --group-size 128", 0, "_int4_bf16"),
        ("match gemm --weight int8 --dtype half --m 300 --group-size 0", 0, "_int8_fp16"),
        ("match gemm --weight fp8-block --m 5", 0, "_e4m3_bf16"),
        ("match gemm --act-dtype e4m3 --m 4096 --portable", 0, "gemm_tiled_e4m3_e4m3"),
        ("match gemm --weight nvfp4 --act-dtype nvfp4", 0, "gemm_prepare"),
        ("match gemm --weight MXFP4 --group-size 32 --json", 0, "_fp4_bf16"),
        ("match moe --weight bf16 --m 4096", 0, "grouped_gemm_hopper"),
        ("match moe --weight bf16 --m 4096 --portable", 0, "grouped_gemm_tiled"),
        ("match moe --weight bf16 --m 1 --invariant --portable", 0, "grouped_gemm_tiled"),
        ("match grouped-gemm --m 4096 --portable", 0, "grouped_gemm_tiled"),
        ("match linear-attention --q-len 1024 --portable", 0, "linear_attention_scan"),
        ("match select-keys --portable", 0, "select_keys_score_e4m3_sm"),
        ("match pack --weight nvfp4", 0, "pack_fp4_bf16"),
        ("match quantize --act-dtype nvfp4 --m 3", 0, "quantize_bf16_to_nvfp4"),
        ("match attention --kv-dtype int4 --kv-scales token", 1, "scale_mode"),
        ("match attention --head-dim 7", 1, "head_dim 7"),
        ("match attention --sm 7.0", 1, "sm_70"),
        ("match gemm --weight int4 --group-size 24", 1, "group_size is 24"),
        ("match gemm --weight int8 --k 100", 0, "gemm_prepare"),
        ("match gemm --act-dtype int8 --k 100", 1, "k is 100"),
        ("match gemm --act-dtype int8 --m 300", 0, "_int8_int8_"),
        ("match linear-attention --rule KDA --q-len 500", 0, "scan_bf16_channel_d128"),
        ("match linear_attention --rule mamba-2 --head-dim 512", 1, "head_dim 512"),
        ("match attention --head-dim 576 --kv-dtype fp8 --selected 2048", 0, "sparse_latent_bf16"),
        ("match attention --selected 512", 0, "attention_lists"),
        ("match select-keys --selected 512 --context 1000000 --q-len 4096", 0, "score_e4m3"),
        ("match select-keys --head-dim 256", 1, "head_dim 256"),
        ("match write-rows --dtype half", 0, "write_rows_fp16"),
        ("match causal-conv --m 7 --n 4096", 0, "causal_conv_bf16"),
        ("match route --experts 256 --top-k 8", 0, "route_top_k"),
        ("match moe --weight mxfp4 --hidden 2880 --intermediate 360", 0, "moe_sum_bf16"),
        ("match moe --top-k 33", 1, "top_k is 33"),
        ("match grouped-gemm --act-dtype e4m3 --experts 32", 0, "_e4m3_e4m3_"),
        ("match gemm --weight mxfp4 --act-dtype nvfp4", 1, "x_dtype"),
        ("frobnicate", 2, "frobnicate"),
        ("match", 2, "operator"),
        ("match softmax", 2, "softmax"),
        ("match attention --head-dim", 2, "--head-dim"),
        ("match attention --head-dim 12x", 2, "12x"),
        ("match attention --batch -1", 2, "--batch"),
        ("match attention --context 99999999999", 2, "--context"),
        ("match attention --dtype fp64", 2, "fp64"),
        ("match attention --sm hopper", 2, "hopper"),
        ("match attention --m 4", 2, "--m does not apply"),
        ("match merge --tree", 2, "--tree does not apply"),
        ("match attention --latent --own-v", 2, "--own-v"),
        ("list-kernels --colour", 2, "--colour"),
        ("list-kernels --tree", 2, "--tree"),
        ("list-kernels --op nothing", 2, "nothing"),
        ("list-kernels --json=yes", 2, "--json"),
        ("list-kernels extra", 2, "extra"),
        ("extract name", 2, "-o"),
    ],
)
def test_answers_and_refusals(line, status, words):
    said = cubinet(line, status=status)
    assert words in said and said.startswith("cubinet: ") == (status != 0)


def test_a_users_text_stays_text_in_json():
    name = b'a"b\\%s\n\xff\xc3\xa9'
    done = subprocess.run(
        [CLI, "match", "attention", "--json", "--kernel", name], capture_output=True
    )
    answer = json.loads(done.stdout)
    assert answer["kernel"] is None and name.decode(errors="replace") in answer["reason"]


def test_extract_writes_the_image(tmp_path):
    row, path = rows()[0], tmp_path / "image"
    cubinet(f"extract {row['name']} -o {path}")
    cubinet(f"extract nothing -o {path}", status=1)
    assert hashlib.sha256(path.read_bytes()).hexdigest() == row["sha256"]
    cubinet(f"extract {row['name']} -o /dev/full", status=1)


@simulates
def test_doctor_tells_served_gpus_from_others():
    driver = simulated() | {"CUBINET_SIM_GPUS": f"{SM},75"}
    targets, first, second = re.split("GPU [01]", cubinet("doctor", **driver))
    assert all("only compiled" in line for line in targets.splitlines() if "sm_1" in line)
    checked = "this kind of GPU" if SM == 90 else "proxy" if SM in (80, 86, 89) else "only compiled"
    assert checked in first and "not served" in second
    assert "Update the driver" in cubinet(
        "doctor --json", status=1, CUBINET_SIM_VERSION=11080, **driver
    )
    driver["CUBINET_SIM_GPUS"] = "none"
    assert json.loads(cubinet("doctor --json", status=1, **driver))["driver"] is None


@simulates
@pytest.mark.parametrize("seed", [7, 2**64 - 1])
def test_the_checks_json(seed):
    report = json.loads(
        run(CHECK, f"--filter=merge_*_sm{SM}*", "--json", f"--seed={seed}", **simulated())
    )
    assert (int(report["seed"]), report["passed"], report["failed"]) == (seed, 2, 0)
    assert all(0 < result["error"] < 1e-2 for result in report["results"])


@simulates
def test_the_seed_picks_a_scenarios_draws():
    def error(seed):
        output = run(SCENARIOS, "option/window", CUBINET_SEED=seed, **simulated())
        assert f"seed {seed}\n" in output
        return output.split("error")[1]

    errors = [error(seed) for seed in range(5)]
    assert len(set(errors)) > 1 and error(0) == errors[0]


@simulates
@pytest.mark.parametrize("program", [CHECK, SCENARIOS])
def test_a_bad_seed_is_refused(program):
    assert 'a whole number, not "-1"' in run(program, status=2, CUBINET_SEED=-1)


@simulates
def test_a_glob_that_names_no_scenario_is_refused():
    assert '"--seed"' in run(SCENARIOS, "option/window", "--seed", status=2, **simulated())
