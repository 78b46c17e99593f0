"""The simulated driver's model of Blackwell must give the right products for Triton's PTX, which is
known to run there. Our kernels may use only the forms of instructions which that has shown.

The tests of our kernels need CUBINET_BUILD to name a build that has them.
"""

import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from tempfile import TemporaryDirectory

import pytest

torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")

import triton_products  # noqa: E402
from programs import (  # noqa: E402
    BUILD,
    CHECK,
    ROOT,
    build,
    copy_sources,
    cubinet,
    edit,
    rows,
    run,
    simulated,
    simulates,
)

pytestmark = simulates
E4M3 = torch.float8_e4m3fn
TYPES = {torch.float16: "*fp16", torch.bfloat16: "*bf16", E4M3: "*fp8e4nv", torch.uint8: "*u8"}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
PRODUCTS = [
    *((100, kind, n) for kind in ("fp16", "bf16", "e4m3", "nvfp4") for n in (32, 128)),
    (100, "pipelined", 128),
    (103, "nvfp4", 128),
    (120, "nvfp4", 16),
]

OWN = [
    row for row in rows() if row["sm"].rstrip("af") in ("100", "103", "120") and not row["portable"]
]
has_own = pytest.mark.skipif(not OWN, reason="needs a build with Blackwell's kernels")


def nvfp4_operand(steps, height, depth):
    codes, scales = (
        torch.randint(16, (steps, height, depth)),
        torch.rand(steps, height, depth // 16),
    )
    scales = (4 * scales).to(E4M3)
    values = E2M1[codes % 8] * (1 - codes // 8 * 2) * scales.double().repeat_interleave(16, 2)
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte(), scales, values


def make_product(sm, kind, n):
    """Returns the compiled kernel, its arguments, and the right result."""
    torch.manual_seed(int(os.environ.get("CUBINET_SEED", "0")))
    m, steps = 32 if sm == 120 else 128, []
    if kind in ("nvfp4", "pipelined"):
        k, steps = 256, [3] * (kind == "pipelined")
        (a, s, x), (b, t, y) = (nvfp4_operand(sum(steps) or 1, height, k) for height in (m, n))
        if steps:
            s, t = (each.view(-1, 4, 32, k // 64, 4).permute(0, 3, 2, 1, 4) for each in (s, t))
        kernel, inputs = (
            triton_products.pipelined if steps else triton_products.scaled,
            [a, b, s, t],
        )
    else:
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16, "e4m3": E4M3}[kind]
        k = 128 // dtype.itemsize
        kernel, inputs = triton_products.plain, [torch.randn(1, h, k).to(dtype) for h in (m, n)]
        x, y = (each.double() for each in inputs)
    types = [*(TYPES[each.dtype] for each in inputs), "*fp32", *["i32"] * len(steps)]
    compiled = triton_products.compile_for(sm, kernel, types, M=m, N=n, K=k)
    return compiled, [*inputs, torch.zeros(m, n)], steps, (x @ y.mT).sum(0)


def forms_in(text):
    return set(re.findall(r"^form: (.*)", text, re.MULTILINE))


@cache
def simulate(product, mistake=("", "")):
    """Returns the relative error, which is infinite after a fault, and the engine's words."""
    compiled, tensors, numbers, wanted = make_product(*product)
    ptx, count = re.subn(*mistake, compiled.asm["ptx"])
    assert count > 0
    with TemporaryDirectory() as folder:
        paths = [f"{folder}/{i}" for i in range(len(tensors))]
        for path, tensor in zip(paths, tensors, strict=True):
            mapped = torch.from_file(path, True, tensor.nbytes, dtype=torch.uint8)
            mapped.copy_(tensor.contiguous().view(torch.uint8).flatten())
        sizes = product[0], 32 * compiled.metadata.num_warps, compiled.metadata.shared
        done = subprocess.run(
            [BUILD / "bin/cubinet-ptx", "/dev/stdin", *map(str, (*sizes, *paths, *numbers, 0, 0))],
            input=ptx,
            capture_output=True,
            text=True,
            env={"CUBINET_SIM_FORMS": "1"},
        )
        assert done.returncode in (0, 1), done.stderr
        found = torch.from_file(paths[-1], size=wanted.numel()).view_as(wanted)
        error = ((found - wanted).norm() / wanted.norm()).nan_to_num(torch.inf)
    return float(error) if done.returncode == 0 else torch.inf, done.stderr


@pytest.mark.parametrize("product", PRODUCTS, ids=str)
def test_tritons_code_gives_the_right_product(product):
    error, words = simulate(product)
    assert error < 1e-6, words


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("bf16", ("fence.proxy.async.*;", "")),
        ("bf16", ("tcgen05.wait::ld.*;", "")),
        ("bf16", (r"mbarrier.try_wait.*;\s*@!complete.*", "")),
        ("bf16", (".*tcgen05.dealloc.*", "")),
        ("bf16", (str(0x4000404000000000), str(0x4000408000000000))),  # the stride of eight rows
        ("nvfp4", ("tcgen05.wait::st.*;", "")),
        ("nvfp4", (r"(4X .*), (\[[^]]*\]), (\[[^]]*\])", r"\1, \3, \2")),  # the other's scales
    ],
)
def test_tritons_code_fails_with_a_mistake(kind, mistake):
    error, words = simulate((100, kind, 128), mistake)
    assert error > 0.1 and "cannot run" not in words


def on_own_gpu(row, folder=BUILD):
    return simulated(folder) | {"CUBINET_SIM_GPUS": row["sm"].rstrip("af")}


def check_with_forms(row):
    variables = {name: str(value) for name, value in on_own_gpu(row).items()}
    variables = os.environ | variables | {"CUBINET_SIM_FORMS": "1"}
    command = [CHECK, "--filter", row["name"]]
    return subprocess.run(command, capture_output=True, text=True, env=variables)


@has_own
def test_our_kernels_pass_and_use_only_validated_forms():
    validated = set().union(*(forms_in(simulate(product)[1]) for product in PRODUCTS))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for done in pool.map(check_with_forms, OWN):
            assert "1 passed" in done.stdout, done.stdout + done.stderr
            assert set() < forms_in(done.stderr) <= validated


@has_own
def test_our_cubins_have_the_tensor_cores_instructions():
    """Triton's disassembler does not know sm_103."""
    for row in (row for row in OWN if row["sm"] != "103a"):
        cubin = ROOT / f"cubins/sm_{row['sm'].rstrip('af')}/{row['name']}.cubin"
        code = run(triton.knobs.nvidia.nvdisasm.path, "-c", cubin)
        wanted = {"nvfp4": "UTCOMMA", "e4m3": "UTCQMMA"}.get(row["name"].split("_")[-4], "UTCHMMA")
        assert set(re.findall(r"\b\w+MMA\b", code)) == {"OMMA" if "120" in row["sm"] else wanted}
        assert not re.search(r"\b(STL|LDL)\b", code)


@has_own
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gemm --sm 100a --weight bf16 --m 4096", "tcgen05_bf16_bf16_m128_sm100a"),
        (
            "gemm --sm 103 --weight fp8-block --act-dtype e4m3 --m 4096",
            "tcgen05_e4m3_e4m3_m128_sm103a",
        ),
        ("gemm --sm 100 --weight nvfp4 --act-dtype nvfp4 --m 4096", "tcgen05_nvfp4_bf16_m128"),
        ("gemm --sm 121 --weight nvfp4 --act-dtype nvfp4 --m 4096", "scaled_nvfp4_bf16_m64_sm120f"),
        ("moe --sm 100 --weight nvfp4 --m 8192", "grouped_gemm_tcgen05_fp4_bf16"),
    ],
)
def test_they_are_chosen_only_with_consent(line, words):
    assert words in cubinet(f"match {line}", CUBINET_UNPROVEN=1)
    assert not re.search("tcgen05|scaled", cubinet(f"match {line}", CUBINET_UNPROVEN=0))


