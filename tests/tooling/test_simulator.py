"""The simulated driver must fail a kernel from which a wait or a fence is removed."""

import pytest

from programs import CHECK, SM, build, copy_sources, edit, run, simulated, simulates

pytestmark = [simulates, pytest.mark.skipif(SM != 90, reason="needs sm_90 kernels")]
VARIANT = "gemm_hopper_e4m3_e4m3_m64n32"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return copy_sources(tmp_path_factory.mktemp("mutants"))


def check(sources, status):
    folder = build(sources, sources / "build", VARIANT, "sim_driver")
    return run(CHECK, f"--filter={VARIANT}_*", status=status, **simulated(folder))


def test_the_unchanged_kernel_passes(sources):
    assert "1 passed" in check(sources, 0)


@pytest.mark.parametrize(
    ("file", "statement", "words"),
    [
        ("gemm/sm90/roles.cuh", "ptx::fence_proxy_async();", "no fence.proxy.async between a use"),
        ("gemm/sm90/roles.cuh", "cursor.await_space();", ""),
        ("gemm/fp8/sm90.cu", "ring.await_operands();", ""),
        ("gemm/fp8/sm90.cu", "ptx::wgmma_wait<1>(ready);", ""),
        ("gemm/fp8/sm90.cu", "ptx::wgmma_fence();", "no wgmma.fence"),
    ],
)
def test_a_kernel_without_it_fails(sources, file, statement, words):
    path = sources / "kernels_src" / file
    original = path.read_text()
    edit(path, statement, "")
    try:
        assert words in check(sources, 1)
    finally:
        path.write_text(original)