@has_own
def test_they_are_marked_and_share_the_portable_kernels():
    assert not any(row["proven"] for row in rows() if not row["sm"].startswith("90"))
    for sm in ("100a", "103a"):
        assert {(row["sm"], row["portable"]) for row in rows(f"--sm {sm}")} == {
            (sm, False),
            ("100f", True),
        }


@has_own
def test_a_trial_writes_a_report_even_if_a_kernel_hangs(tmp_path):
    file, gpu = tmp_path / "report.json", on_own_gpu({"sm": "100"})
    trial = CHECK, "--trial", file, "--filter=gemm_tcgen05_nvfp4_bf16_m32*"
    run(*trial, **gpu)
    check, own, portable = json.loads(file.read_text())["results"]
    assert check["status"] == "passed" and portable["case"] == own["case"] + "/portable"
    run(*trial, "--watchdog=1", status=1, **gpu)
    (check,) = json.loads(file.read_text())["results"]
    assert "did not end" in check["reason"] and check["kernel"].endswith("sm100a")


MUTANT = "gemm_tcgen05_nvfp4_bf16_m32"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return copy_sources(tmp_path_factory.mktemp("mutants"))


@has_own
@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("ring.cuh", "TensorRing", "TensorRing", "1 passed"),
        ("ring.cuh", "ptx::fence_proxy_async();", "", "no fence.proxy.async"),
        ("ring.cuh", "ptx::tcgen05_fence_after();", "", "after_thread_sync"),
        ("ring.cuh", "ptx::tcgen05_fence_before();", "", "before_thread_sync"),
        ("nvfp4.cuh", "RowTile<TOKENS> x", "RowTile<TOKENS, 2> x", "1 failed"),
        ("nvfp4.cuh", "[row % 32][row / 32]", "[row / 4][row % 4]", "failed"),
        ("../../pack/pack.cu", "? 1 << 20 : 0", "? 0 : 0", "1 failed"),
    ],
)
def test_a_kernel_with_a_mistake_fails(sources, file, old, new, words):
    path = sources / "kernels_src/gemm/blackwell" / file
    original = path.read_text()
    edit(path, old, new)
    try:
        variants = f"{MUTANT} pack_fp4_bf16 gemm_combine"
        folder = build(sources, sources / "build", variants, "sim_driver", sm=100)
        gpu, status = on_own_gpu({"sm": "100"}, folder), int(old != new)
        assert words in run(CHECK, "--seed=1", f"--filter={MUTANT}_sm100a", status=status, **gpu)
    finally:
        path.write_text(original)
